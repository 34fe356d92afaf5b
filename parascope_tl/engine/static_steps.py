"""Decode steps of a few static shapes, whose state stays on the device. On a GPU each shape is a CUDA graph."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from .backends import call_transformers
from .kv_cache import KVCache
from .masks import custom_mask
from .sampler import Sampler

_COLUMN_STEP = 64


class NeedsHost(Exception):
    """The model's forward pass waits for the device, as in routing to experts, so it cannot be a graph."""


def static_shape(rows: int, columns: int) -> tuple[int, int]:
    """One of a few sizes, which lie close together where more rows cost more time."""
    step = 1 << max(3, (rows - 1).bit_length() - 2)
    return rows if rows == 1 else -(-rows // step) * step, -(-columns // _COLUMN_STEP) * _COLUMN_STEP


@dataclass(frozen=True)
class StepKind:
    """All that a graph is made for."""

    shape: tuple[int, int]
    sampler: Sampler
    has_bias: bool
    points: tuple[nn.Module, ...]
    """Hook points whose last-token vectors each step also gives."""


class StaticSteps:
    def __init__(self, model: Any, cache: KVCache, kind: StepKind, context_length: int, device: torch.device) -> None:
        self.cache, self.kind = cache, kind
        self._model, self._context_length, self._device = model, context_length, device
        self._integers = torch.zeros(4, kind.shape[0], dtype=torch.long, device=device)
        self._tokens, self._starts, self._rows, self._contrasts = self._integers
        self._quantiles, self._log_probs = torch.ones(2, kind.shape[0], device=device)
        self._key_bias = torch.zeros(kind.shape, device=device) if kind.has_bias else None
        self._column = torch.zeros(1, dtype=torch.long, device=device)
        self._vectors: Tensor | None = None
        self._graphs: dict[tuple[int, int], Callable[[], None]] = {}
        self._pool: Any = None

    def run(
        self,
        rows: Sequence[tuple[int, int, int, int]],
        column: int,
        quantiles: Float[Tensor, "step row"],
        key_bias: Float[Tensor, "row column"] | None,
    ) -> tuple[list[list[int]], list[list[float]], list[Float[Tensor, "site row d_model"]]]:
        """Take a step for each row of `quantiles` before looking; give each step's tokens, log-probabilities, vectors.

        A row is its token for `column`, its first column, and the two rows from whose logits its tokens are drawn.
        """
        live = len(rows)
        height, width = static_shape(live, column + len(quantiles))
        self._integers.zero_()
        self._integers[:, :live] = torch.tensor(rows).T.to(self._device)
        self._starts[live:] = column
        self._column.fill_(column)
        if self._key_bias is not None and key_bias is not None:
            self._key_bias[:live] = key_bias
        tokens, log_probs, vectors = [], [], []
        for step in quantiles.to(self._device):
            self._quantiles[:live] = step
            self._advance((min(height, len(self._tokens)), width))
            tokens.append(self._tokens[:live].clone())
            log_probs.append(self._log_probs[:live].clone())
            if self._vectors is not None:
                vectors.append(self._vectors[:, :live].clone())
        return torch.stack(tokens).tolist(), torch.stack(log_probs).tolist(), vectors

    def _advance(self, shape: tuple[int, int]) -> None:
        if self._device.type != "cuda":
            self._step(*shape)
        elif self._pool is None:  # the first step warms the libraries up, which cannot be done while capturing
            with _refusing_synchronisation():
                self._step(*shape)
            self._pool = torch.cuda.graph_pool_handle()
        else:
            if shape not in self._graphs:
                self._graphs[shape] = self._capture(shape)
            self._graphs[shape]()

    def _capture(self, shape: tuple[int, int]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(_capture_stream(self._device)):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                self._step(*shape)
            finally:
                graph.capture_end()
        return graph.replay

    def _step(self, rows: int, columns: int) -> None:
        starts, keys = self._starts[:rows].unsqueeze(1), torch.arange(columns, device=self._device)
        # A finished row runs on until the host looks, and must not leave the model's context meanwhile.
        positions: Int[Tensor, "row 1"] = (self._column - starts).clamp(max=self._context_length - 1)
        visible = ((keys >= starts) & (keys <= self._column)).unsqueeze(1)
        key_bias = None if self._key_bias is None else self._key_bias[:rows, :columns]
        mask = custom_mask(self._model, visible, positions, keys - starts, key_bias)
        self.cache.for_static_step(rows, columns, self._column)
        with self._keeping_vectors(rows):
            tokens = self._tokens[:rows].clamp(min=0).unsqueeze(1)
            logits = call_transformers(self._model, tokens, mask, positions, self.cache, None)[:, -1]
        drawn, log_probs = self.kind.sampler(logits, self._rows[:rows], self._contrasts[:rows], self._quantiles[:rows])
        self._tokens[:rows] = drawn
        if log_probs is not None:
            self._log_probs[:rows] = log_probs
        self._column += 1

    @contextmanager
    def _keeping_vectors(self, rows: int) -> Iterator[None]:
        seen: dict[nn.Module, Tensor] = {}
        with ExitStack() as stack:
            for point in self.kind.points:
                stack.enter_context(point.register_forward_hook(lambda hit, _, out: seen.update({hit: out[:, -1]})))
            yield
        if seen:
            vectors = torch.stack([seen[point] for point in self.kind.points])
            if self._vectors is None:
                self._vectors = vectors.new_zeros(len(vectors), len(self._tokens), vectors.shape[2])
            self._vectors[:, :rows] = vectors


class KeptSteps:
    """The last call's graphs, for the next call, which in a notebook often has the same shape."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._steps: StaticSteps | None = None
        self._addresses: list[int] = []

    def keep(self, steps: StaticSteps) -> None:
        self.clear()
        self._steps, self._addresses = steps, self._current_addresses()

    def take(self, kind: StepKind) -> StaticSteps | None:
        """The kept graphs if they serve. A graph reads the weights by address, which `.data =` can change."""
        if self._steps and (self._steps.kind != kind or self._addresses != self._current_addresses()):
            self.clear()
        steps, self._steps = self._steps, None
        return steps

    def clear(self) -> None:
        if self._steps:
            self._steps.cache.release()
        self._steps = None

    def _current_addresses(self) -> list[int]:
        return [tensor.data_ptr() for tensor in (*self._model.parameters(), *self._model.buffers())]


_STREAMS: dict[torch.device, Any] = {}


def _capture_stream(device: torch.device) -> Any:
    """Always the same, because cuBLAS keeps a workspace for every stream that it meets."""
    if device not in _STREAMS:
        _STREAMS[device] = torch.cuda.Stream(device)
    return _STREAMS[device]


@contextmanager
def _refusing_synchronisation() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    except RuntimeError as error:
        if "synchroniz" not in str(error):
            raise
        raise NeedsHost from error
    finally:
        torch.cuda.set_sync_debug_mode(before)
