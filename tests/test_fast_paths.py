"""Shared starts, refilled batches, fixed steps and graphs must all give what the plain route gives."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_close, random_tokens, vectors
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import parascope_tl as pt
from parascope_tl.engine import scheduler as sampling
from parascope_tl.engine.attention import _attend
from parascope_tl.engine.batch import Batch
from parascope_tl.engine.executor import Session
from parascope_tl.engine.kernels import fast_kernels
from parascope_tl.engine.likelihood import answer_log_probs
from parascope_tl.engine.static_steps import FixedSteps

SITE = "blocks.0.hook_resid_post"
PLAIN = ("blocks.0.attn.hook_z", lambda state, hook: None)
LETTER = pt.BoundaryRule("letter", "[a-e]")
GPU = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))
branching = st.lists(st.lists(st.integers(5, 6), max_size=9), min_size=1, max_size=7)


@pytest.fixture(params=["cpu", GPU])
def fixed(request, folder_of, family, monkeypatch):
    """A Scope that takes fixed steps where it can, and the list of its bursts."""
    bursts, run = [], FixedSteps.run
    monkeypatch.setattr(sampling, "_FIXED_STEP_DEVICES", ("cpu", "cuda"))
    monkeypatch.setattr(FixedSteps, "run", lambda own, *args: bursts.append(own) or run(own, *args))
    return pt.Scope.load(folder_of(family), device=request.param, dtype="float32"), bursts


def with_shared_starts():
    trunk, *twigs = random_tokens(11, 6, 3, 9)
    return [trunk + twigs[0], trunk[:7], trunk + twigs[0][:2] + twigs[1], trunk + twigs[0], trunk[:3] + twigs[2]]


def test_prompts_with_shared_starts_equal_the_reference(scope, reference):
    prompts, values = with_shared_starts(), vectors(5, 32)
    at = [[9], [2], [12], [], [1]]
    edits = [[(SITE, place, lambda _, v=value: v) for place in own] for own, value in zip(at, values, strict=True)]
    patch = pt.Patch(SITE, at=at, value=values)
    found = scope.generate(prompts, hooks=[patch], max_tokens=6, temperature=0, ignore_eos=True)
    acts = scope.capture(prompts, "blocks.2.hook_resid_post", at=-1, hooks=[patch])
    for row, prompt in enumerate(prompts):
        assert found[row].tokens == reference.greedy(prompt, 6, edits[row])
        assert_close(acts.values[row, 0], reference.run(prompt, edits[row], acts.sites)[1][acts.sites[0]][-1])


@given(branching, st.integers(0, 8))
def test_any_tree_scores_as_its_rows_do(llama, twigs, edited):
    prompts, answers = [[7] * 9 + twig for twig in twigs], [[5, 6][: 1 + len(twig) % 2] for twig in twigs]
    alike = [row % 2 for row in range(len(prompts))]
    add = pt.Add(SITE, at=edited, value=vectors(2, 32)[alike])
    shared = answer_log_probs(llama.runner, prompts, answers, [add], alike)
    assert_close(shared, answer_log_probs(llama.runner, prompts, answers, [add, PLAIN]))


def test_a_shared_start_is_computed_once(llama, monkeypatch):
    counts, passing = [], Session.passing
    monkeypatch.setattr(Session, "passing", lambda s, own: counts.append(own.positions.numel()) or passing(s, own))
    llama.capture(with_shared_starts(), at=-1)
    assert counts == [11 + 6 + 3 + 9]


def test_waiting_samples_take_the_room_of_finished_ones(scope, monkeypatch):
    prompts, settings = random_tokens(*range(20, 44)), {"max_tokens": 24, "stop": LETTER, "temperature": 1.0}
    expected, running, admit = scope.generate(prompts, **settings), [], Batch.admit
    monkeypatch.setattr(Batch, "admit", lambda own, *args: running.append(len(own.samples)) or admit(own, *args))
    assert scope.generate(prompts, batch_size=4, **settings) == expected
    assert max(running) == 3


def test_running_out_of_memory_shrinks_the_batch_and_loses_nothing(llama, monkeypatch, caplog):
    prompts, settings = ["The sea", "Trucks", "The moon"] * 3, {"max_tokens": 20, "temperature": 1.0}
    expected, step = llama.write_and_capture(prompts, **settings), Batch.step

    def short_of_memory(batch, session):
        if batch.size > 2 and len(batch.samples[0].tokens) > 4:
            raise torch.OutOfMemoryError
        step(batch, session)

    monkeypatch.setattr(Batch, "step", short_of_memory)
    documents, acts = llama.write_and_capture(prompts, **settings)
    assert documents == expected[0]
    assert_close(acts.values, expected[1].values)
    assert "shrinks to 2" in caplog.text
    with pytest.raises(pt.ParascopeError, match="Out of memory"):
        llama.write(prompts, hooks=[PLAIN], **settings)


def test_capture_and_scoring_halve_a_pass_that_runs_out_of_memory(llama, monkeypatch):
    texts, answers, logits_at = random_tokens(9, 8, 7, 9, 6), [[5, 6]] * 5, Session.logits_at
    acts, scores = llama.capture(texts, at=-1), answer_log_probs(llama.runner, texts, answers)

    def short_of_memory(session, layout, *args):
        if layout.tokens.numel() > 20:
            raise torch.OutOfMemoryError
        return logits_at(session, layout, *args)

    monkeypatch.setattr(Session, "logits_at", short_of_memory)
    assert_close(llama.capture(texts, at=-1).values, acts.values)
    assert_close(answer_log_probs(llama.runner, texts, answers), scores)
    with pytest.raises(pt.ParascopeError, match="Out of memory in a pass of 1 x 21 tokens"):
        llama.capture(random_tokens(21), at=-1)


@given(
    st.lists(st.sampled_from([0, 1, 3, 25]), max_size=3), st.sampled_from([1, 7, 12, 64]), st.booleans(), st.booleans()
)
def test_the_quick_linear_layer_equals_torchs(leading, width, bias, may_copy):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(5, width, bias), torch.randn(*leading, 5)
    with torch.no_grad(), fast_kernels(layer, may_copy):
        found = layer(x)
    torch.testing.assert_close(found, layer(x))


@pytest.mark.parametrize("batch_size", [None, 3])
def test_fixed_steps_equal_the_plain_route(fixed, family, batch_size):
    scope, bursts = fixed
    prompts, patch = with_shared_starts(), pt.Patch(SITE, at=-1, value=vectors(5, 32))
    for seed in (0, 1):  # the second call may use the first's graphs
        settings = {"samples": 2, "max_tokens": 70, "stop": pt.BoundaryRule("q", "[qz]"), "seed": seed}
        found = scope.generate(prompts, hooks=[patch], batch_size=batch_size, **settings)
        assert found == scope.generate(prompts, hooks=[patch, PLAIN], **settings)
    assert bool(bursts) == (family not in ("gpt2", "neox"))


def test_fixed_steps_record_boundaries(fixed):
    scope, _ = fixed
    scope.boundary = LETTER
    documents, acts = scope.write_and_capture(["The sea", "Trucks"], max_tokens=40, temperature=1.0, ignore_eos=True)
    assert len(acts) > 2
    assert_close(acts.values, scope.capture(documents).values)


def test_a_hook_on_every_step_keeps_off_fixed_steps(fixed):
    scope, bursts = fixed
    calls, steer = [], pt.Add(SITE, value=vectors(32))
    settings = {"max_tokens": 9, "ignore_eos": True}
    counted = scope.generate([[5, 6]], hooks=[steer, (SITE, lambda state, hook: calls.append(1))], **settings)
    assert scope.generate([[5, 6]], hooks=[steer], **settings) == counted
    assert (len(calls), bursts) == (9, [])


def test_kept_graphs_follow_the_weights(fixed):
    scope, _ = fixed
    settings = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}
    before = scope.generate([[5, 6]], **settings)
    for weight in scope.model.blocks[0].mlp.parameters():
        weight.data = weight.data * -2
    assert before != scope.generate([[5, 6]], **settings) == scope.generate([[5, 6]], hooks=[PLAIN], **settings)


def test_nan_in_a_fixed_step_raises(fixed):
    scope, _ = fixed
    first = scope.generate([[5, 6]], max_tokens=1, temperature=0)[0].tokens[0]
    table = scope.runner.backend.root.get_input_embeddings()
    table.weight = torch.nn.Parameter(table.weight.detach().clone())  # it may be tied to the unembedding
    table.weight.data[first] = torch.nan
    with pytest.raises(pt.ParascopeError, match="NaN"):
        scope.generate([[5, 6]], max_tokens=12, temperature=0)


@pytest.mark.parametrize("device", [GPU])
def test_a_model_that_waits_for_the_device_takes_plain_steps(device, folder_of):
    scope, settings = pt.Scope.load(folder_of("llama"), device=device, dtype="float32"), {"max_tokens": 20}
    expected = scope.generate([[5, 6]], **settings)
    scope.runner.keep_steps(None)
    scope.runner.twin.model.model.norm.register_forward_hook(lambda _, __, out: out * (out.abs().sum().item() > 0))
    assert scope.generate([[5, 6]], **settings) == expected
    assert not scope.runner.can_be_graphed


@pytest.mark.parametrize("device", [GPU])
def test_bfloat16_graphs_stay_near_float32(device, folder_of, reference, family):
    scope = pt.Scope.load(folder_of(family), device=device)
    assert scope.dtype == torch.bfloat16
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
    found, _ = _attend(module, query, key, value, mask, scaling=0.3)
    key, value = (own.float().repeat_interleave(group, dim=1) for own in (key, value))
    weights = (0.3 * query.float() @ key.mT + (mask if mask_kind else 0)).softmax(dim=-1)
    tolerance = 1e-5 if dtype == torch.float32 else 0.03
    torch.testing.assert_close(found.float(), (weights @ value).transpose(1, 2), atol=tolerance, rtol=0)


def test_the_quick_attention_lasts_only_for_its_block():
    before = ALL_ATTENTION_FUNCTIONS["sdpa"]
    with fast_kernels(torch.nn.Linear(2, 2), False):
        with fast_kernels(torch.nn.Linear(2, 2), False):
            pass
        assert ALL_ATTENTION_FUNCTIONS["sdpa"] is _attend
    assert ALL_ATTENTION_FUNCTIONS["sdpa"] is before is not _attend
