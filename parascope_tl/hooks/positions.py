"""Finding a row's real token positions inside a padded, cached batch."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import einops
import numpy as np
import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from ..errors import ParascopeError

At = int | Sequence[int] | Sequence[Sequence[int]] | Tensor
"""One position, the same several for every row, or a list of positions per row."""
NOWHERE = -2
"""A position that matches nothing: padding has -1."""


@dataclass(frozen=True)
class EachToken:
    """A list of positions for each input, of any lengths. `capture` gives one row per token."""

    positions: Sequence[Sequence[int]]


@dataclass(frozen=True)
class Frame:
    """What one forward pass holds."""

    rows: Int[Tensor, "batch token"]
    """The input that each token came from."""
    positions: Int[Tensor, "batch token"]
    """Each token's place among the real tokens of its row; -1 for padding."""
    padding: Int[Tensor, " batch"]
    """How many attention keys come before each row's first real token."""
    lengths: Int[Tensor, " row"]
    """The length of every input, from which negative positions count."""
    room: int = 0
    """How many positions past its input a row may reach by generating."""

    @cached_property
    def earliest(self) -> int:
        """No real token has a lower position."""
        return int(self.positions.min())

    @classmethod
    def of(
        cls,
        mask: Bool[Tensor, "batch key"],
        new: int,
        rows: Int[Tensor, " batch"],
        lengths: Int[Tensor, " row"],
        room: int = 0,
    ) -> Self:
        """The frame of the last `new` columns of `mask`."""
        positions = torch.where(mask, mask.cumsum(dim=1) - 1, -1)
        owners = einops.repeat(rows, "batch -> batch token", token=new)
        return cls(owners, positions[:, -new:], mask.int().argmax(dim=1), lengths, room)


def left_pad(rows: Sequence[Sequence[int]]) -> tuple[Int[Tensor, "batch token"], Bool[Tensor, "batch token"]]:
    width = max(map(len, rows))
    tokens = torch.tensor([[-1] * (width - len(row)) + list(row) for row in rows])
    return tokens.clamp(min=0), tokens >= 0


def resolve(at: At, lengths: Int[Tensor, " row"], room: int, what: str) -> Int[Tensor, "row position"]:
    """Each row's positions, counted from its start."""
    try:
        given = torch.atleast_2d(at.cpu() if isinstance(at, Tensor) else torch.from_numpy(np.array(at)))
    except (TypeError, ValueError):
        given = torch.empty(0)
    if given.ndim != 2 or not given.numel() or given.is_floating_point() or given.dtype == torch.bool:
        raise ParascopeError(
            f"{what}: at={at!r} is not a position. Give an integer, a list of them, or one equally long list per row."
        )
    if len(given) not in (1, len(lengths)):
        raise ParascopeError(f"{what}: `at` lists positions for {len(given)} rows, but there are {len(lengths)}.")
    given, ends = torch.broadcast_tensors(given.long(), einops.rearrange(lengths, "row -> row 1"))
    targets = torch.where(given < 0, given + ends, given)
    for row, slot in ((targets < 0) | (targets >= ends + room)).nonzero().tolist():
        length = int(lengths[row])
        raise ParascopeError(
            f"{what}: position {int(given[row, slot])} is out of range for row {row}, which has {length} "
            f"tokens. Use a position from {-length} to {length + room - 1}."
        )
    return targets


def resolve_ragged(at: At, lengths: Int[Tensor, " row"], room: int, what: str) -> Int[Tensor, "row position"]:
    """As `resolve`, where rows may list different numbers of positions. The spare ones are NOWHERE."""
    rows: Any = at
    if not (isinstance(at, list | tuple) and at and all(isinstance(own, list | tuple) for own in rows)):
        return resolve(at, lengths, room, what)
    counts = torch.tensor([len(own) for own in rows])
    most = max(1, int(counts.max()))
    targets = resolve([[*own, *[0] * (most - len(own))] for own in rows], lengths, room, what)
    return targets.masked_fill(torch.arange(most) >= counts.unsqueeze(1), NOWHERE)


