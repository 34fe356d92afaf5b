"""Keys and values in buffers that are allocated once."""

from collections.abc import Callable, Iterator
from typing import Any

from jaxtyping import Float, Int
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from .packing import Places

States = Float[Tensor, "batch head token d_head"]
Write = Callable[[States, States], States]
"""Puts a pass's new states into a buffer, and gives all that the pass attends to."""


class KVCache(Cache):
    """Rows are left-padded to a common column, so sliding windows stay the model's own business.

    Before each pass, one of the `for_` methods says where it reads and writes.
    """

    write: Write

    def __init__(self, n_layers: int, rows: int, columns: int, zeroed: bool = False) -> None:
        """Unless it is `zeroed`, memory is touched only when it is needed."""
        super().__init__(layers=[_Layer(self) for _ in range(n_layers)])
        self.shape, self.zeroed, self.seen = (rows, columns), zeroed, 0

    def for_prefill(self, sources: Places, targets: Places, rows: Int[Tensor, " row"], columns: int) -> None:
        """The pass sees nothing earlier. Its tokens at `sources` are kept at `targets`, which are in `rows`."""
        on_device: dict[Any, list[Tensor]] = {}

        def write(buffer: States, states: States) -> States:
            if buffer.device not in on_device:
                on_device[buffer.device] = [index.to(buffer.device) for index in (*sources, *targets, rows)]
            batch, node, row, column, own_rows = on_device[buffer.device]
            if not self.zeroed:  # masked padding is still multiplied, and must not be NaN
                buffer[:, :, :columns].index_fill_(0, own_rows, 0)
            buffer[row, :, column] = states[batch, :, node]
            return states

        self.write, self.seen = write, 0

    def for_step(self, rows: int, first: int, column: int) -> None:
        """The pass writes `column` of the first `rows` rows, and sees them from column `first`."""

        def write(buffer: States, states: States) -> States:
            buffer[:rows, :, column : column + 1] = states
            return buffer[:rows, :, first : column + 1]

        self.write, self.seen = write, column - first

    def for_fixed_step(self, rows: int, columns: int, column: Int[Tensor, " 1"]) -> None:
        """As `for_step`, with shapes that do not depend on the column."""
        self.write = lambda buffer, states: buffer[:rows, :, :columns].index_copy_(2, column, states)
        self.seen = columns - 1

    @property
    def buffers(self) -> Iterator[States]:
        return (buffer for layer in self.layers for buffer in layer.buffers)

    def copy_rows(self, sources: Int[Tensor, " row"], targets: Int[Tensor, " row"], columns: int) -> None:
        for buffer in self.buffers:
            sources, targets = sources.to(buffer.device), targets.to(buffer.device)
            buffer[targets, :, :columns] = buffer[sources, :, :columns]

    def shift_left(self, rows: int, first: int, end: int) -> None:
        """Move these columns to the start."""
        for buffer in self.buffers:
            buffer[:rows, :, : end - first] = buffer[:rows, :, first:end].clone()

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
        self.buffers = self.buffers or [self._allocate(keys), self._allocate(values)]
        return self.cache.write(self.buffers[0], keys), self.cache.write(self.buffers[1], values)

    def get_seq_length(self) -> int:
        return self.cache.seen

    def _allocate(self, like: States) -> States:
        rows, columns = self.cache.shape
        return (like.new_zeros if self.cache.zeroed else like.new_empty)(rows, like.shape[1], columns, like.shape[3])


def holds_only_keys_and_values(config: Any) -> bool:
    kinds = set(getattr(config, "layer_types", None) or ())
    return kinds <= {"full_attention", "sliding_attention", "chunked_attention"}
