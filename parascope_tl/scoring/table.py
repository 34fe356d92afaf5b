"""The scores of a table of guesses, with those that tell reading a plan from recalling a topic."""

from collections.abc import Mapping

import einops
import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor

from ..errors import ParascopeError
from .bleurt import Bleurt
from .cosine import Embedder
from .judge import Judge

MIN_TOKENS = 20

_ROWS_AT_ONCE = 1024
_TIE = 1e-9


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


def cosine_and_specificity(table: pd.DataFrame, embedder: Embedder, min_tokens: int = MIN_TOKENS) -> pd.DataFrame:
    """`cosine`, and `specific`: 1 if the candidate is nearer its true paragraph than every later one of its document.

    `chance` is what a random pick would get. Later paragraphs count if they have `min_tokens` and differ from
    the true one; a row with none has no specificity.
    """
    if "model" in table:  # each model numbers its own documents
        table = table.assign(document=table.groupby(["model", "document"], dropna=False).ngroup())
    require_one_truth(table)
    texts, unique = pd.factorize(pd.concat([table.reference, table.candidate]))
    embedded = embedder.embed(list(unique))
    references, candidates = np.split(texts, 2)
    rows = table[["document", "paragraph", "tokens"]].assign(reference=references, candidate=candidates)
    rows = rows.reset_index(drop=True)
    parts = []
    for _, document in rows.groupby("document", dropna=False):
        rivals = document[document.tokens >= min_tokens].groupby("reference").paragraph.max()
        for start in range(0, len(document), _ROWS_AT_ONCE):
            parts.append(_against_rivals(document.iloc[start : start + _ROWS_AT_ONCE], rivals, embedded.vectors))
    scores = pd.concat(parts).sort_index()
    scores.insert(1, "truncated", (embedded.truncated[references] | embedded.truncated[candidates]).numpy())
    return scores


def _against_rivals(rows: pd.DataFrame, rivals: pd.Series, vectors: Float[Tensor, "text width"]) -> pd.DataFrame:
    """`rivals` gives the last paragraph at which each long text of the rows' document stands."""
    guesses, truths, others = (
        vectors[list(texts)].double() for texts in (rows.candidate, rows.reference, rivals.index)
    )
    cosine = einops.einsum(guesses, truths, "row width, row width -> row").numpy()
    to_rivals = einops.einsum(guesses, others, "row width, rival width -> row rival").numpy()
    counts = np.less.outer(rows.paragraph.to_numpy(), rivals.to_numpy())
    counts &= np.not_equal.outer(rows.reference.to_numpy(), rivals.index.to_numpy())
    nearest = to_rivals.max(axis=1, where=counts, initial=-np.inf)
    scores = pd.DataFrame({"specific": cosine > nearest + _TIE, "chance": 1 / (counts.sum(axis=1) + 1)}, rows.index)
    scores = scores.astype(float)[counts.any(axis=1)]
    return pd.DataFrame({"cosine": cosine}, rows.index).join(scores)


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
