"""`parascope-tl score`."""

from pathlib import Path

import pandas as pd

from ..errors import ParascopeError
from ..files.atomic import write_json_lines
from ..scoring.bleurt import Bleurt
from ..scoring.cosine import Embedder, require_independent
from ..scoring.judge import Judge
from ..scoring.statistics import summarise
from ..scoring.table import score_table
from ..viz.report import with_intervals
from .chatting import load_chat
from .common import cache_beside, records, require_json_lines
from .options import Score, ScoreSettings
from .score_tables import PLACE, read_candidates


def run(options: Score) -> None:
    require_json_lines(options.out)
    rows = read_candidates(options.table)
    table = pd.DataFrame(rows)
    if specificity := set(PLACE) <= set(table):
        table = pd.DataFrame(read_candidates(options.table, numbers=PLACE))
    for encoder in table.get("encoder", pd.Series()).dropna().unique():
        require_independent(options.embedder, str(encoder))
    scores = score_table(table, *load_scorers(options, cache_beside(options.out)), specificity)
    # The rows as they were read: a DataFrame would turn whole numbers with gaps into floats.
    write_json_lines(options.out, (row | own for row, own in zip(rows, records(scores), strict=True)))
    print(summary(scores.join(table.filter(["method", "document"]))).to_string(index=False))


def load_scorers(options: ScoreSettings, cache: Path) -> tuple[Embedder, Bleurt | None, Judge | None]:
    if options.server and not (options.judge or getattr(options, "writer", None)):
        raise ParascopeError("--server needs the name of a model on it. Give that with --judge.")
    judge = Judge(load_chat(options, options.judge, cache)) if options.judge else None
    bleurt = Bleurt(options.bleurt_model, options.device) if options.bleurt else None
    return Embedder(options.embedder, options.device), bleurt, judge


def summary(scored: pd.DataFrame) -> pd.DataFrame:
    """For each method, the means with intervals, and the counts of what was cut short or failed."""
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
