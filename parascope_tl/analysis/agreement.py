"""Kendall's tau between methods, and between scores: do they find the same paragraphs easy?"""

from itertools import combinations

import pandas as pd

from ..scoring.statistics import tau_interval

_PLACE = ["document", "paragraph"]


def between_methods(scored: pd.DataFrame, score: str = "cosine") -> pd.DataFrame:
    return _pairwise(scored.pivot_table(score, _PLACE, "method", sort=False))


def between_scores(scored: pd.DataFrame, method: str) -> pd.DataFrame:
    """Among one method's scores, and the lengths of the true paragraph and of the guess."""
    own = scored[scored.method == method]
    own = own.assign(**{"true length": own.tokens, "guess length": own.candidate.str.len()})
    judged = [name for name in own if name.startswith("judge_") and name != "judge_failed"]
    names = [name for name in ("cosine", "bleurt", "specific", "true length", "guess length") if name in own]
    values = own[names + judged].astype(float)
    values[judged] = values[judged].where(values[judged] >= 0)  # -1 says that a dimension does not apply
    return _pairwise(values.groupby([own.document, own.paragraph]).mean())


def _pairwise(table: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for first, second in combinations(table.columns, 2):
        both = table[[first, second]].dropna()
        tau = tau_interval(both[first], both[second], both.index.get_level_values("document"))
        rows.append({"first": first, "second": second, "n": len(both)} | tau._asdict())
    return pd.DataFrame(rows, columns=["first", "second", "n", "mean", "low", "high"])
