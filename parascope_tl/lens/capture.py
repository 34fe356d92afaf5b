"""Reading chosen positions at chosen hook points, and computing no more than that needs."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from jaxtyping import Shaped
from torch import Tensor
from tqdm.auto import tqdm

from ..errors import ParascopeError
from . import positions
from .hardware import length_groups
from .hooks import Hook, PositionedHook
from .positions import Frame, Hits
from .runner import Runner


class _AllRead(BaseException):
    """Ends a pass early. Not an Exception, so that no library on the way swallows it."""


class Reader(PositionedHook):
    """Hands a copy of the wanted vectors to `receive`."""

    def __init__(
        self,
        site: str,
        runner: Runner,
        wanted: Callable[[Frame], Hits],
        receive: Callable[[str, Shaped[Tensor, "hit ..."]], None],
    ) -> None:
        super().__init__(site, runner.current_frame)
        self._wanted, self._receive = wanted, receive

    def hits(self, frame: Frame) -> Hits:
        return self._wanted(frame)

    def __call__(self, activation: Tensor, hook: Any) -> None:
        self.fired = True
        frame = self.current_frame()
        view = positions.token_major(activation, frame, self.site, hook)
        self._receive(self.site, positions.read(view, self.hits(frame), frame, self.site))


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
    readers = [Reader(site, runner, lambda frame: collector.hits, collector.receive) for site in sites]
    with runner.session(hooks, readers) as session:
        if session.lockstep:
            needed, step = lengths.tolist(), batch_size or len(inputs)
            groups = [list(range(len(inputs)))[start : start + step] for start in range(0, len(inputs), step)]
        else:
            groups = length_groups(needed, runner.device, batch_size)
            collector.stop_after = len(sites)
        with tqdm(total=sum(needed), desc="capturing", unit="token", **bar_options(progress)) as bar:
            for group in groups:
                tokens, mask = positions.left_pad([inputs[row][: needed[row]] for row in group])
                frame = Frame.of(mask, mask.shape[1], torch.tensor(group), lengths)
                collector.expect(frame)
                session.check_positions(frame)
                with suppress(_AllRead):
                    session.run(tokens, mask, frame)
                bar.update(sum(needed[row] for row in group))
    return {site: require_finite(site, collector.tensors[site]) for site in sites}


def bar_options(progress: bool) -> dict[str, Any]:
    return {"disable": not progress, "delay": 1, "leave": False, "smoothing": 0}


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
        counts = torch.tensor([len(own) for own in wanted])
        most = int(counts.max())
        # -2 matches nothing: padding is -1.
        self._targets = torch.tensor([[*own, *[-2] * (most - len(own))] for own in wanted])
        self._starts, self._total, self._keys = counts.cumsum(dim=0) - counts, int(counts.sum()), keys
        self.tensors: dict[str, Tensor] = {}
        self.stop_after: int | None = None

    def expect(self, frame: Frame) -> None:
        self.hits = Hits.find(frame, self._targets)
        self._places = self._starts[self.hits.row] + self.hits.slot
        self._positions = frame.positions[self.hits.batch, self.hits.column]
        self._seen: set[str] = set()

    def receive(self, site: str, vectors: Shaped[Tensor, "hit ..."]) -> None:
        vectors = vectors.cpu()
        if positions.has_key_axis(site):
            vectors = self._with_all_keys(vectors, 0.0 if site.endswith("pattern") else -torch.inf)
        if site not in self.tensors:
            self.tensors[site] = vectors.new_empty(self._total, *vectors.shape[1:])
        self.tensors[site][self._places] = vectors
        self._seen.add(site)
        if len(self._seen) == self.stop_after:
            raise _AllRead

    def _with_all_keys(self, vectors: Shaped[Tensor, "hit head key"], unseen: float) -> Tensor:
        padded = torch.nn.functional.pad(vectors, (0, self._keys - vectors.shape[-1]))
        return padded.masked_fill(torch.arange(self._keys) > self._positions[:, None, None], unseen)
