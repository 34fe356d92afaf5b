"""`parascope-tl paragraph-decoding`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

from .. import defaults
from ._base import Experiment, Results
from .decode import DecodeSettings
from .score import ScoreSettings
from .train import Stages, TrainSettings

if TYPE_CHECKING:
    from ._output import Outputs


@dataclass(frozen=True, kw_only=True)
class ParagraphDecoding(Experiment, TrainSettings, DecodeSettings, ScoreSettings):
    """Run every stage from prompts to the paper's results table. Run it again to resume."""

    train: bool = True
    """With --no-train, only --test-documents documents are written, and only methods that need no training run."""
    autoencoder: str | None = None
    """A trained autoencoder's folder, or `sonar` (non-commercial weights). By default one is trained."""
    oracle: bool = True
    """Train Oracle ParaScope and its logits-only control, and add them to the table."""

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
    may_change += ("oracle", "methods", "oracle_tokens", "oracle_epochs", "oracle_paragraphs")  # type: ignore[assignment]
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
        return super().outputs() | self.stage_outputs(self.folder, self._oracles(), not self.autoencoder)

    def run(self) -> Results:
        from ..decoders.lora_autoencoder import LoraAutoencoder
        from ..scoring.cosine import require_independent
        from ..scoring.table import score_table
        from ..viz.report import Report
        from ._results import describe_results

        folder, cache = self.folder, self.folder / ".cache"
        writing = self if self.train else replace(self, documents=self.test_documents)
        sources = writing.corpus_sources(folder / "corpus")
        # Load what can fail by name now, and not after hours of work.
        scope = self.load_scope(self.model, self.boundary)
        embedder, bleurt, judge = self.load_scorers(cache)
        given = self.open_autoencoder(self.autoencoder, scope) if self.autoencoder else None
        if self.train:
            require_independent(embedder.name, given.encoder.name if given else self.encoder)
        corpus = writing.make_stream_corpus(scope, sources, folder)
        stages = self.train_decoders(scope, corpus, folder, self._oracles(), given) if self.train else Stages(corpus)
        print("Decoding")
        # With nothing trained, every document is held out.
        decoded = self.decode_held_out(scope, stages, self.seed, cache, "test" if self.train else None)
        print("Scoring")
        scored = decoded.join(score_table(decoded, embedder, bleurt, judge, specificity=True))
        report = Report(f"Decoding the next paragraph of {self.model}")
        report.text(f"No method writes more than {self.max_tokens} tokens.")
        if isinstance(stages.autoencoder, LoraAutoencoder):
            report.text(
                f"TAE, the context probe and auto-decoded write at most {stages.autoencoder.design.tokens}, which is "
                "all that the autoencoder was taught."
            )
        return Results(report, describe_results(report, scored), scored, scope)

    def builtin_prompts(self, chat: bool = True) -> Iterator[str]:
        """Without training, those that a run with training would test on."""
        from ..data.writing_prompts import builtin_prompts

        if self.train:
            return super().builtin_prompts(chat)
        return builtin_prompts(self.test_documents, self.seed, "test", chat=chat)

    def _oracles(self) -> list[str]:
        from ..decoders.trained import LOGITS_ORACLE, PARAGRAPH_ORACLE

        return [PARAGRAPH_ORACLE, LOGITS_ORACLE] if self.oracle else []
