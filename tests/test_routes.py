"""Whatever a user does to a model or asks of it, every route gives what plain transformers gives."""

import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import tiny
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import Reference, assert_close, random_tokens, slow, vectors
from torch.profiler import ProfilerActivity, profile

import parascope_tl as pt
from parascope_tl import private
from parascope_tl.engine import engine

SITE, LAST = "blocks.1.hook_resid_post", "blocks.2.hook_resid_post"
GREEDY = {"temperature": 0.0, "ignore_eos": True}
AS_GREEDY = {"do_sample": False, "stop_at_eos": False, "verbose": False}
LETTER = pt.BoundaryRule("letter", "[a-h]")
V = vectors(32)


class Negate(pt.Intervention):
    def edit(self, current, value):
        return -current


class Halve(pt.Intervention):
    tokenwise = True

    def edit(self, current, value):
        return current / 2


class Noisy(pt.Add):
    def edit(self, current, value):
        return current + 5 * torch.randn_like(current)


class Mean(pt.Intervention):
    def edit(self, current, value):
        return current.mean(dim=0).expand_as(current)


KINDS = {
    pt.Patch: lambda h, v: v,
    pt.Add: lambda h, v: h + v,
    pt.Inject: lambda h, v: h + h.norm() * v / v.norm(),
    Negate: lambda h, v: -h,
    Halve: lambda h, v: h / 2,
}
SITES = ["blocks.0.hook_resid_pre", "blocks.0.hook_attn_out", "blocks.1.hook_mlp_out", SITE]
edit_plans = st.tuples(
    st.sampled_from(list(KINDS)),
    st.sampled_from(SITES),
    st.sampled_from([None, -1, 0, -3, 11, slice(-2, None)]),
    st.integers(1, 3),
)


@pytest.fixture(scope="module")
def writer(llama):
    return pt.Scope(llama.model, tokenizer=llama.tokenizer, boundary=LETTER)


def reference_edits(plans, values, row, prompt_length, length):
    def positions(at):
        if isinstance(at, int):
            return [at + prompt_length * (at < 0)]
        return range(0 if at is None else prompt_length - 2, length)

    return [
        (site, position, lambda h, kind=kind, v=value[row]: KINDS[kind](h, v))
        for (kind, site, at, _), value in zip(plans, values, strict=True)
        for position in positions(at)
    ]


