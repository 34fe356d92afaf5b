"""`parascope-tl probe-analysis`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ._base import Results, print_table
from ._decoding import FromTrained

if TYPE_CHECKING:
    import pandas as pd

    from ..viz.report import Report


@dataclass(frozen=True, kw_only=True)
class ProbeAnalysis(FromTrained):
    """Which layers the probe weighs, and how methods and scores agree in ranking paragraphs."""

    model: str = ""
    """Used only by --quick without --trained, as the model of the small folder that it makes."""
    scores: Path | None = None
    """Scored decodings. By default the samples.jsonl in --trained."""

    name = "probe-analysis"

    def run(self) -> Results:
        import pandas as pd

        from ..analysis.probe_weights import plot_norms, weight_norms
        from ..viz.report import Report
        from ._results import read_scored

        trained, report = self.open_trained(), Report("What the probe weighs, and what agrees")
        norms = weight_norms(trained.probe)
        report.section(
            "The probe's weights by layer",
            "Inputs and targets are z-scored, so the norms compare. A large norm says that the fit uses a layer, and "
            "not that the model does. The bands resample the embedding's dimensions.",
        )
        report.figure("norms", plot_norms(norms), "The Frobenius norm of the weights on each layer's output.")
        by_kind = norms.groupby("kind")["mean"].agg(["mean", "std", "min", "max"]).reset_index()
        report.table(by_kind)
        print_table(by_kind)
        path, taus = self.scores or trained.folder / "samples.jsonl", []
        if self.scores or path.exists():
            taus = _describe_agreement(report, read_scored(path))
        else:
            print(f"{trained.folder} has no scored decodings, so nothing is correlated. Give them with --scores.")
        return Results(report, pd.concat([norms, *taus], ignore_index=True), norms)


def _describe_agreement(report: Report, scored: pd.DataFrame) -> list[pd.DataFrame]:
    import pandas as pd

    from ..analysis.agreement import between_methods, between_scores
    from ..decoders.tae import TAE
    from ..viz import plots
    from ..viz.report import with_intervals

    method = TAE.name if TAE.name in set(scored.method) else scored.method.iloc[0]
    methods, scores = between_methods(scored), between_scores(scored, method)
    with_method = methods[(methods["first"] == method) | (methods.second == method)]
    others = with_method.second.where(with_method["first"] == method, with_method["first"])
    shown = [
        with_method.assign(row=others, panel=f"Cosine of {method} against that of"),
        scores.assign(row=scores["first"] + " and " + scores.second, panel=f"Among the scores of {method}"),
    ]
    report.section(
        "Kendall's tau over paragraphs",
        "A tau of 1 means that two columns rank the paragraphs alike, and 0 that they are unrelated. Shuffled methods "
        "are the control. Intervals resample documents. results.csv has every pair of methods.",
    )
    table = pd.concat(shown).dropna(subset="mean").assign(series="tau")
    if len(table):
        plot = plots.dots(table, "row", "series", "panel", "Kendall's tau, with its 95% interval", (0, "unrelated"))
        report.figure("tau", plot, "Agreement between methods, and between scores.")
        report.table(table.assign(tau=with_intervals(table, 2))[["first", "second", "n", "tau"]])
        print_table(table[["first", "second", "mean", "low", "high"]])
    return [methods.assign(kind="tau between methods"), scores.assign(kind=f"tau between the scores of {method}")]
