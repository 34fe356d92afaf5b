"""Hooks that read the vectors at chosen places of a pass."""

from collections.abc import Callable, Sequence
from typing import Any

from jaxtyping import Shaped
from torch import Tensor

from ..hooks import positions
from ..hooks.attaching import PositionedHook
from ..hooks.positions import NO_HITS, Frame, Hits
from .engine import Runner
from .packing import Places


class Reader(PositionedHook):
    """Hands a copy of the wanted vectors to `receive`."""

    def __init__(
        self,
        site: str,
        runner: Runner,
        wanted: Callable[[], Hits],
        receive: Callable[[str, Shaped[Tensor, "hit ..."]], None],
    ) -> None:
        super().__init__(site, runner.current_frame)
        self._wanted, self._receive = wanted, receive

    def hits(self, frame: Frame) -> Hits:
        return self._wanted()

    def __call__(self, activation: Tensor, hook: Any) -> None:
        self.fired = True
        if hits := self._wanted():
            frame = self.current_frame()
            view = positions.token_major(activation, frame, self.site, hook)
            self._receive(self.site, positions.read(view, hits, frame, self.site))


class LastTokens:
    """The vectors from which the sampling loop's latest tokens were drawn."""

    def __init__(self, runner: Runner, sites: Sequence[str]) -> None:
        self.sites = list(sites)
        self.vectors: dict[str, Tensor] = {}
        self.readers = [Reader(site, runner, lambda: self._hits, self.vectors.__setitem__) for site in sites]
        self.expect(None)

    def expect(self, places: Places | None) -> None:
        self._hits = Hits.at(places) if places else NO_HITS
