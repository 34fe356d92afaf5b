"""`parascope-tl paragraph-oracle`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from .. import defaults
from ._base import FromCorpus, Loading, Seeded

if TYPE_CHECKING:
    from ..data.corpus import Corpus
    from ..decoders.autoencoder import Autoencoder
    from ..decoders.oracle import OracleDesign, OracleParaScope
    from ..probes.probe import Probe
    from ..scope import Scope
    from ._output import Outputs


@dataclass(frozen=True, kw_only=True)
class ParagraphOracleSettings(Seeded):
    oracle_depths: tuple[int, ...] = defaults.ORACLE_DEPTHS
    """The layers that Oracle ParaScope reads, in percent of the depth."""
    oracle_tokens: int = 32
    """How much of a paragraph it learns to write."""
    oracle_epochs: int = 1
    """Passes over its training paragraphs."""
    oracle_paragraphs: int = 100_000
    """The most paragraphs that it trains on."""

    def oracle_design(self) -> OracleDesign:
        from ..decoders.oracle import OracleDesign

        return OracleDesign(depths=self.oracle_depths, tokens=self.oracle_tokens)

    def make_paragraph_oracle(
        self,
        scope: Scope,
        corpus: Corpus,
        probe: Probe | None,
        autoencoder: Autoencoder | None,
        folder: Path,
    ) -> OracleParaScope:
        from ..decoders.oracle_training import TRAINING, train_paragraph_oracle
        from ..oracle.trainer import final_loss

        oracle = train_paragraph_oracle(
            corpus,
            folder,
            scope,
            probe,
            autoencoder,
            design=self.oracle_design(),
            training=replace(TRAINING, epochs=self.oracle_epochs, seed=self.seed),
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
    probe: Path | None = None
    """A probe whose reading the oracle also gets, which helps it a great deal."""
    autoencoder: str | None = None
    """The autoencoder that the probe was fitted for: a folder, or `sonar`."""
    model: str | None = None
    """Where the corpus's model is, if it has moved."""

    name = "paragraph-oracle"

    def outputs(self) -> Outputs:
        from ..decoders.oracle import LAYOUT

        return {self.out: LAYOUT}

    def run(self) -> None:
        from ..data.corpus import Corpus
        from ..probes.probe import Probe

        corpus, probe = Corpus(self.corpus), Probe.load(self.probe) if self.probe else None
        scope = self.load_scope(self.model or corpus.model.name, corpus.boundary)
        autoencoder = self.open_autoencoder(self.autoencoder, scope) if self.autoencoder else None
        self.make_paragraph_oracle(scope, corpus, probe, autoencoder, self.out)
