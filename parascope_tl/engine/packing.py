"""Packing token sequences into forward passes, so that a prefix which several share is computed once.

Such sequences form a tree, which takes one batch row in depth-first order. Each token then attends to its ancestors.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from math import sqrt
from typing import Self

import torch
from jaxtyping import Int
from torch import Tensor

from ..hardware import length_groups
from ..hooks.positions import Sequences, TokenMap, left_pad

Tokens = Sequence[int]
Places = tuple[Int[Tensor, " place"], Int[Tensor, " place"]]
"""Batch rows and columns."""


@dataclass(frozen=True)
class Sharing:
    """How far token lists may share a prefix: to the first edit of either, unless they get the same edits."""

    first_edits: Sequence[int]
    edit_groups: Sequence[int]
    """Lists with the same number get the same edits."""
    d_model: int

    def order(self, index: int, tokens: Tokens) -> tuple:
        first = self.first_edits[index]
        return list(tokens[:first]), self.edit_groups[index] if first < len(tokens) else -1, list(tokens[first:])

    def common(self, lists: Sequence[Tokens], left: int, right: int) -> int:
        most = min(len(lists[left]), len(lists[right]))
        if self.edit_groups[left] != self.edit_groups[right]:
            most = min(most, self.first_edits[left], self.first_edits[right])
        return next((place for place in range(most) if lists[left][place] != lists[right][place]), most)

    def most_tokens(self, shared: int) -> float:
        """The size at which a tree's dense attention costs as much as computing the shared prefix again."""
        return sqrt(6 * self.d_model * shared)


@dataclass
class _Tree:
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    owners: list[int] = field(default_factory=list)
    paths: dict[int, list[int]] = field(default_factory=dict)
    """The nodes of each token list."""

    def add(self, index: int, tokens: Tokens, shared: int = 0) -> Self:
        start, new = len(self.tokens), len(tokens) - shared
        before = next(reversed(self.paths.values()), [])
        self.paths[index] = [*before[:shared], *range(start, start + new)]
        self.tokens += tokens[shared:]
        self.positions += range(shared, len(tokens))
        self.owners += [index] * new
        return self


class PackedBatch:
    """One pass: a tree in each batch row, padded on the left. Its `members` are indices into the packed lists."""

    def __init__(self, trees: Sequence[_Tree], lists: Sequence[Tokens], sequence_of: Int[Tensor, " list"]) -> None:
        self._trees, self._lists, self._sequence_of = trees, lists, sequence_of
        self.tokens, self.mask = left_pad([tree.tokens for tree in trees])
        width = self.tokens.shape[1]
        self._paths = {
            index: (batch, [node + width - len(tree.tokens) for node in path])
            for batch, tree in enumerate(trees)
            for index, path in tree.paths.items()
        }
        self.members = list(self._paths)
        self.branches = any(tree.positions[-1] + 1 < len(tree.tokens) for tree in trees)

    def halves(self) -> list["PackedBatch"]:
        middle = len(self._trees) // 2
        return [
            PackedBatch(half, self._lists, self._sequence_of) for half in (self._trees[:middle], self._trees[middle:])
        ]

    def without_copies(self, kinds: Sequence[Hashable]) -> tuple["PackedBatch", Tensor] | None:
        """A pass with each token list once for each of its sequences' `kinds`, and each token's row and column there.

        None unless that pass is at most half the size.
        """
        firsts: dict[Hashable, int] = {}
        kind_of = [kinds[sequence] for sequence in self._sequence_of[self.members].tolist()]
        twins = [firsts.setdefault((k, *self._lists[m]), m) for k, m in zip(kind_of, self.members, strict=True)]
        if 2 * len(firsts) * max(len(self._lists[member]) for member in self.members) > self.tokens.numel():
            return None
        fewer = PackedBatch([_Tree().add(m, self._lists[m]) for m in firsts.values()], self._lists, self._sequence_of)
        ours, theirs = (
            [(member, place) for member in members for place in range(len(self._lists[member]))]
            for members in (self.members, twins)
        )
        sources = torch.full((2, *self.tokens.shape), -1)  # padding gets some real token's state
        sources[:, *self.places(ours)] = torch.stack(fewer.places(theirs))
        return fewer, sources

    def token_map(self, sequences: Sequences) -> TokenMap:
        positions = left_pad([tree.positions for tree in self._trees])[0].masked_fill(~self.mask, -1)
        owners = left_pad([tree.owners for tree in self._trees])[0]
        padding = (~self.mask).sum(dim=1)
        return TokenMap(
            sequences, self._sequence_of[owners], positions, padding, lambda *at: self._lists[int(owners[at])]
        )

    def places(self, wanted: Sequence[tuple[int, int]]) -> Places:
        """Where these positions of these members are."""
        paths = self._paths
        batch = torch.tensor([paths[index][0] for index, _ in wanted])
        return batch, torch.tensor([paths[index][1][position] for index, position in wanted])


def pack_by_length(
    lists: Sequence[Tokens],
    sequence_of: Int[Tensor, " list"],
    device: torch.device,
    sharing: Sharing | None,
    most_rows: int | None,
    may_pad: bool,
) -> Iterator[PackedBatch]:
    trees = _grow(lists, sharing) if sharing else _chains(lists)
    for group in length_groups([len(tree.tokens) for tree in trees], device, most_rows):
        for _, alike in groupby((trees[index] for index in group), key=lambda tree: may_pad or len(tree.tokens)):
            yield PackedBatch(list(alike), lists, sequence_of)


def pack_in_order(
    lists: Sequence[Tokens], sequence_of: Int[Tensor, " list"], most_rows: int | None
) -> Iterator[PackedBatch]:
    """A batch row for each list, as a plain hook expects."""
    chains, step = _chains(lists), most_rows or len(lists)
    return (PackedBatch(chains[start : start + step], lists, sequence_of) for start in range(0, len(chains), step))


def _chains(lists: Sequence[Tokens]) -> list[_Tree]:
    return [_Tree().add(index, tokens) for index, tokens in enumerate(lists)]


def _grow(lists: Sequence[Tokens], sharing: Sharing) -> list[_Tree]:
    trees: list[_Tree] = []
    before = None
    for index in sorted(range(len(lists)), key=lambda index: sharing.order(index, lists[index])):
        tokens = lists[index]
        shared = 0 if before is None else sharing.common(lists, before, index)
        # A list that only lengthens a tree's one line adds no waste, however long that is.
        if shared and (shared in (len(tokens), len(trees[-1].tokens)) or _fits(trees[-1], tokens, shared, sharing)):
            trees[-1].add(index, tokens, shared)
        else:
            trees.append(_Tree().add(index, tokens))
        before = index
    return trees


def _fits(tree: _Tree, tokens: Tokens, shared: int, sharing: Sharing) -> bool:
    return len(tree.tokens) + len(tokens) - 2 * shared <= sharing.most_tokens(shared)
