"""Guided Continuation, the strongest decoder that needs no training, and its control."""

from collections.abc import Sequence
from typing import Unpack

from ..hooks.activations import Activations
from ..hooks.hook_points import Layers
from ..hooks.interventions import Guidance, Hook
from ..oracle.injection import own_layer_hooks
from ..scope import Scope
from .base import Decoder, DecodingOptions, blank_prompt, write_paragraphs
from .keywords import Keywords

SLOT_BIAS = 1.0


class GuidedContinuation(Decoder):
    """Continuation after a line of the token's keywords, pushed away from what a typical token would give.

    Args:
        scope: The model that the activations came from.
        layers: The layers to transplant, by default all. The final state always is, and gives the keywords.
        keyword_count: The most keywords in the prompt.
        bias: What is added to later tokens' attention scores for the slot, which holds the activations.
        guidance: How far each token is pushed away from what follows a mean state and no keywords. 0 turns that
            off, which halves the work.
    """

    name = "guided"

    def __init__(
        self,
        scope: Scope,
        *,
        layers: Layers = None,
        keyword_count: int = 6,
        bias: float = SLOT_BIAS,
        guidance: float = 0.7,
    ) -> None:
        self.scope, self.bias, self.guidance = scope, bias, guidance
        self._keywords = Keywords(scope, keyword_count)
        self.sites = list(dict.fromkeys([*scope.sites(layers=layers), *self._keywords.sites]))

    def keywords(self, acts: Activations) -> list[list[str]]:
        """Each row's keywords, strongest first. This costs one token's pass a row, and writes nothing.

        Args:
            acts: One position a row, at any token, with the final residual state.
        """
        return self._keywords.words(acts)

    def guess(self, acts: Activations, **settings: Unpack[DecodingOptions]) -> list[list[str]]:
        words, kinds = self._keywords.read(acts)
        prompts = [keyword_prompt(self.scope, row) for row in words]
        hooks = slot_hooks(acts, self.sites, self.bias)
        return write_paragraphs(self.scope, prompts, hooks, guidance=self._contrast(kinds), **settings)

    def _contrast(self, kinds: list[int]) -> Guidance | None:
        if not self.guidance:
            return None
        means = dict(zip(self.scope.sites(), self._keywords.typical.means.unbind(dim=1), strict=True))
        hooks = own_layer_hooks({site: means[site][kinds, None] for site in self.sites}, [-1], self.bias)
        return Guidance([blank_prompt(self.scope)] * len(kinds), hooks, self.guidance)


class LogitsOnly(GuidedContinuation):
    """The control for a plan: Guided Continuation from the next-token distribution alone.

    It has the same keywords and guidance, but only the final state is transplanted, which no later token can see.

    Args:
        scope: The model that the activations came from.
        keyword_count: The most keywords in the prompt.
        guidance: As in `GuidedContinuation`.
    """

    name = "logits only"

    def __init__(self, scope: Scope, *, keyword_count: int = 6, guidance: float = 0.7) -> None:
        super().__init__(scope, keyword_count=keyword_count, bias=0.0, guidance=guidance)
        self.sites = self._keywords.sites


def keyword_prompt(scope: Scope, words: list[str]) -> list[int]:
    return blank_prompt(scope, opening=f"Keywords: {', '.join(words)}" if words else "")


def slot_hooks(acts: Activations, sites: Sequence[str], bias: float) -> list[Hook]:
    """Each row's states go into the last token of its prompt, at the sites that they were read from."""
    return own_layer_hooks({site: acts[site] for site in sites}, [-1], bias)
