"""From what a caller passes to checked token lists, and to the rows that a capture has."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..errors import ParascopeError
from ..text.codec import Codec, Prompt
from ..text.documents import Document
from ..text.selectors import Boundaries, Selector
from .activations import Row
from .positions import NOWHERE, At, EachToken, Sequences, Targets, normalised

Input = Prompt | Sequence[int] | Tensor | Document
"""A text as it is, a conversation, a list of ids, or a Document."""
Inputs = Input | Sequence[Input]


def as_list(inputs: Any) -> list[Any]:
    """Several inputs, also when one is given alone."""
    if isinstance(inputs, str | Document):
        return [inputs]
    items = inputs.tolist() if hasattr(inputs, "tolist") else list(inputs)
    if not items:
        raise ParascopeError("The input is empty. Pass at least one text, token list or Document.")
    return [items] if isinstance(items[0], int | Mapping) else items


def token_lists(items: Sequence[Any], codec: Codec, cfg: Any, new_tokens: int = 0) -> list[list[int]]:
    """Each input's ids, which with `new_tokens` more must fit the model's context."""
    rows = [_tokens(item, row, codec) for row, item in enumerate(items)]
    for row, tokens in enumerate(rows):
        if not tokens:
            raise ParascopeError(f"Input {row} is empty. Give it at least one token, or leave it out.")
        if min(tokens) < 0 or max(tokens) >= cfg.d_vocab:
            raise ParascopeError(f"Input {row} has ids outside 0 to {cfg.d_vocab - 1}. Use this model's tokenizer.")
        if len(tokens) + new_tokens > cfg.n_ctx:
            more = f" and max_tokens is {new_tokens}" if new_tokens else ""
            fix = f", or lower max_tokens to {cfg.n_ctx - len(tokens)}" if len(tokens) < cfg.n_ctx else ""
            raise ParascopeError(
                f"Input {row} has {len(tokens)} tokens{more}, but the model's context holds {cfg.n_ctx}. "
                f"Shorten the input{fix}."
            )
    return rows


def _tokens(item: Any, row: int, codec: Codec) -> list[int]:
    if isinstance(item, Document):
        return item.tokens
    if isinstance(item, str):
        return codec.encode(item) if item else []
    try:
        return [operator.index(token) for token in (item.tolist() if isinstance(item, Tensor) else item)]
    except TypeError:
        raise ParascopeError(
            f"Input {row} is {item!r:.60}. Pass a text, a conversation, a list of ids or a Document."
        ) from None


def is_per_token(at: At | None) -> bool:
    """Whether a capture at these positions has a row for each token, and not one for each input."""
    at = normalised("boundaries" if at is None else at)
    return at is None or isinstance(at, slice | Selector | EachToken)


def rows_to_capture(sequences: Sequences, at: At | None) -> list[Row]:
    """Negative positions count from the end of the whole input here, also in a Document."""
    documents, chosen = sequences.documents, normalised("boundaries" if at is None else at)
    if isinstance(chosen, Boundaries):
        rows = [row for index, document in enumerate(documents) for row in _checked_boundaries(index, document)]
        rows = [row for row in rows if chosen.part in (None, _part_of(documents, row))]
    else:
        if isinstance(chosen, Selector):
            places = [_found(chosen, sequences, index) for index in range(len(sequences))]
        else:
            whole = replace(sequences, prompt_lengths=sequences.limits, documents=())
            table = Targets(slice(None) if chosen is None else chosen, "capture").table(whole).tolist()
            places = [[position for position in row if position != NOWHERE] for row in table]
        groups = [[(position,) for position in row] if is_per_token(at) else [tuple(row)] for row in places]
        rows = [
            Row(index, group, _paragraph_after(documents[index], group[-1]))
            for index, row in enumerate(groups)
            for group in row
        ]
    if not rows:
        raise ParascopeError(f"at={at!r:.80} names no token of these inputs. Check the positions.")
    return rows


def positions_by_input(rows: Sequence[Row], inputs: int) -> list[list[int]]:
    wanted: list[list[int]] = [[] for _ in range(inputs)]
    for row in rows:
        wanted[row.document] += row.positions
    return wanted


def boundary_rows(index: int, document: Document) -> list[Row]:
    return [Row(index, (paragraph.boundary,), number) for number, paragraph in enumerate(document.paragraphs)]


def _part_of(documents: Sequence[Any], row: Row) -> str:
    return documents[row.document].paragraphs[row.paragraph].part


def _found(selector: Selector, sequences: Sequences, index: int) -> list[int]:
    try:
        return selector.find(sequences.document(index))
    except ParascopeError as error:
        raise ParascopeError(f"Input {index}: {error}") from None


def _checked_boundaries(index: int, document: Document | None) -> list[Row]:
    if document is None:
        raise ParascopeError(
            f"Input {index} is not a Document, so it has no boundary. Make one with scope.read(prompt, text), "
            "or name positions with at=, such as at=-1."
        )
    if not document.paragraphs:
        raise ParascopeError(
            f"Document {index} has no boundary, because its text is blank. Leave it out, or pass at=-1."
        )
    return boundary_rows(index, document)


def _paragraph_after(document: Document | None, position: int) -> int | None:
    paragraphs = document.paragraphs if document else []
    return next((index for index, paragraph in enumerate(paragraphs) if position + 1 < paragraph.end), None)
