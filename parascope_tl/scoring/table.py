"""Every score of a table of references and candidates."""

import pandas as pd

from .bleurt import Bleurt
from .cosine import Embedder
from .judge import Judge
from .planning import cosine_and_specificity


def score_table(
    table: pd.DataFrame,
    embedder: Embedder,
    bleurt: Bleurt | None = None,
    judge: Judge | None = None,
    specificity: bool = False,
) -> pd.DataFrame:
    """Score a table of guesses.

    Args:
        table: Has the columns `reference` and `candidate`.
        embedder: Gives `cosine`.
        bleurt: If given, adds `bleurt`.
        judge: If given, adds the rubric's columns.
        specificity: Add `specific` and `chance`. This needs the columns `document`, `paragraph` and `tokens`.

    Returns:
        The new columns alone, row for row.
    """
    texts = list(table.reference), list(table.candidate)
    cosine = cosine_and_specificity(table, embedder) if specificity else embedder.cosine(*texts)
    parts = [cosine.rename(columns={"truncated": "cosine_truncated"})]
    parts += [scorer.score(*texts) for scorer in (bleurt, judge) if scorer]
    return pd.concat(parts, axis="columns").set_index(table.index)
