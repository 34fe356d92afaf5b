"""What a model remembers of earlier tokens: in buffers that are allocated once, or in the model's own cache."""

from collections.abc import Callable, Iterator
from typing import Any

from jaxtyping import Float, Int
from torch import Tensor
from transformers.cache_utils import (
    Cache,
    CacheLayerMixin,
    DynamicCache,
    DynamicLayer,
    LinearAttentionCacheLayerMixin,
    LinearAttentionLayer,
)

from .packing import Places

States = Float[Tensor, "batch head token d_head"]
Write = Callable[[States, States], States]
"""Puts a pass's new states into a buffer, and gives all that the pass attends to."""


class ModelCache:
    """Holds whatever cache the model makes for itself. Its rows cannot change."""

    state: Any = None


class KVCache(Cache):
    """Keys and values, and the states of recurrent layers, for rows that come and go.

    Rows are left-padded to a common column, so sliding windows stay the model's own business. Before each pass, one
    of the `for_` methods says where it reads and writes.
    """

    write: Write

    def __init__(self, config: Any, n_layers: int, rows: int, columns: int, zeroed: bool = False) -> None:
        """`config` is a transformers one, or None. Unless it is `zeroed`, memory is touched only when it is needed."""
        usual = library_layers(config) if config else [DynamicLayer()] * n_layers
        super().__init__(layers=[self._in_place_of(layer) for layer in usual])
        self.shape, self.zeroed, self.seen = (rows, columns), zeroed, 0
        self._recurrent = [layer for layer in self.layers if isinstance(layer, LinearAttentionLayer)]
        self._states: dict[tuple[Any, str, int], Tensor] = {}

    def for_prefill(self, sources: Places, targets: Places, rows: Int[Tensor, " row"], columns: int) -> None:
        """The pass sees nothing earlier. Its tokens at `sources` are kept at `targets`, which are in `rows`."""
        on_device: dict[Any, list[Tensor]] = {}

        def write(buffer: States, states: States) -> States:
            if buffer.device not in on_device:
                on_device[buffer.device] = [index.to(buffer.device) for index in (*sources, *targets, rows)]
            batch, node, row, column, whole_rows = on_device[buffer.device]
            if not self.zeroed:  # masked padding is still multiplied, and must not be NaN
                buffer[:, :, :columns].index_fill_(0, whole_rows, 0)
            buffer[row, :, column] = states[batch, :, node]
            return states

        self.write, self.seen = write, 0
        for layer in self._recurrent:
            LinearAttentionLayer.__init__(layer, layer.number_of_states)

    def keep_recurrent_states(self, rows: Int[Tensor, " batch"]) -> None:
        """After a prefill whose batch rows were these rows."""
        for layer in self._recurrent:
            for kind in ("conv_states", "recurrent_states"):
                for index, state in getattr(layer, kind).items():
                    if state is not None:
                        if (layer, kind, index) not in self._states:
                            self._states[layer, kind, index] = state.new_empty(self.shape[0], *state.shape[1:])
                        self._states[layer, kind, index][rows] = state

    def for_step(self, rows: int, first: int, column: int) -> None:
        """The pass writes `column` of the first `rows` rows, and sees them from column `first`."""

        def write(buffer: States, states: States) -> States:
            buffer[:rows, :, column : column + 1] = states
            return buffer[:rows, :, first : column + 1]

        self.write, self.seen = write, column - first
        for (layer, kind, index), buffer in self._states.items():
            getattr(layer, kind)[index] = buffer[:rows]  # transformers updates these in place

    def for_static_step(self, rows: int, columns: int, column: Int[Tensor, " 1"]) -> None:
        """As `for_step`, with shapes that do not depend on the column."""
        self.write = lambda buffer, states: buffer[:rows, :, :columns].index_copy_(2, column, states)
        self.seen = columns - 1

    @property
    def key_value_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers)

    @property
    def recurrent_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._states.values())

    def copy_rows(self, sources: Int[Tensor, " row"], targets: Int[Tensor, " row"], columns: int) -> None:
        for buffer in [*(buffer[:, :, :columns] for buffer in self._buffers), *self._states.values()]:
            sources, targets = sources.to(buffer.device), targets.to(buffer.device)
            buffer[targets] = buffer[sources]

    def shift_left(self, rows: int, first: int, end: int) -> None:
        """Move these columns to the start."""
        for buffer in self._buffers:
            buffer[:rows, :, : end - first] = buffer[:rows, :, first:end].clone()

    def release(self) -> None:
        """Free the buffers now; the layers point back here, so they would wait for the garbage collector."""
        for held in (self.layers, self._recurrent, self._states):
            held.clear()

    @property
    def _buffers(self) -> Iterator[States]:
        return (buffer for layer in self.layers if isinstance(layer, _KeyValueLayer) for buffer in layer.buffers)

    def _in_place_of(self, layer: Any) -> Any:
        if not isinstance(layer, CacheLayerMixin):
            return layer
        if not isinstance(layer, LinearAttentionLayer):
            return _KeyValueLayer(self)
        hybrid = _HybridLayer(self)
        hybrid.number_of_states = layer.number_of_states
        return hybrid


class _KeyValueLayer(DynamicLayer):
    def __init__(self, cache: KVCache) -> None:
        DynamicLayer.__init__(self)
        self.cache = cache
        self.buffers: list[States] = []
        self.is_initialized = True

    def update(self, keys: States, values: States, *args: Any, **kwargs: Any) -> tuple[States, States]:
        self.buffers = self.buffers or [self._allocate(keys), self._allocate(values)]
        return self.cache.write(self.buffers[0], keys), self.cache.write(self.buffers[1], values)

    def get_seq_length(self) -> int:
        return self.cache.seen

    def _allocate(self, like: States) -> States:
        rows, columns = self.cache.shape
        return (like.new_zeros if self.cache.zeroed else like.new_empty)(rows, like.shape[1], columns, like.shape[3])


class _HybridLayer(LinearAttentionLayer, _KeyValueLayer):
    """For a block that has attention and a recurrent mixer side by side."""

    def __init__(self, cache: KVCache) -> None:
        _KeyValueLayer.__init__(self, cache)


def library_layers(config: Any) -> list[Any]:
    """The cache layers that transformers would make for this model."""
    return DynamicCache(config=config).layers


def has_recurrent_layers(config: Any) -> bool:
    return any(isinstance(layer, LinearAttentionCacheLayerMixin) for layer in library_layers(config))
