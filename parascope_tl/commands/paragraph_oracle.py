"""`parascope-tl paragraph-oracle`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from .. import defaults
from ..errors import require_positive
from ._base import FromCorpus, Loading, Seeded

if TYPE_CHECKING:
    from ..data.corpus import Corpus
    from ..decoders.oracle import TrainedOracle
    from ..scope import Scope
    from ._output import Outputs


@dataclass(frozen=True, kw_only=True)
class ParagraphOracleSettings(Seeded):
    oracle_tokens: int = 32
    """How much of a paragraph Oracle ParaScope learns to write."""
    oracle_epochs: int = 1
    """Passes over its training paragraphs."""
    oracle_paragraphs: int = defaults.ORACLE_PARAGRAPHS
    """The most paragraphs that it trains on."""

    def check(self) -> None:
        super().check()
        require_positive(
            oracle_tokens=self.oracle_tokens, oracle_epochs=self.oracle_epochs, oracle_paragraphs=self.oracle_paragraphs
        )

    def make_paragraph_oracle(
        self, scope: Scope, corpus: Corpus, folder: Path, logits_only: bool = False
    ) -> TrainedOracle:
        """Train, resume or load the oracle in `folder`, or with `logits_only` its control."""
        from ..decoders.oracle import OracleParaScopeConfig
        from ..decoders.oracle_training import train_paragraph_oracle
        from ..oracle.trainer import Training, final_loss

        oracle = train_paragraph_oracle(
            corpus,
            folder,
            scope,
            config=OracleParaScopeConfig(tokens=self.oracle_tokens, logits_only=logits_only),
            training=Training(epochs=self.oracle_epochs, seed=self.seed),
            paragraphs=self.oracle_paragraphs,
        )
        record = oracle.record
        print(f"Oracle ParaScope: {folder}, {record['rows']} paragraphs, final loss {final_loss(record):.3f}")
        return oracle


@dataclass(frozen=True, kw_only=True)
class TrainParagraphOracle(ParagraphOracleSettings, Loading, FromCorpus):
    """Train Oracle ParaScope on a corpus. Run it again to resume."""

    out: Path
    """The oracle's folder."""
    logits_only: bool = False
    """Train the control, which gets only the next-token distribution."""
    model: str | None = None
    """Where the corpus's model is, if it has moved."""

    name = "paragraph-oracle"

    def outputs(self) -> Outputs:
        from ..decoders.oracle import LAYOUT

        return {self.out: LAYOUT}

    def run(self) -> None:
        from ..data.corpus import Corpus

        corpus = Corpus(self.corpus)
        scope = self.load_scope(self.model or corpus.model.name, corpus.boundary)
        self.make_paragraph_oracle(scope, corpus, self.out, self.logits_only)
