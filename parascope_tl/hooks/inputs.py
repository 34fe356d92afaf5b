"""From what a caller passes to checked token lists and the rows to capture."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import ParascopeError
from ..text.codec import Codec
from ..text.documents import Document
from .activations import Row
from .positions import At, EachToken, resolve

Input = str | Sequence[int] | Tensor | Document
Inputs = Input | Sequence[Input]


def as_list(inputs: Any) -> list[Any]:
    """Several inputs, also when one is given alone."""
    if isinstance(inputs, str | Document):
        return [inputs]
    items = inputs.tolist() if hasattr(inputs, "tolist") else list(inputs)
    if not items:
        raise ParascopeError("The input is empty. Pass at least one text, token list or Document.")
    return [items] if isinstance(items[0], int) else items


def token_lists(items: Sequence[Input], codec: Codec, cfg: Any, new_tokens: int = 0) -> list[list[int]]:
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


def _tokens(item: Input, row: int, codec: Codec) -> list[int]:
    if isinstance(item, Document):
        return item.tokens
    if isinstance(item, str):
        return codec.encode(item) if item else []
    try:
        return [operator.index(token) for token in (item.tolist() if isinstance(item, Tensor) else item)]
    except TypeError:
        raise ParascopeError(f"Input {row} is {item!r:.60}. Pass a text, a list of ids or a Document.") from None


def rows_to_capture(items: Sequence[Input], tokens: Sequence[Sequence[int]], at: At | EachToken | None) -> list[Row]:
    """One row per boundary or, with `at`, one per input."""
    if at is None:
        return [row for index, item in enumerate(items) for row in _checked_boundaries(index, item)]
    if isinstance(at, EachToken):
        return [
            Row(n, (place,), _paragraph_after(items[n], place))
            for n, places in enumerate(at.positions)
            for place in places
        ]
    targets = resolve(at, torch.tensor([len(own) for own in tokens]), 0, "capture").tolist()
    return [
        Row(index, tuple(own), _paragraph_after(item, own[-1]))
        for index, (item, own) in enumerate(zip(items, targets, strict=True))
    ]


def boundary_rows(index: int, document: Document) -> list[Row]:
    return [Row(index, (paragraph.boundary,), number) for number, paragraph in enumerate(document.paragraphs)]


def _checked_boundaries(index: int, item: Input) -> list[Row]:
    if not isinstance(item, Document):
        raise ParascopeError(
            f"Input {index} is not a Document, so it has no boundary. Make one with scope.read(prompt, text), "
            "or name positions with at=, such as at=-1."
        )
    if not item.paragraphs:
        raise ParascopeError(
            f"Document {index} has no boundary, because its text is blank. Leave it out, or pass at=-1."
        )
    return boundary_rows(index, item)


def _paragraph_after(item: Input, position: int) -> int | None:
    paragraphs = item.paragraphs if isinstance(item, Document) else []
    return next((index for index, paragraph in enumerate(paragraphs) if position + 1 < paragraph.end), None)
