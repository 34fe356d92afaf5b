"""The paper's main experiment: every decoder on the same held-out paragraphs."""

from collections.abc import Sequence
from typing import Any

from .. import defaults
from ..data.corpus import Corpus
from ..data.recapture import with_sites
from ..data.splits import Split
from ..decoders.autoencoder import Autoencoder
from ..decoders.base import Decoder
from ..decoders.baselines import AutoDecoded, Blind, Cheat, Regenerated
from ..decoders.continuation import Continuation, FirstTokenOnly
from ..decoders.controls import ContextOnly, PreviousParagraph, Shuffled, Unrelated
from ..decoders.oracle import OracleParaScope
from ..decoders.tae import TAE, Reranked
from ..errors import ParascopeError
from ..files.cache import Cache
from ..hooks.activations import Activations
from ..probes.probe import Probe
from ..scope import Scope


class Remembered(Decoder):
    """Keeps a decoder's output on disk, for a restart and for its shuffled control.

    It is found again by the content of the decoder, the activations and the settings.
    """

    def __init__(self, decoder: Decoder, cache: Cache) -> None:
        self.decoder, self._cache = decoder, cache
        self.name, self.sites, self.sees_truth = decoder.name, decoder.sites, decoder.sees_truth

    def guess(self, acts: Activations, **settings: Any) -> list[list[str]]:
        key = [self.decoder, acts, settings]
        return self._cache.fetch(key, lambda: self.decoder.decode(acts, **settings))


def standard_decoders(
    scope: Scope,
    probe: Probe,
    context_probe: Probe,
    autoencoder: Autoencoder,
    cheats: Sequence[int] = defaults.CHEATS,
    oracle: OracleParaScope | None = None,
) -> list[Decoder]:
    """The ParaScopes, baselines and controls that do their own decoding; `with_shuffled` adds the rest."""
    continuation = Continuation(scope)
    return [
        *([oracle, Reranked(oracle, probe, autoencoder.encoder)] if oracle else []),
        TAE(probe, autoencoder),
        continuation,
        Reranked(continuation, probe, autoencoder.encoder),
        FirstTokenOnly(scope),
        ContextOnly(context_probe, autoencoder),
        PreviousParagraph(),
        Blind(scope),
        *(Cheat(scope, k) for k in cheats),
        AutoDecoded(autoencoder),
        Regenerated(scope),
    ]


def with_shuffled(decoders: Sequence[Decoder]) -> list[Decoder]:
    """Add the shuffled control of each ParaScope, and the level that they should fall to."""
    names = (OracleParaScope.name, TAE.name, Continuation.name)
    shuffled = [Shuffled(decoder) for decoder in decoders if decoder.name in names]
    return [*decoders, *shuffled, Unrelated()]


def held_out_rows(
    scope: Scope, corpus: Corpus, decoders: Sequence[Decoder], documents: int | None, split: Split = "test"
) -> Activations:
    """The first test documents' boundaries. Sites that the decoders read and the corpus lacks are captured now."""
    corpus.model.require(scope.identity, f"The corpus in {corpus.folder}")
    if corpus.boundary != scope.boundary:
        raise ParascopeError(f"The corpus is cut by the {corpus.boundary.name} rule. Load the Scope with that rule.")
    needed = list(dict.fromkeys(site for decoder in decoders for site in decoder.sites))
    return with_sites(scope, corpus.take(split, documents, [site for site in needed if site in corpus.sites]), needed)
