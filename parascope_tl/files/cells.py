"""What a table's cell may hold. Each converter refuses one with a ValueError that says what to write."""

import math
import re
import unicodedata
from collections.abc import Callable
from typing import Any

Converter = Callable[[Any], Any]

_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_LONGEST_NUMBER = 300  # a float holds no more digits


def without_nan(cell: Any) -> Any:
    """NaN is how pandas saves a gap."""
    return None if isinstance(cell, float) and math.isnan(cell) else cell


def as_it_is(cell: Any) -> Any:
    return cell


def as_text(cell: Any) -> str:
    if isinstance(cell, list | dict):
        raise ValueError(f"Make it a text, not a {type(cell).__name__}.")
    return "" if cell is None else str(cell).strip()


def as_name(cell: Any) -> str:
    """A text that rows are grouped by, so an accent is the same however it was typed."""
    return unicodedata.normalize("NFC", as_text(cell))


def as_number(cell: Any) -> float | None:
    """With a decimal point or comma. A blank cell is None."""
    text = as_text(cell)
    if len(text) > _LONGEST_NUMBER:
        raise ValueError("Make it a number of an ordinary size.")
    if isinstance(cell, int | float) or not text:
        return cell if text else None
    if _THOUSANDS.fullmatch(text):
        raise ValueError("Its comma could mark decimals or thousands. Use a decimal point, or no separator.")
    try:
        return int(text) if text.isdecimal() else without_nan(float(text.replace(",", ".")))
    except ValueError:
        raise ValueError("Make it a number.") from None


def one_of(*words: str) -> Converter:
    """In any letter case."""

    def convert(cell: Any) -> str:
        if (word := as_text(cell).casefold()) not in words:
            raise ValueError(f"Use {' or '.join(words)}.")
        return word

    return convert
