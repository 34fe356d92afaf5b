"""Decode steps of a few fixed shapes, whose state stays on the device. On a GPU each shape is a CUDA graph."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from .kv_cache import KVCache
from .masks import own_mask
from .sampler import draw

COLUMN_STEP = 64


class NeedsHost(Exception):
    """The model's forward pass waits for the device, as in routing to experts, so it cannot be a graph."""


def rounded_rows(rows: int) -> int:
    """A few sizes, close together where more rows cost more time."""
    step = 1 << max(3, (rows - 1).bit_length() - 2)
    return rows if rows == 1 else -(-rows // step) * step


class FixedSteps:
    """`points` are hook points of the model whose last-token vectors each step also gives."""

    def __init__(
        self, model: Any, cache: KVCache, temperature: float, points: Sequence[nn.Module], context: int
    ) -> None:
        self.cache, self.purpose = cache, (cache.shape, temperature, list(points))
        self._model, self._temperature, self._points, self._context = model, temperature, points, context
        rows, self._device = cache.shape[0], next(model.parameters()).device
        self._tokens, self._starts = torch.zeros(2, rows, dtype=torch.long, device=self._device)
        self._quantiles = torch.ones(rows, device=self._device)
        self._column = torch.zeros(1, dtype=torch.long, device=self._device)
        self._vectors: Tensor | None = None
        self._graphs: dict[tuple[int, int], Callable[[], None]] = {}
        self._pool: Any = None

    def run(
        self, tokens: Sequence[int], starts: Sequence[int], column: int, quantiles: Float[Tensor, "step row"]
    ) -> tuple[list[list[int]], list[Float[Tensor, "site row d_model"]]]:
        """Feed each row's token at `column`, and go on for a step per row of `quantiles` before looking."""
        live = len(tokens)
        shape = (min(rounded_rows(live), len(self._tokens)), -(-(column + len(quantiles)) // COLUMN_STEP) * COLUMN_STEP)
        self._tokens[:live], self._starts[:live] = torch.tensor([tokens, starts]).to(self._device)
        self._starts[live:] = column
        self._column.fill_(column)
        drawn, vectors = [], []
        for own in quantiles.to(self._device):
            self._quantiles[:live] = own
            self._advance(shape)
            drawn.append(self._tokens[:live].clone())
            if self._vectors is not None:
                vectors.append(self._vectors[:, :live].clone())
        return torch.stack(drawn).tolist(), vectors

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
        positions: Int[Tensor, "row 1"] = (self._column - starts).clamp(max=self._context - 1)
        visible = ((keys >= starts) & (keys <= self._column)).unsqueeze(1)
        self.cache.for_fixed_step(rows, columns, self._column)
        with self._keeping_vectors(rows):
            logits = self._model(
                input_ids=self._tokens[:rows].clamp(min=0).unsqueeze(1),
                attention_mask=own_mask(self._model, visible, positions, keys - starts),
                position_ids=positions,
                past_key_values=self.cache,
                use_cache=True,
            ).logits[:, -1]
        owners = torch.arange(rows, device=self._device)
        self._tokens[:rows] = draw(logits, owners, self._quantiles[:rows], self._temperature)
        self._column += 1

    @contextmanager
    def _keeping_vectors(self, rows: int) -> Iterator[None]:
        seen: dict[nn.Module, Tensor] = {}
        with ExitStack() as stack:
            for point in self._points:
                stack.enter_context(point.register_forward_hook(lambda own, _, out: seen.update({own: out[:, -1]})))
            yield
        if seen:
            vectors = torch.stack([seen[point] for point in self._points])
            if self._vectors is None:
                self._vectors = vectors.new_zeros(len(vectors), len(self._tokens), vectors.shape[2])
            self._vectors[:, :rows] = vectors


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
