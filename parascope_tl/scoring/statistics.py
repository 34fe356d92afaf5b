"""Means with bootstrap intervals."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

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


def summarise(table: pd.DataFrame, value: str, by: Sequence[str], groups: str | None = None) -> pd.DataFrame:
    """One row for each combination in `by`: n, mean, low and high."""
    return pd.DataFrame(
        dict(zip(by, key, strict=True))
        | {"n": int(part[value].count())}
        | mean_interval(part[value], part[groups] if groups else None)._asdict()
        for key, part in table.groupby(list(by), sort=False, dropna=False)
    )
