import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.qwen3_5 import modeling_qwen3_5 as library

import parascope_tl as pt
from parascope_tl.engine import recurrent_kernels
from parascope_tl.engine.recurrent_kernels import convolution_step, delta_rule_step, recurrent_forwards

sizes = st.integers(1, 4)


@given(sizes, sizes, st.integers(1, 2), st.booleans(), st.integers(0, 99))
def test_the_delta_rule_step_equals_the_librarys(rows, key_heads, group, normalised, seed):
    torch.manual_seed(seed)
    heads = key_heads * group
    inputs = [torch.randn(rows, 1, *size) for size in [(key_heads, 5), (key_heads, 5), (heads, 3)]]
    inputs += [-torch.rand(rows, 1, heads), torch.rand(rows, 1, heads)]
    state, options = torch.randn(rows, heads, 5, 3), {"output_final_state": True, "use_qk_l2norm_in_kernel": normalised}
    expected = library.torch_recurrent_gated_delta_rule(*inputs, initial_state=state.clone(), **options)
    torch.testing.assert_close(delta_rule_step(*inputs, initial_state=state, **options), expected, atol=1e-4, rtol=1e-4)


@given(sizes, sizes, sizes, st.integers(0, 2), st.booleans(), st.sampled_from([None, "silu"]))
def test_the_convolution_step_equals_the_librarys(rows, tokens, taps, spare, has_bias, activation):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(rows, 6, tokens), torch.randn(6, taps), torch.randn(6) if has_bias else None
    ours, theirs = torch.randn(rows, 6, taps + spare).repeat(2, 1, 1, 1)
    expected = library.causal_conv1d_update(x, theirs, weight, bias, activation)
    torch.testing.assert_close(convolution_step(x, ours, weight, bias, activation), expected)
    assert torch.equal(ours, theirs)


@pytest.fixture
def hybrid(folder_of):
    return pt.Scope.load(folder_of("qwen3_5"), device="cpu", dtype="float32")


def exchanged(scope):
    forwards = recurrent_forwards(list(scope.for_adapter().model.original_model.modules())).values()
    return {
        name for f in forwards for name, value in f.__globals__.items() if vars(library).get(name, value) is not value
    }


def test_a_hybrid_takes_the_kernels_and_equals_the_reference_route(hybrid):
    prompts, settings = [list(range(5, 50)), [7, 8, 9]], {"max_tokens": 12, "temperature": 1.0, "samples": 2}
    assert exchanged(hybrid) == set(recurrent_kernels._EXCHANGES)
    assert hybrid.generate(prompts, **settings) == pt.Scope(hybrid.model, fast=False).generate(prompts, **settings)


def test_a_function_that_a_user_replaces_later_is_used(hybrid, monkeypatch):
    prompts, usual, calls = [[7, 8, 9]], library.causal_conv1d_update, []
    hybrid.generate(prompts, max_tokens=3)
    monkeypatch.setattr(library, "causal_conv1d_update", lambda *args: calls.append(1) or usual(*args))
    hybrid.generate(prompts, max_tokens=3, ignore_eos=True)
    assert len(calls) == 4


@pytest.mark.parametrize("other", [library.causal_conv1d_fn, library.l2norm])
def test_a_library_function_that_does_something_else_is_kept(hybrid, monkeypatch, other):
    monkeypatch.setattr(library, "causal_conv1d_update", other)
    assert exchanged(hybrid) == set(recurrent_kernels._EXCHANGES) - {"causal_conv1d_update"}
