"""The interface that every decoder, baseline and control has."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, TypeVar

from ..errors import ParascopeError
from ..hooks.activations import Activations
from ..hooks.identity import require_sites
from ..hooks.interventions import Hook
from ..scope import Scope
from ..text.sampling import Generation

BLANK = "\n\n"
# Under one seed, a decoder would otherwise repeat the draws that wrote the document, and copy its first token.
_OWN_DRAWS = 2**32

Item = TypeVar("Item")


class Decoder(ABC):
    """Guesses the paragraph that follows each row. Subclass it and write `guess` to add your own."""

    name: str
    sites: Sequence[str] = ()
    """The hook points that it reads."""
    sees_truth: bool = False
    """Whether it looks at the paragraph that it is meant to guess."""

    def decode(self, acts: Activations, **settings: Any) -> list[list[str]]:
        """Each row's samples. `settings` are `samples`, `temperature`, `max_tokens`, `seed` and so on."""
        if not len(acts):
            raise ParascopeError("There are no rows to decode. Pass activations with at least one.")
        require_sites(self.sites, acts.sites, self.name, "the capture")
        if self.sites and len(acts.rows[0].positions) != 1:
            raise ParascopeError(f"{self.name} reads one position per row. Capture with a single `at`.")
        guesses = self.guess(acts, **settings)
        if len(guesses) != len(acts) or not all(map(_is_list_of_texts, guesses)):
            raise ParascopeError(
                f"{self.name}'s guess must give a list of texts for each of the {len(acts)} rows, also for one "
                f"sample. It gave {guesses!r:.80}."
            )
        return guesses

    @abstractmethod
    def guess(self, acts: Activations, **settings: Any) -> list[list[str]]: ...

    def __repr__(self) -> str:
        return f"<{self.name}>"


def _is_list_of_texts(samples: Any) -> bool:
    return isinstance(samples, list | tuple) and bool(samples) and all(isinstance(text, str) for text in samples)


def blank_prompt(scope: Scope, blank: str = BLANK) -> list[int]:
    return [scope.codec.start, *scope.codec.encode_part(blank)]


def slot_prompt(scope: Scope, slots: int) -> list[int]:
    """Positions 1 to `slots` are for injected vectors."""
    return [scope.codec.start, *scope.codec.encode_part(" ?")[-1:] * slots, *scope.codec.encode_part("\n")]


def sample_paragraphs(
    scope: Scope, prompts: Sequence[Sequence[int]], hooks: Sequence[Hook] = (), seed: int = 0, **settings: Any
) -> list[Generation]:
    """Generate up to the end of a paragraph."""
    settings.setdefault("stop", scope.boundary)
    return scope.generate(prompts, hooks=hooks, seed=seed + _OWN_DRAWS, **settings)


def write_paragraphs(
    scope: Scope, prompts: Sequence[Sequence[int]], hooks: Sequence[Hook] = (), **settings: Any
) -> list[list[str]]:
    """The texts of each prompt's samples."""
    return per_row([own.text for own in sample_paragraphs(scope, prompts, hooks, **settings)], len(prompts))


def per_row(items: Sequence[Item], rows: int) -> list[list[Item]]:
    samples = len(items) // rows
    return [list(items[start : start + samples]) for start in range(0, len(items), samples)]
