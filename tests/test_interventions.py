from dataclasses import dataclass

import pytest
import torch
from reference import assert_close, random_tokens, vectors

import parascope_tl as pt

SITE = "blocks.1.hook_resid_post"
GREEDY = {"temperature": 0.0, "ignore_eos": True}


@dataclass(frozen=True)
class Negate(pt.Intervention):
    def edit(self, current, value):
        return -current


V = vectors(32)
UNIT = V / V.norm()


@pytest.mark.parametrize(
    ("intervention", "formula"),
    [
        (pt.Patch(SITE, at=2, value=V), lambda h: V),
        (pt.Add(SITE, at=2, value=V, scale=-2), lambda h: h - 2 * V),
        (pt.Inject(SITE, at=2, value=V.double()), lambda h: h + h.norm() * UNIT),
        (pt.Ablate(SITE, at=2), lambda h: 0 * h),
        (pt.Ablate(SITE, at=2, value=V), lambda h: h - (h @ UNIT) * UNIT),
        (Negate(SITE, at=2), lambda h: -h),
    ],
)
def test_each_kind_on_the_plain_model(scope, reference, intervention, formula):
    (tokens,) = random_tokens(6)
    with scope.hooks(intervention):
        logits = scope.model(torch.tensor([tokens]))[0]
    assert_close(logits, reference.run(tokens, [(SITE, 2, formula)])[0])


@pytest.mark.parametrize("kind", ["hook_resid_pre", "hook_attn_out", "hook_mlp_out", "attn.hook_z"])
def test_a_value_per_row_edits_once_in_cached_generation(scope, reference, kind):
    site, prompts, values = f"blocks.1.{kind}", random_tokens(1, 2, 20), vectors(3, 32)
    shaped = values.reshape(3, 4, 8) if kind == "attn.hook_z" else values
    found = scope.generate(prompts, hooks=[pt.Patch(site, at=-1, value=shaped)], max_tokens=6, **GREEDY)
    for own, prompt, value in zip(found, prompts, values, strict=True):
        assert own.tokens == reference.greedy(prompt, 6, [(site, len(prompt) - 1, lambda h, v=value: v)])


@pytest.mark.parametrize("site", [SITE, "blocks.1.attn.hook_z"])
def test_positions_past_the_prompt_are_edited_when_reached(scope, reference, site):
    prompts = random_tokens(2, 5)
    found = scope.generate(prompts, hooks=[Negate(site, at=4)], max_tokens=7, **GREEDY)
    assert [own.tokens for own in found] == [reference.greedy(p, 7, [(site, 4, torch.neg)]) for p in prompts]


def test_steering_without_a_position_edits_every_token(scope, reference):
    prompts = random_tokens(2, 5)
    found = scope.generate(prompts, hooks=[pt.Add(SITE, value=V)], max_tokens=5, **GREEDY)
    edits = [(SITE, position, lambda h: h + V) for position in range(10)]
    assert [own.tokens for own in found] == [reference.greedy(prompt, 5, edits) for prompt in prompts]


def test_interventions_and_plain_hooks_compose_in_order(scope, reference):
    prompts, values = random_tokens(4, 6), vectors(2, 32)
    hooks = [pt.Patch(SITE, at=[1, 3], value=values), (SITE, lambda state, hook: state * 2), Negate(SITE, at=1)]
    edits = [(SITE, 1, lambda h: -values[0]), (SITE, 3, lambda h: values[1])]
    edits += [(SITE, position, lambda h: h * 2) for position in range(12)]
    expected = [reference.greedy(prompt, 4, edits) for prompt in prompts]
    assert [own.tokens for own in scope.generate(prompts, hooks=hooks, max_tokens=4, **GREEDY)] == expected
    with scope.hooks(*hooks[:2]):
        assert [own.tokens for own in scope.generate(prompts, hooks=hooks[2:], max_tokens=4, **GREEDY)] == expected
        captured = scope.capture(prompts, SITE, at=1, hooks=hooks[2:])
    assert_close(captured.values[:, 0], -2 * values[0].expand(2, 32))


def test_an_edit_is_not_repeated_by_the_models_own_generate(scope, reference):
    (prompt,) = random_tokens(5)
    with scope.hooks(pt.Patch(SITE, at=-1, value=V)):
        found = scope.model.generate(
            torch.tensor([prompt]), max_new_tokens=5, do_sample=False, stop_at_eos=False, verbose=False
        )
    assert found[0, 5:].tolist() == reference.greedy(prompt, 5, [(SITE, 4, lambda h: V)])


@pytest.mark.parametrize("padding", ["left", "right", "right without a mask"])
def test_positions_count_real_tokens_in_the_users_own_batch(scope, reference, padding):
    short, long = random_tokens(3, 6)
    pad, real = [scope.model.tokenizer.pad_token_id] * 3, slice(3, 6) if padding == "left" else slice(3)
    tokens = torch.tensor([pad + short if padding == "left" else short + pad, long])
    mask = {} if "without" in padding else {"attention_mask": (tokens != pad[0]).long()}
    with scope.hooks(Negate(SITE, at=[0, -1])):
        logits = scope.model(tokens, **mask)
    assert_close(logits[0, real], reference.run(short, [(SITE, 0, torch.neg), (SITE, 2, torch.neg)])[0])


