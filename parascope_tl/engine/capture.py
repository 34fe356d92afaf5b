"""Reading chosen positions at chosen hook points, and computing no more than that needs."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate

import torch
from jaxtyping import Shaped
from torch import Tensor
from tqdm.auto import tqdm

from .. import processes
from ..errors import ParascopeError
from ..hardware import bar_options
from ..hooks import positions
from ..hooks.attaching import Hook
from ..hooks.positions import Hits
from .engine import Runner
from .packing import Layout
from .reading import Reader


class _AllRead(BaseException):
    """Ends a pass early. Not an Exception, so that no library on the way swallows it."""


def capture(
    runner: Runner,
    inputs: Sequence[Sequence[int]],
    wanted: Sequence[Sequence[int]],
    sites: Sequence[str],
    hooks: Sequence[Hook] = (),
    batch_size: int | None = None,
    progress: bool = True,
) -> dict[str, Shaped[Tensor, "vector ..."]]:
    """For each site, on the CPU, the vectors at each input's `wanted` positions, input after input."""
    if not sites:
        return {}
    lengths = torch.tensor([len(tokens) for tokens in inputs])
    needed = [max(own) + 1 for own in wanted]
    collector = _Collector(wanted, max(needed))
    readers = [Reader(site, runner, lambda: collector.hits, collector.receive) for site in sites]
    with runner.session(hooks, readers) as session:
        first_edits, _ = session.edit_span(lengths, 0)
        sequences = inputs
        if not session.lockstep:
            sequences = [tokens[:count] for tokens, count in zip(inputs, needed, strict=True)]
            collector.stop_after = len(sites)
        layouts: Sequence[Layout] = list(session.arrange(sequences, first_edits, most_rows=batch_size))
        # A process with nothing to read would not know the shapes, so a job of a few passes is not shared.
        is_shared = len(layouts) >= processes.count()
        layouts = processes.share(layouts) if is_shared else layouts
        sizes = [int(layout.mask.sum()) for layout in layouts]

        def read(layout: Layout) -> None:
            collector.expect(layout)
            with suppress(_AllRead):
                last = layout.places([(layout.members[0], -1)])
                session.logits_at(layout, layout.frame(torch.arange(len(inputs)), lengths), last)
            collector.store()

        with tqdm(total=sum(sizes), desc="capturing", unit="token", **bar_options(progress)) as bar:
            for layout, size in zip(layouts, sizes, strict=True):
                session.within_memory(layout, read)
                bar.update(size)
    whole = {site: processes.total(own) if is_shared else own for site, own in sorted(collector.tensors.items())}
    return {site: require_finite(site, whole[site]) for site in sites}


def require_finite(site: str, vectors: Tensor) -> Tensor:
    broken = vectors.isnan() if positions.has_key_axis(site) else ~vectors.isfinite()
    if broken.any():
        raise ParascopeError(
            f"{site} holds NaN or infinity. Check the hooks; if the model is in float16, load it in bfloat16 "
            "or float32."
        )
    return vectors


class _Collector:
    def __init__(self, wanted: Sequence[Sequence[int]], keys: int) -> None:
        self._wanted, self._starts, self._keys = wanted, [0, *accumulate(map(len, wanted))], keys
        self.tensors: dict[str, Tensor] = {}
        self.stop_after: int | None = None

    def expect(self, layout: Layout) -> None:
        wanted = [(row, position) for row in layout.members for position in self._wanted[row]]
        self.hits = Hits.at(layout.places(wanted))
        self._places = torch.cat([torch.arange(*self._starts[row : row + 2]) for row in layout.members])
        self._positions = torch.tensor([position for _, position in wanted])
        self._seen: dict[str, Tensor] = {}

    def receive(self, site: str, vectors: Shaped[Tensor, "hit ..."]) -> None:
        self._seen[site] = vectors
        if len(self._seen) == self.stop_after:
            raise _AllRead

    def store(self) -> None:
        """After the pass, because each transfer waits for the device."""
        for site, on_device in self._seen.items():
            vectors = on_device.cpu()
            if positions.has_key_axis(site):
                vectors = self._with_all_keys(vectors, 0.0 if site.endswith("pattern") else -torch.inf)
            if site not in self.tensors:
                self.tensors[site] = vectors.new_zeros(self._starts[-1], *vectors.shape[1:])
            self.tensors[site][self._places] = vectors

    def _with_all_keys(self, vectors: Shaped[Tensor, "hit head key"], unseen: float) -> Tensor:
        padded = torch.nn.functional.pad(vectors, (0, self._keys - vectors.shape[-1]))
        return padded.masked_fill(torch.arange(self._keys) > self._positions[:, None, None], unseen)
