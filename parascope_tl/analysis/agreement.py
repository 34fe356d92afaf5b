"""Kendall's tau between methods, and between scores: do they find the same paragraphs easy?"""

from itertools import combinations

import pandas as pd

from ..scoring.statistics import tau_interval

_PLACE = ["document", "paragraph"]


def between_methods(scored: pd.DataFrame, score: str = "cosine") -> pd.DataFrame:
    """Kendall's tau between each two methods' scores of the same paragraphs.

    Args:
        scored: Scored decodings, a row for each sample.
        score: The column to compare.

    Returns:
        For each `first` and `second`, the count `n`, tau as `mean`, and its interval over documents, `low` to `high`.
    """
    return _pairwise(scored.pivot_table(score, _PLACE, "method", sort=False))


def between_scores(scored: pd.DataFrame, method: str) -> pd.DataFrame:
    """Kendall's tau among one method's scores and the lengths of the true paragraph and of the guess.

    Args:
        scored: Scored decodings, a row for each sample.
        method: The method whose rows are used.

    Returns:
        For each `first` and `second`, the count `n`, tau as `mean`, and its interval over documents, `low` to `high`.
    """
    rows = scored[scored.method == method]
    rows = rows.assign(**{"true length": rows.tokens, "guess length": rows.candidate.str.len()})
    judged = [name for name in rows if name.startswith("judge_") and name != "judge_failed"]
    names = [name for name in ("cosine", "bleurt", "specific", "true length", "guess length") if name in rows]
    values = rows[names + judged].astype(float)
    values[judged] = values[judged].where(values[judged] >= 0)  # -1 says that a dimension does not apply
    return _pairwise(values.groupby([rows.document, rows.paragraph]).mean())


def _pairwise(table: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for first, second in combinations(table.columns, 2):
        both = table[[first, second]].dropna()
        tau = tau_interval(both[first], both[second], both.index.get_level_values("document"))
        rows.append({"first": first, "second": second, "n": len(both)} | tau._asdict())
    return pd.DataFrame(rows, columns=["first", "second", "n", "mean", "low", "high"])
