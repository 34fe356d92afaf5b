"""A prompt and the text that answers it, cut into paragraphs."""

import html
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import accumulate
from typing import Any, Self

from ..viz.views import View, token_view
from .boundaries import BoundaryRule


@dataclass(frozen=True)
class Paragraph:
    text: str
    boundary: int
    """The index of the last token before the text starts."""
    end: int
    """The index after the text's last token."""

    @property
    def n_tokens(self) -> int:
        return self.end - self.boundary - 1


@dataclass(frozen=True, repr=False)
class Document:
    prompt: str
    text: str
    tokens: list[int]
    """The templated prompt, then the text. Sampled ids are kept as they were drawn."""
    pieces: list[str]
    """The text of each token."""
    prompt_length: int
    paragraphs: list[Paragraph]
    finish: str | None = None
    """Why the model stopped writing; None if the text was given."""

    def paragraph_tokens(self, index: int) -> list[int]:
        paragraph = self.paragraphs[index]
        return self.tokens[paragraph.boundary + 1 : paragraph.end]

    def is_cut(self, index: int) -> bool:
        """Whether the token limit ended this paragraph."""
        return self.finish == "length" and self.paragraphs[index].end == len(self.tokens)

    def show(self, scores: Sequence[float] | None = None) -> View:
        """The tokens, coloured by one score each, with the boundaries marked."""
        return token_view(self.pieces, scores, marked=[paragraph.boundary for paragraph in self.paragraphs])

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"paragraphs": [asdict(paragraph) for paragraph in self.paragraphs]}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        return replace(cls(**fields), paragraphs=[Paragraph(**paragraph) for paragraph in fields["paragraphs"]])

    def __repr__(self) -> str:
        return f"Document({self.prompt!r}, {len(self.paragraphs)} paragraphs, {len(self.tokens)} tokens)"

    def _repr_html_(self) -> str:
        items = "".join(f"<li>{html.escape(paragraph.text)}</li>" for paragraph in self.paragraphs)
        return (
            '<div class="tex2jax_ignore mathjax_ignore" style="white-space: pre-wrap">'
            f'<b>{html.escape(self.prompt)}</b><ol start="0">{items}</ol></div>'
        )


def find_paragraphs(pieces: Sequence[str], rule: BoundaryRule, offset: int) -> list[Paragraph]:
    """The units in the tokens' text. `offset` is the index of the first piece in its document."""
    text = "".join(pieces)
    ends = [0, *accumulate(map(len, pieces))]
    paragraphs = []
    for start, end in rule.spans(text):
        # Empty pieces are the first bytes of the next character, so they count as its tokens.
        before = bisect_left(ends, ends[bisect_right(ends, start) - 1])
        paragraphs.append(Paragraph(text[start:end], offset + before - 1, offset + bisect_left(ends, end)))
    return paragraphs
