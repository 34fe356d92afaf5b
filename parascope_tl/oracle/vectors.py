"""The target's vectors for many questions. Each text is run once, however many questions it has."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import einops
from jaxtyping import Float
from torch import Tensor

from ..hooks.positions import EachToken
from ..scope import Scope
from .config import Combination, sites_of
from .questions import Question


class TargetVectors:
    def __init__(self, target: Scope, layers: Iterable[int]) -> None:
        self.target, self.layers = target, sorted(set(layers))
        self._held: dict[tuple[int, ...], dict[int, Float[Tensor, "layer d_model"]]] = defaultdict(dict)

    def fill(self, questions: Iterable[Question], progress: bool = True) -> None:
        """Capture what these questions need and is not held yet."""
        missing = defaultdict[tuple[int, ...], set[int]](set)
        for question in questions:
            if lacking := set(question.positions) - self._held[question.target].keys():
                missing[question.target] |= lacking
        if not missing:
            return
        scope, wanted = self.target, [sorted(own) for own in missing.values()]
        vectors = iter(
            scope.capture(list(missing), sites_of(self.layers), at=EachToken(wanted), progress=progress).values
        )
        for target, positions in zip(missing, wanted, strict=True):
            self._held[target] |= {position: next(vectors) for position in positions}

    def of(self, question: Question, layers: Combination | Sequence[int]) -> Float[Tensor, "layer position d_model"]:
        held = self._held[question.target]
        every = einops.rearrange([held[own] for own in question.positions], "position layer d -> layer position d")
        return every[[self.layers.index(layer) for layer in layers]]

    def clear(self) -> None:
        self._held.clear()
