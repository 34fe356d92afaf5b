"""`parascope-tl model-sweep`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import tyro

from .. import defaults
from ._base import Experiment, Results
from .autoencoder import AutoencoderSettings

if TYPE_CHECKING:
    from ..analysis.model_sweep import Sweep
    from ..viz.report import Report
    from ._output import Outputs


@dataclass(frozen=True, kw_only=True)
class ModelSweep(Experiment, AutoencoderSettings):
    """The results table for several models, one in memory at a time. Run it again to resume."""

    model: tyro.conf.Suppress[str] = ""
    models: tuple[str, ...] = (defaults.SMALL_MODEL, defaults.MEDIUM_MODEL, defaults.MODEL)
    """The models to study: Hugging Face names or folders."""
    autoencoder: str | None = None
    """The one autoencoder for all: a folder, or `sonar`. By default one is trained on the first model's corpus."""
    train_documents: int = defaults.TRAIN_DOCUMENTS
    """Documents that each model writes for its probes. An eighth as many more choose the ridge penalty."""
    test_documents: int = defaults.TEST_DOCUMENTS
    """Documents that each model writes to be decoded."""
    document_tokens: int = defaults.DOCUMENT_TOKENS
    """The longest document, in tokens."""
    max_tokens: int = 128
    """The longest decoding, in tokens."""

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

    def outputs(self) -> Outputs:
        from ..data import corpus
        from ..decoders import lora_autoencoder, trained

        outputs = super().outputs()
        outputs |= {self.folder / Path(model).name / trained.CORPUS: corpus.LAYOUT for model in self.models}
        if not self.autoencoder:
            outputs[self.folder / trained.AUTOENCODER] = lora_autoencoder.LAYOUT
        return outputs

    def run(self) -> Results:
        from ..analysis.model_sweep import Sizes, model_sweep
        from ..decoders.trained import AUTOENCODER
        from ..scoring.cosine import Embedder, require_independent

        sizes = Sizes(self.train_documents, self.test_documents, self.document_tokens)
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
            load=self.load_scope,
            chat=self.chat,
            **self.sampling_settings(),
        )
        print(sweep)
        return Results(self._report(sweep), sweep.scores, sweep.samples)

    def _report(self, sweep: Sweep) -> Report:
        from ..viz.report import Report, with_intervals

        report = Report("Decoding the next paragraph of several models")
        report.section(
            "Does size help?",
            "Chat models answer the same requests. Base models write under the same titles, so compare them only with "
            f"each other. Each model gets probes fitted on {self.train_documents} of its documents. "
            "One autoencoder serves all. The context probe and the previous paragraph use no activations, and the "
            "shuffled rows use another document's. Intervals resample documents.",
        )
        report.figure("models", sweep.plot(), "Cosine of each method's guess with the true paragraph.")
        for score, rows in sweep.scores.groupby("score", sort=False):
            report.text({"specific": "Specificity:", "chance": "Specificity by chance:"}.get(score, "Cosine:"))
            cells = rows.assign(cell=with_intervals(rows)).set_index(["method", "model"]).cell
            report.table(cells.unstack(sort=False).reset_index())
        return report