@settings(max_examples=40)
@given(
    st.lists(edit_plans, max_size=3),
    st.lists(st.sampled_from(["The sea", "The sea", "The sea rises", "Trucks are loud"]), min_size=1, max_size=4),
    st.integers(1, 3),
    st.none() | st.integers(1, 5),
    st.integers(0, 99),
)
def test_generating_writing_and_capturing_agree(writer, reference_of, plans, prompts, samples, batch_size, seed):
    # Values repeat among the rows, so that some rows may share a prefix and others may not.
    values = [vectors(3, 32, seed=n)[torch.arange(len(prompts)) % plan[3]] for n, plan in enumerate(plans)]

    def hooks(repeats):
        pairs = zip(plans, values, strict=True)
        return [kind(site, at, value.repeat_interleave(repeats, dim=0)) for (kind, site, at, _), value in pairs]

    options = {"samples": samples, "seed": seed, "max_tokens": 10, "temperature": 1.0, "batch_size": batch_size}
    documents, acts = writer.write_and_capture(prompts, LAST, chat=False, hooks=hooks(1), **options)
    generated = writer.generate(prompts, hooks=hooks(1), log_probs=True, **options)
    assert generated == slow(writer).generate(prompts, hooks=hooks(1), **options)
    assert [d.tokens[d.prompt_length :] for d in documents] == [sample.tokens for sample in generated]
    again = writer.capture(documents, LAST, at="all", hooks=hooks(samples), batch_size=batch_size)
    for index, (document, sample) in enumerate(zip(documents, generated, strict=True)):
        edits = reference_edits(plans, values, index // samples, document.prompt_length, len(document.tokens))
        logits, states = reference_of("llama").run(document.tokens, edits, [LAST])
        log_probs = logits[document.prompt_length - 1 : -1].log_softmax(dim=1)
        assert_close(torch.tensor(sample.log_probs), log_probs[range(len(log_probs)), sample.tokens])
        for found in (again, acts):
            rows = [number for number, row in enumerate(found.rows) if row.document == index]
            if rows:
                assert_close(found[LAST][rows, 0], states[LAST][[found.rows[row].position for row in rows]])
    assert len(acts) == sum(len(document.paragraphs) for document in documents)


def test_an_edit_is_at_the_same_position_in_writing_and_in_capturing(writer, reference_of):
    steer = pt.Add(SITE, at=-1, value=V)
    (document,) = writer.write("The sea", hooks=[steer], max_tokens=12, temperature=1.0)
    edits = [(SITE, document.prompt_length - 1, lambda h: h + V)]
    states = reference_of("llama").run(document.tokens, edits, [LAST])[1][LAST]
    assert_close(
        writer.capture(document, LAST, hooks=[steer]).values[:, 0], states[[p.boundary for p in document.paragraphs]]
    )


def test_a_users_edit_may_be_random(llama):
    torch.manual_seed(0)
    found = llama.generate([[5, 6]], hooks=[Noisy(SITE, -1, V)], samples=8, max_tokens=4, **GREEDY)
    assert len({tuple(sample.tokens) for sample in found}) > 4


def test_a_users_edit_sees_every_row_at_once(llama):
    rows = random_tokens(90, 3, 40, 3)
    expected = llama.capture(rows, SITE, at=-1).values.mean(dim=0).expand(4, 1, 32)
    assert_close(llama.capture(rows, SITE, at=-1, hooks=[Mean(SITE, -1)]).values, expected)


def scale_attention(model, blocks):
    blocks[0].self_attn.scaling = 3.0


def widen_epsilon(model, blocks):
    blocks[1].input_layernorm.variance_epsilon = 0.5


def swap_activation(model, blocks):
    blocks[0].mlp.act_fn = torch.nn.Tanh()


def wrap_forward(model, blocks):
    vars(blocks[1].mlp)["forward"] = lambda x, forward=blocks[1].mlp.forward: 1.01 * forward(x)


def prune_in_place(model, blocks):
    blocks[0].self_attn.o_proj.weight.data[:, :8] = 0


@pytest.mark.parametrize("is_first", [False, True], ids=["after a call", "before any"])
@pytest.mark.parametrize("change", [scale_attention, widen_epsilon, swap_activation, wrap_forward, prune_in_place])
def test_the_result_is_that_of_the_model_whatever_was_changed(folder_of, change, is_first):
    scope, reference, (tokens,) = pt.Scope.load(folder_of("llama")), Reference(folder_of("llama")), random_tokens(9)
    before = reference.run(tokens, read=[LAST])[1][LAST][-1]
    if not is_first:
        scope.capture([tokens], at=-1)
    change(scope.model, scope.model.original_model.model.layers)
    change(reference.model, reference.blocks)
    expected = reference.run(tokens, read=[LAST])[1][LAST][-1]
    assert not torch.allclose(before, expected, atol=1e-3)
    assert_close(scope.capture([tokens], LAST, at=-1).values[0, 0], expected)


@pytest.mark.parametrize("part", [lambda model: model.original_model, lambda model: model.blocks[1]])
def test_dropout_is_not_shared_between_samples(folder_of, part):
    scope = pt.Scope.load(folder_of("gpt2"))
    part(scope.model).train()
    torch.manual_seed(0)
    assert len({tuple(s.tokens) for s in scope.generate([[5, 6]], samples=8, max_tokens=6, **GREEDY)}) > 1


def test_two_scopes_on_one_model_know_each_others_hooks(load, reference_of):
    first, prompts = load("llama"), random_tokens(3, 7)
    second = pt.Scope(first.model, boundary="sentence")
    with first.hooks(pt.Patch(SITE, at=-1, value=V)):
        found = second.generate(prompts, max_tokens=5, **GREEDY)
    expected = [reference_of("llama").greedy(p, 5, [(SITE, len(p) - 1, lambda _: V)]) for p in prompts]
    assert [sample.tokens for sample in found] == expected


def test_threads_on_one_scope_each_get_their_own_edits(llama, reference_of):
    prompts, values = random_tokens(3, 7, 5, 4), vectors(4, 32)

    def work(row):
        patch, pause = pt.Patch(SITE, at=-1, value=values[row]), (SITE, lambda state, hook: time.sleep(0.002))
        with llama.hooks(*[patch] * (row % 2)):
            return llama.generate(prompts[row], hooks=[*[patch] * (1 - row % 2), pause], max_tokens=6, **GREEDY)[
                0
            ].tokens

    edits = [[(SITE, len(prompt) - 1, lambda _, v=v: v)] for prompt, v in zip(prompts, values, strict=True)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [
            reference_of("llama").greedy(p, 6, e) for p, e in zip(prompts, edits, strict=True)
        ]


def test_a_thread_that_waits_for_its_own_workers_is_told_so(llama, monkeypatch):
    monkeypatch.setattr(engine, "_PATIENCE", 0.01)
    with (
        llama.hooks(pt.Add(SITE, value=V)),
        ThreadPoolExecutor(1) as pool,
        pytest.raises(pt.ParascopeError, match="hooks="),
    ):
        pool.submit(llama.generate, [[5]]).result()


def test_a_row_does_not_depend_on_a_longer_one_under_longrope(folder_of, reference_of):
    scope, reference, rows = pt.Scope.load(folder_of("longrope")), reference_of("longrope"), random_tokens(12, 22, 3)
    acts = scope.capture(rows, SITE, at=[1, -1])
    for row, tokens in enumerate(rows):
        assert_close(acts[SITE][row], reference.run(tokens, read=[SITE])[1][SITE][[1, -1]])
    expected = [reference.greedy(tokens, 8) for tokens in rows]  # the first passes the switch while it writes
    for one in (scope, slow(scope)):
        assert [sample.tokens for sample in one.generate(rows, max_tokens=8, **GREEDY)] == expected
    guided = scope.generate(rows, guidance=pt.Guidance([5, 6], scale=0.0), max_tokens=8, **GREEDY)
    assert [sample.tokens for sample in guided] == expected
    with pytest.raises(pt.ParascopeError, match=r"past 16 tokens.*batch_size=1"):
        scope.capture(rows, at=-1, hooks=[(SITE, lambda state, hook: None)])


def test_padding_makes_no_nan_in_float16(folder_of, tmp_path):
    model = hf.AutoModelForCausalLM.from_pretrained(folder_of("neox"))
    for layer in model.gpt_neox.layers:  # attention scores in the hundreds
        layer.attention.query_key_value.weight.data.view(4, 3, 8, 32)[:, :2] *= 10
    model.save_pretrained(tmp_path)
    tiny.make_tokenizer().save_pretrained(tmp_path)
    scope, rows = pt.Scope.load(tmp_path, dtype="float16"), random_tokens(1, 2, 3, 5, 9, 14, 20)
    alone = [scope.generate([row], max_tokens=1, **GREEDY)[0] for row in rows]
    assert scope.generate(rows, max_tokens=1, **GREEDY) == alone == slow(scope).generate(rows, max_tokens=1, **GREEDY)


def test_a_frozen_unembedding_is_not_copied_for_each_row(folder_of):
    scope = pt.Scope.load(folder_of("gpt2"))
    scope.model.requires_grad_(False)
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiled:
        scope.generate(random_tokens(*[3] * 7), hooks=[(SITE, lambda state, hook: None)], max_tokens=1)
    shapes = [shape for event in profiled.events() for shape in event.input_shapes]
    assert [32, scope.model.cfg.d_vocab] in shapes
    assert [7, 32, scope.model.cfg.d_vocab] not in shapes


def test_an_edit_at_many_positions_takes_memory_in_proportion(folder_of):
    scope, (tokens,) = pt.Scope.load(folder_of("llama", context=4096)), random_tokens(3000)
    edit = pt.Add("blocks.0.hook_resid_pre", at=list(range(3000)), value=V)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        scope.capture([tokens], edit.site, at=-1, hooks=[edit])
    assert max(event.cpu_memory_usage for event in profiled.events()) < 3000**2 / 4


def test_a_vast_prompt_is_refused_before_it_is_tokenised(llama, monkeypatch):
    seen, encode = [], type(llama.tokenizer).encode
    monkeypatch.setattr(
        type(llama.tokenizer), "encode", lambda s, text, **k: seen.append(len(text)) or encode(s, text, **k)
    )
    for call in (llama.write, llama.generate, lambda text: llama.read("Hi", text)):
        with pytest.raises(pt.ParascopeError, match="context holds 512"):
            call("The sea. " * 1_700_000)
    assert sum(seen) < 400_000


@pytest.mark.parametrize(
    ("hooks", "words"),
    [
        ([], "^It uses the unbridged model and continuous batching and shared prefixes.$"),
        ([Halve("blocks.0.attn.hook_z")], "^It uses the unbridged model and continuous batching and shared prefixes.$"),
        ([Negate(SITE)], "without continuous batching or shared prefixes, because Negate at .* not declared tokenwise"),
        ([(SITE, print)], "^It uses the unbridged model; but .* a plain hook on blocks.1"),
        (
            [("blocks.0.attn.hook_pattern", print)],
            "^It uses no speed-up.* only the bridge has blocks.0.attn.hook_pattern",
        ),
        ([Halve("blocks.0.attn.hook_pattern")], "passes that need blocks.0.attn.hook_pattern go through the bridge"),
    ],
)
def test_explain_names_the_route_and_its_reason(llama, hooks, words):
    assert re.search(words, llama.explain(hooks))
    assert slow(llama).explain(hooks) == "It takes the reference route, the model as it is, because fast is False."


def test_the_reference_route_runs_the_users_own_model_and_every_row(folder_of):
    scope, shapes = pt.Scope.load(folder_of("llama"), fast=False), []
    norm = scope.model.original_model.model.norm
    forward = norm.forward
    vars(norm)["forward"] = lambda x: shapes.append(x.shape[:2]) or forward(x)
    scope.generate([[5, 6, 7]] * 2, samples=2, max_tokens=3, **GREEDY)
    assert shapes == [(4, 3), (4, 1), (4, 1)]
    assert "unbridged" not in vars(scope._engine.checks)


def test_a_private_name_that_is_gone_leads_to_the_reference_route(folder_of, llama, monkeypatch):
    expected = llama.generate([[5, 6], [7]], hooks=[pt.Patch(SITE, -1, V)], max_tokens=4)
    monkeypatch.setattr(private, "_MODULE_NAMES", ("_renamed", *private._MODULE_NAMES))
    for name in ("walk", "tensors", "bare_copy", "has_fused_attention"):
        monkeypatch.delattr(private, name)
    scope = pt.Scope(llama.model, tokenizer=llama.tokenizer)
    assert scope.explain().endswith("because a library no longer has _renamed.")
    assert scope.generate([[5, 6], [7]], hooks=[pt.Patch(SITE, -1, V)], max_tokens=4) == expected


@pytest.mark.parametrize("change", [scale_attention, swap_activation, wrap_forward])
def test_work_is_not_reused_after_a_setting_or_a_module_has_changed(folder_of, change, tmp_path):
    scope = pt.Scope.load(folder_of("llama"))
    pt.write_corpus(scope, ["The sea"], tmp_path, max_tokens=3)
    change(scope.model, scope.model.original_model.model.layers)
    with pytest.raises(pt.ParascopeError, match="cannot be compared"):
        pt.write_corpus(scope, ["The sea"], tmp_path, max_tokens=3)


def test_a_change_before_the_first_call_changes_the_cache_key(folder_of, llama):
    scope = pt.Scope.load(folder_of("llama"))
    widen_epsilon(scope.model, scope.model.original_model.model.layers)
    assert scope.cache_key != llama.cache_key


@pytest.mark.parametrize("switch", [lambda x: x.enable_adapters(False), lambda x: x.set_scale("default", 0.3)])
def test_an_adapter_that_is_switched_or_scaled_is_followed(folder_of, switch):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(hf.AutoModelForCausalLM.from_pretrained(folder_of("llama")), config).eval()
    scope, (tokens,) = pt.Scope(model), random_tokens(7)
    before, key = scope.logits([tokens]), scope.cache_key
    for module in {*model.modules(), *scope.model.original_model.modules()}:
        if isinstance(module, peft.tuners.lora.LoraLayer):
            switch(module)
    assert_close(scope.logits([tokens])[0, 0], model(torch.tensor([tokens])).logits[0, -1].detach())
    assert not torch.allclose(scope.logits([tokens]), before, atol=1e-2) and scope.cache_key != key


def test_a_backward_hook_fires(folder_of):
    scope, seen = pt.Scope.load(folder_of("llama")), []
    scope.model.add_hook(SITE, lambda gradient, hook: seen.append(gradient), dir="bwd")
    for route in (scope, slow(scope)):
        route.log_probs([[5, 6, 7]], [[8, 9]], gradients=True).sum().backward()
    assert_close(*seen)


def test_captured_attention_scores_hold_the_bias_on_every_route(llama):
    site, bias = "blocks.0.attn.hook_attn_scores", [pt.AttentionBias(2, 5.0)]
    plain, *biased = (
        scope.capture([[5, 6, 7, 8]], site, at=-1, hooks=hooks).values[..., 2]
        for scope, hooks in [(llama, []), (llama, bias), (slow(llama), bias)]
    )
    assert_close(torch.cat(biased), torch.cat([plain + 5] * 2))


def test_a_window_that_the_model_does_not_declare_is_not_applied(folder_of, tmp_path):
    shutil.copytree(folder_of("llama"), tmp_path, dirs_exist_ok=True)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("{", '{"sliding_window": 4,', 1))
    scope, (start,) = pt.Scope.load(tmp_path), random_tokens(12)
    assert scope.model.original_model.config.sliding_window == 4
    assert_close(*(route.logits([[*start, 5], [*start, 6]]) for route in (scope, slow(scope))))


def test_an_edit_that_was_reset_is_not_silently_lost(folder_of):
    scope = pt.Scope.load(folder_of("llama"))
    with scope.hooks(pt.Add(SITE, -1, V)), pytest.raises(pt.ParascopeError, match="reset_hooks"):
        scope.model.reset_hooks()
        scope.logits([[5, 6]])


def test_a_tensor_that_a_hook_keeps_is_not_overwritten(llama):
    site, kept = "blocks.1.hook_resid_mid", []
    llama.logits([[5, 6]], hooks=[(site, lambda state, hook: kept.append(state) or 2 * state)])
    assert_close(kept[0][0, -1], llama.capture([[5, 6]], site, at=-1).values[0, 0])


@pytest.mark.parametrize("site", ["blocks.0.hook_resid_pre", SITE])
@pytest.mark.parametrize("at", [-1, -3, 4, slice(-1, None)])
def test_the_models_own_generate_is_edited_in_the_same_places(load, site, at):
    scope, (tokens,), edit = load("llama"), random_tokens(7), pt.Add(site, at, 3 * V)
    with scope.hooks(edit):
        for _ in range(2):
            written = scope.model.generate(torch.tensor([tokens]), max_new_tokens=6, **AS_GREEDY)[0, 7:].tolist()
    assert written == scope.generate([tokens], hooks=[edit], max_tokens=6, **GREEDY)[0].tokens


def test_an_edit_is_refused_in_a_recurrent_models_own_generate(folder_of):
    scope = pt.Scope.load(folder_of("mamba"))
    with scope.hooks(pt.Add(SITE, -1, V)), pytest.raises(pt.ParascopeError, match=r"scope\.generate"):
        scope.model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=3, **AS_GREEDY)


@pytest.mark.parametrize("family", ["gpt2", "neox", "phi3", "bloom"])
@pytest.mark.parametrize("is_first", [False, True], ids=["after a call", "before any"])
def test_an_edit_to_the_bridges_part_of_a_fused_matrix_is_followed(folder_of, reference_of, family, is_first):
    scope, (tokens,) = pt.Scope.load(folder_of(family)), random_tokens(9)
    if not is_first:
        scope.logits([tokens])
    scope.model.blocks[1].attn.v.weight.data[:8] = 0
    assert scope.explain().startswith("It uses the unbridged model")
    found, expected = (route.capture([tokens], LAST, at=-1).values[0, 0] for route in (scope, slow(scope)))
    assert_close(found, expected)
    assert not torch.allclose(found, reference_of(family).run(tokens, read=[LAST])[1][LAST][-1], atol=1e-3)
