"""`parascope-tl model-sweep`."""

from dataclasses import dataclass
from typing import Any, ClassVar

import tyro

from .. import defaults
from ._base import Experiment, Results
from .autoencoder import AutoencoderSettings


@dataclass(frozen=True, kw_only=True)
class ModelSweep(Experiment, AutoencoderSettings):
    """The results table for several models, one in memory at a time. Run it again to resume."""

    model: tyro.conf.Suppress[str] = ""
    models: tuple[str, ...] = (defaults.SMALL_MODEL, defaults.MEDIUM_MODEL, defaults.MODEL)
    """Hugging Face names or folders."""
    autoencoder: str | None = None
    """The one autoencoder for all: a folder, or `sonar`. By default one is trained on the first model's corpus."""
    train_documents: int = defaults.TRAIN_DOCUMENTS
    """That each model writes for its probes. An eighth as many more choose the ridge penalty."""
    test_documents: int = defaults.TEST_DOCUMENTS
    """That each model writes to be decoded."""
    document_tokens: int = defaults.DOCUMENT_TOKENS
    """The longest document."""
    max_tokens: int = 128
    """The longest decoding."""

    name = "model-sweep"
    may_change = ("models", "device")
    quick_defaults: ClassVar = {
        "models": (defaults.SMALL_MODEL,),
        "train_documents": 6,
        "test_documents": 3,
        "document_tokens": 64,
        "autoencoder_tokens": 8,
        "max_tokens": 8,
    }

    def run(self) -> Results:
        from ..analysis.model_sweep import Sizes, model_sweep
        from ..decoders.trained import AUTOENCODER
        from ..scoring.cosine import Embedder, require_independent
        from ..viz.report import Report, with_intervals

        sizes, sampling = (
            Sizes(self.train_documents, self.test_documents, self.document_tokens),
            self.sampling_settings(),
        )
        embedder = Embedder(self.embedder, self.device)
        given = self.open_autoencoder(self.autoencoder) if self.autoencoder else None
        require_independent(embedder.name, given.encoder.name if given else self.encoder)
        autoencoder: Any = given or (lambda _, corpus: self.make_autoencoder(corpus, self.folder / AUTOENCODER))
        sweep = model_sweep(
            self.models,
            self.folder,
            autoencoder,
            embedder=embedder,
            sizes=sizes,
            load=lambda model: self.load_scope(model),
            chat=self.chat,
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
        return Results(report, scores, sweep.samples)
