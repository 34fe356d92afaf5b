"""`parascope-tl paragraph-decoding`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from .. import defaults
from ._base import Experiment, Results
from .decode import DecodeSettings
from .score import ScoreSettings
from .train import TrainSettings

if TYPE_CHECKING:
    from ._output import Outputs


@dataclass(frozen=True, kw_only=True)
class ParagraphDecoding(Experiment, TrainSettings, DecodeSettings, ScoreSettings):
    """Run every stage from prompts to the paper's results table. Run it again to resume."""

    autoencoder: str | None = None
    """A trained autoencoder's folder, or `sonar` (non-commercial weights). By default one is trained."""
    oracle: bool = True
    """Train Oracle ParaScope, and add it to the table."""

    name = "paragraph-decoding"
    may_change = (
        "bleurt",
        "bleurt_model",
        "judge",
        "server",
        "key_variable",
        "concurrency",
        "thinking_tokens",
        "device",
    )
    may_change += ("oracle", "oracle_depths", "oracle_tokens", "oracle_epochs", "oracle_paragraphs")  # type: ignore[assignment]
    quick_defaults: ClassVar = {
        "model": defaults.SMALL_MODEL,
        "documents": 14,
        "document_tokens": 96,
        "test": 0.3,
        "validation": 0.2,
        "test_documents": 3,
        "autoencoder_tokens": 12,
        "oracle_tokens": 8,
        "oracle_paragraphs": 8,
        "max_tokens": 12,
        "cheats": (5,),
    }

    def outputs(self) -> Outputs:
        return super().outputs() | self.stage_outputs(self.folder, not self.autoencoder, self.oracle)

    def run(self) -> Results:
        from ..decoders.lora_autoencoder import LoraAutoencoder
        from ..scoring.cosine import require_independent
        from ..scoring.table import score_table
        from ..viz.report import Report
        from ._results import describe_results

        self.check_decode_settings()
        folder = self.folder
        sources = self.corpus_sources(folder / "corpus")
        # Load what can fail by name now, and not after hours of work.
        scope = self.load_scope(self.model, self.boundary)
        embedder, bleurt, judge = self.load_scorers(folder / ".cache")
        given = self.open_autoencoder(self.autoencoder, scope) if self.autoencoder else None
        require_independent(embedder.name, given.encoder.name if given else self.encoder)
        stages = self.train_decoders(scope, sources, folder, given, self.oracle)
        print("Decoding")
        decoded, autoencoder = (
            self.decode_held_out(scope, stages, self.seed, folder / ".cache"),
            stages.autoencoder,
        )
        print("Scoring")
        scored = decoded.join(score_table(decoded, embedder, bleurt, judge, specificity=True))
        report = Report(f"Decoding the next paragraph of {self.model}")
        if isinstance(autoencoder, LoraAutoencoder):
            report.text(
                f"TAE, the context probe and auto-decoded write at most {autoencoder.design.tokens} tokens, which is "
                "all that the autoencoder was taught. "
                + f"The oracle writes at most {2 * self.oracle_tokens}. " * self.oracle
                + f"No method writes more than {self.max_tokens}."
            )
        return Results(report, describe_results(report, scored), scored, scope)
