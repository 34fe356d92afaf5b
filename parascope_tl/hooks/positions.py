"""From the positions that a caller names to places in a padded, cached batch."""

import re
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Self

import einops
import numpy as np
import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..errors import ParascopeError
from ..text import documents
from ..text.boundaries import BoundaryRule
from ..text.codec import Codec
from ..text.documents import Document
from ..text.selectors import Boundaries, Selector, Trigger


@dataclass(frozen=True)
class EachToken:
    """Positions for each input, in lists of any lengths. `capture` gives one row per token.

    Args:
        positions: A list of positions for each input.
    """

    positions: Sequence[Sequence[int]]


At = (
    int | Sequence[int] | Sequence[Sequence[int]] | Tensor | slice | Literal["all", "boundaries"] | Selector | EachToken
)
"""One position, the same several for every row, a list for each row, a slice, or positions by meaning."""
NOWHERE = -2
"""A position that matches nothing: padding has -1."""
NEVER = 2**31
"""A position that nothing reaches."""
_TRIGGER_WINDOW = 32


@dataclass(frozen=True, eq=False)
class Sequences:
    """The token sequences of one call, as its edits see them."""

    tokens: Sequence[Sequence[int]]
    prompt_lengths: Sequence[int]
    """Where negative positions count from."""
    limits: Sequence[int]
    """How many positions each may come to have."""
    codec: Codec
    rule: BoundaryRule
    documents: Sequence[Document | None] = ()
    given_rows: Sequence[int] | None = None
    """The caller's row for each sequence, where several have one row's edits."""
    n_contrasts: int = 0
    """How many, at the end, are the contrast prompts of guidance."""

    @cached_property
    def rows(self) -> Int[Tensor, " sequence"]:
        return torch.tensor(self.given_rows) if self.given_rows else torch.arange(len(self))

    @cached_property
    def n_rows(self) -> int:
        return int(self.rows.max()) + 1

    def document(self, index: int) -> Document:
        known = self.documents[index] if index < len(self.documents) else None
        return known or documents.of_tokens(self.codec, self.tokens[index])

    def __len__(self) -> int:
        return len(self.prompt_lengths)


@dataclass(frozen=True, eq=False)
class TokenMap:
    """Which token of which sequence stands at each place of one forward pass."""

    sequences: Sequences
    owners: Int[Tensor, "batch token"]
    """The sequence that each token came from."""
    positions: Int[Tensor, "batch token"]
    """Each token's place among the real tokens of its sequence; -1 for padding."""
    padding: Int[Tensor, " batch"]
    """How many attention keys come before each batch row's first real token."""
    tokens_at: Callable[[int, int], Sequence[int]]
    """For a batch row and a column, the ids of that token's sequence, up to it at least."""

    @cached_property
    def earliest(self) -> int:
        """No real token has a lower position."""
        return int(self.positions.min())

    @classmethod
    def of_mask(
        cls,
        sequences: Sequences,
        owners: Int[Tensor, " batch"],
        mask: Bool[Tensor, "batch key"],
        new: int,
        tokens_of: Callable[[int], Sequence[int]],
    ) -> Self:
        """For a pass over the last `new` columns of `mask`, with one sequence in each batch row."""
        positions = torch.where(mask, mask.cumsum(dim=1) - 1, -1)[:, -new:]
        repeated = einops.repeat(owners, "batch -> batch token", token=new)
        return cls(sequences, repeated, positions, mask.int().argmax(dim=1), lambda batch, _: tokens_of(batch))


