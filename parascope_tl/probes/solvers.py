"""Ridge regression and the paper's Adam recipe, both of which only ever pass over chunks of rows.

Ridge uses conjugate gradients with a Nyström preconditioner, so it needs a few arrays the size of the weights, and
neither an inputs-by-inputs nor a rows-by-rows matrix.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import einops
import torch
from jaxtyping import Float
from torch import Tensor, nn
from tqdm.auto import tqdm, trange

from .. import processes
from ..hardware import free_bytes
from .probe import LinearMap, Probe

Weights = Float[Tensor, "input output"]
Batches = Iterable[tuple[Float[Tensor, "row input"], Float[Tensor, "row output"]]]

PENALTIES = tuple(10 ** (power / 2) for power in range(4, -13, -1))
"""Per row, on z-scored inputs: from 100 down to a millionth."""

_RANK = 512
_SEARCH_TOLERANCE, _FINAL_TOLERANCE = 1e-3, 3e-5
_MOST_ITERATIONS = 300


Chunk = tuple[Float[Tensor, "row input"], Float[Tensor, "row output"]]
Chunks = Sequence[Callable[[], Chunk]]


class NormalisedChunks:
    """Chunks as the probe's network sees them. As many as fit stay in memory."""

    def __init__(self, chunks: Chunks, probe: Probe) -> None:
        self._chunks, self._probe = chunks, probe
        self._kept: dict[int, Chunk] = {}
        self._bytes_left = free_bytes(probe.inputs.mean.device) // 4

    def __len__(self) -> int:
        return len(self._chunks)

    def __getitem__(self, index: int) -> Chunk:
        if index in self._kept:
            return self._kept[index]
        inputs, targets = self._chunks[index]()
        chunk = self._probe.inputs(inputs), self._probe.targets(targets)
        self._bytes_left -= chunk[0].nbytes + chunk[1].nbytes
        if self._bytes_left >= 0:
            self._kept[index] = chunk
        return chunk

    def __iter__(self) -> Iterator[Chunk]:
        return (self[index] for index in range(len(self)))


def fit_ridge(
    train: Batches, held_out_error: Callable[[Weights], float], penalties: Sequence[float] = PENALTIES, seed: int = 0
) -> tuple[Weights, float]:
    """The weights that minimise mean |xW - y|² + penalty |W|², and the penalty with the least held-out error.

    `train` must be centred, and is iterated many times. Among several processes, it is this one's share.
    """
    with tqdm(desc="ridge", unit="pass", delay=1, leave=False) as bar:
        problem = _RidgeProblem(train, seed, bar.update)
        weights, best = torch.zeros_like(problem.target), None
        for penalty in sorted(penalties, reverse=True):
            weights = problem.solve(penalty, weights, _SEARCH_TOLERANCE)
            error = held_out_error(weights)
            if best and error > best[0]:  # past the minimum, and smaller penalties only get slower
                break
            best = (error, penalty, weights)
        assert best is not None
        _, penalty, weights = best
        return problem.solve(penalty, weights, _FINAL_TOLERANCE), penalty


