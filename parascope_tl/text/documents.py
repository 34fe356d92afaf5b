"""A prompt and the text that answers it, cut into paragraphs."""

import html
import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import accumulate
from typing import Any, Literal, Self

from ..errors import ParascopeError
from ..viz.views import View, token_view
from .boundaries import PARAGRAPH, BoundaryRule, ends_in_reasoning
from .codec import Codec, Prompt, as_messages, is_conversation

Part = Literal["answer", "reasoning"]


def require_part(part: str | None) -> None:
    if part not in (None, "answer", "reasoning"):
        raise ParascopeError(f"A reply has no part {part!r}. Use 'reasoning' or 'answer', or None for both.")


@dataclass(frozen=True)
class Paragraph:
    """One unit of a reply, by the Scope's boundary rule.

    Args:
        text: Its text, without the white space around it.
        boundary: The index of the last token before the text starts.
        end: The index after the text's last token.
        part: "reasoning" if a thinking model wrote it before its answer, and otherwise "answer".
    """

    text: str
    boundary: int
    end: int
    part: Part = "answer"

    @property
    def n_tokens(self) -> int:
        """How many tokens the text has."""
        return self.end - self.boundary - 1


@dataclass(frozen=True)
class ChatTurn:
    """One message of a conversation, and where its text lies among a document's tokens.

    Args:
        role: "system", "user", "assistant", or another that the chat template knows.
        text: The message.
        start: The index of its first token.
        end: The index after its last token. The template's own tokens are in no turn.
    """

    role: str
    text: str
    start: int
    end: int


@dataclass(frozen=True, repr=False)
class Document:
    """A prompt and its reply. `Scope.write` and `Scope.read` make one.

    Args:
        prompt: The prompt; of a conversation, the user's last message.
        text: The reply, with any reasoning.
        tokens: The templated prompt, then the reply. Sampled ids are kept as they were drawn.
        pieces: The text of each token.
        prompt_length: How many of the tokens are the prompt's.
        paragraphs: The reply's units.
        finish: Why the model stopped writing; None if the text was given.
        turns: The conversation's messages, the reply last. Empty if no chat template was used.
    """

    prompt: str
    text: str
    tokens: list[int]
    pieces: list[str]
    prompt_length: int
    paragraphs: list[Paragraph]
    finish: str | None = None
    turns: list[ChatTurn] = field(default_factory=list)

    @property
    def answer(self) -> str:
        """The reply without its reasoning."""
        return self._text_of("answer")

    @property
    def reasoning(self) -> str:
        """What a thinking model wrote before its answer."""
        return self._text_of("reasoning")

    def texts_before(self, index: int) -> list[str]:
        """What the model had read before a paragraph: the prompt or each message, any prefill, and the paragraphs.

        Args:
            index: The paragraph's number.
        """
        given = [turn.text for turn in self.turns[:-1]] or [self.prompt]
        prefill = "".join(self.pieces[self.turns[-1].start : self.prompt_length]) if self.turns else ""
        begun = [prefill[start:end] for start, end in PARAGRAPH.spans(prefill)]
        return [*given, *begun, *(paragraph.text for paragraph in self.paragraphs[:index])]

    def paragraph_tokens(self, index: int) -> list[int]:
        """A paragraph's ids.

        Args:
            index: The paragraph's number.
        """
        paragraph = self.paragraphs[index]
        return self.tokens[paragraph.boundary + 1 : paragraph.end]

    def is_cut(self, index: int) -> bool:
        """Whether the token limit ended a paragraph.

        Args:
            index: The paragraph's number.
        """
        return self.finish == "length" and self.paragraphs[index].end == len(self.tokens)

    def show(self, scores: Sequence[float] | None = None, *, limit: float | None = None, label: str = "score") -> View:
        """The tokens, with the boundaries marked.

        Args:
            scores: A number for each token, to colour it by.
            limit: The score that gets the strongest colour. Fix it to compare views.
            label: What the legend calls the scores.
        """
        return token_view(
            self.pieces, scores, [paragraph.boundary for paragraph in self.paragraphs], limit=limit, label=label
        )

    def to_dict(self) -> dict[str, Any]:
        """The fields, as JSON holds them."""
        return vars(self) | {name: list(map(asdict, getattr(self, name))) for name in ("paragraphs", "turns")}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        """The inverse of `to_dict`.

        Args:
            fields: What `to_dict` gave.
        """
        paragraphs = [Paragraph(**paragraph) for paragraph in fields["paragraphs"]]
        turns = [ChatTurn(**turn) for turn in fields.get("turns", ())]
        return replace(cls(**fields), paragraphs=paragraphs, turns=turns)

    def _text_of(self, part: Part) -> str:
        chosen = [paragraph for paragraph in self.paragraphs if paragraph.part == part]
        return "".join(self.pieces[chosen[0].boundary + 1 : chosen[-1].end]).strip() if chosen else ""

    def __repr__(self) -> str:
        return f"Document({self.prompt!r}, {len(self.paragraphs)} paragraphs, {len(self.tokens)} tokens)"

    def _repr_html_(self) -> str:
        items = "".join(
            f"<li>{'<i>Reasoning:</i> ' * (paragraph.part == 'reasoning')}{html.escape(paragraph.text)}</li>"
            for paragraph in self.paragraphs
        )
        return (
            '<div class="tex2jax_ignore mathjax_ignore" style="white-space: pre-wrap">'
            f'<b>{html.escape(self.prompt)}</b><ol start="0">{items}</ol></div>'
        )


