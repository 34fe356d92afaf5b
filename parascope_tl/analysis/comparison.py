"""The paper's main experiment: several decoders on the same held-out paragraphs."""

from collections.abc import Sequence
from typing import Unpack

import pandas as pd
from tqdm.auto import tqdm

from .. import defaults
from ..data.corpus import Corpus
from ..data.recapture import with_sites
from ..data.splits import Split
from ..decoders.autoencoder import Autoencoder
from ..decoders.base import Decoder, DecodingOptions
from ..decoders.baselines import AutoDecoded, Blind, Cheat, Regenerated
from ..decoders.continuation import Continuation, FirstTokenOnly
from ..decoders.controls import ContextOnly, PreviousParagraph, Shuffled, Unrelated
from ..decoders.guided import GuidedContinuation, LogitsOnly
from ..decoders.keywords import Keywords
from ..decoders.oracle import OracleParaScope
from ..decoders.tae import TAE, Reranked
from ..errors import ParascopeError
from ..files.cache import Cache
from ..hooks.activations import Activations
from ..probes.probe import Probe
from ..scope import Scope
from ..text.sampling import SamplingOptions, shows_sampling


class Precomputed(Decoder):
    """Guesses that were made beforehand, so that they can join a table."""

    def __init__(self, name: str, texts: list[list[str]]) -> None:
        self.name, self._texts = name, texts

    def guess(self, acts: Activations, **settings: Unpack[DecodingOptions]) -> list[list[str]]:
        return self._texts


class Cached(Decoder):
    """Keeps a decoder's output on disk, for a restart and for its shuffled control.

    It is found again by the content of the decoder, of the activations that it reads, and of the settings.
    """

    def __init__(self, decoder: Decoder, cache: Cache) -> None:
        self.decoder, self._cache = decoder, cache
        self.name, self.sites, self.sees_truth = decoder.name, decoder.sites, decoder.sees_truth

    def guess(self, acts: Activations, **settings: Unpack[DecodingOptions]) -> list[list[str]]:
        key = [self.decoder, acts.select(self.sites), settings]
        return self._cache.fetch(key, lambda: self.decoder.decode(acts, **settings))


def standard_decoders(
    scope: Scope,
    probe: Probe | None = None,
    context_probe: Probe | None = None,
    autoencoder: Autoencoder | None = None,
    cheats: Sequence[int] = defaults.CHEATS,
    oracles: Sequence[Decoder] = (),
) -> list[Decoder]:
    """The methods of the results table that the given parts allow. `with_shuffled` adds the remaining controls.

    Args:
        scope: The model that is studied. With this alone, every method that needs no training is given.
        probe: A probe on activations, for TAE ParaScope and for reranking.
        context_probe: A probe on the earlier text alone, for TAE ParaScope's control.
        autoencoder: The one that the probes were fitted for.
        cheats: The k of each cheat-k baseline.
        oracles: Oracle ParaScopes, and their controls.
    """
    if (probe or context_probe) and not autoencoder:
        raise ParascopeError("A probe's prediction needs writing out. Give the autoencoder that it was fitted for.")
    continuation = Continuation(scope)
    decoders = [*oracles, GuidedContinuation(scope), continuation]
    if probe and autoencoder:
        reranked = [*(oracle for oracle in oracles if oracle.name == OracleParaScope.name), continuation]
        decoders += [TAE(probe, autoencoder), *(Reranked(decoder, probe, autoencoder.encoder) for decoder in reranked)]
    decoders += [LogitsOnly(scope), Keywords(scope), FirstTokenOnly(scope)]
    decoders += [ContextOnly(context_probe, autoencoder)] if context_probe and autoencoder else []
    decoders += [PreviousParagraph(), Blind(scope), *(Cheat(scope, k) for k in cheats)]
    return [*decoders, *([AutoDecoded(autoencoder)] if autoencoder else []), Regenerated(scope)]


def with_shuffled(decoders: Sequence[Decoder]) -> list[Decoder]:
    """Add the shuffled control of each ParaScope and each decoder of your own, and the level that those should fall to.

    Args:
        decoders: The methods so far.
    """
    names = (OracleParaScope.name, GuidedContinuation.name, TAE.name, Continuation.name)
    users = [d for d in decoders if d.sites and not type(d).__module__.startswith("parascope_tl.")]
    shuffled = [Shuffled(decoder) for decoder in decoders if decoder.name in names or decoder in users]
    return [*decoders, *shuffled, Unrelated()]


def held_out_rows(
    scope: Scope, corpus: Corpus, decoders: Sequence[Decoder], documents: int | None, split: Split | None = "test"
) -> Activations:
    """The boundaries of a split's first documents. Sites that the decoders read and the corpus lacks are captured now.

    Args:
        scope: The corpus's model.
        corpus: Gives the documents.
        decoders: Their `sites` are read.
        documents: How many documents to take, or None for all.
        split: "train", "validation" or "test", or None for any.
    """
    corpus.model.require(scope.identity, f"The corpus in {corpus.folder}")
    if corpus.boundary != scope.boundary:
        raise ParascopeError(f"The corpus is cut by the {corpus.boundary.name} rule. Load the Scope with that rule.")
    needed = list(dict.fromkeys(site for decoder in decoders for site in decoder.sites))
    return with_sites(scope, corpus.take(split, documents, [site for site in needed if site in corpus.sites]), needed)


@shows_sampling()
def decode_all(decoders: Sequence[Decoder], acts: Activations, **settings: Unpack[SamplingOptions]) -> pd.DataFrame:
    """Run several decoders on the same rows.

    Args:
        decoders: The methods, each with a name of its own.
        acts: Rows that have a paragraph after them.
        **settings: The decoders' sampling settings.

    Returns:
        One row per method, paragraph and sample, with the true paragraph as `reference` and the guess as `candidate`.
    """
    names = [decoder.name for decoder in decoders]
    if not names or len(set(names)) < len(names):
        raise ParascopeError(f"Pass decoders with different names, not {names}. Set `decoder.name` to rename one.")
    cuts = [document.is_cut(index) for document, index in acts.sources]
    truths = list(zip(acts.rows, acts.paragraphs, cuts, strict=True))
    return pd.DataFrame(
        {
            "method": decoder.name,
            "document": row.document,
            "paragraph": row.paragraph,
            "part": truth.part,
            "tokens": truth.n_tokens,
            "cut": cut,
            "sample": sample,
            "reference": truth.text,
            "candidate": text,
        }
        for decoder in tqdm(decoders, desc="decoders", unit="decoder", disable=not settings.get("progress", True))
        for (row, truth, cut), texts in zip(truths, decoder.decode(acts, **settings), strict=True)
        for sample, text in enumerate(texts)
    )
