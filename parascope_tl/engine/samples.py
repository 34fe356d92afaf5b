"""What to sample, a sample in progress, and the finished one."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from ..errors import ParascopeError, require_positive
from ..text.boundaries import BoundaryRule, as_rule
from ..text.codec import Codec, TextStream
from .draws import BROKEN, uniforms

MOST_SAMPLES = 10_000_000
"""In one call, over all its prompts."""


@dataclass(frozen=True)
class Sampling:
    samples: int = 1
    """How many continuations each prompt gets."""
    temperature: float = 0.3
    """0 takes the likeliest token. There is no top-k or top-p."""
    max_tokens: int = 128
    seed: int = 0
    stop: BoundaryRule | None = None
    """Stop when the first unit of this rule is complete."""
    ignore_eos: bool = False
    batch_size: int | None = None
    """The most samples in one batch. By default, as many as memory allows."""
    first_row: int = 0
    """The number of the first prompt, so that a job cut into calls draws what one call would."""
    progress: bool = True

    @classmethod
    def of(cls, stop: str | BoundaryRule | None = None, **settings: Any) -> Self:
        """From a caller's keywords."""
        known = [field.name for field in fields(cls)]
        if unknown := settings.keys() - set(known):
            raise ParascopeError(f"There is no setting called {min(unknown)!r}. Use {', '.join(known)}.")
        return cls(stop=as_rule(stop) if stop else None, **settings)

    def __post_init__(self) -> None:
        require_positive(samples=self.samples, max_tokens=self.max_tokens, batch_size=self.batch_size)
        if not self.temperature >= 0 or self.seed < 0:
            raise ParascopeError(f"temperature and seed must be 0 or more, not {self.temperature} and {self.seed}.")
        self.require_room_for(1)

    def require_room_for(self, prompts: int) -> None:
        if prompts * self.samples > MOST_SAMPLES:
            raise ParascopeError(
                f"One call makes at most {MOST_SAMPLES:,} samples, not {prompts * self.samples:,}. Split the job."
            )


@dataclass(frozen=True)
class Generation:
    tokens: list[int]
    """The new ids as they were drawn, including the one that ended the sample."""
    text: str
    """Their text, without the EOS. Under a boundary rule, the first unit only."""
    finish: str
    """'eos', 'length', or the name of the boundary rule."""

    @property
    def text_tokens(self) -> list[int]:
        """The ids without the EOS."""
        return self.tokens[:-1] if self.finish == "eos" else self.tokens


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
        self._stream = TextStream(codec) if followed or settings.stop else None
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
        text = self._codec.decode(generation.text_tokens)
        return replace(generation, text=stop.first_unit(text) if stop else text)
