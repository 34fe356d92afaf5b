"""`parascope-tl oracle-search`."""

from dataclasses import dataclass
from typing import ClassVar

from .. import defaults
from ._base import Results, print_table
from ._decoding import FromTrained, load_model_of


@dataclass(frozen=True, kw_only=True)
class OracleSearch(FromTrained):
    """Compare designs of Oracle ParaScope on validation documents. Run it again to resume."""

    paragraphs: int = 2000
    """Training paragraphs for each design."""
    documents: int | None = None
    """The most validation documents."""
    tokens: int = 24
    """How much of a paragraph each learns, and writes."""

    name = "oracle-search"
    quick_defaults: ClassVar = {"model": defaults.SMALL_MODEL, "paragraphs": 4, "documents": 2, "tokens": 4}

    def run(self) -> Results:
        from ..analysis.oracle_search import BASE, search_designs
        from ..analysis.results import paired_differences
        from ..decoders.oracle import OracleDesign
        from ..scoring.cosine import Embedder
        from ..scoring.statistics import summarise
        from ..viz import plots
        from ..viz.report import Report, with_intervals

        trained = self.open_trained()
        scope = load_model_of(trained, self)
        samples = search_designs(
            scope,
            trained.corpus,
            trained.probe,
            trained.autoencoder(scope),
            Embedder(self.embedder, self.device),
            self.folder,
            base=OracleDesign(wary=True, tokens=self.tokens),
            paragraphs=self.paragraphs,
            documents=self.documents,
            max_tokens=self.tokens,
            temperature=self.temperature,
            seed=self.seed,
        )
        results, gains = (
            summarise(samples, "cosine", ["method"], "document"),
            paired_differences(samples, "cosine", BASE),
        )
        table = results.assign(cosine=with_intervals(results))[["method", "n", "cosine"]]
        table = table.merge(gains.assign(difference=with_intervals(gains))[["method", "difference"]], how="left")
        print_table(table)
        report = Report(f"Designs of Oracle ParaScope for {scope.identity.name}")
        report.section(
            "On validation documents",
            f"Each design differs from the base in one thing, and trains on {self.paragraphs} paragraphs. "
            "The difference is from the base, paragraph by paragraph.",
        )
        report.figure("designs", plots.violins(samples, "method", ["cosine"], [results]), "Each design's cosine.")
        report.table(table)
        return Results(report, results, samples, scope)
