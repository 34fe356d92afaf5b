"""Arranging token sequences into forward passes, so that a start which several share is computed once.

Such sequences form a tree, which takes one batch row in depth-first order. Each token then attends to its ancestors.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import sqrt
from typing import Self

import torch
from jaxtyping import Int
from torch import Tensor

from ..hardware import length_groups
from ..hooks.positions import Frame, left_pad

Tokens = Sequence[int]
Places = tuple[Int[Tensor, " place"], Int[Tensor, " place"]]
"""Batch rows and columns."""


@dataclass(frozen=True)
class Sharing:
    """How far sequences may share: to the first edit of either, unless they get the same edits."""

    first_edits: Sequence[int]
    alike: Sequence[int]
    """Sequences with the same number get the same edits."""
    d_model: int

    def order(self, index: int, tokens: Tokens) -> tuple:
        first = self.first_edits[index]
        return list(tokens[:first]), self.alike[index] if first < len(tokens) else -1, list(tokens[first:])

    def common(self, sequences: Sequence[Tokens], left: int, right: int) -> int:
        most = min(len(sequences[left]), len(sequences[right]))
        if self.alike[left] != self.alike[right]:
            most = min(most, self.first_edits[left], self.first_edits[right])
        return next((place for place in range(most) if sequences[left][place] != sequences[right][place]), most)

    def most_tokens(self, shared: int) -> float:
        """The size at which a tree's dense attention costs as much as computing the shared start again."""
        return sqrt(6 * self.d_model * shared)


@dataclass
class _Tree:
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    owners: list[int] = field(default_factory=list)
    paths: dict[int, list[int]] = field(default_factory=dict)
    """The nodes of each sequence."""

    def add(self, index: int, tokens: Tokens, shared: int = 0) -> Self:
        start, new = len(self.tokens), len(tokens) - shared
        before = next(reversed(self.paths.values()), [])
        self.paths[index] = [*before[:shared], *range(start, start + new)]
        self.tokens += tokens[shared:]
        self.positions += range(shared, len(tokens))
        self.owners += [index] * new
        return self


class Layout:
    """One pass: a tree in each batch row, padded on the left."""

    def __init__(self, trees: Sequence[_Tree]) -> None:
        self._trees = trees
        self.tokens, self.mask = left_pad([tree.tokens for tree in trees])
        self._positions = left_pad([tree.positions for tree in trees])[0].masked_fill(~self.mask, -1)
        self._owners = left_pad([tree.owners for tree in trees])[0]
        width = self.tokens.shape[1]
        self._paths = {
            index: (batch, [node + width - len(tree.tokens) for node in path])
            for batch, tree in enumerate(trees)
            for index, path in tree.paths.items()
        }
        self.members = list(self._paths)
        self.branches = any(tree.positions[-1] + 1 < len(tree.tokens) for tree in trees)

    def halves(self) -> list["Layout"]:
        middle = len(self._trees) // 2
        return [Layout(self._trees[:middle]), Layout(self._trees[middle:])]

    def frame(self, rows: Int[Tensor, " sequence"], lengths: Int[Tensor, " row"], room: int = 0) -> Frame:
        """`rows` names the input that each sequence came from."""
        return Frame(rows[self._owners], self._positions, (~self.mask).sum(dim=1), lengths, room)

    def places(self, wanted: Sequence[tuple[int, int]]) -> Places:
        """Where these positions of these sequences are."""
        paths = self._paths
        batch = torch.tensor([paths[index][0] for index, _ in wanted])
        return batch, torch.tensor([paths[index][1][position] for index, position in wanted])


def arrange(
    sequences: Sequence[Tokens], device: torch.device, sharing: Sharing | None, most_rows: int | None = None
) -> Iterator[Layout]:
    trees = _grow(sequences, sharing) if sharing else _chains(sequences)
    for group in length_groups([len(tree.tokens) for tree in trees], device, most_rows):
        yield Layout([trees[index] for index in group])


def in_order(sequences: Sequence[Tokens], most_rows: int | None = None) -> Iterator[Layout]:
    """A batch row for each sequence, as a plain hook expects."""
    chains, step = _chains(sequences), most_rows or len(sequences)
    return (Layout(chains[start : start + step]) for start in range(0, len(chains), step))


def _chains(sequences: Sequence[Tokens]) -> list[_Tree]:
    return [_Tree().add(index, tokens) for index, tokens in enumerate(sequences)]


def _grow(sequences: Sequence[Tokens], sharing: Sharing) -> list[_Tree]:
    trees: list[_Tree] = []
    before = None
    for index in sorted(range(len(sequences)), key=lambda index: sharing.order(index, sequences[index])):
        tokens = sequences[index]
        shared = 0 if before is None else sharing.common(sequences, before, index)
        # A sequence that only lengthens a tree's one line adds no waste, however long that is.
        if shared and (shared in (len(tokens), len(trees[-1].tokens)) or _has_room(trees[-1], tokens, shared, sharing)):
            trees[-1].add(index, tokens, shared)
        else:
            trees.append(_Tree().add(index, tokens))
        before = index
    return trees


def _has_room(tree: _Tree, tokens: Tokens, shared: int, sharing: Sharing) -> bool:
    return len(tree.tokens) + len(tokens) - 2 * shared <= sharing.most_tokens(shared)