@dataclass(frozen=True)
class Hits:
    """The tokens of a frame that are asked for: where they are, and whose they are."""

    batch: Int[Tensor, " hit"]
    column: Int[Tensor, " hit"]
    row: Int[Tensor, " hit"]
    slot: Int[Tensor, " hit"]
    """The index into the row's list of positions."""
    _moved: dict[torch.device, tuple[Tensor, Tensor]] = field(default_factory=dict)

    @classmethod
    def find(cls, frame: Frame, targets: Int[Tensor, "row position"] | None) -> Self:
        """With no targets, every real token is a hit."""
        here = einops.rearrange(frame.positions, "batch token -> batch token 1")
        found = here >= 0 if targets is None else here == targets[frame.rows]
        batch, column, slot = found.nonzero(as_tuple=True)
        return cls(batch, column, frame.rows[batch, column], slot)

    @classmethod
    def at(cls, places: tuple[Tensor, Tensor]) -> Self:
        """For reading, which needs no owners."""
        return cls(*places, *places)

    def on(self, device: torch.device) -> tuple[Int[Tensor, " hit"], Int[Tensor, " hit"]]:
        """The batch rows and columns, moved once however many sites use them."""
        if device not in self._moved:
            self._moved[device] = (self.batch.to(device), self.column.to(device))
        return self._moved[device]

    def __len__(self) -> int:
        return len(self.batch)


NO_HITS = Hits.at((torch.arange(0), torch.arange(0)))
_OVER_KEYS = re.compile(r"hook_(pattern|attn_scores)$")
_HEADS_FIRST = re.compile(rf"{_OVER_KEYS.pattern}|attn\.[qk]_norm\.|hook_[qk]_normed$")


def has_key_axis(site: str) -> bool:
    return _OVER_KEYS.search(site) is not None


def token_major(activation: Tensor, frame: Frame, site: str, hook: Any) -> Shaped[Tensor, "batch token ..."]:
    """A view of a hook point's tensor with the token axis second."""
    batch, width = frame.positions.shape
    axes = [axis for axis in (1, 2) if activation.ndim > axis and activation.shape[axis] == width]
    if not axes or len(activation) != batch:
        raise ParascopeError(
            f"{site} has the shape {tuple(activation.shape)}, which has no axes for {batch} rows and {width} "
            "tokens. Use a plain (name, function) hook there."
        )
    usual = getattr(hook, "pos_dim", None) or (2 if _HEADS_FIRST.search(site) else 1)
    return activation.movedim(usual if usual in axes else axes[0], 1)


def roll_keys(vectors: Shaped[Tensor, "hit head key"], shifts: Int[Tensor, " hit"]) -> Shaped[Tensor, "hit head key"]:
    """Roll each vector's key axis to the left, so that padding can be moved behind the real keys."""
    keys = vectors.shape[-1]
    index = (torch.arange(keys) + einops.rearrange(shifts, "hit -> hit 1 1")) % keys
    return vectors.gather(-1, index.to(vectors.device).expand_as(vectors))


def read(view: Shaped[Tensor, "batch token ..."], hits: Hits, frame: Frame, site: str) -> Shaped[Tensor, "hit ..."]:
    """A copy of the vectors at the hits."""
    vectors = view[hits.on(view.device)]
    return roll_keys(vectors, frame.padding[hits.batch]) if has_key_axis(site) else vectors


def write(
    view: Shaped[Tensor, "batch token ..."], hits: Hits, frame: Frame, site: str, vectors: Shaped[Tensor, "hit ..."]
) -> None:
    if has_key_axis(site):
        vectors = roll_keys(vectors, -frame.padding[hits.batch])
    view[hits.on(view.device)] = vectors.to(view.dtype)
