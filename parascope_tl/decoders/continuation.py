"""Continuation ParaScope: put a token's activations into a blank prompt, and let the model write on."""

from typing import Literal, Unpack

from ..errors import ParascopeError, require_positive
from ..hooks.activations import Activations
from ..hooks.hook_points import SUBLAYER_OUTPUTS, Layers, Sites
from ..hooks.interventions import Heads, Patch
from ..scope import Scope
from .base import BLANK, Decoder, DecodingOptions, blank_prompt, write_paragraphs

Mode = Literal["states", "sublayers"]


class Continuation(Decoder):
    """The paper's Continuation ParaScope: the model writes on from a blank prompt that holds the activations.

    Args:
        scope: The model that the activations came from.
        mode: Transplant the residual "states", or the outputs of the "sublayers", which are attention and MLP.
        sites: Hook points or patterns to transplant, in place of those of `mode`.
        heads: At sites with a head axis, such as "attn.hook_z", the heads to transplant. By default all.
        layers: The layers to transplant, by default all.
        blank: The text after the start of the document. Its last token is the slot, which gets the activations.
        slots: How many times that token stands there. Each gets the activations.
    """

    name = "continuation"

    def __init__(
        self,
        scope: Scope,
        *,
        mode: Mode = "states",
        sites: Sites = None,
        heads: Heads = None,
        layers: Layers = None,
        blank: str = BLANK,
        slots: int = 1,
    ) -> None:
        require_positive(slots=slots)
        if mode not in ("states", "sublayers"):
            raise ParascopeError(f"Unknown mode {mode!r}. Use 'states' or 'sublayers'.")
        if sites and mode != "states":
            raise ParascopeError(f"Both sites and the mode {mode!r} say what to transplant. Give only one.")
        self.scope, self.heads = scope, heads
        self.sites = scope.sites(sites or (None if mode == "states" else SUBLAYER_OUTPUTS), layers)
        prompt = blank_prompt(scope, blank)
        self.prompt = prompt + prompt[-1:] * (slots - 1)
        self._slots = list(range(len(self.prompt) - slots, len(self.prompt)))

    def patches(self, acts: Activations) -> list[Patch]:
        """The interventions that make the transplant, for a prompt a row that starts with `self.prompt`.

        Args:
            acts: One position a row, at all of the decoder's `sites`.
        """
        acts.model.require(self.scope.identity, "The capture")
        return [Patch(site, at=self._slots, value=acts[site], heads=self.heads) for site in self.sites]

    def guess(self, acts: Activations, **settings: Unpack[DecodingOptions]) -> list[list[str]]:
        return write_paragraphs(self.scope, [self.prompt] * len(acts), self.patches(acts), **settings)


class FirstTokenOnly(Continuation):
    """The paper's control: only the final state is transplanted, which fixes the next token's odds and nothing else.

    `LogitsOnly` gets far more out of the same state.

    Args:
        scope: The model that the activations came from.
        blank: The text after the start of the document.
    """

    name = "first token only"

    def __init__(self, scope: Scope, *, blank: str = BLANK) -> None:
        super().__init__(scope, layers=-1, blank=blank)
