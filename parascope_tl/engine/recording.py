"""Keeping each boundary's activations while the model writes, which saves a second pass over the text."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..text.boundaries import BoundaryRule
from .batch import Rows
from .samples import Sample


class BoundaryRecorder:
    """A token is known to be a boundary only once the next is drawn, so every step is read and few are kept."""

    def __init__(self, sites: Sequence[str], rule: BoundaryRule) -> None:
        self.sites = sites
        self.kept: dict[tuple[int, int], dict[str, Tensor]] = {}
        """Vectors by site, for a row and the number of tokens that it had generated."""
        self._rule = rule
        self._last_unit_start: dict[int, int] = {}

    def after_draw(self, rows: Rows, vectors: dict[str, Tensor]) -> None:
        starting = [(slot, sample) for slot, row in enumerate(rows) for sample in row if self._starts_unit(sample)]
        if not starting:
            return
        slots = [slot for slot, _ in starting]
        flat = [vectors[site].flatten(1) for site in self.sites]
        # One transfer for all the sites.
        moved = torch.cat([own.to(flat[0].device) for own in flat], dim=1)[slots].cpu() if flat else torch.empty(0, 0)
        parts = moved.split([own.shape[1] for own in flat], dim=1)
        for place, (_, sample) in enumerate(starting):
            self.kept[sample.row, len(sample.tokens) - 1] = {
                site: part[place].to(vectors[site].dtype).reshape(vectors[site].shape[1:])
                for site, part in zip(self.sites, parts, strict=True)
            }

    def _starts_unit(self, sample: Sample) -> bool:
        known = self._last_unit_start.get(sample.row)
        spans = self._rule.spans(sample.text[known or 0 :])
        if len(spans) <= (known is not None):
            return False
        self._last_unit_start[sample.row] = (known or 0) + spans[-1][0]
        return True
