"""`parascope-tl decode`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from .. import defaults
from ..errors import ParascopeError, require_positive
from ._base import Command, FromCorpus, Loading, Seeded, cache_beside
from .train import Stages

if TYPE_CHECKING:
    import pandas as pd

    from ..scope import Scope


@dataclass(frozen=True, kw_only=True)
class DecodeSettings(Command):
    test_documents: int = defaults.TEST_DOCUMENTS
    """The most held-out documents to decode."""
    samples: int = 1
    """Decodings of each paragraph by each method."""
    max_tokens: int = 128
    """The longest decoding."""
    cheats: tuple[int, ...] = defaults.CHEATS
    """The k of each cheat-k baseline."""

    def check_decode_settings(self) -> None:
        require_positive(test_documents=self.test_documents, samples=self.samples, max_tokens=self.max_tokens)
        if self.test_documents == 1:
            raise ParascopeError("--test-documents must be 2 or more, because the shuffled control needs another.")
        require_positive(cheats=min(self.cheats, default=None))

    def decode_held_out(self, scope: Scope, stages: Stages, seed: int, cache: Path) -> pd.DataFrame:
        from ..analysis.comparison import decode_all
        from ..analysis.paragraphs import Remembered, held_out_rows, standard_decoders, with_shuffled
        from ..files.cache import Cache

        corpus, probes, autoencoder, oracle = stages.corpus, stages.probes, stages.autoencoder, stages.oracle
        if oracle:
            corpus.require_unseen(oracle.held_out, "The oracle")
        for probe in probes:
            probe.require_testable_on(corpus)
        corpus.require_unseen(autoencoder.held_out, "The autoencoder")
        decoders = standard_decoders(scope, *probes, autoencoder, self.cheats, oracle)
        acts = held_out_rows(scope, corpus, decoders, self.test_documents)
        remembered = [Remembered(decoder, Cache(cache)) for decoder in decoders]
        return decode_all(
            with_shuffled(remembered),
            acts,
            samples=self.samples,
            max_tokens=self.max_tokens,
            temperature=corpus.settings["sampling"]["temperature"],
            seed=seed,
        )


@dataclass(frozen=True, kw_only=True)
class Decode(DecodeSettings, Loading, Seeded, FromCorpus):
    """Guess a corpus's held-out paragraphs with every decoder, baseline and control."""

    probe: Path
    """The probe on activations."""
    context_probe: Path
    """The probe fitted with --context-only."""
    autoencoder: str
    """The built-in autoencoder's folder, or `sonar`."""
    out: Path
    """The JSON Lines file to write."""
    oracle: Path | None = None
    """The folder of an Oracle ParaScope, which then joins the methods."""
    model: str | None = None
    """Where the corpus's model is, if it has moved."""

    name = "decode"

    def run(self) -> None:
        from ..data.corpus import Corpus
        from ..decoders.oracle import OracleParaScope
        from ..probes.probe import Probe
        from ._output import records, save_rows

        self.check_decode_settings()
        corpus, probes = Corpus(self.corpus), (Probe.load(self.probe), Probe.load(self.context_probe))
        scope = self.load_scope(self.model or corpus.model.name, corpus.boundary)
        autoencoder = self.open_autoencoder(self.autoencoder, scope)
        oracle = OracleParaScope.load(scope, self.oracle) if self.oracle else None
        stages = Stages(corpus, autoencoder, probes, oracle)
        decoded = self.decode_held_out(scope, stages, self.seed, cache_beside(self.out))
        save_rows(self.out, records(decoded.assign(encoder=autoencoder.encoder.name)))
        print(f"Decodings: {self.out}")
