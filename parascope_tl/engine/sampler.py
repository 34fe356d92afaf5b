"""Choosing tokens from logits, with random numbers that belong to a row and not to its batch."""

import einops
import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

BROKEN = -1
"""Drawn from logits that hold NaN or infinity."""
_BLOCK = 256
# Lower exponents give denormal numbers, which are slow, and no draw is fine enough to reach them.
_LOWEST_EXPONENT = -80.0


def uniforms(seed: int, row: int, sample: int, count: int) -> list[float]:
    """Numbers in (0, 1]."""
    return (1 - np.random.default_rng([seed, row, sample]).random(count)).tolist()


def draw(
    logits: Float[Tensor, "batch vocab"],
    owners: Int[Tensor, " draw"],
    quantiles: Float[Tensor, " draw"],
    temperature: float,
) -> Int[Tensor, " draw"]:
    """One token per quantile, by the inverse CDF of the batch row that `owners` names. Overwrites the logits.

    Nothing here waits for the device.
    """
    peak = logits.amax(dim=-1, keepdim=True).float()
    is_sound = peak.isfinite().squeeze(-1)[owners]
    if temperature == 0:
        return torch.where(is_sound, logits.argmax(dim=-1)[owners], BROKEN)
    weights = logits.float().sub_(peak).div_(temperature).clamp_(min=_LOWEST_EXPONENT).exp_()
    if spare := -weights.shape[1] % _BLOCK:
        weights = torch.nn.functional.pad(weights, (0, spare))
    # Find the block, then the token in it: a running sum over a whole vocabulary is slow and loses precision.
    blocks = einops.rearrange(weights, "batch (block token) -> batch block token", token=_BLOCK)
    block, quantiles = _invert(blocks.sum(dim=-1)[owners], quantiles)
    token, _ = _invert(blocks[owners, block], quantiles)
    return torch.where(is_sound, block * _BLOCK + token, BROKEN)


def _invert(
    weights: Float[Tensor, "draw option"], quantiles: Float[Tensor, " draw"]
) -> tuple[Int[Tensor, " draw"], Float[Tensor, " draw"]]:
    """The option that each quantile falls in, and the quantile within that option."""
    ends = weights.cumsum(dim=-1)
    mass = quantiles.unsqueeze(-1) * ends[:, -1:]
    chosen = torch.searchsorted(ends, mass).clamp_(max=ends.shape[1] - 1)
    own = weights.gather(-1, chosen)
    within = 1 - (ends.gather(-1, chosen) - mass) / own
    return chosen.squeeze(-1), within.squeeze(-1).clamp(1e-7, 1)
