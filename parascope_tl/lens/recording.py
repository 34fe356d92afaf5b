"""Keeping each boundary's activations while the model writes, which saves a second pass over the text."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from jaxtyping import Shaped
from torch import Tensor

from .boundaries import BoundaryRule
from .capture import Reader
from .hooks import PositionedHook
from .positions import Frame, Hits
from .runner import Runner
from .sampling import Sample


class BoundaryRecorder:
    """A token is known to be a boundary only once the next is drawn, so every step is read and few are kept."""

    def __init__(self, runner: Runner, sites: Sequence[str], rule: BoundaryRule) -> None:
        self.readers: Sequence[PositionedHook] = [
            Reader(site, runner, self._last_tokens, self._receive) for site in sites
        ]
        self.kept: dict[tuple[int, int], dict[str, Tensor]] = {}
        """Vectors by site, for a row and the number of tokens that it had generated."""
        self._rule = rule
        self._latest: dict[str, list[Tensor]] = defaultdict(list)
        self._last_unit_start: dict[int, int] = {}
        self._frame: Frame | None = None

    def _last_tokens(self, frame: Frame) -> Hits:
        if frame is not self._frame:
            batch = torch.arange(len(frame.rows))
            self._frame = frame
            self._hits = Hits(batch, torch.full_like(batch, -1), frame.rows, torch.zeros_like(batch))
        return self._hits

    def _receive(self, site: str, vectors: Shaped[Tensor, "batch ..."]) -> None:
        self._latest[site].append(vectors)

    def after_draw(self, rows: Sequence[Sequence[Sample]]) -> None:
        starting = [(slot, sample) for slot, row in enumerate(rows) for sample in row if self._starts_unit(sample)]
        slots = [slot for slot, _ in starting]
        if slots:
            joined = {site: parts[0] if len(parts) == 1 else torch.cat(parts) for site, parts in self._latest.items()}
            kept = {site: vectors[slots].cpu() for site, vectors in joined.items()}
            for place, (_, sample) in enumerate(starting):
                # A finished sample stays in a lockstep batch, where what follows it means nothing.
                key = (sample.row, len(sample.tokens) - 1)
                self.kept.setdefault(key, {site: vectors[place] for site, vectors in kept.items()})
        self._latest.clear()

    def _starts_unit(self, sample: Sample) -> bool:
        known = self._last_unit_start.get(sample.row)
        spans = self._rule.spans(sample.text[known or 0 :])
        if len(spans) <= (known is not None):
            return False
        self._last_unit_start[sample.row] = (known or 0) + spans[-1][0]
        return True
