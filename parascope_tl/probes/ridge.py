"""Ridge regression that only ever passes over the rows.

It uses conjugate gradients with a Nyström preconditioner, so it needs a few arrays the size of the weights, and
neither an inputs-by-inputs nor a rows-by-rows matrix.
"""

import logging
from collections.abc import Callable, Iterable, Sequence

import einops
import torch
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from .. import processes

Weights = Float[Tensor, "input output"]
Batches = Iterable[tuple[Float[Tensor, "row input"], Float[Tensor, "row output"]]]

PENALTIES = tuple(10 ** (power / 2) for power in range(4, -13, -1))
"""Per row, on z-scored inputs: from 100 down to a millionth."""

_RANK = 512
_SEARCH_TOLERANCE, _FINAL_TOLERANCE = 1e-3, 3e-5
_MOST_ITERATIONS = 300


def fit_ridge(
    train: Batches, held_out_error: Callable[[Weights], float], penalties: Sequence[float] = PENALTIES, seed: int = 0
) -> tuple[Weights, float]:
    """The weights that minimise mean |xW - y|² + penalty |W|², and the penalty with the least held-out error.

    `train` must be centred, and is iterated many times. Among several processes, it is this one's share.
    """
    with tqdm(desc="ridge", unit="pass", delay=1, leave=False) as bar:
        problem = _Problem(train, seed, bar.update)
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


class _Problem:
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
