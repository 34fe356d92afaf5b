"""Z-scoring, with statistics gathered in one pass."""

import einops
import torch
from jaxtyping import Float
from torch import Tensor, nn

Rows = Float[Tensor, "row width"]


class Normaliser(nn.Module):
    """Welford's running mean and variance, merged a batch at a time in float64."""

    mean: Float[Tensor, " width"]
    std: Float[Tensor, " width"]

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("std", torch.ones(width))
        self.count = 0
        self._mean = self._squares = torch.zeros(width, dtype=torch.float64)

    def update(self, rows: Rows) -> None:
        batch = rows.cpu().double()
        own_mean = einops.reduce(batch, "row width -> width", "mean")
        own_squares = einops.reduce((batch - own_mean).square_(), "row width -> width", "sum")
        shift, total = own_mean - self._mean, self.count + len(batch)
        self._squares = self._squares + own_squares + shift.square() * self.count * len(batch) / total
        self._mean, self.count = self._mean + shift * len(batch) / total, total
        std = (self._squares / total).sqrt()
        self.mean.copy_(self._mean)
        # What varies by no more than rounding is constant, and must not be blown up.
        self.std.copy_(torch.where(std > 1e-6 * self._mean.abs(), std, 1.0))

    def forward(self, rows: Rows) -> Rows:
        return (rows.to(self.mean) - self.mean) / self.std

    def invert(self, rows: Rows) -> Rows:
        return rows * self.std + self.mean
