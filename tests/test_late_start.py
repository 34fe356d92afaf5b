"""Copies of an input share the layers below their first edit, and must give what the reference route gives."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_close, random_tokens, slow, vectors

import parascope_tl as pt
from parascope_tl.engine.late_start import LateStart

TEXTS = random_tokens(7, 4, 7)


def tokens_by_layer(scope, call):
    seen = [0] * scope.n_layers
    handles = [
        block.mlp.register_forward_hook(lambda _, args, out, n=n: seen.__setitem__(n, seen[n] + out[..., 0].numel()))
        for n, block in enumerate(scope._engine.checks.unbridged.model.model.layers)
    ]
    call()
    for handle in handles:
        handle.remove()
    return seen


@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 3), st.integers(0, 1)), min_size=6, max_size=20),
    st.sampled_from(["hook_resid_pre", "hook_resid_mid", "hook_mlp_out", "hook_resid_post"]),
    st.integers(1, 2),
    st.booleans(),
)
def test_copies_with_their_own_edits_equal_the_reference_route(llama, rows, kind, layer, is_biased):
    inputs = [TEXTS[text] for text, _, _ in rows]
    hooks = [pt.Patch(f"blocks.{layer}.{kind}", [[place] for _, place, _ in rows], vectors(len(rows), 1, 32))]
    hooks += [pt.AttentionBias([[key] for *_, key in rows], 3.0)] * is_biased
    assert_close(*(one.logits(inputs, hooks=hooks) for one in (llama, slow(llama))))
    assert_close(*(one.capture(inputs, layers=2, at=-1, hooks=hooks).values for one in (llama, slow(llama))))


def test_the_lower_layers_run_once(llama):
    def call():
        llama.logits(TEXTS[:1] * 8, hooks=[pt.Patch("blocks.2.hook_resid_pre", 0, vectors(8, 32))])

    call()
    assert tokens_by_layer(llama, call) == [7, 7, 56]


def test_gradients_reach_the_lower_layers(folder_of):
    scope = pt.Scope.load(folder_of("llama"), device="cpu", dtype="float32")
    weight, patch = scope.token_embeddings.requires_grad_(), pt.Add("blocks.2.hook_resid_pre", 0, vectors(8, 32))
    losses = (one.log_probs(TEXTS[:1] * 8, [[5]] * 8, hooks=[patch], gradients=True) for one in (scope, slow(scope)))
    assert_close(*(torch.autograd.grad(loss.sum(), weight)[0] for loss in losses))


@pytest.mark.parametrize(("family", "is_possible"), [("llama", True), ("gemma4", False)])
def test_layers_that_hand_on_their_keys_are_not_skipped(folder_of, family, is_possible):
    checks = pt.Scope.load(folder_of(family), device="cpu", dtype="float32")._engine.checks
    assert isinstance(checks.late_start(checks._points.n_layers - 1), LateStart) == is_possible
