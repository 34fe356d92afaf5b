"""Between text and token ids, exactly as the model's own tokenizer does it."""

from collections.abc import Sequence
from typing import Any

from ..errors import ParascopeError

Message = dict[str, str]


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

    def encode_chat(self, prompt: str | Sequence[Message], *, reply: bool = True) -> list[int]:
        """The ids of a conversation, or of one user turn; with `reply`, up to the assistant's first word."""
        if not self.tokenizer.chat_template:
            raise ParascopeError(
                f"{self.tokenizer.name_or_path} has no chat template. Use an instruction-tuned model, or pass "
                "chat=False to continue the prompt as plain text."
            )
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        return self.encode_part(
            self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=reply, enable_thinking=False
            )
        )

    def decode(self, tokens: Sequence[int]) -> str:
        return self._decoder.decode(list(tokens), skip_special_tokens=False)

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """Each token's share of the text. A character split over tokens belongs to the last of them."""
        stream = TextStream(self)
        pieces = [stream.push(token) for token in tokens]
        if pieces:
            pieces[-1] += stream.unfinished
        return pieces


class TextStream:
    """Decodes token by token, at a cost that does not grow with the text."""

    # Past this many tokens of replacement characters the bytes are invalid, not just incomplete.
    _LONGEST_WAIT = 16

    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._context: list[int] = []  # a token decodes differently at the start of a text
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
