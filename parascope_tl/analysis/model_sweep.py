"""The results table for one model after another."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from .. import defaults
from ..data.corpus import Corpus
from ..data.corpus_writer import write_corpus
from ..data.writing_prompts import prompts_for_splits
from ..decoders.autoencoder import Autoencoder
from ..decoders.base import Decoder
from ..decoders.continuation import Continuation
from ..decoders.controls import ContextOnly, PreviousParagraph
from ..decoders.tae import TAE
from ..errors import ParascopeError, require_positive
from ..files.cache import Cache
from ..hooks.hook_points import probe_sites
from ..probes.fitting import fit_probe
from ..scope import Scope
from ..scoring.cosine import Embedder
from ..scoring.table import score_table
from ..viz import plots
from .comparison import decode_all
from .paragraphs import Remembered, held_out_rows, with_shuffled
from .results import long_enough, method_scores


@dataclass(frozen=True)
class Sizes:
    train_documents: int = defaults.TRAIN_DOCUMENTS
    test_documents: int = defaults.TEST_DOCUMENTS
    document_tokens: int = defaults.DOCUMENT_TOKENS

    def __post_init__(self) -> None:
        require_positive(**vars(self))


@dataclass(frozen=True, repr=False)
class Sweep:
    samples: pd.DataFrame

    @property
    def scores(self) -> pd.DataFrame:
        """On the paragraphs that pass the paper's length filter, if every model has some."""
        rows = long_enough(self.samples)
        rows = rows if rows.model.nunique() == self.samples.model.nunique() else self.samples
        parts = [method_scores(own).assign(model=model) for model, own in rows.groupby("model", sort=False)]
        return pd.concat(parts, ignore_index=True).query("score != 'lookahead'")

    def plot(self) -> plots.Figure:
        table = self.scores.query("score == 'cosine'").assign(panel="Each model guesses its own paragraphs")
        return plots.dots(table, "method", "model", "panel", "cosine with the true paragraph, with its 95% interval")

    def __repr__(self) -> str:
        return self.scores.query("score == 'cosine'").drop(columns="score").round(3).to_string(index=False)


def model_sweep(
    models: Sequence[str],
    folder: str | Path,
    autoencoder: Autoencoder | Callable[[Scope, Corpus], Autoencoder],
    *,
    embedder: Embedder | None = None,
    sizes: Sizes | None = None,
    load: Callable[[str], Scope] = Scope.load,
    decoders: Callable[[Scope], Sequence[Decoder]] | None = None,
    chat: bool = True,
    **settings: Any,
) -> Sweep:
    """Each model answers the same prompts and gets its own probes. All share the autoencoder, which may be a
    function that makes it from the first model and its corpus. `decoders` gives further ones for a model.

    Only one model is in memory at a time, and without `decoders` a finished one is not studied again.
    """
    names = [Path(model).name for model in models]
    if not names or len(set(names)) < len(names):
        raise ParascopeError(f"Give models whose names end differently, not {list(models)}.")
    sizes, embedder, cache = sizes or Sizes(), embedder or Embedder(), Cache(Path(folder) / ".cache")
    sampling: dict[str, Any] = {name: settings[name] for name in ("temperature", "seed") if name in settings}
    prompts = prompts_for_splits(sizes.train_documents, sizes.test_documents, settings.get("seed", 0))

    def corpus_of(scope: Scope, name: str) -> Corpus:
        sites, own = probe_sites(scope.hook_points) + scope.sites(), Path(folder) / name / "corpus"
        return write_corpus(scope, prompts, own, sites=sites, chat=chat, max_tokens=sizes.document_tokens, **sampling)

    if not isinstance(autoencoder, Autoencoder):
        autoencoder = autoencoder(first := load(models[0]), corpus_of(first, names[0]))
        del first
    made_from = [autoencoder, embedder, prompts, sizes, chat, settings]

    def study(scope: Scope, name: str) -> pd.DataFrame:
        corpus = corpus_of(scope, name)
        corpus.require_unseen(autoencoder.held_out, "The autoencoder")
        probe, context = (
            fit_probe(corpus, autoencoder.encoder, sites=own, device=embedder.device) for own in (None, list[str]())
        )
        methods = [TAE(probe, autoencoder), Continuation(scope), ContextOnly(context, autoencoder), PreviousParagraph()]
        methods = [Remembered(own, cache) for own in methods]
        methods += decoders(scope) if decoders else ()
        decoded = decode_all(with_shuffled(methods), held_out_rows(scope, corpus, methods, None), **settings)
        return decoded.join(score_table(decoded, embedder, specificity=True)).assign(model=name)

    def table(model: str, name: str) -> pd.DataFrame:
        gc.collect()  # the last model is freed only once its reference cycles are
        scope = load(model)
        key, run = [scope, name, made_from], partial(study, scope, name)
        return run() if decoders else cache.table(key, run)  # nothing tells when further decoders have changed

    return Sweep(pd.concat(map(table, models, names), ignore_index=True))
