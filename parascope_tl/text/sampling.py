"""The settings that every function which generates takes, and what it gives back."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, Self, TypedDict, TypeVar

from ..errors import ParascopeError, require_positive
from .boundaries import BoundaryRule, as_rule

MOST_SAMPLES = 10_000_000
"""In one call, over all its prompts."""

Function = TypeVar("Function", bound=Callable[..., Any])


class SamplingOptions(TypedDict, total=False):
    """The fields of `Sampling` as keywords, for `**settings: Unpack[SamplingOptions]`."""

    samples: int
    temperature: float
    top_k: int | None
    top_p: float
    min_p: float
    max_tokens: int
    seed: int
    stop: str | BoundaryRule | None
    ignore_eos: bool
    log_probs: bool
    batch_size: int | None
    first_row: int
    progress: bool


@dataclass(frozen=True)
class Sampling:
    """How to generate. `generate`, `write`, the decoders and the oracles take these fields as keywords.

    Args:
        samples: How many continuations each prompt gets.
        temperature: 0 takes the likeliest token.
        top_k: Draw only from this many likeliest tokens.
        top_p: Draw only from the fewest likeliest tokens that have this much of the probability.
        min_p: Draw only from tokens with at least this share of the likeliest one's probability.
        max_tokens: The most new tokens. A prompt with this many more must fit the model's context.
        seed: A sample's draws depend only on the seed, its row and its number.
        stop: Stop at the end of the first "paragraph", "sentence" or unit of another rule.
        ignore_eos: Go on past the tokens that end a text.
        log_probs: Have `generate` give each drawn token's log-probability.
        batch_size: The most samples in one batch. By default, as many as memory allows.
        first_row: The number of the first prompt, so that a job cut into calls draws what one call would.
        progress: Show a bar.
    """

    samples: int = 1
    temperature: float = 0.3
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    max_tokens: int = 128
    seed: int = 0
    stop: BoundaryRule | None = None
    ignore_eos: bool = False
    log_probs: bool = False
    batch_size: int | None = None
    first_row: int = 0
    progress: bool = True

    @classmethod
    def of(cls, stop: str | BoundaryRule | None = None, **settings: Any) -> Self:
        known = [setting.name for setting in fields(cls)]
        if unknown := settings.keys() - set(known):
            raise ParascopeError(f"There is no setting called {min(unknown)!r}. Use {', '.join(known)}.")
        return cls(stop=as_rule(stop) if stop else None, **settings)

    def __post_init__(self) -> None:
        require_positive(samples=self.samples, max_tokens=self.max_tokens, batch_size=self.batch_size, top_k=self.top_k)
        if not (0 < self.top_p <= 1 and 0 <= self.min_p <= 1):
            raise ParascopeError(f"top_p and min_p are shares up to 1, not {self.top_p} and {self.min_p}.")
        if not self.temperature >= 0 or self.seed < 0:
            raise ParascopeError(f"temperature and seed must be 0 or more, not {self.temperature} and {self.seed}.")
        self.require_within_limit(1)

    def require_within_limit(self, prompts: int) -> None:
        if prompts * self.samples > MOST_SAMPLES:
            raise ParascopeError(
                f"One call makes at most {MOST_SAMPLES:,} samples, not {prompts * self.samples:,}. Split the job."
            )


def shows_sampling(**defaults: Any) -> Callable[[Function], Function]:
    """Have `help()` and Jupyter list a function's `**settings` by name. `defaults` are those that it changes."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        named = [one for one in signature.parameters.values() if one.kind is not one.VAR_KEYWORD]
        settings = [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=defaults.get(name, getattr(Sampling, name)),
                annotation=kind,
            )
            for name, kind in SamplingOptions.__annotations__.items()
            if name not in signature.parameters
        ]
        function.__signature__ = signature.replace(parameters=named + settings)  # type: ignore[attr-defined]
        return function

    return decorate


@dataclass(frozen=True)
class Generation:
    """One sample.

    Args:
        tokens: The new ids as they were drawn, including the one that ended the sample.
        text: Their text, without the EOS. Under a boundary rule, the first unit only.
        finish: "eos", "length", or the name of the boundary rule.
        log_probs: If asked for, each token's under the model with its hooks, before temperature, filters or guidance.
    """

    tokens: list[int]
    text: str
    finish: str
    log_probs: list[float] | None = field(default=None, compare=False)

    @property
    def text_tokens(self) -> list[int]:
        """The ids without the EOS."""
        return self.tokens[:-1] if self.finish == "eos" else self.tokens
