"""The maps that a probe can be."""

import einops
import torch
from jaxtyping import Float
from torch import Tensor, nn


class LinearMap(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight: Float[Tensor, "input output"] = nn.Parameter(torch.zeros(inputs, outputs))
        self.bias: Float[Tensor, " output"] = nn.Parameter(torch.zeros(outputs))

    def forward(self, rows: Float[Tensor, "row input"]) -> Float[Tensor, "row output"]:
        return einops.einsum(rows, self.weight, "row input, input output -> row output") + self.bias

    @torch.no_grad()
    def randomise(self, generator: torch.Generator) -> None:
        """As torch.nn.Linear starts, which the paper's recipe uses."""
        bound = len(self.weight) ** -0.5
        for parameter in self.parameters():
            parameter.copy_(torch.empty(parameter.shape).uniform_(-bound, bound, generator=generator))


def make_network(inputs: int, outputs: int, hidden: int | None) -> nn.Sequential:
    """A linear map or, with `hidden`, an MLP with one layer of that many units."""
    if hidden is None:
        return nn.Sequential(LinearMap(inputs, outputs))
    return nn.Sequential(LinearMap(inputs, hidden), nn.GELU(), LinearMap(hidden, outputs))
