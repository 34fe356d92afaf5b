"""`parascope-tl score`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import tyro

from .. import defaults
from ..errors import ParascopeError
from ._base import Chatting, Embedding, cache_beside

if TYPE_CHECKING:
    import pandas as pd

    from ..scoring.bleurt import Bleurt
    from ..scoring.cosine import Embedder
    from ..scoring.judge import Judge


@dataclass(frozen=True, kw_only=True)
class ScoreSettings(Chatting, Embedding):
    bleurt: bool = False
    """Also score by BLEURT."""
    bleurt_model: str = defaults.BLEURT
    """The BLEURT checkpoint."""
    judge: str | None = None
    """A chat model that scores each row on the paper's rubric."""

    def check(self) -> None:
        super().check()
        if self.server and not (self.judge or getattr(self, "writer", None)):
            raise ParascopeError("--server needs the name of a model on it. Give that with --judge.")

    def load_scorers(self, cache: Path) -> tuple[Embedder, Bleurt | None, Judge | None]:
        """The embedder, and BLEURT and the judge if they are asked for. The judge's replies are kept in `cache`."""
        from ..scoring.bleurt import Bleurt
        from ..scoring.cosine import Embedder
        from ..scoring.judge import Judge

        judge = Judge(self.load_chat(self.judge, cache)) if self.judge else None
        bleurt = Bleurt(self.bleurt_model, self.device) if self.bleurt else None
        return Embedder(self.embedder, self.device), bleurt, judge


@dataclass(frozen=True, kw_only=True)
class Score(ScoreSettings):
    """Score any table that has `reference` and `candidate` columns."""

    table: tyro.conf.Positional[Path]
    """A CSV, TSV, JSON Lines or Parquet file."""
    out: Path
    """The JSON Lines file to write: each row as it was, with its scores."""

    name = "score"

    def run(self) -> None:
        import pandas as pd

        from ..scoring.cosine import require_independent
        from ..scoring.table import score_table
        from ._output import records, save_rows
        from ._results import PLACE, read_candidates

        rows = read_candidates(self.table)
        table = pd.DataFrame(rows)
        if specificity := set(PLACE) <= set(table):
            table = pd.DataFrame(read_candidates(self.table, numbers=PLACE))
        for encoder in table.get("encoder", pd.Series()).dropna().unique():
            require_independent(self.embedder, str(encoder))
        scores = score_table(table, *self.load_scorers(cache_beside(self.out)), specificity)
        # The rows as they were read: a DataFrame would turn whole numbers with gaps into floats.
        save_rows(self.out, (row | added for row, added in zip(rows, records(scores), strict=True)))
        print(_summary(scores.join(table.filter(["method", "document"]))).to_string(index=False))


def _summary(scored: pd.DataFrame) -> pd.DataFrame:
    """For each method, the means with intervals, and the counts of what was cut short or failed."""
    from ..scoring.statistics import summarise
    from ..viz.report import with_intervals

    scored = scored.assign(method=scored.method.fillna("") if "method" in scored else "all")
    groups = "document" if "document" in scored and scored.document.notna().all() else None
    scored = scored.astype({groups: str}) if groups else scored
    methods = scored.groupby("method", sort=False)
    table = methods.size().to_frame("n")
    for column in scored.columns.drop(["method", "document"], errors="ignore"):
        if column.endswith(("_truncated", "_failed")):
            table[column] = methods[column].sum()
        else:
            values = scored[column].astype(float)
            applicable = scored.assign(value=values.where(values >= 0) if column.startswith("judge_") else values)
            table[column] = with_intervals(summarise(applicable, "value", ["method"], groups)).to_numpy()
    return table.reset_index()
