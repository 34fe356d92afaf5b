"""Reading chosen positions at chosen hook points: in passes of their own, or while the model writes."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate

import torch
from jaxtyping import Shaped
from torch import Tensor
from tqdm.auto import tqdm

from .. import processes
from ..errors import ParascopeError
from ..hardware import bar_options
from ..hooks.positions import TokenIndices, has_key_axis
from ..text.boundaries import BoundaryRule
from .batch import Sample
from .engine import Call, Engine
from .executor import Reader
from .late_start import EndOfPass
from .packing import PackedBatch
from .route import Speedup


def capture(
    engine: Engine, call: Call, wanted: Sequence[Sequence[int]], sites: Sequence[str], progress: bool = True
) -> dict[str, Shaped[Tensor, "vector ..."]]:
    """For each site, on the CPU, the vectors at each sequence's `wanted` positions, sequence after sequence."""
    if not sites or not any(wanted):
        return {}
    collector = _Collector(engine, sites, wanted)
    with engine.running(call, collector.readers) as executor:
        lists, route = executor.sequences.tokens, executor.route
        if route.uses(Speedup.REGROUPING):  # then nothing depends on the later tokens and layers
            lists = [tokens[: max(places, default=0) + 1] for tokens, places in zip(lists, wanted, strict=True)]
            collector.stops_early = True
        passes: Sequence[PackedBatch] = list(executor.pack(lists, most_rows=call.batch_size))
        passes = [packed for packed in passes if any(wanted[member] for member in packed.members)]
        # A process with nothing to read would not know the shapes, so a job of a few passes is not shared.
        is_shared = len(passes) >= processes.count() and not route.rows_are_watched
        passes = processes.share(passes) if is_shared else passes
        sizes = [int(packed.mask.sum()) for packed in passes]

        def read(packed: PackedBatch) -> None:
            if collector.expect(packed):
                with suppress(EndOfPass):
                    executor.prefill(packed, packed.places([(packed.members[0], -1)]))
                collector.store()

        with tqdm(total=sum(sizes), desc="capturing", unit="token", **bar_options(progress)) as bar:
            for packed, size in zip(passes, sizes, strict=True):
                executor.within_memory(packed, read)
                bar.update(size)
    whole = {site: processes.total(part) if is_shared else part for site, part in sorted(collector.tensors.items())}
    return {site: require_finite(site, whole[site]) for site in sites}


def require_finite(site: str, vectors: Tensor) -> Tensor:
    broken = vectors.isnan() if has_key_axis(site) else ~vectors.isfinite()
    if broken.any():
        raise ParascopeError(
            f"{site} holds NaN or infinity. Check the hooks; if the model is in float16, load it in bfloat16 "
            "or float32."
        )
    return vectors


class _Collector:
    def __init__(self, engine: Engine, sites: Sequence[str], wanted: Sequence[Sequence[int]]) -> None:
        self._wanted, self._starts = wanted, [0, *accumulate(map(len, wanted))]
        self._keys = max(max(places, default=0) for places in wanted) + 1
        self.readers = [Reader(site, engine.current_pass, self._receive) for site in sites]
        self.tensors: dict[str, Tensor] = {}
        self.stops_early = False

    def expect(self, packed: PackedBatch) -> bool:
        """Whether anything is wanted from this pass."""
        if not (wanted := [(member, position) for member in packed.members for position in self._wanted[member]]):
            return False
        indices = TokenIndices.at(packed.places(wanted))
        for reader in self.readers:
            reader.wanted = indices
        self._places = torch.cat([torch.arange(*self._starts[member : member + 2]) for member in packed.members])
        self._positions = torch.tensor([position for _, position in wanted])
        self._seen: dict[str, Tensor] = {}
        return True

    def store(self) -> None:
        """After the pass, because each transfer waits for the device."""
        for site, on_device in self._seen.items():
            vectors = on_device.cpu()
            if has_key_axis(site):
                vectors = self._with_all_keys(vectors, 0.0 if site.endswith("pattern") else -torch.inf)
            if site not in self.tensors:
                self.tensors[site] = vectors.new_zeros(self._starts[-1], *vectors.shape[1:])
            self.tensors[site][self._places] = vectors

    def _receive(self, site: str, vectors: Shaped[Tensor, "token ..."]) -> None:
        self._seen[site] = vectors
        if self.stops_early and len(self._seen) == len(self.readers):
            raise EndOfPass

    def _with_all_keys(self, vectors: Shaped[Tensor, "token head key"], unseen: float) -> Tensor:
        padded = torch.nn.functional.pad(vectors, (0, self._keys - vectors.shape[-1]))
        return padded.masked_fill(torch.arange(self._keys) > self._positions[:, None, None], unseen)


