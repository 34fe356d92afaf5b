"""The results table for one model after another."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import pandas as pd

from .. import defaults
from ..data.corpus import Corpus
from ..data.corpus_writer import write_corpus
from ..data.writing_prompts import prompts_for_splits
from ..decoders.autoencoder import Autoencoder
from ..decoders.base import Decoder
from ..decoders.continuation import Continuation
from ..decoders.controls import ContextOnly, PreviousParagraph
from ..decoders.guided import GuidedContinuation, LogitsOnly
from ..decoders.tae import TAE
from ..errors import ParascopeError, require_positive
from ..files.cache import Cache
from ..hooks.hook_points import probe_sites
from ..probes.fitting import fit_probe
from ..scope import Scope
from ..scoring.cosine import Embedder
from ..scoring.table import score_table
from ..text.sampling import SamplingOptions, shows_sampling
from ..viz import plots
from .comparison import Cached, decode_all, held_out_rows, with_shuffled
from .results import long_enough, method_scores
from .topic_pairs import uses_template


@dataclass(frozen=True)
class Sizes:
    """The size of each model's corpus.

    Args:
        train_documents: How many documents the probes are fitted on.
        test_documents: How many are decoded.
        document_tokens: The longest document.
    """

    train_documents: int = defaults.TRAIN_DOCUMENTS
    test_documents: int = defaults.TEST_DOCUMENTS
    document_tokens: int = defaults.DOCUMENT_TOKENS

    def __post_init__(self) -> None:
        require_positive(**vars(self))


@dataclass(frozen=True, repr=False)
class Sweep:
    """What `model_sweep` found.

    Args:
        samples: Each guess, with its model, its method and its scores.
    """

    samples: pd.DataFrame

    @property
    def scores(self) -> pd.DataFrame:
        """Each model's and method's mean scores, on the paragraphs of 20 tokens or more if every model has some."""
        rows = long_enough(self.samples)
        rows = rows if rows.model.nunique() == self.samples.model.nunique() else self.samples
        parts = [method_scores(part).assign(model=model) for model, part in rows.groupby("model", sort=False)]
        return pd.concat(parts, ignore_index=True).query("score != 'lookahead'")

    def plot(self, ax: plots.Ax = None) -> plots.Figure:
        """Plot each method's cosine for each model.

        Args:
            ax: Axes to draw on. By default a new figure is made.
        """
        table = self.scores.query("score == 'cosine'").assign(panel="Each model guesses its own paragraphs")
        return plots.dots(
            table, "method", "model", "panel", "cosine with the true paragraph, with its 95% interval", ax=ax
        )

    def __repr__(self) -> str:
        return self.scores.query("score == 'cosine'").drop(columns="score").round(3).to_string(index=False)


@shows_sampling()
def model_sweep(
    models: Sequence[str],
    folder: str | Path,
    autoencoder: Autoencoder | Callable[[Scope, Corpus], Autoencoder],
    *,
    embedder: Embedder | None = None,
    sizes: Sizes | None = None,
    load: Callable[[str], Scope] = Scope.load,
    decoders: Callable[[Scope], Sequence[Decoder]] | None = None,
    chat: bool | None = None,
    **settings: Unpack[SamplingOptions],
) -> Sweep:
    """Compare the decoders on several models, each with its own documents and probes.

    Only one model is in memory at a time, and without `decoders` a finished one is not studied again.

    Args:
        models: Hugging Face names or folders. All chat models answer the same requests, and all base models write
            under the same titles.
        folder: Where the corpora and finished tables are kept.
        autoencoder: The one that all models share, or a function that makes it from the first model and its corpus.
        embedder: What scores the texts.
        sizes: The size of each corpus.
        load: Loads a model by its name.
        decoders: Gives further decoders for a model.
        chat: False treats every model as a base model.
        **settings: The decoders' sampling settings. The documents take their temperature and seed too.
    """
    names = [Path(model).name for model in models]
    if not names or len(set(names)) < len(names):
        raise ParascopeError(f"Give models whose names end differently, not {list(models)}.")
    sizes, embedder, cache = sizes or Sizes(), embedder or Embedder(), Cache(Path(folder) / ".cache")
    sampling: dict[str, Any] = {name: value for name, value in settings.items() if name in ("temperature", "seed")}
    counts, seed = (sizes.train_documents, sizes.test_documents), settings.get("seed", 0)
    prompts = [prompts_for_splits(*counts, seed, chat=is_chat) for is_chat in (False, True)]

    def corpus_of(scope: Scope, name: str) -> Corpus:
        sites, path = probe_sites(scope.hook_points) + scope.sites(), Path(folder) / name / "corpus"
        is_chat = uses_template(scope, chat)
        return write_corpus(
            scope,
            prompts[is_chat],
            path,
            sites=sites,
            chat=is_chat,
            max_tokens=sizes.document_tokens,
            **sampling,
        )

    if not isinstance(autoencoder, Autoencoder):
        autoencoder = autoencoder(first := load(models[0]), corpus_of(first, names[0]))
        del first
    made_from = [autoencoder, embedder, prompts, sizes, chat, settings]

    def study(scope: Scope, name: str) -> pd.DataFrame:
        corpus = corpus_of(scope, name)
        corpus.require_unseen(autoencoder.held_out, "The autoencoder")
        probe, context = (
            fit_probe(corpus, autoencoder.encoder, sites=sites, device=embedder.device) for sites in (None, list[str]())
        )
        methods = [TAE(probe, autoencoder), Continuation(scope), ContextOnly(context, autoencoder), PreviousParagraph()]
        methods += [GuidedContinuation(scope), LogitsOnly(scope)]
        methods = [Cached(method, cache) for method in methods]
        methods += decoders(scope) if decoders else ()
        decoded = decode_all(with_shuffled(methods), held_out_rows(scope, corpus, methods, None), **settings)
        return decoded.join(score_table(decoded, embedder, specificity=True)).assign(model=name)

    def table(model: str, name: str) -> pd.DataFrame:
        gc.collect()  # the last model is freed only once its reference cycles are
        scope = load(model)
        key, run = [scope, name, made_from], partial(study, scope, name)
        return run() if decoders else cache.table(key, run)  # nothing tells when further decoders have changed

    return Sweep(pd.concat(map(table, models, names), ignore_index=True))
