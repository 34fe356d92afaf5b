"""Training Oracle ParaScope on a corpus."""

from dataclasses import asdict, replace
from pathlib import Path

import torch
from jaxtyping import Float
from torch import Tensor

from ..data.corpus import Corpus
from ..errors import ParascopeError, require_positive
from ..files.hashing import digest
from ..files.outputs import require_same_settings
from ..oracle.adapter import Adapter
from ..oracle.jobs import training_job
from ..oracle.trainer import Example, Training, train
from ..probes.probe import Probe, features_of
from ..scope import Scope
from .autoencoder import Autoencoder
from .lora_autoencoder import Design, LoraAutoencoder
from .oracle import LAYOUT, OracleDesign, OracleParaScope, Slots
from .training_rows import answer_tokens, embeddings_of, training_rows

TRAINING = Training(batch_size=16, rate=5e-4)


def train_paragraph_oracle(
    corpus: Corpus,
    folder: str | Path,
    scope: Scope,
    probe: Probe | None = None,
    autoencoder: Autoencoder | None = None,
    *,
    design: OracleDesign | None = None,
    training: Training = TRAINING,
    paragraphs: int = 100_000,
) -> OracleParaScope:
    """Train into `folder`, where a stopped run resumes and a finished one is loaded.

    With a `probe` and the `autoencoder` that it was fitted for, the oracle also gets the probe's reading. If that
    autoencoder writes with this model, training starts from its adapter.
    """
    folder, design, training = Path(folder), design or OracleDesign(), training.with_defaults()
    require_positive(paragraphs=paragraphs)
    corpus.model.require(scope.identity, f"The corpus in {corpus.folder}")
    if bool(probe) != bool(autoencoder):
        raise ParascopeError("Pass both a probe and the autoencoder that it was fitted for, or neither.")
    oracle = OracleParaScope(
        Adapter.create(scope, design.rank, 2 * design.rank, seed=training.seed), Slots(design, scope, probe), probe
    )
    oracle.held_out, parents = corpus.settings["test"], None
    if probe and autoencoder:
        probe.require_encoder(autoencoder.encoder)
        oracle.held_out = min(oracle.held_out, probe.origin.held_out, autoencoder.held_out)
        # Of any other kind of autoencoder, only the encoder is used.
        start = autoencoder if isinstance(autoencoder, LoraAutoencoder) else autoencoder.encoder.name
        parents = [probe, start]
    job = {"corpus": corpus.digest, "paragraphs": paragraphs}
    with training_job(folder, LAYOUT, scope, job | asdict(design) | asdict(training), parents) as checkpoint:
        if checkpoint is None:
            finished = OracleParaScope.load(scope, folder)
            # A job of version 1 has no hash of the probe.
            require_same_settings(folder, {"probe": digest(finished.probe)[:16]}, {"probe": digest(probe)[:16]})
            return finished
        tokens, states, readings = _prepare(oracle, corpus, scope, autoencoder, paragraphs)
        oracle.record = {"rows": len(tokens)} | train(
            oracle.adapter,
            [Example(oracle.prompt, own[: design.tokens]) for own in tokens],
            lambda rows: oracle.slots(states[rows], None if readings is None else readings[rows]),
            training,
            oracle.slots,
            checkpoint,
        )
        oracle.save(folder)
    return oracle


def _prepare(
    oracle: OracleParaScope, corpus: Corpus, scope: Scope, autoencoder: Autoencoder | None, most: int
) -> tuple[list[list[int]], Float[Tensor, "row input"], Float[Tensor, "row width"] | None]:
    """Read the training rows, and set what the oracle starts from."""
    slots, probe = oracle.slots, oracle.probe
    tokens, states, predicted, true = [], [], [], []
    for shard, acts in training_rows(corpus, oracle.sites, most, scope):
        tokens += answer_tokens(scope, acts)
        states.append(features_of(acts, slots.sites))
        if slots.design.standardise:
            slots.normaliser.update(states[-1])
        if probe and autoencoder:
            predicted.append(probe.predict(acts))
            true.append(embeddings_of(corpus, shard, acts, autoencoder.encoder))
    if not (probe and slots.projection):
        return tokens, torch.cat(states), None
    if isinstance(autoencoder, LoraAutoencoder) and _can_start_from(autoencoder, oracle):
        oracle.adapter.copy_weights(autoencoder.adapter)
        slots.projection.load_state_dict(autoencoder.projection.state_dict())
    else:
        slots.projection.start_from_words(torch.cat(true), tokens, scope.token_embeddings)
    readings = torch.cat(predicted)
    return tokens, torch.cat(states), _as_if_unseen(probe, readings, torch.cat(true)) if slots.design.wary else readings


def _can_start_from(autoencoder: LoraAutoencoder, oracle: OracleParaScope) -> bool:
    same_model = autoencoder.adapter.scope.identity.matches(oracle.adapter.scope.identity)
    return same_model and autoencoder.design == replace(
        Design(), tokens=autoencoder.design.tokens, rank=oracle.slots.design.rank
    )


def _as_if_unseen(
    probe: Probe, predicted: Float[Tensor, "row width"], true: Float[Tensor, "row width"]
) -> Float[Tensor, "row width"]:
    """A probe is too right about its own training rows, which would teach the oracle to trust it too far.

    A ridge fit's leave-one-out error is its training error scaled up, so scale that to the validation error.
    """
    seen = float((probe.targets(predicted) - probe.targets(true)).square().mean())
    return true + (predicted - true) * max(1.0, probe.origin.fit["validation_error"] / max(seen, 1e-12)) ** 0.5
