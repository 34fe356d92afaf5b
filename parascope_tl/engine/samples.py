"""A sample in progress."""

from collections.abc import Sequence
from dataclasses import replace

from ..errors import ParascopeError
from ..text.codec import Codec, TextStream
from ..text.sampling import Generation, Sampling
from .sampler import BROKEN, uniforms


class Sample:
    """A generation in progress. Its `text` grows only if it is `followed` or has a rule to stop by."""

    def __init__(
        self,
        row: int,
        index: int,
        prompt: Sequence[int],
        codec: Codec,
        eos: frozenset[int],
        settings: Sampling,
        followed: bool,
    ) -> None:
        self.row, self.index, self.prompt = row, index, prompt
        self.tokens: list[int] = []
        self.text = ""
        self.finish: str | None = None
        self._codec, self._eos, self._settings = codec, eos, settings
        self._stream = TextStream(codec, prompt) if followed or settings.stop else None
        self._quantiles: list[float] = []

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens)

    def next_quantiles(self, count: int) -> list[float]:
        """The random numbers of the next tokens. Those past the end are never used."""
        settings = self._settings
        if settings.temperature and not self._quantiles:
            self._quantiles = uniforms(settings.seed, settings.first_row + self.row, self.index, settings.max_tokens)
        return (self._quantiles[len(self.tokens) : len(self.tokens) + count] + [1.0] * count)[:count]

    def push(self, token: int) -> None:
        if token == BROKEN:
            raise ParascopeError(
                "The model's logits hold NaN or infinity. Check the hooks and their values; if the model is in "
                "float16, load it in bfloat16 or float32."
            )
        settings = self._settings
        self.tokens.append(token)
        if token in self._eos and not settings.ignore_eos:
            self.finish = "eos"
        else:
            self.text += self._stream.push(token) if self._stream else ""
            if settings.stop and settings.stop.is_complete(self.text):
                self.finish = settings.stop.name
            elif len(self.tokens) == settings.max_tokens:
                self.finish = "length"
        if self.finish:
            self._quantiles = []

    def result(self) -> Generation:
        assert self.finish is not None
        generation, stop = Generation(self.tokens, "", self.finish), self._settings.stop
        text = self._codec.decode_after(self.prompt, generation.text_tokens)
        return replace(generation, text=stop.first_unit(text) if stop else text)
