from types import SimpleNamespace

import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_close, vectors
from torch.utils._python_dispatch import TorchDispatchMode

import parascope_tl as pt
from parascope_tl.probes import solvers
from parascope_tl.probes.encoders import ShardEmbeddings
from parascope_tl.probes.fitting import measure_probe
from parascope_tl.probes.probe import Normaliser, features_of
from parascope_tl.probes.solvers import Recipe, _shuffled_batches, fit_ridge


@given(st.lists(st.integers(1, 20), min_size=2, max_size=6), st.sampled_from([0.0, 1e4]))
def test_the_normaliser_equals_numpy_however_the_rows_arrive(sizes, offset):
    rows = vectors(sum(sizes), 4) + offset
    rows[:, 0] = offset
    normaliser = Normaliser(4)
    for batch in rows.split(sizes):
        normaliser.update(batch)
    exact = rows.double().numpy()
    np.testing.assert_allclose(normaliser.mean, exact.mean(axis=0), rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(normaliser.std, [1, *exact.std(axis=0)[1:]], rtol=1e-5)


def closed_form(inputs, targets, penalty):
    x, y = inputs.double().numpy(), targets.double().numpy()
    return scipy.linalg.solve(x.T @ x + len(x) * penalty * np.eye(x.shape[1]), x.T @ y, assume_a="pos")


@pytest.mark.parametrize(("rows", "width", "rank"), [(200, 30, 512), (40, 300, 512), (150, 200, 16)])
def test_ridge_equals_the_float64_closed_form_at_the_best_penalty(monkeypatch, rows, width, rank):
    monkeypatch.setattr(solvers, "_RANK", rank)
    inputs = vectors(2 * rows, width) / torch.arange(1, width + 1).sqrt()
    targets = inputs @ vectors(width, 5, seed=1) + 3 * vectors(2 * rows, 5, seed=2)
    targets[:, 0] = 0

    def error(weights):
        return float((inputs[rows:] @ torch.as_tensor(weights).float() - targets[rows:]).square().mean())

    weights, penalty = fit_ridge(list(zip(inputs[:rows].split(32), targets[:rows].split(32), strict=True)), error)
    exact = {tried: closed_form(inputs[:rows], targets[:rows], tried) for tried in solvers.PENALTIES}
    assert np.linalg.norm(weights.numpy() - exact[penalty]) < 2e-3 * np.linalg.norm(exact[penalty])
    assert error(weights) < 1.01 * min(map(error, exact.values()))


def test_ridge_at_the_papers_width_makes_no_square_matrix(monkeypatch):
    monkeypatch.setattr(solvers, "_RANK", 32)
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    inputs, targets = vectors(48, 73_728), vectors(48, 3, seed=1)
    with Watch():
        weights, _ = fit_ridge([(inputs, targets)], lambda weights: 0.0, [0.01])
    assert max(sizes) <= inputs.numel()
    torch.testing.assert_close(inputs @ weights, targets, atol=0.01, rtol=0)


def test_a_corpus_probe_is_z_scored_ridge_on_the_training_rows(corpus, embedder):
    probe = pt.fit_probe(corpus, embedder, penalties=[0.1])
    train, test = corpus.take("train"), corpus.take("test")
    x, y = (
        features_of(train, probe.sites).double(),
        embedder.embed([truth.text for truth in train.paragraphs]).vectors.double(),
    )
    weights = closed_form((x - x.mean(0)) / x.std(0, correction=0), y - y.mean(0), 0.1)
    expected = (features_of(test, probe.sites) - x.mean(0)) / x.std(0, correction=0) @ torch.tensor(weights) + y.mean(0)
    assert_close(probe.predict(test), expected.float())


def test_a_store_larger_than_memory_gives_the_same_probe(corpus, embedder, monkeypatch):
    kept = pt.fit_probe(corpus, embedder, penalties=[1.0])
    monkeypatch.setattr(solvers, "free_bytes", lambda device: 0)
    assert_close(pt.fit_probe(corpus, embedder, penalties=[1.0]).state_dict(), kept.state_dict())


@pytest.mark.parametrize("solver", ["ridge", "adam", "mlp"])
def test_each_solver_learns_and_its_probe_reloads(corpus, embedder, tmp_path, solver):
    probe = pt.fit_probe(corpus, embedder, solver=solver, recipe=Recipe(batch_size=8, rate=5e-3), hidden=32)
    assert measure_probe(probe, corpus, embedder)["test_error"] < 0.7
    probe.save(tmp_path / "probe.safetensors")
    loaded, acts = pt.Probe.load(tmp_path / "probe.safetensors"), corpus.take("test")
    assert loaded.origin == probe.origin
    assert torch.equal(loaded.predict(acts), probe.predict(acts))


def test_adam_sees_each_row_once_an_epoch():
    chunks = [(rows, -rows) for rows in torch.arange(23).split([5, 1, 9, 8])]
    batches = list(_shuffled_batches(chunks, 4, torch.Generator().manual_seed(0)))
    assert [len(inputs) for inputs, _ in batches] == [4] * 5 + [3]
    assert sorted(torch.cat([inputs for inputs, _ in batches]).tolist()) == list(range(23))
    assert all(torch.equal(inputs, -targets) for inputs, targets in batches)


def test_a_probe_refuses_other_models_sites_encoders_and_truncation(corpus, embedder, llama, folder_of, tmp_path):
    probe = pt.fit_probe(corpus, embedder, penalties=[1.0])
    with pytest.raises(pt.ParascopeError, match=f"{folder_of('llama')}.*{folder_of('qwen3')}"):
        probe.predict(pt.Scope.load(folder_of("qwen3")).capture([[5]], probe.sites, at=0))
    with pytest.raises(pt.ParascopeError, match=r"needs blocks\.0\.hook_attn_out.*holds blocks\.0\.hook_resid_pre"):
        probe.predict(llama.capture([[5]], at=0))
    with pytest.raises(pt.ParascopeError, match="not of another"):
        probe.require_encoder(SimpleNamespace(name="another"))
    probe.save(path := tmp_path / "probe.safetensors")
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(pt.ParascopeError, match=r"probe\.safetensors is truncated"):
        pt.Probe.load(path)


def test_an_encoder_that_changes_under_its_name(corpus, embedder):
    def encoder(sign):
        embed = lambda texts: type(real := embedder.embed(texts))(sign * real.vectors, real.truncated)  # noqa: E731
        return SimpleNamespace(name="my-encoder", embed=embed)

    before, after = (pt.fit_probe(corpus, encoder(sign), penalties=[1.0]) for sign in (1, -1))
    acts = corpus.take("test")
    torch.testing.assert_close(after.predict(acts), -before.predict(acts))
    with pytest.raises(pt.ParascopeError, match="before the encoder my-encoder changed"):
        pt.TAE(before, SimpleNamespace(encoder=encoder(-1)))


def test_stored_embeddings_are_not_used_after_the_least_change_to_the_encoder(llama, embedder, tmp_path):
    corpus, changed = pt.write_corpus(llama, [("A", "One.\n\nTwo.")], tmp_path), pt.Embedder(embedder.name, "cpu")
    ShardEmbeddings(corpus, 0, embedder)
    next(changed.model.parameters()).data *= 1.003
    assert torch.equal(ShardEmbeddings(corpus, 0, changed).all.vectors, changed.embed(["A", "One.", "Two."]).vectors)