@dataclass(frozen=True)
class TokenIndices:
    """Some tokens of a pass: where they are, and whose they are."""

    batch: Int[Tensor, " token"]
    column: Int[Tensor, " token"]
    row: Int[Tensor, " token"]
    """The caller's row."""
    slot: Int[Tensor, " token"]
    """The index into that row's list of positions."""
    _moved: dict[torch.device, tuple[Tensor, Tensor]] = field(default_factory=dict)

    @classmethod
    def at(cls, places: Sequence[Tensor]) -> Self:
        """For reading, which needs no owners."""
        batch, column = places
        return cls(batch, column, batch, column)

    def on(self, device: torch.device) -> tuple[Int[Tensor, " token"], Int[Tensor, " token"]]:
        """The batch rows and columns, moved once however many sites use them."""
        if device not in self._moved:
            self._moved[device] = (self.batch.to(device), self.column.to(device))
        return self._moved[device]

    def __len__(self) -> int:
        return len(self.batch)


NO_TOKENS = TokenIndices.at((torch.arange(0), torch.arange(0)))


def left_pad(rows: Sequence[Sequence[int]]) -> tuple[Int[Tensor, "batch token"], Bool[Tensor, "batch token"]]:
    width = max(map(len, rows))
    tokens = torch.tensor([[-1] * (width - len(row)) + list(row) for row in rows])
    return tokens.clamp(min=0), tokens >= 0


def normalised(at: At | None) -> Any:
    """`at` without its short forms. None stands for every token, and lists of unequal length become `EachToken`."""
    if isinstance(at, str):
        if at not in ("all", "boundaries"):
            raise ParascopeError(f'at={at!r:.60} is not a position. Use "all", "boundaries" or pt.Span({at!r:.60}).')
        return None if at == "all" else Boundaries()
    rows: Any = at if isinstance(at, list | tuple) else ()
    if rows and all(isinstance(row, list | tuple) for row in rows) and (len(set(map(len, rows))) > 1 or not rows[0]):
        return EachToken(rows)
    return at