class BoundaryRecorder:
    """Keeps each boundary's activations while the model writes, which saves a second pass over the text.

    A token is known to be a boundary only once the next is drawn, so every step is read and few are kept.
    """

    def __init__(self, rule: BoundaryRule) -> None:
        self.kept: dict[tuple[Sample, int], dict[str, Tensor]] = {}
        """Vectors by site, for a sample and the number of tokens that it had generated."""
        self._units_begun = 0
        self._rule = rule
        self._last_unit_start: dict[Sample, int] = {}
        self._text_length: dict[Sample, int] = {}
        self._unfinished: dict[Sample, int] = {}

    def __call__(self, samples: Sequence[Sample], rows: Sequence[int], vectors: dict[str, Tensor]) -> None:
        chosen = [(sample, row) for sample, row in zip(samples, rows, strict=True) if self._may_begin_unit(sample)]
        if not chosen or not vectors:
            return
        flat = [vector.flatten(1) for vector in vectors.values()]
        # One transfer for all the sites.
        moved = torch.cat([part.to(flat[0].device) for part in flat], dim=1)[[row for _, row in chosen]].cpu()
        parts = moved.split([part.shape[1] for part in flat], dim=1)
        for place, (sample, _) in enumerate(chosen):
            self.kept[sample, len(sample.tokens) - 1] = {
                site: part[place].to(like.dtype).reshape(like.shape[1:])
                for (site, like), part in zip(vectors.items(), parts, strict=True)
            }

    def pause_at_the_next_unit(self, until_then: Callable[[], object]) -> Callable[[], bool]:
        """A test for the scheduler, which calls `until_then` whenever it says to go on."""
        begun = self._units_begun

        def should_pause() -> bool:
            if self._units_begun == begun:
                until_then()
            return self._units_begun > begun

        return should_pause

    def add(self, keys: Sequence[tuple[Sample, int]], vectors: dict[str, Tensor]) -> None:
        self.kept |= {key: {site: part[place] for site, part in vectors.items()} for place, key in enumerate(keys)}

    def take(self, keys: Sequence[tuple[Sample, int]], sites: Sequence[str]) -> dict[str, Tensor]:
        return {s: require_finite(s, torch.stack([self.kept[key][s] for key in keys])) for s in (sites if keys else ())}

    def _may_begin_unit(self, sample: Sample) -> bool:
        known, length = self._last_unit_start.get(sample), self._text_length.get(sample, 0)
        self._text_length[sample] = len(sample.text)
        if len(sample.text) == length:  # part of a character, which may turn out to be a unit's first
            return self._unfinished.setdefault(sample, len(sample.tokens) - 1) == len(sample.tokens) - 1
        spans, unfinished = self._rule.spans(sample.text[known or 0 :]), self._unfinished.pop(sample, -1)
        if not spans or (known is not None and spans[-1][0] == 0):
            self.kept.pop((sample, unfinished), None)
            return False
        self._last_unit_start[sample] = (known or 0) + spans[-1][0]
        self._units_begun += 1
        return True
