"""Fitting a probe on a corpus, and measuring it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from .. import processes
from ..data.corpus import Corpus
from ..data.splits import Split
from ..errors import ParascopeError
from ..hardware import pick_device
from ..hooks.hook_points import SUBLAYER_OUTPUTS
from .encoders import Encoder, ShardEmbeddings, context_features, mark_of
from .probe import Origin, Probe, features_of
from .solvers import PENALTIES, Chunk, Chunks, NormalisedChunks, Recipe, fit_adam, fit_ridge

Solver = Literal["ridge", "adam", "mlp"]
_HIDDEN = 8192


@dataclass(frozen=True)
class FitConfig:
    """The options of `fit_probe` that say how to fit."""

    solver: Solver = "ridge"
    penalties: Sequence[float] = PENALTIES
    recipe: Recipe | None = None
    hidden: int = _HIDDEN
    device: str | torch.device | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.solver not in ("ridge", "adam", "mlp") or not self.penalties:
            raise ParascopeError(
                f"Cannot fit with {self.solver!r}. Use 'ridge' with at least one penalty, 'adam' or 'mlp'."
            )


def fit_probe(
    corpus: Corpus,
    encoder: Encoder,
    *,
    sites: Sequence[str] | None = None,
    solver: Solver = "ridge",
    penalties: Sequence[float] = PENALTIES,
    recipe: Recipe | None = None,
    hidden: int = _HIDDEN,
    device: str | torch.device | None = None,
    seed: int = 0,
) -> Probe:
    """Fit a map from the activations at each training boundary to the embedding of the paragraph after it.

    Args:
        corpus: Its training split is fitted, and its validation split chooses ridge's penalty.
        encoder: Gives the embeddings.
        sites: The hook points to read: by default the corpus's attention and MLP outputs, or else all that it holds.
            An empty list fits the context-only control, which reads embeddings of the earlier text.
        solver: 'ridge' or 'adam' for a linear map, or 'mlp' for one hidden layer.
        penalties: Those that 'ridge' tries.
        recipe: How 'adam' and 'mlp' train; by default as in the paper.
        hidden: The width of the 'mlp'.
        device: Where to fit; by default the best that there is.
        seed: The seed of the solver.
    """
    config = FitConfig(solver, penalties, recipe, hidden, device, seed)
    sites = default_sites(corpus.sites) if sites is None else sites
    train, validation = (corpus_chunks(corpus, split, encoder, sites) for split in ("train", "validation"))
    origin = origin_in(corpus, encoder, sites, truncated_texts=_embed_shards(corpus, encoder))
    return fit_on_chunks(train, validation, origin, config)


def corpus_chunks(corpus: Corpus, split: Split, encoder: Encoder, sites: Sequence[str]) -> Chunks:
    """Activations at `sites` or, with none, embeddings of the context, against the paragraphs' embeddings."""

    def load(shard: int) -> Chunk:
        acts, known = corpus.shard(shard, split, sites), ShardEmbeddings(corpus, shard, encoder)
        inputs = features_of(acts, sites) if sites else context_features(acts, known)
        return inputs, known.embed([paragraph.text for paragraph in acts.paragraphs]).vectors

    chunks = [partial(load, shard) for shard in range(corpus.n_shards) if len(corpus.shard(shard, split, []))]
    if not chunks:
        raise corpus.empty_split(split)
    return chunks


def origin_in(corpus: Corpus, encoder: Encoder, sites: Sequence[str], **notes: Any) -> Origin:
    return Origin(
        corpus.model,
        list(sites),
        encoder.name,
        corpus.digest,
        corpus.settings["test"],
        notes,
        mark_of(encoder),
        corpus.seen_texts,
    )


def default_sites(stored: list[str]) -> list[str]:
    return [site for site in stored if site.endswith(SUBLAYER_OUTPUTS)] or stored


def _embed_shards(corpus: Corpus, encoder: Encoder) -> int:
    """Store every shard's embeddings, and count the texts that were cut short."""
    shards = processes.share(range(corpus.n_shards))
    truncated = sum(int(ShardEmbeddings(corpus, shard, encoder).all.truncated.sum()) for shard in shards)
    return int(processes.total(torch.tensor(truncated)))


def fit_on_chunks(train: Chunks, validation: Chunks, origin: Origin, config: FitConfig) -> Probe:
    """Several processes each take a share of ridge's chunks. Adam's steps follow one another, so each takes all."""
    start, solver, seed = time.perf_counter(), config.solver, config.seed
    probe = _with_normalisers(train, config.hidden if solver == "mlp" else None, origin).to(pick_device(config.device))
    held_out = NormalisedChunks(validation, probe)
    if solver == "ridge":
        is_shared = len(train) >= processes.count()  # a process with no chunk would not know the shapes
        weights, penalty = fit_ridge(
            NormalisedChunks(processes.share(train) if is_shared else train, probe),
            lambda weights: _squared_error(lambda x: x @ weights, held_out),
            config.penalties,
            seed,
        )
        probe.network[0].weight.data = weights.contiguous()
        settings = {"penalty": penalty}
    else:
        settings = asdict(recipe := config.recipe or Recipe())
        fit_adam(probe.network, NormalisedChunks(train, probe), recipe, seed)
    measured = {
        "rows": probe.inputs.count,
        "seconds": processes.mean(time.perf_counter() - start),
        "validation_error": _squared_error(probe.network, held_out),
    }
    probe.origin = replace(origin, fit={"solver": solver, "seed": seed} | settings | measured | origin.fit)
    return probe


@torch.no_grad()
def measure_probe(probe: Probe, corpus: Corpus, encoder: Encoder) -> dict[str, float]:
    """Measure a probe on a corpus's test documents.

    Args:
        probe: The probe.
        corpus: One whose test documents it was not trained on.
        encoder: The one that it was fitted for.

    Returns:
        `test_error`, the squared error in z-scores, where guessing the mean gets about 1, and `test_cosine`.
    """
    probe.require_testable_on(corpus)
    probe.require_encoder(encoder)
    chunks = corpus_chunks(corpus, "test", encoder, probe.sites)
    cosines = [torch.cosine_similarity(probe(inputs).cpu(), targets) for inputs, targets in (load() for load in chunks)]
    error = _squared_error(probe.network, NormalisedChunks(chunks, probe))
    return {"test_error": error, "test_cosine": float(torch.cat(cosines).mean())}


def _with_normalisers(train: Chunks, hidden: int | None, origin: Origin) -> Probe:
    probe = None
    for load in train:
        inputs, targets = load()
        probe = probe or Probe(inputs.shape[1], targets.shape[1], hidden, origin)
        probe.inputs.update(inputs)
        probe.targets.update(targets)
    assert probe is not None
    return probe


@torch.no_grad()
def _squared_error(network: Callable[[Tensor], Tensor], chunks: NormalisedChunks) -> float:
    sums = [(float((network(inputs) - targets).square().sum()), targets.numel()) for inputs, targets in chunks]
    # Every process must come to the same choice of penalty, whatever its rounding.
    return processes.mean(sum(error for error, _ in sums) / sum(count for _, count in sums))