class Targets:
    """Where an edit applies. With `contrast`, only to guidance's contrast prompts, or only to the others."""

    def __init__(self, at: At | None, label: str, contrast: bool | None = None) -> None:
        self.at, self._label, self._contrast = normalised(at), label, contrast
        self._sequences: Sequences | None = None
        self._found: tuple[TokenMap | None, TokenIndices] = None, NO_TOKENS

    @property
    def is_open_ended(self) -> bool:
        """Whether its positions cannot be listed before the model has written."""
        return self.at is None or isinstance(self.at, Trigger)

    def table(self, sequences: Sequences) -> Int[Tensor, "sequence slot"]:
        """Each sequence's positions, counted from its start, then NOWHERE. Raises for one that is out of range."""
        self._prepare(sequences)
        return self._table

    def span(self, sequences: Sequences) -> tuple[Int[Tensor, " sequence"], Int[Tensor, " sequence"]]:
        """The first and the last position at which it may apply."""
        table = self.table(sequences)
        if self.is_open_ended:
            return torch.where(self._applies, 0, NEVER), torch.where(self._applies, NEVER, -1)
        return table.masked_fill(table == NOWHERE, NEVER).amin(dim=1), table.amax(dim=1)

    def signatures(self, sequences: Sequences) -> list[Hashable]:
        """Equal for sequences in which it applies at the same places, as far as their tokens are the same."""
        table = self.table(sequences)
        if self.is_open_ended:
            starts = sequences.prompt_lengths if self.at else [0] * len(sequences)
            return list(zip(self._applies.tolist(), starts, strict=True))
        return list(map(tuple, table.tolist()))

    def find(self, token_map: TokenMap) -> TokenIndices:
        if self._found[0] is not token_map:
            self._found = token_map, self._find(token_map)
        return self._found[1]

    def slots_at(
        self, sequences: Sequences, owners: Int[Tensor, "*place"], positions: Int[Tensor, "*place"]
    ) -> Int[Tensor, "*place"]:
        """For each token, its index in its sequence's list, or -1 if it is not listed."""
        self._prepare(sequences)
        wanted = (owners * 2 * NEVER + positions).contiguous()
        place = torch.searchsorted(self._keys, wanted).clamp_(max=len(self._keys) - 1)
        is_listed = (self._keys[place] == wanted) & (positions >= 0)
        return torch.where(is_listed, self._order[place] % self._table.shape[1], -1)

    def _find(self, token_map: TokenMap) -> TokenIndices:
        sequences, owners, positions = token_map.sequences, token_map.owners, token_map.positions
        self._prepare(sequences)
        if self.is_open_ended:
            slots = torch.where((positions >= 0) & self._applies[owners], 0, -1)
        elif self._latest < token_map.earliest:  # as in most steps of a generation
            return NO_TOKENS
        else:
            slots = self.slots_at(sequences, owners, positions)
        for batch, column in (slots >= 0).nonzero().tolist() if isinstance(self.at, Trigger) else ():
            slots[batch, column] = 0 if self._fires(token_map, batch, column) else -1
        batch, column = (slots >= 0).nonzero(as_tuple=True)
        return TokenIndices(batch, column, sequences.rows[owners[batch, column]], slots[batch, column])

    def _fires(self, token_map: TokenMap, batch: int, column: int) -> bool:
        sequences, end = token_map.sequences, int(token_map.positions[batch, column]) + 1
        reply_start = sequences.prompt_lengths[int(token_map.owners[batch, column])]
        if end < reply_start:
            return False
        tokens, start = token_map.tokens_at(batch, column), max(reply_start, end - _TRIGGER_WINDOW)
        return self.at.fires(sequences.codec.pieces(tokens[start:end], tokens[:start]), sequences.rule)

    def _prepare(self, sequences: Sequences) -> None:
        if sequences is self._sequences:
            return
        is_contrast = torch.arange(len(sequences)) >= len(sequences) - sequences.n_contrasts
        self._applies = torch.ones_like(is_contrast) if self._contrast is None else is_contrast == self._contrast
        if self.is_open_ended:
            table = torch.full((len(sequences), 1), NOWHERE)
        elif isinstance(self.at, slice | Selector):
            applies = enumerate(self._applies.tolist())
            table = _padded([self._select(sequences, index) if does else [] for index, does in applies], NOWHERE)
        else:
            table = self._counted_from_the_start(sequences)
        self._keys, self._order = (table + 2 * NEVER * torch.arange(len(table)).unsqueeze(1)).flatten().sort()
        self._table, self._latest, self._sequences = table, int(table.max()), sequences

    def _select(self, sequences: Sequences, index: int) -> Sequence[int]:
        if isinstance(self.at, slice):
            length = sequences.prompt_lengths[index]
            start, stop = (max(0, end + length) if end and end < 0 else end for end in (self.at.start, self.at.stop))
            return range(sequences.limits[index])[start : stop : self.at.step]
        document = sequences.document(index)
        with suppress(ParascopeError):  # the prompt comes first, so an edit stays where it was before the reply
            return self.at.find(documents.cut(document, sequences.prompt_lengths[index]))
        try:
            return self.at.find(document)
        except ParascopeError as error:
            raise ParascopeError(f"{self._label}, row {int(sequences.rows[index])}: {error}") from None

    def _counted_from_the_start(self, sequences: Sequences) -> Int[Tensor, "sequence slot"]:
        given = self._as_table()
        if len(given) not in (1, sequences.n_rows):
            raise ParascopeError(
                f"{self._label}: `at` lists positions for {len(given)} rows, but there are {sequences.n_rows}."
            )
        given = given.expand(sequences.n_rows, -1)[sequences.rows]
        lengths, limits = torch.tensor([sequences.prompt_lengths, sequences.limits]).unsqueeze(2)
        table, is_listed = torch.where(given < 0, given + lengths, given), (given != NEVER) & self._applies[:, None]
        # The model may have stopped writing before a position that an edit was meant for.
        has_ended = [bool(known and known.finish) for known in sequences.documents] or [False] * len(sequences)
        is_listed &= ~(torch.tensor(has_ended).unsqueeze(1) & (table >= limits))
        for index, slot in (is_listed & ((table < 0) | (table >= limits))).nonzero().tolist():
            raise ParascopeError(
                f"{self._label}: position {int(given[index, slot])} is out of range for row "
                f"{int(sequences.rows[index])}, which has {int(lengths[index])} tokens. Use a position from "
                f"{-int(lengths[index])} to {int(limits[index]) - 1}."
            )
        return table.masked_fill(~is_listed, NOWHERE)

    def _as_table(self) -> Int[Tensor, "row slot"]:
        at = self.at
        try:
            if isinstance(at, EachToken):
                return _padded(at.positions, NEVER)
            given = torch.atleast_2d(at.cpu() if isinstance(at, Tensor) else torch.from_numpy(np.array(at)))
        except (TypeError, ValueError):
            given = torch.empty(0)
        if given.ndim != 2 or not given.numel() or given.is_floating_point() or given.dtype == torch.bool:
            raise ParascopeError(
                f"{self._label}: at={at!r:.80} is not a position. Give an integer, a list of them, a list for each "
                'row, a slice, "all", "boundaries", or a selector such as pt.Span.'
            )
        return given.long()


