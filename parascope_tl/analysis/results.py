"""The results table of scored decodings, with intervals that resample documents."""

import re

import pandas as pd

from ..decoders.baselines import Blind
from ..scoring.statistics import summarise
from ..scoring.table import MIN_TOKENS, lookahead


def long_enough(scored: pd.DataFrame, min_tokens: int = MIN_TOKENS) -> pd.DataFrame:
    """The paper's filter: a shorter paragraph would be all but given away by cheat-10."""
    return scored[scored.tokens >= min_tokens]


def method_scores(scored: pd.DataFrame) -> pd.DataFrame:
    """Each method's mean scores, with 95% intervals that resample documents.

    Args:
        scored: The table of `decode_all`, joined with that of `score_table`.

    Returns:
        `n`, `mean`, `low` and `high` for each `score` and `method`. The score "lookahead" is the cosine read off
        the curve of the table's cheat-k baselines.
    """
    scores = [score for score in ("cosine", "bleurt", "specific", "chance") if score in scored]
    parts = {score: summarise(scored, score, ["method"], groups="document") for score in scores}
    cosine = parts["cosine"]
    shown = {method: tokens_shown(method) for method in cosine.method}
    curve = {k: mean for k, mean in zip(shown.values(), cosine["mean"], strict=True) if k is not None}
    ends = ["mean", "low", "high"]
    parts["lookahead"] = cosine.assign(**cosine[ends].map(lambda score: lookahead(score, curve)))
    return pd.concat(parts, names=["score"]).reset_index("score").reset_index(drop=True)


def tokens_shown(method: str) -> int | None:
    match = re.fullmatch(r"cheat-(\d+)", method)
    return int(match[1]) if match else 0 if method == Blind.name else None


def paired_differences(scored: pd.DataFrame, score: str, control: str) -> pd.DataFrame:
    """Each other method's score minus a control's on the same paragraphs.

    Args:
        scored: As in `method_scores`.
        score: A column, such as "cosine" or "specific".
        control: The method to subtract.

    Returns:
        `n`, `mean`, `low` and `high` for each `method`, and a `verdict`: "above", "below" or "not told apart".
    """
    rows = scored.pivot_table(score, ["document", "paragraph"], "method", sort=False)
    differences = rows.drop(columns=control).sub(rows[control], axis="index").melt(ignore_index=False).reset_index()
    summary = summarise(differences, "value", ["method"], groups="document")
    verdicts = [
        "above" if row.low > 0 else "below" if row.high < 0 else "not told apart" for row in summary.itertuples()
    ]
    return summary.assign(verdict=verdicts)
