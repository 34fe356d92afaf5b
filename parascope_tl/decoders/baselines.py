"""Guesses that read no activations, and so mark the floor and the ceilings of a results table."""

from collections.abc import Sequence
from typing import Unpack

from ..errors import require_positive
from ..hooks.activations import Activations
from ..scope import Scope
from ..text.sampling import Sampling
from .autoencoder import Autoencoder
from .base import BLANK, Decoder, DecodingOptions, blank_prompt, per_row, sample_paragraphs, write_paragraphs


class Blind(Decoder):
    """The floor: what the model writes after the blank prompt alone.

    Args:
        scope: The model that writes.
        blank: The text after the start of the document.
    """

    name = "blind"

    def __init__(self, scope: Scope, *, blank: str = BLANK) -> None:
        self.scope, self.prompt = scope, blank_prompt(scope, blank)

    def guess(self, acts: Activations, **settings: Unpack[DecodingOptions]) -> list[list[str]]:
        return write_paragraphs(self.scope, [self.prompt] * len(acts), **settings)


class Cheat(Decoder):
    """The model writes on from the blank prompt and the paragraph's first tokens, which count as part of the guess.

    Args:
        scope: The model that writes.
        k: How many true tokens it is shown.
        blank: The text after the start of the document.
    """

    sees_truth = True

    def __init__(self, scope: Scope, k: int, *, blank: str = BLANK) -> None:
        require_positive(k=k)
        self.scope, self.k, self.name, self.blank = scope, k, f"cheat-{k}", blank

    def guess(self, acts: Activations, **settings: Unpack[DecodingOptions]) -> list[list[str]]:
        return cheat_guesses(self.scope, acts, [self.k], blank=self.blank, **settings)[0]


def cheat_guesses(
    scope: Scope, acts: Activations, ks: Sequence[int], blank: str = BLANK, **settings: Unpack[DecodingOptions]
) -> list[list[list[str]]]:
    """For each k, each row's samples, all from one batch."""
    acts.model.require(scope.identity, "The capture")
    prompt = blank_prompt(scope, blank)
    shown = [document.paragraph_tokens(index)[:k] for k in ks for document, index in acts.sources]
    rows = per_row(sample_paragraphs(scope, [prompt + start for start in shown], **settings), len(shown))
    texts = [
        [scope.boundary.first_unit(scope.codec.decode_after(prompt, start + sample.text_tokens)) for sample in row]
        for start, row in zip(shown, rows, strict=True)
    ]
    return per_row(texts, len(ks))


class Regenerated(Decoder):
    """The ceiling: the model writes again from the whole context.

    Args:
        scope: The model that wrote or read the documents.
    """

    name = "regenerated"

    def __init__(self, scope: Scope) -> None:
        self.scope = scope

    def guess(self, acts: Activations, **settings: Unpack[DecodingOptions]) -> list[list[str]]:
        acts.model.require(self.scope.identity, "The capture")
        pairs = zip(acts.sources, acts.rows, strict=True)
        contexts = [document.tokens[: row.position + 1] for (document, _), row in pairs]
        # Near the end of the model's context fewer tokens fit, as they did for the true paragraph.
        wanted = settings.get("max_tokens", Sampling.max_tokens)
        limits = [min(wanted, self.scope.context_length - len(context)) for context in contexts]
        texts: dict[int, list[str]] = {}
        for limit in set(limits):
            rows, settings["max_tokens"] = [row for row in range(len(acts)) if limits[row] == limit], limit
            texts |= zip(rows, write_paragraphs(self.scope, [contexts[row] for row in rows], **settings), strict=True)
        return [texts[row] for row in range(len(acts))]


class AutoDecoded(Decoder):
    """The ceiling of TAE ParaScope: the true paragraph, encoded and written out again.

    Args:
        autoencoder: The one that TAE ParaScope uses.
    """

    name = "auto-decoded"
    sees_truth = True

    def __init__(self, autoencoder: Autoencoder) -> None:
        self.autoencoder = autoencoder

    def guess(self, acts: Activations, **settings: Unpack[DecodingOptions]) -> list[list[str]]:
        embeddings = self.autoencoder.encoder.embed([paragraph.text for paragraph in acts.paragraphs])
        return self.autoencoder.decode(embeddings.vectors, **settings)
