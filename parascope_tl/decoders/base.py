"""The interface that every decoder, baseline and control has, and the steps that they share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, TypeVar, Unpack

from ..errors import ParascopeError
from ..hooks.activations import Activations
from ..hooks.identity import require_sites
from ..hooks.interventions import Guidance, Hook
from ..scope import Scope
from ..text.sampling import Generation, SamplingOptions, shows_sampling

BLANK = "\n\n"
# Under one seed, a decoder would otherwise repeat the draws that wrote the document, and copy its first token.
_SEED_OFFSET = 2**32

Item = TypeVar("Item")


class DecodingOptions(SamplingOptions, total=False):
    """The keywords that `Decoder.guess` may get."""

    hooks: Sequence[Hook]


class Decoder(ABC):
    """Guesses the paragraph that follows each row. To add a decoder, subclass it, set `name` and write `guess`."""

    name: str
    """Its row in a results table."""
    sites: Sequence[str] = ()
    """The hook points that it reads."""
    sees_truth: bool = False
    """Whether it looks at the paragraph that it is meant to guess."""

    @shows_sampling()
    def decode(
        self, acts: Activations, *, hooks: Sequence[Hook] = (), **settings: Unpack[SamplingOptions]
    ) -> list[list[str]]:
        """Guess what follows each row.

        Args:
            acts: One position a row, at all of the decoder's `sites`.
            hooks: Further edits while the guess is written.
            **settings: The sampling settings. By default a guess stops at the end of its paragraph.

        Returns:
            For each row, a text for each sample.
        """
        self.require_readable(acts)
        options: DecodingOptions = {**settings, "hooks": hooks} if hooks else {**settings}
        guesses = self.guess(acts, **options)
        if len(guesses) != len(acts) or not all(map(_is_list_of_texts, guesses)):
            raise ParascopeError(
                f"{self.name}'s guess must give a list of texts for each of the {len(acts)} rows, also for one "
                f"sample. It gave {guesses!r:.80}."
            )
        return guesses

    @abstractmethod
    @shows_sampling()
    def guess(self, acts: Activations, **settings: Unpack[DecodingOptions]) -> list[list[str]]:
        """The method that a subclass writes. Callers use `decode`, which checks what goes in and what comes out.

        Args:
            acts: At least one row, with all of `sites`.
            **settings: Only those that the caller of `decode` gave.

        Returns:
            For each row, a text for each sample.
        """

    def require_readable(self, acts: Activations) -> None:
        """Refuse activations that have no rows, lack one of `sites`, or have several positions a row.

        Args:
            acts: What is about to be read.
        """
        if not len(acts):
            raise ParascopeError("There are no rows to decode. Pass activations with at least one.")
        require_sites(self.sites, acts.sites, self.name, "the capture")
        if self.sites and len(acts.rows[0].positions) != 1:
            raise ParascopeError(f"{self.name} reads one position per row. Capture with a single `at`.")

    def __repr__(self) -> str:
        return f"<{self.name}>"


def _is_list_of_texts(samples: Any) -> bool:
    return isinstance(samples, list | tuple) and bool(samples) and all(isinstance(text, str) for text in samples)


def blank_prompt(scope: Scope, blank: str = BLANK, opening: str = "") -> list[int]:
    """The start of a document, any `opening`, and then `blank`, whose last token is the slot."""
    tokens = [scope.codec.start]
    for text in filter(None, (opening, blank)):
        tokens += scope.codec.encode_after(tokens, text)
    return tokens


def sample_paragraphs(
    scope: Scope, prompts: Sequence[Sequence[int]], edits: Sequence[Hook] = (), **settings: Any
) -> list[Generation]:
    """Generate up to the end of a paragraph. The decoder's `edits` act before any `hooks` of its caller."""
    settings.setdefault("stop", scope.boundary)
    settings["hooks"] = [*edits, *settings.get("hooks", ())]
    settings["seed"] = settings.get("seed", 0) + _SEED_OFFSET
    return scope.generate(prompts, **settings)


@shows_sampling()
def write_paragraphs(
    scope: Scope,
    prompts: Sequence[Sequence[int]],
    edits: Sequence[Hook] = (),
    *,
    hooks: Sequence[Hook] = (),
    guidance: Guidance | None = None,
    **settings: Unpack[SamplingOptions],
) -> list[list[str]]:
    """The texts of each prompt's samples, for a decoder's `guess`. By default each is one paragraph, stripped.

    Args:
        scope: The model that writes.
        prompts: A list of ids for each row.
        edits: The decoder's hooks, which act before those of its caller.
        hooks: The caller's hooks.
        guidance: As in `Scope.generate`.
        **settings: The sampling settings that `guess` was given.
    """
    samples = sample_paragraphs(scope, prompts, edits, hooks=hooks, guidance=guidance, **settings)
    return per_row([sample.text for sample in samples], len(prompts))


def per_row(items: Sequence[Item], rows: int) -> list[list[Item]]:
    samples = len(items) // rows
    return [list(items[start : start + samples]) for start in range(0, len(items), samples)]