def begin(codec: Codec, prompt: Prompt, chat: bool | None, thinking: bool) -> Document:
    """The document of a prompt that has no reply yet. By default the chat template is used if there is one."""
    chat = (is_conversation(prompt) or bool(codec.tokenizer.chat_template)) if chat is None else chat
    if is_conversation(prompt) and not chat:
        raise ParascopeError("A conversation needs the chat template. Leave `chat` unset, or pass a plain text.")
    if not is_conversation(prompt) and (not isinstance(prompt, str) or (chat and not prompt.strip())):
        raise ParascopeError(f"The prompt {prompt!r:.60} is empty or not text. Pass the user's message.")
    if thinking and not (chat and re.search("(?i)think|channel", str(codec.tokenizer.chat_template))):
        raise ParascopeError(
            f"{codec.tokenizer.name_or_path} has no thinking mode here, which needs a chat template that has one. "
            "Leave thinking off."
        )
    if not chat:
        return of_tokens(codec, codec.encode(str(prompt)) or [codec.start], str(prompt))
    messages = as_messages(prompt)
    tokens = codec.encode_chat(messages, thinking=thinking)
    spans = codec.message_spans(messages, tokens, thinking)
    turns = [ChatTurn(m["role"], m["content"], *span) for m, span in zip(messages, spans, strict=True)]
    if turns[-1].role != "assistant":
        turns.append(ChatTurn("assistant", "", len(tokens), len(tokens)))
    asked = next((turn.text for turn in reversed(turns) if turn.role == "user"), turns[0].text)
    return Document(asked, "", tokens, codec.pieces(tokens), len(tokens), [], None, turns)


def of_tokens(codec: Codec, tokens: Sequence[int], text: str = "") -> Document:
    """The document that is all prompt."""
    return Document(text, "", list(tokens), codec.pieces(tokens), len(tokens), [])


def cut(document: Document, end: int) -> Document:
    """The document up to a token. It must be the prompt's last, a boundary, or the document's last."""
    if end == len(document.tokens):
        return document
    paragraphs = [paragraph for paragraph in document.paragraphs if paragraph.end <= end]
    text, turns = "".join(document.pieces[document.prompt_length : end]), document.turns[:-1]
    for last in document.turns[-1:]:
        turns.append(ChatTurn(last.role, "".join(document.pieces[last.start : end]), last.start, end))
    tokens, pieces = document.tokens[:end], document.pieces[:end]
    return Document(document.prompt, text, tokens, pieces, document.prompt_length, paragraphs, None, turns)


def with_reply(codec: Codec, rule: BoundaryRule, begun: Document, reply: list[int], finish: str | None) -> Document:
    """A document from `begin`, with the ids that follow its prompt."""
    ending = reply[-1:] if finish == "eos" else []
    pieces = codec.pieces(reply[: len(reply) - len(ending)], begun.tokens)
    text, turns = "".join(pieces), begun.turns[:-1]
    # The template or a prefilled reply can open the reasoning.
    opening = "".join(begun.pieces[turns[-1].end if turns else 0 :])
    paragraphs = find_paragraphs(pieces, rule, begun.prompt_length, opening)
    turns += [ChatTurn(t.role, t.text + text, t.start, t.end + len(pieces)) for t in begun.turns[-1:]]
    every_piece = begun.pieces + pieces + codec.pieces(ending)
    return Document(
        begun.prompt, text, begun.tokens + reply, every_piece, begun.prompt_length, paragraphs, finish, turns
    )


def find_paragraphs(pieces: Sequence[str], rule: BoundaryRule, offset: int, opening: str = "") -> list[Paragraph]:
    """The units in the tokens' text. `offset` is the index of the first piece, and `opening` the text before it."""
    text = "".join(pieces)
    ends = [0, *accumulate(map(len, pieces))]
    paragraphs, is_reasoning, seen = [], ends_in_reasoning(opening), 0
    for start, end in rule.spans(text):
        is_reasoning, seen = ends_in_reasoning("<think>" * is_reasoning + text[seen:start]), end
        # Empty pieces are the first bytes of the next character, so they count as its tokens.
        before = bisect_left(ends, ends[bisect_right(ends, start) - 1])
        part: Part = "reasoning" if is_reasoning else "answer"
        paragraphs.append(Paragraph(text[start:end], offset + before - 1, offset + bisect_left(ends, end), part))
    return paragraphs