@pytest.mark.parametrize("plain", [False, True])
def test_writing_resid_mid_changes_the_stream(scope, family, plain):
    site = "blocks.1.hook_resid_mid"
    hook = (site, lambda state, hook: torch.zeros_like(state)) if plain else pt.Ablate(site, at=-1)
    if family == "neox":
        with pytest.raises(pt.ParascopeError, match="in parallel"):
            scope.capture([[5, 6]], at=-1, hooks=[hook])
        return
    for extra in ([], ["blocks.0.attn.hook_z"]):  # with and without the fast route
        acts = scope.capture([[5, 6]], [SITE, "blocks.1.hook_mlp_out", *extra], at=-1, hooks=[hook])
        assert_close(acts[SITE], acts["blocks.1.hook_mlp_out"])


def test_an_attention_pattern_can_be_patched_under_padding(scope):
    site, rows = "blocks.1.attn.hook_pattern", random_tokens(3, 7)
    first_key = torch.nn.functional.one_hot(torch.zeros(4, dtype=torch.long), 7).float()
    padded = scope.capture(rows, SITE, at=-1, hooks=[pt.Patch(site, at=-1, value=first_key)])
    solo = scope.capture(rows[0], SITE, at=-1, hooks=[pt.Patch(site, at=-1, value=first_key[:, :3])])
    assert_close(padded.values[0], solo.values[0])


@pytest.mark.parametrize("detach", [False, True])
def test_inject_passes_gradients_unless_detached(scope, detach):
    value = V.clone().requires_grad_()
    with scope.hooks(pt.Inject(SITE, at=1, value=value, detach=detach)):
        loss = scope.model(torch.tensor([[5, 6, 7]])).square().mean()
    (gradient,) = torch.autograd.grad(loss, value, allow_unused=True)
    assert (gradient is None) if detach else gradient.norm() > 0


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_error_leaves_the_model_clean_and_the_users_hooks_on(scope, error):
    def fail(state, hook):
        raise error

    tokens, calls = torch.tensor([[5, 6, 7]]), []
    before, written = scope.model(tokens), scope.generate(tokens, max_tokens=3)
    hooks = [pt.Patch("blocks.0.hook_resid_post", at=0, value=V), (SITE, fail)]
    scope.model.add_hook(SITE, lambda state, hook: calls.append(1))
    try:
        for job in (scope.generate, lambda *a, **k: scope.capture(*a, at=-1, **k)):
            with pytest.raises(error):
                job(tokens, hooks=hooks)
        with pytest.raises(error), scope.hooks(*hooks):
            scope.model(tokens)
        calls.clear()
        assert torch.equal(scope.model(tokens), before)
        assert calls == [1]
    finally:
        scope.model.reset_hooks()
    assert scope.generate(tokens, max_tokens=3) == written


def test_a_hook_follows_the_type_of_its_tensor(folder_of, family):
    scope = pt.Scope.load(folder_of(family), device="cpu", dtype="bfloat16")
    hooks = [pt.Inject("blocks.0.hook_resid_post", at=0, value=V), pt.Patch(SITE, at=-1, value=V.double())]
    assert torch.equal(scope.capture([[5, 6]], SITE, at=-1, hooks=hooks).values[0, 0], V.bfloat16())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_hook_follows_the_device_of_its_tensor(folder_of, family, reference):
    scope = pt.Scope.load(folder_of(family), device="cuda", dtype="float32")
    (found,) = scope.generate([[5, 6]], hooks=[pt.Patch(SITE, at=-1, value=V)], max_tokens=5, **GREEDY)
    assert found.tokens == reference.greedy([5, 6], 5, [(SITE, 1, lambda h: V)])


def test_a_hook_point_of_ones_own_acts_as_a_named_one(scope):
    prompts, value, named = random_tokens(3, 8), vectors(2, 32), "blocks.1.hook_resid_post"
    settings = {"max_tokens": 5, "temperature": 0}
    with scope.hook_point("mine", after=scope.model.blocks[1]):
        acts = scope.capture(prompts, ["mine", named], at=-1)
        found = scope.generate(prompts, hooks=[pt.Patch("mine", at=-1, value=value)], **settings)
        negated = scope.generate(prompts, hooks=[("mine", lambda state, hook: -state)], **settings)
    assert negated == scope.generate(prompts, hooks=[(named, lambda state, hook: -state)], **settings)
    assert negated != scope.generate(prompts, **settings)
    assert_close(acts["mine"], acts[named])
    assert found == scope.generate(prompts, hooks=[pt.Patch(named, at=-1, value=value)], **settings)
    assert found != scope.generate(prompts, **settings)
    with pytest.raises(pt.ParascopeError, match="Unknown hook point"):
        scope.capture(prompts, "mine", at=-1)
    with pytest.raises(pt.ParascopeError, match="not a module of"), scope.hook_point("mine", torch.nn.ReLU()):
        pass
