"""`parascope-tl model-sweep` and experiments/model_sweep.py."""

from typing import Any

from ..analysis.model_sweep import Sizes, model_sweep
from ..decoders.trained import AUTOENCODER
from ..scoring.cosine import Embedder, require_independent
from ..viz.report import Report, with_intervals
from .autoencoder import make_autoencoder
from .common import load_scope, open_autoencoder, sampling_of
from .options import ModelSweep
from .run_folder import experiment


def run(options: ModelSweep) -> None:
    sizes, sampling = (
        Sizes(options.train_documents, options.test_documents, options.document_tokens),
        sampling_of(options),
    )
    with experiment(options) as output:
        embedder = Embedder(options.embedder, options.device)
        given = open_autoencoder(options, options.autoencoder) if options.autoencoder else None
        require_independent(embedder.name, given.encoder.name if given else options.encoder)
        autoencoder: Any = given or (lambda _, corpus: make_autoencoder(options, corpus, output.folder / AUTOENCODER))
        sweep = model_sweep(
            options.models,
            output.folder,
            autoencoder,
            embedder=embedder,
            sizes=sizes,
            load=lambda model: load_scope(options, model),
            chat=options.chat,
            **sampling,
        )
        print(sweep)
        report, scores = Report("Decoding the next paragraph of several models"), sweep.scores
        report.section(
            "Does size help?",
            f"Each model answers the same prompts, and gets probes fitted on {sizes.train_documents} of its documents. "
            "One autoencoder serves all. The context probe and the previous paragraph use no activations, and the "
            "shuffled rows use another document's. Intervals resample documents.",
        )
        report.figure("models", sweep.plot(), "Cosine of each method's guess with the true paragraph.")
        for score, own in scores.groupby("score", sort=False):
            report.text({"specific": "Specificity:", "chance": "Specificity by chance:"}.get(score, "Cosine:"))
            cells = own.assign(cell=with_intervals(own)).set_index(["method", "model"]).cell
            report.table(cells.unstack(sort=False).reset_index())
        output.finish(None, report, scores, sweep.samples)