def _padded(rows: Sequence[Sequence[int]], filler: int) -> Int[Tensor, "row slot"]:
    tensors = [torch.from_numpy(np.array(row or [filler]).astype(np.int64, casting="safe")) for row in map(list, rows)]
    return pad_sequence(tensors, batch_first=True, padding_value=filler)


_OVER_KEYS = re.compile(r"hook_(pattern|attn_scores)$")
_HEADS_FIRST = re.compile(rf"{_OVER_KEYS.pattern}|attn\.[qk]_norm\.|hook_[qk]_normed$")


def has_key_axis(site: str) -> bool:
    return _OVER_KEYS.search(site) is not None


def token_major(activation: Tensor, token_map: TokenMap, site: str, hook: Any) -> Shaped[Tensor, "batch token ..."]:
    """A view of a hook point's tensor with the token axis second."""
    batch, width = token_map.positions.shape
    if activation.ndim == 2 and len(activation) == batch * width and site.startswith("blocks."):  # as routers have it
        return activation.unflatten(0, (batch, width))
    axes = [axis for axis in (1, 2) if activation.ndim > axis and activation.shape[axis] == width]
    if not axes or len(activation) != batch:
        raise ParascopeError(
            f"{site} has the shape {tuple(activation.shape)}, which has no axes for {batch} rows and {width} "
            "tokens. Use a plain (name, function) hook there."
        )
    usual = getattr(hook, "pos_dim", None) or (2 if _HEADS_FIRST.search(site) else 1)
    return activation.movedim(usual if usual in axes else axes[0], 1)


def read(
    view: Shaped[Tensor, "batch token ..."], indices: TokenIndices, token_map: TokenMap, site: str
) -> Shaped[Tensor, "chosen ..."]:
    """A copy of the chosen tokens' vectors."""
    vectors = view[indices.on(view.device)]
    return _roll_keys(vectors, token_map.padding[indices.batch]) if has_key_axis(site) else vectors


def write(
    view: Shaped[Tensor, "batch token ..."],
    indices: TokenIndices,
    token_map: TokenMap,
    site: str,
    vectors: Shaped[Tensor, "chosen ..."],
) -> None:
    if has_key_axis(site):
        vectors = _roll_keys(vectors, -token_map.padding[indices.batch])
    view[indices.on(view.device)] = vectors.to(view.dtype)


def _roll_keys(vectors: Shaped[Tensor, "chosen head key"], shifts: Int[Tensor, " chosen"]) -> Tensor:
    """Roll each vector's key axis to the left, so that padding can be moved behind the real keys."""
    keys = vectors.shape[-1]
    index = (torch.arange(keys) + einops.rearrange(shifts, "chosen -> chosen 1 1")) % keys
    return vectors.gather(-1, index.to(vectors.device).expand_as(vectors))
