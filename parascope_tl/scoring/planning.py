"""Measures that tell reading a plan from recalling a topic."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from ..errors import ParascopeError
from .cosine import Embedder

MIN_TOKENS = 20


def cosine_and_specificity(table: pd.DataFrame, embedder: Embedder, min_tokens: int = MIN_TOKENS) -> pd.DataFrame:
    """`cosine`, and `specific`: 1 if the candidate is nearer its own paragraph than every later one of its document.

    `chance` is what a random pick would get. Later paragraphs count if they have `min_tokens` and differ from
    the true one; a row with none has no specificity.
    """
    if "model" in table:  # each model numbers its own documents
        table = table.assign(document=table.groupby(["model", "document"], dropna=False).ngroup())
    require_one_truth(table)
    rows = table[["document", "paragraph", "reference", "candidate"]].reset_index(drop=True)
    truths = table[table.tokens >= min_tokens].drop_duplicates(["document", "paragraph"])
    rivals = rows.reset_index(names="row").merge(
        truths[["document", "paragraph", "reference"]], on="document", suffixes=("", "_rival")
    )
    rivals = rivals[(rivals.paragraph_rival > rivals.paragraph) & (rivals.reference_rival != rivals.reference)]
    rivals = rivals.drop_duplicates(["row", "reference_rival"])
    # One call, so that each text is embedded once.
    scores = embedder.cosine([*rows.reference, *rivals.reference_rival], [*rows.candidate, *rivals.candidate])
    own, others = scores[: len(rows)], scores.cosine[len(rows) :].groupby(rivals.row.to_numpy())
    nearest = others.max()
    return own.assign(specific=(own.cosine[nearest.index] > nearest).astype(float), chance=1 / (others.size() + 1))


def require_one_truth(table: pd.DataFrame) -> None:
    truths = table.groupby(["document", "paragraph"]).reference.nunique()
    for document, paragraph in truths.index[truths > 1]:
        raise ParascopeError(
            f"Paragraph {paragraph} of document {document} has several references, so the rows come from several "
            "corpora or models. Give each a table of its own."
        )


def lookahead(score: float, cheat_curve: Mapping[int, float]) -> float:
    """The k at which the cheat-k curve first reaches the score, interpolated; infinity if it never does."""
    if np.isnan(score) or len(cheat_curve) < 2:
        return np.nan
    ks = sorted(cheat_curve)
    reached = next((place for place, k in enumerate(ks) if cheat_curve[k] >= score), None)
    if reached is None:
        return np.inf
    stretch = ks[max(reached - 1, 0) : reached + 1]
    return float(np.interp(score, [cheat_curve[k] for k in stretch], stretch))
