"""The paper's way to fit a probe."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from tqdm.auto import trange

from .examples import Normalised
from .networks import LinearMap


@dataclass(frozen=True)
class Recipe:
    epochs: int = 10
    batch_size: int = 1024
    rate: float = 2e-5
    decay: float = 0.8
    """What the rate is multiplied by after each epoch."""
    weight_decay: float = 1e-7


def fit_adam(network: nn.Module, train: Normalised, recipe: Recipe, seed: int = 0) -> None:
    generator = torch.Generator().manual_seed(seed)
    for layer in network.modules():
        if isinstance(layer, LinearMap):
            layer.randomise(generator)
    optimiser = torch.optim.Adam(network.parameters(), recipe.rate, weight_decay=recipe.weight_decay, fused=True)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimiser, recipe.decay)
    for _ in trange(recipe.epochs, desc="Adam", unit="epoch", delay=1, leave=False):
        for inputs, targets in _shuffled_batches(train, recipe.batch_size, generator):
            with torch.enable_grad():
                nn.functional.mse_loss(network(inputs), targets).backward()
            optimiser.step()
            optimiser.zero_grad()
        schedule.step()


def _shuffled_batches(train: Normalised, size: int, generator: torch.Generator) -> Iterator[list[Tensor]]:
    """Shuffle the chunks, and each chunk together with what the last one left over."""
    rest: list[Tensor] = []
    for index in torch.randperm(len(train), generator=generator).tolist():
        pool = [torch.cat([*rest[side : side + 1], part]) for side, part in enumerate(train[index])]
        *full, last = torch.randperm(len(pool[0]), generator=generator).split(size)
        yield from ([part[rows] for part in pool] for rows in full)
        rest = [part[last] for part in pool]
    yield rest
