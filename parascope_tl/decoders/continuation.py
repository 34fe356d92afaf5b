"""Continuation ParaScope: put a token's activations into a blank prompt, and let the model write on."""

from collections.abc import Sequence
from typing import Any, Literal

from ..errors import ParascopeError, require_positive
from ..hooks.activations import Activations
from ..hooks.hook_points import SUBLAYER_OUTPUTS, Layers
from ..hooks.interventions import Hook, Patch
from ..scope import Scope
from .base import BLANK, Decoder, blank_prompt, write_paragraphs

Mode = Literal["states", "sublayers"]


class Continuation(Decoder):
    """`mode` transplants residual states, or attention and MLP outputs, at `layers` (all by default).

    The blank prompt is the model's document start and `blank`. Its last token is repeated to make `slots`
    positions, and each gets the donor.
    """

    name = "continuation"

    def __init__(
        self, scope: Scope, *, mode: Mode = "states", layers: Layers = None, blank: str = BLANK, slots: int = 1
    ) -> None:
        require_positive(slots=slots)
        if mode not in ("states", "sublayers"):
            raise ParascopeError(f"Unknown mode {mode!r}. Use 'states' or 'sublayers'.")
        self.scope = scope
        self.sites = scope.sites(None if mode == "states" else SUBLAYER_OUTPUTS, layers)
        prompt = blank_prompt(scope, blank)
        self.prompt = prompt + prompt[-1:] * (slots - 1)
        self._slots = list(range(-slots, 0))

    def patches(self, acts: Activations) -> list[Patch]:
        """The interventions that make the transplant, for `self.prompt` once per row."""
        acts.model.require(self.scope.identity, "The capture")
        return [Patch(site, at=self._slots, value=acts[site]) for site in self.sites]

    def guess(self, acts: Activations, *, hooks: Sequence[Hook] = (), **settings: Any) -> list[list[str]]:
        return write_paragraphs(self.scope, [self.prompt] * len(acts), [*self.patches(acts), *hooks], **settings)


class FirstTokenOnly(Continuation):
    """Control: only the final state is transplanted, which fixes the next token's odds and nothing else."""

    name = "first token only"

    def __init__(self, scope: Scope, *, blank: str = BLANK) -> None:
        super().__init__(scope, layers=-1, blank=blank)
