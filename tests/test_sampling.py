import numpy as np
import pytest
import scipy.special
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import random_tokens, script

import parascope_tl as pt
from parascope_tl.engine import scheduler as sampling
from parascope_tl.engine.executor import RunningPass
from parascope_tl.engine.sampler import Sampler, uniforms

GREEDY = {"temperature": 0.0, "ignore_eos": True}
WATCH = ("blocks.0.attn.hook_z", lambda state, hook: None)


@pytest.mark.parametrize("hooks", [[], [WATCH]], ids=["fast", "hooked"])
def test_a_ragged_batch_equals_the_uncached_reference(scope, reference, hooks):
    prompts = random_tokens(1, 2, 20, 12, 80)  # Gemma's window is 4
    prompts[3][0] = scope.tokenizer.eos_token_id
    found = scope.generate(prompts, hooks=hooks, max_tokens=12, **GREEDY)
    assert [own.tokens for own in found] == [reference.greedy(prompt, 12) for prompt in prompts]


def test_samples_that_split_and_finish_equal_the_reference(scope, reference):
    prompts, stop = random_tokens(3, 9), pt.BoundaryRule("letter", "[a-m]")
    found = scope.generate(prompts, samples=5, max_tokens=8, seed=3, stop=stop, temperature=0.5)
    assert len({tuple(own.tokens) for own in found}) > 4
    for index, own in enumerate(found):
        row, sample = divmod(index, 5)
        logits = reference.run(prompts[row] + own.tokens)[0][len(prompts[row]) - 1 : -1]
        ends = scipy.special.softmax(logits.double().numpy() / 0.5, axis=1).cumsum(axis=1)
        quantiles = uniforms(3, row, sample, 8)
        assert own.tokens == [np.searchsorted(end, q) for end, q in zip(ends, quantiles, strict=False)]


def test_text_depends_on_the_seed_and_row_alone(scope):
    prompts, settings = random_tokens(4, 9, 2, 4), {"max_tokens": 10, "temperature": 0.7, "samples": 2}
    whole = scope.generate(prompts, **settings)
    assert scope.generate(prompts, batch_size=3, **settings) == whole
    assert scope.generate(prompts, hooks=[WATCH], **settings) == whole
    assert scope.generate(prompts[2:], first_row=2, **settings) == whole[4:]
    assert scope.generate(prompts, seed=1, **settings) != whole


@given(st.lists(st.integers(1, 70), min_size=1, max_size=6), st.integers(1, 4), st.integers(1, 9), st.integers(0, 99))
def test_any_batching_gives_the_same_samples(llama, lengths, samples, batch_size, seed):
    prompts = random_tokens(*lengths, seed=seed)
    settings = {"samples": samples, "seed": seed, "max_tokens": 5, "stop": pt.BoundaryRule("letter", "[a-z]")}
    assert llama.generate(prompts, batch_size=batch_size, **settings) == llama.generate(prompts, **settings)


def test_draws_follow_the_softmax():
    logits = torch.randn(1, 700, generator=torch.Generator().manual_seed(0))
    logits[0, ::3] = -torch.inf
    count = 40_000
    rows = torch.zeros(count, dtype=torch.long)
    tokens = Sampler(1.5)(logits.clone(), rows, rows, torch.tensor(uniforms(0, 0, 0, count)))[0].numpy()
    seen, odds = np.bincount(tokens, minlength=700), scipy.special.softmax(logits[0].double().numpy() / 1.5)
    assert not seen[::3].any()
    assert scipy.stats.chisquare(seen[odds > 0], count * odds[odds > 0]).pvalue > 0.01


@pytest.mark.parametrize("route", ["argument", "add_hook", "torch"])
def test_a_plain_hook_sees_every_row_at_every_step(scope, route):
    site, shapes = "blocks.1.hook_mlp_out", []
    prompts, stop = random_tokens(2, 70, 5), pt.BoundaryRule("any", r"[a-zA-Z]")
    hook = (site, lambda state, hook: shapes.append(state.shape[:2]))
    if route == "add_hook":
        scope.model.add_hook(*hook)
    if route == "torch":
        handle = scope.model.blocks[1].ln1.register_forward_hook(lambda _, __, out: shapes.append(out.shape[:2]))
    try:
        found = scope.generate(prompts, hooks=[hook] * (route == "argument"), samples=2, stop=stop, max_tokens=9)
    finally:
        scope.model.reset_hooks()
        if route == "torch":
            handle.remove()
    assert list(dict.fromkeys(shapes)) == [(6, 70), (6, 1)]
    assert route == "torch" or len(shapes) == max(len(own.tokens) for own in found)


def test_equal_samples_share_a_row_and_finished_rows_leave(llama, monkeypatch):
    sizes, holding = [], RunningPass.holding
    monkeypatch.setattr(
        RunningPass, "holding", lambda self, held: sizes.append(len(held.owners)) or holding(self, held)
    )
    llama.generate(random_tokens(3, 3), samples=8, max_tokens=4, **GREEDY)
    assert sizes == [2] * 4
    sizes.clear()
    found = llama.generate(random_tokens(*[3] * 8), stop=pt.BoundaryRule("letter", "[a-z]"), max_tokens=12)
    assert sum(sizes) == sum(len(own.tokens) for own in found) < 8 * 12
    sizes.clear()
    monkeypatch.setattr(sampling, "free_bytes", lambda device: 60_000)
    more = llama.generate(random_tokens(*[3] * 12), stop=pt.BoundaryRule("letter", "[a-z]"), max_tokens=12)
    assert more[:8] == found
    assert max(sizes) < 8


def test_each_reason_to_stop_is_reported(load, family):
    scope = load(family)
    scope._engine.backend.generation_config.eos_token_id = [2, 3]
    with script(scope, "\n\nOne.\r\n \r\nTwo.", "Short", [*scope.codec.encode_part("Other"), 3, 9], "long " * 30):
        found = scope.generate([[5]] * 4, stop="paragraph", max_tokens=20, temperature=0.0)
    assert [own.finish for own in found] == ["paragraph", "eos", "eos", "length"]
    assert [own.text for own in found[:3]] == ["One.", "Short", "Other"]


def test_nan_raises(scope):
    hook = ("blocks.0.hook_resid_post", lambda state, hook: state * torch.nan)
    with pytest.raises(pt.ParascopeError, match="NaN"):
        scope.generate([[5]], hooks=[hook], temperature=0.0)
    with pytest.raises(pt.ParascopeError, match="NaN"):
        scope.capture([[5]], at=-1, hooks=[hook])


@pytest.mark.parametrize("change", ["in place", "new parameter"])
def test_the_fast_route_follows_changes_to_the_weights(load, family, change):
    scope, prompts = load(family), random_tokens(5)
    before = scope.generate(prompts, max_tokens=16, **GREEDY)
    owners = [(m, n) for m in scope.model.blocks[0].modules() for n, p in m._parameters.items() if p is not None]
    for module, name in owners:
        if change == "in place":
            module._parameters[name].data.mul_(-1.5)
        else:
            module._parameters[name] = torch.nn.Parameter(module._parameters[name] * -1.5)
    after = scope.generate(prompts, max_tokens=16, **GREEDY)
    assert before != after == scope.generate(prompts, hooks=[WATCH], max_tokens=16, **GREEDY)


def test_a_bridge_gets_the_fast_route(scope, model_class):
    uses = scope.explain().partition("but")[0]
    assert ("unbridged" in uses) == ("prefixes" in uses) == (model_class == "bridge")
    assert "continuous batching" in uses
