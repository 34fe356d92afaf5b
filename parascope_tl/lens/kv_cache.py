"""Keys and values in buffers that are allocated once."""

from typing import Any

from jaxtyping import Float, Int
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

States = Float[Tensor, "batch head token d_head"]


class KVCache(Cache):
    """Rows are left-padded to a common column, so sliding windows stay the model's own business."""

    def __init__(self, n_layers: int, rows: int, prompt_columns: int, new_columns: int) -> None:
        super().__init__(layers=[_Layer(self) for _ in range(n_layers)])
        self.capacity = (rows, prompt_columns + new_columns)
        self.prompt_columns = prompt_columns
        self.aim(slice(0, rows), 0, 0)

    def aim(self, rows: slice, first: int, next_free: int) -> None:
        """Let the next pass see these rows from column `first`, and write at column `next_free`."""
        self.rows, self.first, self.next_free = rows, first, next_free

    def copy_rows(self, sources: Int[Tensor, " row"], targets: Int[Tensor, " row"], columns: int) -> None:
        for layer in self.layers:
            for buffer in layer.buffers:
                buffer[targets, :, :columns] = buffer[sources, :, :columns]

    def release(self) -> None:
        """Free the buffers now; the layers point back here, so they would wait for the garbage collector."""
        self.layers.clear()


class _Layer(DynamicLayer):
    def __init__(self, cache: KVCache) -> None:
        super().__init__()
        self.cache = cache
        self.buffers: list[States] = []
        self.is_initialized = True

    def update(self, keys: States, values: States, *args: Any, **kwargs: Any) -> tuple[States, States]:
        cache = self.cache
        self.buffers = self.buffers or [self._allocate(keys), self._allocate(values)]
        end = cache.next_free + keys.shape[2]
        for buffer, states in zip(self.buffers, (keys, values), strict=True):
            buffer[cache.rows, :, cache.next_free : end] = states
        all_keys, all_values = (buffer[cache.rows, :, cache.first : end] for buffer in self.buffers)
        return all_keys, all_values

    def get_seq_length(self) -> int:
        return self.cache.next_free - self.cache.first

    def _allocate(self, like: States) -> States:
        rows, columns = self.cache.capacity
        buffer = like.new_empty(rows, like.shape[1], columns, like.shape[3])
        buffer[:, :, : self.cache.prompt_columns] = 0  # masked padding is still multiplied, and must not be NaN
        return buffer


def holds_only_keys_and_values(config: Any) -> bool:
    kinds = set(getattr(config, "layer_types", None) or ())
    return kinds <= {"full_attention", "sliding_attention", "chunked_attention"}
