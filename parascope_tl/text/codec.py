"""Between text and token ids, exactly as the model's own tokenizer and chat template do it."""

import datetime
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

from jinja2 import TemplateError

from ..defaults import DATE
from ..errors import ParascopeError

Message = Mapping[str, Any]
Prompt = str | Sequence[Message]
"""One user turn, or a conversation: messages with a `role` and a `content`."""

_MARK = "\ue000"  # a private-use character, which stands for a message inside the template
_CONTEXT_TOKENS = 8
_CHUNK_CHARACTERS = 100_000


def is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def as_messages(prompt: Prompt) -> list[Message]:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    for number, message in enumerate(prompt):
        if not (isinstance(message, Mapping) and all(isinstance(message.get(key), str) for key in ("role", "content"))):
            raise ParascopeError(
                f"Message {number} is {message!r:.60}. Give each message a text for `role` and for `content`."
            )
    return [{**message, "role": message["role"].strip().casefold()} for message in prompt]


class Codec:
    """A tokenizer, with the date that its template prints and the most tokens that the model reads."""

    def __init__(
        self, tokenizer: Any, document_start: int | None, date: str = DATE, context_length: int | None = None
    ) -> None:
        self.tokenizer, self._context_length = tokenizer, context_length
        self._decoder = getattr(tokenizer, "backend_tokenizer", tokenizer)  # several times quicker per call
        starts = [tokenizer.bos_token_id, document_start, tokenizer.eos_token_id]
        self.start: int = next(token for token in starts if token is not None)
        try:
            self.date = datetime.date.fromisoformat(str(date))
        except ValueError:
            raise ParascopeError(f"The date {date!r} is not one. Write it as in {DATE}.") from None

    def encode(self, text: str) -> list[int]:
        """The ids of a whole input, with one BOS if the model takes one."""
        bare = self.encode_part(text)
        if bare[:1] == [self.tokenizer.bos_token_id]:  # already templated
            return bare
        return self.tokenizer.encode(text, verbose=False)

    def encode_part(self, text: str) -> list[int]:
        """The ids of a text that stands alone, with no BOS."""
        if len(text) > _CHUNK_CHARACTERS:
            self._refuse_if_far_too_long(text)
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def encode_literal(self, text: str) -> list[int]:
        """As `encode_part`, but no special token comes out, whatever the text spells."""
        return self.encode_after([], text, literal=True)

    def encode_after(self, context: Sequence[int], text: str, *, literal: bool = False) -> list[int]:
        """The ids of a text that follows `context`. Some tokenizers put a space before a text that stands alone.

        With `literal`, a text that spells a special token stays text.
        """
        cuts = [match.start() + 1 for match in self._special.finditer(text)] if literal else []
        before, tokens = self.recent(context), list[int]()
        for start, end in pairwise([0, *cuts, len(text)]):
            # After a cut, the true context would spell the special token again.
            anchors = (self.decode(before), "", _MARK) if not tokens else ("", _MARK)
            tokens += self._encode_after(self.recent(before + tokens), text[start:end], anchors)
        return tokens

    def encode_chat(
        self, prompt: Prompt, *, reply: bool = True, literal: bool = False, thinking: bool = False
    ) -> list[int]:
        """The ids of a conversation; with `reply`, up to where the assistant goes on.

        A last message that is the assistant's is then the start of its reply. With `literal`, a message that spells
        a special token stays text.
        """
        messages = as_messages(prompt)
        if reply and messages[-1]["role"] == "assistant":
            tokens = self.encode_chat(messages[:-1], literal=literal, thinking=thinking)
            return tokens + self.encode_after(tokens, messages[-1]["content"], literal=literal)
        if not (literal and any(self._special.search(message["content"]) for message in messages)):
            return self.encode_part(self._render(messages, reply, thinking))
        frames = self._render([{**message, "content": _MARK} for message in messages], reply, thinking).split(_MARK)
        tokens = self.encode_part(frames[0])
        for message, frame in zip(messages, frames[1:], strict=True):
            tokens += self.encode_after(tokens, message["content"], literal=True)
            tokens += self.encode_after(tokens, frame)
        return tokens

    def message_spans(self, messages: Sequence[Message], tokens: list[int], thinking: bool) -> list[tuple[int, int]]:
        """Where each message's content lies in the conversation's `tokens`: what changes when it is replaced."""
        spans = []
        for index, message in enumerate(messages):
            replaced = [*messages[:index], {**message, "content": _MARK}, *messages[index + 1 :]]
            other = self.encode_chat(replaced, thinking=thinking)
            if other == tokens and message["content"] != _MARK:
                raise ParascopeError(
                    f"The chat template of {self.tokenizer.name_or_path} leaves out message {index}, which has the "
                    f"role {message['role']!r}. Use the roles user and assistant, and put its text in one of those."
                )
            start = _common_start(tokens, other)
            spans.append((start, len(tokens) - _common_start(tokens[start:][::-1], other[start:][::-1])))
        return spans

    def turn_ending(self, role: str) -> list[int]:
        """The ids that the template puts after the last message, if that is the user's or the assistant's."""
        before = [{"role": "user", "content": "Hello"}] * (role == "assistant")
        ending = self._render([*before, {"role": role, "content": _MARK}], False).rpartition(_MARK)[2]
        return self.encode_after(self.encode_part("Hello"), ending)

    @cached_property
    def user_ending(self) -> list[int]:
        return self.turn_ending("user")

    @cached_property
    def takes_system_prompt(self) -> bool:
        try:
            return _MARK in self._render([{"role": "system", "content": _MARK}, *as_messages("Hi")], True)
        except ParascopeError:
            return False

    def decode(self, tokens: Sequence[int]) -> str:
        return self._decoder.decode(list(tokens), skip_special_tokens=False)

    def decode_after(self, context: Sequence[int], tokens: Sequence[int]) -> str:
        """The text that the ids add to `context`. Some tokenizers drop the space that a text starts with."""
        return self.added_text(self.recent(context), list(tokens))

    def added_text(self, context: list[int], tokens: list[int]) -> str:
        known, whole = self.decode(context), self.decode(context + tokens)
        # New bytes can complete the context's last character, or spoil a run of byte tokens that it ends in.
        return whole[len(known) :] if whole.startswith(known) else self.decode(tokens)

    def pieces(self, tokens: Sequence[int], context: Sequence[int] = ()) -> list[str]:
        """Each token's share of the text. A character split over tokens belongs to the last of them."""
        stream = TextStream(self, context)
        pieces = [stream.push(token) for token in tokens]
        if pieces:
            pieces[-1] += stream.unfinished
        return pieces

    def recent(self, tokens: Sequence[int]) -> list[int]:
        """As many of the last tokens as bear on the next. After the start token alone, a text is at its start."""
        recent = [] if list(tokens[:2]) == [self.start] else list(tokens[-_CONTEXT_TOKENS:])
        while self.decode(recent).startswith("\ufffd") and len(recent) > 1:  # the cut fell inside a character
            recent.pop(0)
        return recent

    def _encode_after(self, context: list[int], text: str, anchors: Sequence[str]) -> list[int]:
        """The context's ids are fixed, so where its end would merge with the text, another anchor stands in."""
        for anchor in anchors if context else ():
            known, whole = self.encode_part(anchor), self.encode_part(anchor + text)
            if whole[: len(known)] == known and (anchor or self.decode_after(context, whole) == text):
                return whole[len(known) :]
        return self.encode_part(text)

    def _refuse_if_far_too_long(self, text: str) -> None:
        """Count chunk by chunk, because tokenising takes some hundred bytes of memory a character."""
        count = 0
        for start in range(0, len(text), _CHUNK_CHARACTERS) if self._context_length else ():
            count += len(self.encode_part(text[start : start + _CHUNK_CHARACTERS]))
            if self._context_length and count > 2 * self._context_length:
                raise ParascopeError(
                    f"A text of {len(text):,} characters has over {2 * self._context_length:,} tokens, but the "
                    f"model's context holds {self._context_length}. Shorten it."
                )

    @cached_property
    def _special(self) -> re.Pattern[str]:
        names = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        return re.compile("|".join(map(re.escape, names)) or "(?!)")

    def _render(self, messages: Sequence[Message], reply: bool, thinking: bool = False) -> str:
        name = self.tokenizer.name_or_path
        if not self.tokenizer.chat_template:
            raise ParascopeError(
                f"{name} has no chat template. Use an instruction-tuned model, or give a plain text and leave "
                "`chat` unset."
            )
        if not messages:
            raise ParascopeError("The conversation has nothing to answer. Start it with a message of the user's.")
        try:
            return self.tokenizer.apply_chat_template(
                list(messages),
                tokenize=False,
                add_generation_prompt=reply,
                enable_thinking=thinking,
                chat_template=self._dated_template(),
            )
        except TemplateError as error:
            roles = ", ".join(message["role"] for message in messages)
            raise ParascopeError(
                f"The chat template of {name} refuses the roles {roles} ({error}). Let user and assistant take "
                "turns, and put a system prompt at the start of the first user message."
            ) from None

    def _dated_template(self) -> str:
        """transformers passes a template only plain data, so the calls that would print today's date are replaced."""
        call = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
        return re.sub(call, lambda found: repr(self.date.strftime(found[2])), self.tokenizer.get_chat_template())


def _common_start(left: Sequence[int], right: Sequence[int]) -> int:
    pairs = enumerate(zip(left, right, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(left), len(right)))


class TextStream:
    """Decodes token by token after a context, at a cost that does not grow with the text."""

    # Past this many tokens of replacement characters the bytes are invalid, not just incomplete.
    _LONGEST_WAIT = 16

    def __init__(self, codec: Codec, context: Sequence[int] = ()) -> None:
        self._codec, self._context = codec, codec.recent(context)
        self._waiting: list[int] = []
        self.unfinished = ""

    def push(self, token: int) -> str:
        self._waiting.append(token)
        self.unfinished = self._codec.added_text(self._context, self._waiting)
        if self.unfinished.endswith("\ufffd") and len(self._waiting) < self._LONGEST_WAIT:
            return ""
        piece, self.unfinished = self.unfinished, ""
        self._context, self._waiting = self._waiting, []
        return piece
