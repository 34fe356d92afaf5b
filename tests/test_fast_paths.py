"""Shared prefixes, refilled batches, static steps and graphs must all give what the reference route gives."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_close, random_tokens, slow, vectors
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import parascope_tl as pt
from parascope_tl import private
from parascope_tl.engine import kernels, route
from parascope_tl.engine.batch import RunningBatch
from parascope_tl.engine.executor import Executor, RunningPass
from parascope_tl.engine.kernels import fast_kernels, grouped_attention
from parascope_tl.engine.static_steps import StaticSteps

SITE = "blocks.0.hook_resid_post"
PLAIN = ("blocks.0.attn.hook_z", lambda state, hook: None)
GREEDY = {"temperature": 0.0, "ignore_eos": True}
LETTER = pt.BoundaryRule("letter", "[a-e]")
GPU = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))
branching = st.lists(st.lists(st.integers(5, 6), max_size=9), min_size=1, max_size=7)


@pytest.fixture(params=["cpu", GPU])
def static(request, folder_of, family, monkeypatch):
    """A Scope that takes static steps where it can, and the list of its bursts."""
    bursts, run = [], StaticSteps.run
    monkeypatch.setattr(route, "STATIC_STEP_DEVICES", ("cpu", "cuda"))
    monkeypatch.setattr(StaticSteps, "run", lambda steps, *args: bursts.append(steps) or run(steps, *args))
    return pt.Scope.load(folder_of(family), device=request.param, dtype="float32", fast="max"), bursts


def with_shared_starts():
    trunk, *twigs = random_tokens(11, 6, 3, 9)
    return [trunk + twigs[0], trunk[:7], trunk + twigs[0][:2] + twigs[1], trunk + twigs[0], trunk[:3] + twigs[2]]


def test_prompts_with_shared_starts_equal_the_reference(scope, reference):
    prompts, values = with_shared_starts(), vectors(5, 32)
    at = [[9], [2], [12], [], [1]]
    edits = [
        [(SITE, place, lambda _, v=value: v) for place in places] for places, value in zip(at, values, strict=True)
    ]
    patch = pt.Patch(SITE, at=at, value=values)
    found = scope.generate(prompts, hooks=[patch], max_tokens=6, temperature=0, ignore_eos=True)
    acts = scope.capture(prompts, "blocks.2.hook_resid_post", at=-1, hooks=[patch])
    for row, prompt in enumerate(prompts):
        assert found[row].tokens == reference.greedy(prompt, 6, edits[row])
        assert_close(acts.values[row, 0], reference.run(prompt, edits[row], acts.sites)[1][acts.sites[0]][-1])


@given(branching, st.integers(0, 8))
def test_any_tree_scores_as_its_rows_do(llama, twigs, edited):
    prompts, answers = [[7] * 9 + twig for twig in twigs], [[5, 6][: 1 + len(twig) % 2] for twig in twigs]
    add = pt.Add(SITE, at=edited, value=vectors(2, 32)[[row % 2 for row in range(len(prompts))]])
    assert_close(llama.log_probs(prompts, answers, hooks=[add]), slow(llama).log_probs(prompts, answers, hooks=[add]))


@pytest.fixture
def tokens_run(monkeypatch):
    counts, holding = [], RunningPass.holding
    monkeypatch.setattr(RunningPass, "holding", lambda s, held: counts.append(held.owners.numel()) or holding(s, held))
    return counts


def test_a_shared_prefix_is_computed_once(llama, tokens_run):
    llama.capture(with_shared_starts(), at=-1)
    assert tokens_run == [11 + 6 + 3 + 9]


def test_rows_share_an_edited_prefix_only_if_their_values_are_equal(llama, reference_of, tokens_run):
    (prompt,), values = random_tokens(9), vectors(2, 32)[[0, 1, 0]]
    found = llama.generate([prompt] * 3, hooks=[pt.Patch(SITE, at=2, value=values)], max_tokens=4, **GREEDY)
    assert tokens_run == [9 + 7, 2, 2, 2]
    for sample, value in zip(found, values, strict=True):
        assert sample.tokens == reference_of("llama").greedy(prompt, 4, [(SITE, 2, lambda _, v=value: v)])
    with pytest.raises(pt.ParascopeError, match="no setting called 'alike'"):
        llama.generate([prompt] * 3, alike=[0, 0, 0])


def test_equal_values_that_need_gradients_each_get_their_own(llama):
    value = vectors(1, 32).repeat(2, 1).requires_grad_()
    llama.log_probs([[5, 6]] * 2, [[7]] * 2, hooks=[pt.Add(SITE, at=0, value=value)], gradients=True).sum().backward()
    llama.model.zero_grad()
    assert_close(value.grad[0], value.grad[1])
    assert value.grad.norm() > 0


def test_waiting_samples_take_the_room_of_finished_ones(scope, monkeypatch):
    prompts, settings = random_tokens(*range(20, 44)), {"max_tokens": 24, "stop": LETTER, "temperature": 1.0}
    expected, running, admit = scope.generate(prompts, **settings), [], RunningBatch.admit
    monkeypatch.setattr(
        RunningBatch, "admit", lambda self, *args: running.append(len(self.samples)) or admit(self, *args)
    )
    assert scope.generate(prompts, batch_size=4, **settings) == expected
    assert max(running) == 3


def test_running_out_of_memory_shrinks_the_batch_and_loses_nothing(llama, monkeypatch, caplog):
    prompts, settings = ["The sea", "Trucks", "The moon"] * 3, {"max_tokens": 20, "temperature": 1.0}
    expected, step = llama.write_and_capture(prompts, **settings), RunningBatch.step

    def short_of_memory(batch, executor):
        if batch.size > 2 and len(batch.samples[0].tokens) > 4:
            raise torch.OutOfMemoryError
        step(batch, executor)

    monkeypatch.setattr(RunningBatch, "step", short_of_memory)
    documents, acts = llama.write_and_capture(prompts, **settings)
    assert documents == expected[0]
    assert_close(acts.values, expected[1].values)
    assert "shrinks to 2" in caplog.text
    with pytest.raises(pt.ParascopeError, match="Out of memory"):
        llama.write(prompts, hooks=[PLAIN], **settings)


def test_capture_and_scoring_halve_a_pass_that_runs_out_of_memory(llama, monkeypatch):
    texts, answers, prefill = random_tokens(9, 8, 7, 9, 6), [[5, 6]] * 5, Executor.prefill
    acts, scores = llama.capture(texts, at=-1), llama.log_probs(texts, answers)

    def short_of_memory(executor, packed, *args, **more):
        if packed.tokens.numel() > 20:
            raise torch.OutOfMemoryError
        return prefill(executor, packed, *args, **more)

    monkeypatch.setattr(Executor, "prefill", short_of_memory)
    assert_close(llama.capture(texts, at=-1).values, acts.values)
    assert_close(llama.log_probs(texts, answers), scores)
    with pytest.raises(pt.ParascopeError, match="Out of memory in a pass of 1 x 21 tokens"):
        llama.capture(random_tokens(21), at=-1)


@pytest.mark.skipif(
    not private.has_onednn_linear() or "AVX" not in torch.backends.cpu.get_cpu_capability(), reason="needs x86 with AVX"
)
@given(
    st.lists(st.sampled_from([0, 1, 3, 25]), max_size=3),
    st.sampled_from([1, 7, 12, 64]),
    st.booleans(),
    st.sampled_from(["float32", "bfloat16", "packed"] if private.cpu_has_bfloat16() else ["float32"]),
)
def test_the_quick_linear_layer_equals_torchs(leading, width, bias, kind):
    torch.manual_seed(0)
    dtype = torch.float32 if kind == "float32" else torch.bfloat16
    layer, x = torch.nn.Linear(96, width, bias, dtype=dtype), torch.randn(*leading, 96, dtype=dtype)
    with torch.no_grad(), fast_kernels(layer, kernels.PackedWeights() if kind == "packed" else None):
        assert "forward" in vars(layer)
        found = layer(x)
    assert torch.backends.mkldnn.enabled
    torch.testing.assert_close(found, layer(x), **{} if kind == "float32" else {"atol": 0.01, "rtol": 0.01})


@pytest.mark.skipif(not private.cpu_has_bfloat16(), reason="needs bfloat16 instructions")
def test_weights_are_copied_only_on_request_and_again_only_after_an_edit(folder_of, monkeypatch):
    copied, pack = [], private.onednn_packed
    monkeypatch.setattr(private, "onednn_packed", lambda *args: copied.append(args) or pack(*args))
    scope = pt.Scope.load(folder_of("llama"), device="cpu", dtype="bfloat16")
    quickest, prompts = pt.Scope(scope.model, fast="max"), random_tokens(4, 4, 4)

    def log_probs(one):
        return torch.tensor(
            [sample.log_probs for sample in one.generate(prompts, max_tokens=1, log_probs=True, **GREEDY)]
        )

    scope.generate(prompts, max_tokens=40, **GREEDY)
    assert not copied
    before, count = log_probs(quickest), len(copied)
    assert torch.equal(log_probs(quickest), before) and len(copied) == count > 0
    scope.model.original_model.model.layers[0].mlp.down_proj.weight.data[3, 5] = 500
    torch.testing.assert_close(after := log_probs(quickest), log_probs(scope), atol=0.05, rtol=0)
    assert not torch.equal(after, before) and len(copied) == count + 1


def test_static_steps_are_taken_only_on_request(folder_of, monkeypatch):
    monkeypatch.setattr(route, "STATIC_STEP_DEVICES", ("cpu", "cuda"))
    scope = pt.Scope.load(folder_of("llama"))
    assert scope.explain().endswith('does without CUDA graphs, because fast is not "max".')
    assert pt.Scope(scope.model, fast="max").explain().endswith("and CUDA graphs.")
    with pytest.raises(pt.ParascopeError, match="not 'no'"):
        pt.Scope(scope.model, fast="no")


@pytest.mark.parametrize("mask_type", [None, torch.bool, torch.bfloat16])
@pytest.mark.parametrize(("rows", "heads", "kv_heads"), [(32, 6, 2), (900, 4, 4)])
def test_a_step_over_few_keys_equals_torchs_attention(rows, heads, kv_heads, mask_type):
    torch.manual_seed(0)
    query, key, value = (torch.randn(rows, *size, 16).bfloat16() for size in [(heads, 1), *[(kv_heads, 20)] * 2])
    scores = torch.randn(rows, 1, 1, 20)
    mask = {None: None, torch.bool: scores > -1, torch.bfloat16: scores.bfloat16()}[mask_type]
    found, _ = grouped_attention(None, query, key, value, mask, scaling=0.3)
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=0.3, enable_gqa=True)
    torch.testing.assert_close(found, expected.transpose(1, 2), atol=0.02, rtol=0.02)


@pytest.mark.parametrize("batch_size", [None, 3])
def test_static_steps_equal_the_reference_route(static, batch_size):
    scope, bursts = static
    prompts, patch = with_shared_starts(), pt.Patch(SITE, at=-1, value=vectors(5, 32))
    for seed in (0, 1):  # the second call may use the first's graphs
        settings = {"samples": 2, "max_tokens": 70, "stop": pt.BoundaryRule("q", "[qz]"), "seed": seed}
        found = scope.generate(prompts, hooks=[patch], batch_size=batch_size, **settings)
        assert found == slow(scope).generate(prompts, hooks=[patch], **settings)
    assert bursts


def test_static_steps_take_guidance_a_bias_and_filters(static):
    scope, bursts = static
    guidance = pt.Guidance([7, 8, 9], [pt.Patch(SITE, at=-1, value=vectors(32)), pt.AttentionBias(-1, 1.0)])
    settings = {"samples": 2, "max_tokens": 40, "stop": LETTER, "temperature": 1.0, "top_p": 0.9, "log_probs": True}
    settings |= {"hooks": [pt.AttentionBias([1, -1], 2.0)], "guidance": guidance}
    found, expected = (one.generate(with_shared_starts(), batch_size=4, **settings) for one in (scope, slow(scope)))
    assert found == expected
    assert_close(*(torch.tensor([p for sample in samples for p in sample.log_probs]) for samples in (found, expected)))
    assert bursts


def test_static_steps_record_boundaries(static):
    scope, bursts = static
    scope.boundary = LETTER
    documents, acts = scope.write_and_capture(["The sea", "Trucks"], max_tokens=40, temperature=1.0, ignore_eos=True)
    assert len(acts) > 2
    assert_close(acts.values, scope.capture(documents).values)
    assert bursts


def test_a_hook_on_every_step_keeps_off_static_steps(static):
    scope, bursts = static
    calls, steer = [], pt.Add(SITE, value=vectors(32))
    settings = {"max_tokens": 9, "ignore_eos": True}
    counted = scope.generate([[5, 6]], hooks=[steer, (SITE, lambda state, hook: calls.append(1))], **settings)
    assert scope.generate([[5, 6]], hooks=[steer], **settings) == counted
    assert (len(calls), bursts) == (9, [])


def test_kept_graphs_follow_the_weights(static):
    scope, bursts = static
    settings = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}
    before = scope.generate([[5, 6]], **settings)
    for weight in scope.model.blocks[0].mlp.parameters():
        weight.data = weight.data * -2
    assert before != scope.generate([[5, 6]], **settings) == slow(scope).generate([[5, 6]], **settings)
    assert bursts


def test_nan_in_a_static_step_raises(static):
    scope, bursts = static
    first = scope.generate([[5, 6]], max_tokens=1, temperature=50)[0].tokens[0]
    table = scope.model.original_model.get_input_embeddings()
    table.weight = torch.nn.Parameter(table.weight.detach().clone())  # it may be tied to the unembedding
    table.weight.data[first] = torch.nan
    with pytest.raises(pt.ParascopeError, match="NaN"):
        scope.generate([[5, 6]], max_tokens=12, temperature=50)
    assert bursts


@pytest.mark.parametrize("device", [GPU])
def test_a_model_that_waits_for_the_device_takes_plain_steps(device, folder_of):
    scope, settings = pt.Scope.load(folder_of("llama"), device=device, dtype="float32", fast="max"), {"max_tokens": 20}
    expected = scope.generate([[5, 6]], **settings)
    scope._engine.kept_steps.clear()
    scope._engine.checks.unbridged.model.model.norm.register_forward_hook(
        lambda _, __, out: out * (out.abs().sum().item() > 0)
    )
    assert scope.generate([[5, 6]], **settings) == expected
    assert not scope._engine.checks.can_be_graphed


@pytest.mark.parametrize("device", [GPU])
def test_bfloat16_graphs_stay_near_float32(device, folder_of, reference, family):
    scope = pt.Scope.load(folder_of(family), device=device, dtype="bfloat16", fast="max")
    prompt = random_tokens(9)[0]
    tokens = scope.generate([prompt], max_tokens=24, temperature=0, ignore_eos=True)[0].tokens
    logits = reference.run(prompt + tokens)[0][len(prompt) - 1 : -1]
    assert (logits.amax(dim=1) - logits[range(24), tokens]).max() < 0.5 * logits.std()


def test_a_model_that_a_device_map_splits_gives_the_same(folder_of, llama, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    on_cpu = ["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head", "model.layers.0", "model.layers.2"]
    places = dict.fromkeys(on_cpu, "cpu") | {"model.layers.1": "disk"}
    split = pt.Scope.load(folder_of("llama"), device_map=places, dtype="float32")
    prompts, hooks = with_shared_starts(), [pt.Patch("blocks.1.hook_resid_post", at=-1, value=vectors(32))]
    assert split.generate(prompts, hooks=hooks, max_tokens=9) == llama.generate(prompts, hooks=hooks, max_tokens=9)
    acts = split.capture(prompts, at=-1)
    assert_close(acts.values, llama.capture(prompts, at=-1).values)
    acts.model.require(llama.identity, "The capture")


@given(
    st.integers(1, 3), st.integers(1, 3), st.sampled_from([0, 1, 2]), st.sampled_from([torch.float32, torch.bfloat16])
)
def test_a_step_of_attention_equals_its_formula(kv_heads, group, mask_kind, dtype):
    torch.manual_seed(0)
    heads, module = kv_heads * group, torch.nn.Module()
    module.num_key_value_groups = group
    query, key, value = (torch.randn(2, *size, 8).to(dtype) for size in [(heads, 1), (kv_heads, 5), (kv_heads, 5)])
    mask = torch.randn(2, [1, 1, heads][mask_kind], 1, 5).to(dtype) if mask_kind else None
    found, _ = grouped_attention(module, query, key, value, mask, scaling=0.3)
    key, value = (part.float().repeat_interleave(group, dim=1) for part in (key, value))
    weights = (0.3 * query.float() @ key.mT + (mask if mask_kind else 0)).softmax(dim=-1)
    tolerance = 1e-5 if dtype == torch.float32 else 0.03
    torch.testing.assert_close(found.float(), (weights @ value).transpose(1, 2), atol=tolerance, rtol=0)


def test_other_models_keep_their_attention_during_a_call(llama):
    before, during = ALL_ATTENTION_FUNCTIONS["sdpa"], []
    llama.generate(
        [[5]], hooks=[(SITE, lambda state, hook: during.append(ALL_ATTENTION_FUNCTIONS["sdpa"]))], max_tokens=2
    )
    assert during == [before, before]
