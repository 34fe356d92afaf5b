"""Means with bootstrap intervals."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.stats import kendalltau

_RESAMPLES = 2000


class Interval(NamedTuple):
    """An estimate with its 95% interval.

    Args:
        mean: The estimate.
        low: The interval's lower end, or NaN if there are too few data.
        high: Its upper end.
    """

    mean: float
    low: float
    high: float


def mean_interval(values: ArrayLike, groups: ArrayLike | None = None, seed: int = 0) -> Interval:
    """The mean and its 95% percentile bootstrap interval, leaving out NaN.

    Args:
        values: The observations.
        groups: A label for each value. Values of one group, such as one document, are resampled together. A single
            group says nothing of the spread, so its interval is NaN.
        seed: Seeds the resampling.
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
    levels, members = (np.unique(np.asarray(column), return_inverse=True)[1] for column in (scores, groups))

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


def rise_interval(values: ArrayLike, places: ArrayLike, seed: int = 0) -> Interval:
    """The whole-numbered place from which a curve is high, and its interval over resampled values.

    That is where one step up fits the curve best, so every place bears on it, and no threshold. It is NaN unless the
    last place's mean is above the first's by their interval.
    """
    parts = dict(list(pd.Series(np.asarray(values, dtype=float)).groupby(np.asarray(places))))
    rng, visited = np.random.default_rng(seed), np.array(list(parts))
    draws = np.column_stack([rng.choice(part, (_RESAMPLES, len(part))).mean(axis=1) for part in parts.values()])
    if min(map(len, parts.values())) < 2 or not np.quantile(draws[:, -1] - draws[:, 0], 0.025) > 1e-6:
        return Interval(np.nan, np.nan, np.nan)
    low, high = np.quantile(_last_before_step(draws), [0.025, 0.975], method="nearest")
    last = _last_before_step(np.array([part.mean() for part in parts.values()]))
    # A step between two visited places may be at any place after the first.
    return Interval(float(visited[last + 1]), float(visited[min(low, last)] + 1), float(visited[max(high, last) + 1]))


def _last_before_step(curves: np.ndarray) -> np.ndarray:
    """By least squares, along the last axis."""
    before = np.arange(1, curves.shape[-1])
    shortfall = np.cumsum(curves.mean(axis=-1, keepdims=True) - curves, axis=-1)[..., :-1]
    return np.argmax(shortfall / np.sqrt(before * before[::-1]), axis=-1)


def summarise(table: pd.DataFrame, value: str, by: Sequence[str], groups: str | None = None) -> pd.DataFrame:
    """Summarise a column by `mean_interval`.

    Args:
        table: A row for each observation.
        value: The column to summarise.
        by: The columns whose combinations each get a row.
        groups: The column whose rows are resampled together, such as "document".

    Returns:
        The columns in `by`, then `n`, `mean`, `low` and `high`.
    """
    return pd.DataFrame(
        dict(zip(by, key, strict=True))
        | {"n": int(part[value].count())}
        | mean_interval(part[value], part[groups] if groups else None)._asdict()
        for key, part in table.groupby(list(by), sort=False, dropna=False)
    )
