"""Choosing tokens from logits, with random numbers that belong to a row and not to its batch."""

from dataclasses import dataclass
from typing import Self

import einops
import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..hooks.interventions import Guidance
from ..text.sampling import Sampling

BROKEN = -1
"""Drawn from logits that hold NaN or infinity."""
_BLOCK = 256
# Lower exponents give denormal numbers, which are slow, and no draw is fine enough to reach them.
_LOWEST_EXPONENT = -80.0

Draws = Int[Tensor, " draw"]


def uniforms(seed: int, row: int, sample: int, count: int) -> list[float]:
    """Numbers in (0, 1]."""
    return (1 - np.random.default_rng([seed, row, sample]).random(count)).tolist()


@dataclass(frozen=True)
class Sampler:
    """Nothing in it waits for the device, so it can be part of a CUDA graph."""

    temperature: float
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    log_probs: bool = False
    guidance: tuple[float, float] | None = None
    """Its scale and cutoff."""

    @classmethod
    def of(cls, settings: Sampling, guidance: Guidance | None) -> Self:
        filters = (settings.top_k, settings.top_p, settings.min_p)
        strength = (guidance.scale, guidance.cutoff) if guidance else None
        return cls(settings.temperature, *filters, settings.log_probs, strength)

    def __call__(
        self, logits: Float[Tensor, "batch vocab"], rows: Draws, contrasts: Draws, quantiles: Float[Tensor, " draw"]
    ) -> tuple[Draws, Float[Tensor, " draw"] | None]:
        """A token for each quantile from the batch row in `rows`, and its log-probability. Overwrites the logits."""
        log_probs = logits.float().log_softmax(dim=-1) if self.log_probs else None
        if self.guidance:
            guided = _guided(logits[rows].float(), logits[contrasts].float(), *self.guidance)
            tokens = self._draw(guided, torch.arange(len(rows), device=rows.device), quantiles)
        else:
            tokens = self._draw(logits, rows, quantiles)
        return tokens, None if log_probs is None else log_probs[rows, tokens]

    def _draw(self, logits: Float[Tensor, "batch vocab"], rows: Draws, quantiles: Float[Tensor, " draw"]) -> Draws:
        peak = logits.amax(dim=-1, keepdim=True).float()
        is_sound = peak.isfinite().squeeze(-1)[rows]
        if self.temperature == 0:
            return torch.where(is_sound, logits.argmax(dim=-1)[rows], BROKEN)
        weights = logits.float().sub_(peak).div_(self.temperature).clamp_(min=_LOWEST_EXPONENT).exp_()
        if self.top_k or self.top_p < 1 or self.min_p:
            weights.masked_fill_(weights < self._least_weight(weights), np.exp(_LOWEST_EXPONENT))
        if spare := -weights.shape[1] % _BLOCK:
            weights = torch.nn.functional.pad(weights, (0, spare))
        # Find the block, then the token in it: a running sum over a whole vocabulary is slow and loses precision.
        blocks = einops.rearrange(weights, "batch (block token) -> batch block token", token=_BLOCK)
        block, quantiles = _invert(blocks.sum(dim=-1)[rows], quantiles)
        token, _ = _invert(blocks[rows, block], quantiles)
        return torch.where(is_sound, block * _BLOCK + token, BROKEN)

    def _least_weight(self, weights: Float[Tensor, "batch vocab"]) -> Float[Tensor, "batch 1"]:
        """That a token may have, where the likeliest has 1: by top-k, then top-p among those, then min-p."""
        if not self.top_k and self.top_p == 1:
            return weights.new_full((len(weights), 1), self.min_p)
        best = weights.topk(min(self.top_k or weights.shape[1], weights.shape[1])).values
        ends = best.cumsum(dim=-1)
        last = torch.searchsorted(ends, self.top_p * ends[:, -1:]).clamp_(max=best.shape[1] - 1)
        return (best.gather(-1, last) if self.top_p < 1 else best[:, -1:]).clamp(min=self.min_p)


def _guided(logits: Float[Tensor, "draw vocab"], contrast: Tensor, scale: float, cutoff: float) -> Tensor:
    """Logits serve for log-probabilities, since a constant in a row changes nothing."""
    is_implausible = logits < logits.amax(dim=-1, keepdim=True) - cutoff
    return torch.lerp(logits, contrast, -scale).masked_fill_(is_implausible, -torch.inf)


def _invert(weights: Float[Tensor, "draw option"], quantiles: Float[Tensor, " draw"]) -> tuple[Draws, Tensor]:
    """The option that each quantile falls in, and the quantile within that option."""
    ends = weights.cumsum(dim=-1)
    mass = quantiles.unsqueeze(-1) * ends[:, -1:]
    chosen = torch.searchsorted(ends, mass).clamp_(max=ends.shape[1] - 1)
    within = 1 - (ends.gather(-1, chosen) - mass) / weights.gather(-1, chosen)
    return chosen.squeeze(-1), within.squeeze(-1).clamp(1e-7, 1)
