"""Reading the tables that `decode` and `score` write, also after a spreadsheet has saved them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from ..analysis.results import tokens_shown
from ..decoders.continuation import Continuation
from ..decoders.controls import ContextOnly, PreviousParagraph
from ..errors import ParascopeError
from ..files.cells import as_it_is, as_name, as_number
from ..files.tables import Record, read_table
from ..scoring.planning import require_one_truth
from ..scoring.rubrics import PARAGRAPH_RUBRIC

PLACE = ["document", "paragraph", "tokens"]
"""The columns from `decode` that specificity needs."""
_VERDICTS = [f"judge_{dimension.name}" for dimension in PARAGRAPH_RUBRIC]
_SCORES = ["cosine", "bleurt", "specific", "chance", *_VERDICTS]
_OTHERS = ["model", "encoder", "cut", "cosine_truncated", "bleurt_truncated", "judge_failed"]


def read_candidates(path: Path, numbers: Sequence[str] = ()) -> list[Record]:
    converters = dict.fromkeys([*PLACE, *_SCORES, *_OTHERS], as_it_is) | dict.fromkeys(numbers, as_number)
    return list(read_table(path, ["reference", "candidate"], ["method"], ["candidate"], converters))


def read_scored(path: Path) -> pd.DataFrame:
    converters = dict.fromkeys(_OTHERS, as_it_is) | dict.fromkeys([*PLACE, *_SCORES], as_number) | {"method": _method}
    required = ["method", "reference", "candidate", *PLACE, "cosine"]
    table = pd.DataFrame(read_table(path, required, may_be_blank=["candidate"], converters=converters))
    if "judge_failed" in table and (missing := [name for name in _VERDICTS if name not in table]):
        raise ParascopeError(f"{path} has judge_failed but no {missing[0]}. Keep all the judge's columns, or none.")
    require_one_truth(table)
    return table.astype({name: float for name in _SCORES if name in table})


def _method(cell: Any) -> str:
    """The methods that a report compares others with are known in any letter case."""
    name = as_name(cell)
    plain = " ".join(name.casefold().split())
    is_known = plain in (Continuation.name, ContextOnly.name, PreviousParagraph.name) or tokens_shown(plain) is not None
    return plain if is_known else name
