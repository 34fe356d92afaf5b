"""Between text and token ids, exactly as the model's own tokenizer does it."""

import re
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

from jinja2 import TemplateError

from ..errors import ParascopeError

Message = dict[str, str]

_MARK = "\ue000"  # a private-use character, which stands for a message inside the template
_CONTEXT = 8


class Codec:
    def __init__(self, tokenizer: Any, document_start: int | None) -> None:
        self.tokenizer = tokenizer
        self._decoder = getattr(tokenizer, "backend_tokenizer", tokenizer)  # several times quicker per call
        starts = [tokenizer.bos_token_id, document_start, tokenizer.eos_token_id]
        self.start: int = next(token for token in starts if token is not None)

    def encode(self, text: str) -> list[int]:
        """The ids of a whole input, with one BOS if the model takes one."""
        bare = self.encode_part(text)
        if bare[:1] == [self.tokenizer.bos_token_id]:  # already templated
            return bare
        return self.tokenizer.encode(text, verbose=False)

    def encode_part(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def encode_after(self, context: Sequence[int], text: str, *, literal: bool = False) -> list[int]:
        """The ids of a text that follows `context`. Some tokenizers put a space before a text that stands alone.

        With `literal`, a text that spells a special token stays text.
        """
        cuts = [match.start() + 1 for match in self._special.finditer(text)] if literal else []
        tokens = list(context[-_CONTEXT:])
        for start, end in pairwise([0, *cuts, len(text)]):
            tokens += self._encode_after(tokens, text[start:end])
        return tokens[len(context[-_CONTEXT:]) :]

    def _encode_after(self, context: list[int], text: str) -> list[int]:
        if not (before := self._context_of(context)):
            return self.encode_part(text)
        # The context's ids are fixed, so where its end would merge with the text, a neutral mark stands in for it.
        for anchor in (self.decode(before), "", _MARK):
            known, whole = self.encode_part(anchor), self.encode_part(anchor + text)
            if whole[: len(known)] == known and (anchor or self.decode_after(before, whole) == text):
                return whole[len(known) :]
        return self.encode_part(text)

    def _context_of(self, tokens: Sequence[int]) -> list[int]:
        """As much as bears on the next token. After the start token alone, a text is at its start."""
        return [] if list(tokens[:2]) == [self.start] else list(tokens[-_CONTEXT:])

    def encode_chat(self, prompt: str | Sequence[Message], *, reply: bool = True, literal: bool = False) -> list[int]:
        """The ids of a conversation, or of one user turn; with `reply`, up to the assistant's first word.

        With `literal`, a message that spells a special token stays text.
        """
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        if not (literal and any(self._special.search(message["content"]) for message in messages)):
            return self.encode_part(self._render(messages, reply))
        frames = self._render([message | {"content": _MARK} for message in messages], reply).split(_MARK)
        tokens = self.encode_part(frames[0])
        for message, frame in zip(messages, frames[1:], strict=True):
            tokens += self.encode_after(tokens, message["content"], literal=True)
            tokens += self.encode_after(tokens, frame)
        return tokens

    def encode_literal(self, text: str) -> list[int]:
        """As `encode_part`, but no special token comes out, whatever the text spells."""
        return self.encode_after([], text, literal=True)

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
            return _MARK in self._render(
                [{"role": "system", "content": _MARK}, {"role": "user", "content": "Hi"}], True
            )
        except TemplateError:
            return False

    @cached_property
    def _special(self) -> re.Pattern[str]:
        names = [own.content for own in self.tokenizer.added_tokens_decoder.values() if own.special]
        return re.compile("|".join(map(re.escape, names)) or "(?!)")

    def _render(self, messages: Sequence[Message], reply: bool) -> str:
        if not self.tokenizer.chat_template:
            raise ParascopeError(
                f"{self.tokenizer.name_or_path} has no chat template. Use an instruction-tuned model, or continue "
                "the prompt as plain text with chat=False (--no-chat). Oracles for questions need a template."
            )
        options = {"tokenize": False, "add_generation_prompt": reply, "enable_thinking": False}
        return self.tokenizer.apply_chat_template(list(messages), **options)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._decoder.decode(list(tokens), skip_special_tokens=False)

    def decode_after(self, context: Sequence[int], tokens: Sequence[int]) -> str:
        """The text that the ids add to `context`. Some tokenizers drop the space that a text starts with."""
        before = self._context_of(context)
        return _added_text(self.decode(before), self.decode([*before, *tokens]))

    def pieces(self, tokens: Sequence[int], context: Sequence[int] = ()) -> list[str]:
        """Each token's share of the text. A character split over tokens belongs to the last of them."""
        stream = TextStream(self, context)
        pieces = [stream.push(token) for token in tokens]
        if pieces:
            pieces[-1] += stream.unfinished
        return pieces


def _added_text(before: str, after: str) -> str:
    """`before` may end in half a character, which `after` completes."""
    return after[len(before if after.startswith(before) else before.rstrip("\ufffd")) :]


class TextStream:
    """Decodes token by token, at a cost that does not grow with the text."""

    # Past this many tokens of replacement characters the bytes are invalid, not just incomplete.
    _LONGEST_WAIT = 16

    def __init__(self, codec: Codec, context: Sequence[int] = ()) -> None:
        self._codec = codec
        self._context = codec._context_of(context)  # a token decodes differently at the start of a text
        self._waiting: list[int] = []
        self.unfinished = ""

    def push(self, token: int) -> str:
        self._waiting.append(token)
        known = len(self._codec.decode(self._context))
        self.unfinished = self._codec.decode(self._context + self._waiting)[known:]
        if self.unfinished.endswith("\ufffd") and len(self._waiting) < self._LONGEST_WAIT:
            return ""
        piece, self.unfinished = self.unfinished, ""
        self._context, self._waiting = self._waiting, []
        return piece
