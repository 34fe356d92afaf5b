"""Means with bootstrap intervals."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.stats import kendalltau

_RESAMPLES = 2000


class Interval(NamedTuple):
    mean: float
    low: float
    high: float


def mean_interval(values: ArrayLike, groups: ArrayLike | None = None, seed: int = 0) -> Interval:
    """The mean and its 95% percentile interval, leaving out NaN. Values of one group are resampled together.

    One group says nothing of the spread, so its interval is NaN.
    """
    table = pd.DataFrame({"value": np.asarray(values, dtype=float)})
    table["group"] = table.index if groups is None else np.asarray(groups)
    totals = table.dropna(subset="value").groupby("group", sort=False)["value"].agg(["sum", "count"])
    sums, counts = totals["sum"].to_numpy(), totals["count"].to_numpy()
    if len(totals) < 2:
        return Interval(float(table["value"].mean()), np.nan, np.nan)
    rng = np.random.default_rng(seed)
    draws = (rng.integers(len(totals), size=len(totals)) for _ in range(_RESAMPLES))
    low, high = np.quantile([sums[drawn].sum() / counts[drawn].sum() for drawn in draws], [0.025, 0.975])
    return Interval(float(sums.sum() / counts.sum()), float(low), float(high))


def auroc_interval(truths: ArrayLike, scores: ArrayLike, groups: ArrayLike, seed: int = 0) -> Interval:
    """How often a true case outscores a false one, with ties as half, and its interval over resampled groups."""
    is_true = np.asarray(truths, dtype=bool)
    if is_true.all() or not is_true.any():
        return Interval(np.nan, np.nan, np.nan)
    levels, members = (np.unique(np.asarray(own), return_inverse=True)[1] for own in (scores, groups))

    def auroc(weights: np.ndarray) -> float:
        true, false = (np.bincount(levels, weights * side) for side in (is_true, ~is_true))
        pairs = true.sum() * false.sum()
        return float(true @ (false.cumsum() - false / 2) / pairs) if pairs else np.nan

    rng, count = np.random.default_rng(seed), members.max() + 1
    draws = (np.bincount(rng.integers(count, size=count), minlength=count)[members] for _ in range(_RESAMPLES))
    low, high = np.nanquantile([auroc(weights) for weights in draws], [0.025, 0.975])
    return Interval(auroc(np.ones(len(levels))), float(low), float(high))


def tau_interval(first: ArrayLike, second: ArrayLike, groups: ArrayLike, seed: int = 0) -> Interval:
    """Kendall's tau-b and its interval over resampled groups. It is NaN where a side is constant."""
    x, y = np.asarray(first, dtype=float), np.asarray(second, dtype=float)
    if len(np.unique(x)) < 2 or len(np.unique(y)) < 2:
        return Interval(np.nan, np.nan, np.nan)
    members, rng = list(pd.Series(x).groupby(np.asarray(groups)).indices.values()), np.random.default_rng(seed)
    draws = (np.concatenate([members[n] for n in rng.integers(len(members), size=len(members))]) for _ in range(400))
    taus = pd.Series([kendalltau(x[rows], y[rows]).statistic if len(rows) > 1 else np.nan for rows in draws])
    low, high = taus.quantile([0.025, 0.975]) if len(members) > 1 else (np.nan, np.nan)
    return Interval(float(kendalltau(x, y).statistic), low, high)


def summarise(table: pd.DataFrame, value: str, by: Sequence[str], groups: str | None = None) -> pd.DataFrame:
    """One row for each combination in `by`: n, mean, low and high."""
    return pd.DataFrame(
        dict(zip(by, key, strict=True))
        | {"n": int(part[value].count())}
        | mean_interval(part[value], part[groups] if groups else None)._asdict()
        for key, part in table.groupby(list(by), sort=False, dropna=False)
    )
