"""`parascope-tl decode`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from .. import defaults
from ..errors import ParascopeError, require_positive
from ._base import FromCorpus, Loading, OnPart, Seeded, cache_beside
from .train import Stages

if TYPE_CHECKING:
    import pandas as pd

    from ..data.splits import Split
    from ..decoders.base import Decoder
    from ..scope import Scope


@dataclass(frozen=True, kw_only=True)
class DecodeSettings(OnPart):
    test_documents: int = defaults.TEST_DOCUMENTS
    """The most held-out documents to decode."""
    samples: int = 1
    """Decodings of each paragraph by each method."""
    max_tokens: int = 128
    """The longest decoding."""
    cheats: tuple[int, ...] = defaults.CHEATS
    """The k of each cheat-k baseline."""
    greedy: bool = False
    """Decode at temperature 0, and not at the temperature that the documents were written at."""
    methods: tuple[str, ...] = ()
    """Run only these methods, by their names in the table. The controls that cost nothing are always there."""
    min_tokens: int = 0
    """Decode only paragraphs with at least this many tokens."""

    def check(self) -> None:
        super().check()
        require_positive(test_documents=self.test_documents, samples=self.samples, max_tokens=self.max_tokens)
        if self.test_documents == 1:
            raise ParascopeError("--test-documents must be 2 or more, because the shuffled control needs another.")
        require_positive(cheats=min(self.cheats, default=None))

    def decode_held_out(
        self, scope: Scope, stages: Stages, seed: int, cache: Path, split: Split | None = "test"
    ) -> pd.DataFrame:
        """Every method's guesses, each with the kind of its document's prompt as `prompts`."""
        from ..analysis.comparison import Cached, decode_all, held_out_rows, with_shuffled
        from ..data.writing_prompts import prompt_kind
        from ..files.cache import Cache

        stages.require_unseen()
        decoders = self._decoders(scope, stages)
        acts = held_out_rows(scope, stages.corpus, decoders, self.test_documents, split)
        truths = {row: truth for row, truth in enumerate(acts.paragraphs) if self.part in (None, truth.part)}
        if not truths:
            raise ParascopeError(
                f"The held-out documents have no stored {self.part}. Drop --part, or remake the corpus."
            )
        if not (rows := [row for row, truth in truths.items() if truth.n_tokens >= self.min_tokens]):
            raise ParascopeError(f"No held-out paragraph has {self.min_tokens} tokens. Lower --min-tokens.")
        decoded = decode_all(
            with_shuffled([Cached(decoder, Cache(cache)) for decoder in decoders]),
            acts[rows],
            samples=self.samples,
            max_tokens=self.max_tokens,
            temperature=0.0 if self.greedy else stages.corpus.settings["sampling"]["temperature"],
            seed=seed,
        )
        return decoded.assign(prompts=[prompt_kind(acts.documents[number].prompt) for number in decoded.document])

    def _decoders(self, scope: Scope, stages: Stages) -> list[Decoder]:
        from ..analysis.comparison import standard_decoders
        from ..decoders.controls import PreviousParagraph

        decoders = standard_decoders(
            scope, stages.probe, stages.context_probe, stages.autoencoder, self.cheats, stages.oracles
        )
        names = [decoder.name for decoder in decoders]
        if unknown := set(self.methods) - set(names):
            raise ParascopeError(f"There is no method {min(unknown)!r} here. --methods takes any of {names}.")
        return [decoder for decoder in decoders if decoder.name in (*(self.methods or names), PreviousParagraph.name)]


@dataclass(frozen=True, kw_only=True)
class Decode(DecodeSettings, Loading, Seeded, FromCorpus):
    """Guess a corpus's held-out paragraphs with every decoder, baseline and control."""

    out: Path
    """The JSON Lines file to write."""
    oracle: Path | None = None
    """The folder of an Oracle ParaScope. Like each part below, it adds its methods to those that need no training."""
    logits_oracle: Path | None = None
    """The folder of its control, from `paragraph-oracle --logits-only`."""
    probe: Path | None = None
    """The probe on activations."""
    context_probe: Path | None = None
    """The probe fitted with --context-only."""
    autoencoder: str | None = None
    """The probes' autoencoder: the built-in one's folder, or `sonar`."""
    split: Literal["test", "validation"] = "test"
    """The documents to decode. Choose settings on the validation ones."""
    model: str | None = None
    """Where the corpus's model is, if it has moved."""

    name = "decode"

    def run(self) -> None:
        from ..data.corpus import Corpus
        from ..decoders.oracle import OracleParaScope
        from ..probes.probe import Probe
        from ._output import records, save_rows

        corpus = Corpus(self.corpus)
        probe, context_probe = (Probe.load(path) if path else None for path in (self.probe, self.context_probe))
        scope = self.load_scope(self.model or corpus.model.name, corpus.boundary)
        autoencoder = self.open_autoencoder(self.autoencoder, scope) if self.autoencoder else None
        oracles = [OracleParaScope.load(scope, folder) for folder in (self.oracle, self.logits_oracle) if folder]
        stages = Stages(corpus, oracles, autoencoder, probe, context_probe)
        decoded = self.decode_held_out(scope, stages, self.seed, cache_beside(self.out), self.split)
        save_rows(self.out, records(decoded.assign(encoder=autoencoder.encoder.name) if autoencoder else decoded))
        print(f"Decodings: {self.out}")