class _RidgeProblem:
    def __init__(self, train: Batches, seed: int, on_pass: Callable[[], object]) -> None:
        self._train, self._on_pass = train, on_pass
        self.target = self._mean_product(lambda inputs, targets: targets)
        self._basis, self._spectrum = self._leading_directions(seed)

    def _mean_product(self, right: Callable[[Tensor, Tensor], Tensor]) -> Weights:
        """The mean over rows of the inputs times `right`."""
        total, rows = None, 0
        for inputs, targets in self._train:
            product = einops.einsum(inputs, right(inputs, targets), "row input, row output -> input output")
            total, rows = product if total is None else total.add_(product), rows + len(inputs)
        assert total is not None
        self._on_pass()
        return processes.total(total) / int(processes.total(torch.tensor(rows)))

    def _covariance_times(self, matrix: Weights) -> Weights:
        return self._mean_product(lambda inputs, targets: inputs @ matrix)

    def _leading_directions(self, seed: int) -> tuple[Float[Tensor, "input rank"], Float[Tensor, " rank"]]:
        width = len(self.target)
        noise = torch.randn(width, min(_RANK, width), generator=torch.Generator().manual_seed(seed))
        sketch = torch.linalg.qr(self._covariance_times(noise.to(self.target))).Q
        image = self._covariance_times(sketch)
        values, vectors = torch.linalg.eigh((sketch.T @ image).cpu().double())
        kept = values > 1e-5 * values[-1]
        factor = image @ (vectors[:, kept] * values[kept].rsqrt()).float().to(image.device)
        basis, singular, _ = torch.linalg.svd(factor, full_matrices=False)
        return basis, singular.square()

    def _precondition(self, residual: Weights, penalty: float) -> Weights:
        shrink = (self._spectrum[-1:] + penalty) / (self._spectrum + penalty) - 1
        return residual + self._basis @ (shrink.unsqueeze(1) * (self._basis.T @ residual))

    def solve(self, penalty: float, weights: Weights, tolerance: float) -> Weights:
        """Conjugate gradients on every output at once, from `weights`, until the residual is small."""
        residual = self.target - self._covariance_times(weights) - penalty * weights
        direction = self._precondition(residual, penalty)
        size = _dot(residual, direction)
        for _ in range(_MOST_ITERATIONS):
            if residual.norm() <= tolerance * self.target.norm():
                return weights
            image = self._covariance_times(direction) + penalty * direction
            step = _ratio(size, _dot(direction, image))
            weights, residual = weights + step * direction, residual - step * image
            preconditioned, last_size = self._precondition(residual, penalty), size
            size = _dot(residual, preconditioned)
            direction = preconditioned + _ratio(size, last_size) * direction
        logging.getLogger(__name__).warning("Ridge at the penalty %g stopped before it had converged.", penalty)
        return weights


def _dot(left: Weights, right: Weights) -> Float[Tensor, " output"]:
    return einops.reduce(left * right, "input output -> output", "sum")


def _ratio(top: Float[Tensor, " output"], bottom: Float[Tensor, " output"]) -> Float[Tensor, " output"]:
    return torch.where(bottom > 0, top / bottom, 0.0)  # an output that is already solved gives 0 / 0


@dataclass(frozen=True)
class Recipe:
    """How Adam trains a probe. The defaults are the paper's.

    Args:
        epochs: Passes over the training rows.
        batch_size: Rows in a step.
        rate: The learning rate in the first epoch.
        decay: What the rate is multiplied by after each epoch.
        weight_decay: Adam's weight decay.
    """

    epochs: int = 10
    batch_size: int = 1024
    rate: float = 2e-5
    decay: float = 0.8
    weight_decay: float = 1e-7


def fit_adam(network: nn.Module, train: NormalisedChunks, recipe: Recipe, seed: int = 0) -> None:
    generator = torch.Generator().manual_seed(seed)
    for layer in network.modules():
        if isinstance(layer, LinearMap):
            layer.randomise(generator)
    optimiser = torch.optim.Adam(network.parameters(), recipe.rate, weight_decay=recipe.weight_decay, fused=True)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimiser, recipe.decay)
    for _ in trange(recipe.epochs, desc="Adam", unit="epoch", delay=1, leave=False):
        for inputs, targets in _shuffled_batches(train, recipe.batch_size, generator):
            with torch.enable_grad():
                nn.functional.mse_loss(network(inputs), targets).backward()
            optimiser.step()
            optimiser.zero_grad()
        scheduler.step()


def _shuffled_batches(train: NormalisedChunks, size: int, generator: torch.Generator) -> Iterator[list[Tensor]]:
    """Shuffle the chunks, and each chunk together with what the last one left over."""
    rest: list[Tensor] = []
    for index in torch.randperm(len(train), generator=generator).tolist():
        pool = [torch.cat([*rest[side : side + 1], part]) for side, part in enumerate(train[index])]
        *full, last = torch.randperm(len(pool[0]), generator=generator).split(size)
        yield from ([part[rows] for part in pool] for rows in full)
        rest = [part[last] for part in pool]
    yield rest
