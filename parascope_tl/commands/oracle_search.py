"""`parascope-tl oracle-search` and experiments/oracle_search.py."""

from ..analysis.oracle_search import BASE, search_designs
from ..analysis.results import paired_differences
from ..decoders.oracle import OracleDesign
from ..scoring.cosine import Embedder
from ..scoring.statistics import summarise
from ..viz import plots
from ..viz.report import Report, with_intervals
from .choosing import load_model_of, open_trained
from .common import print_table
from .options import OracleSearch
from .run_folder import experiment


def run(options: OracleSearch) -> None:
    with experiment(options) as output:
        trained = open_trained(options, output.folder)
        scope = load_model_of(trained, options)
        samples = search_designs(
            scope,
            trained.corpus,
            trained.probe,
            trained.autoencoder(scope),
            Embedder(options.embedder, options.device),
            output.folder,
            base=OracleDesign(wary=True, tokens=options.tokens),
            paragraphs=options.paragraphs,
            documents=options.documents,
            max_tokens=options.tokens,
            temperature=options.temperature,
            seed=options.seed,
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
            f"Each design differs from the base in one thing, and trains on {options.paragraphs} paragraphs. "
            "The difference is from the base, paragraph by paragraph.",
        )
        report.figure("designs", plots.violins(samples, "method", ["cosine"], [results]), "Each design's cosine.")
        report.table(table)
        output.finish(scope, report, results, samples)
