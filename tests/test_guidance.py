"""The attention bias, guidance and the sampling filters, against plain transformers."""

import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_close, random_tokens, slow, vectors

import parascope_tl as pt
from parascope_tl.engine.checks import ModelChecks
from parascope_tl.engine.sampler import Sampler

SITE = "blocks.0.hook_resid_post"
GREEDY = {"temperature": 0.0, "ignore_eos": True}
PATTERN = ("blocks.0.attn.hook_pattern", lambda pattern, hook: None)


@pytest.mark.parametrize("bias", [2.0, -torch.inf])
def test_an_attention_bias_equals_the_reference_on_every_route(scope, reference, bias):
    trunk, twig = random_tokens(7, 5)
    prompts, at = [trunk, trunk + twig, twig[:2]], [[3], [3, 9], [1, 4]]
    biases, hooks = [[(position, bias) for position in row] for row in at], [pt.AttentionBias(at, bias)]
    expected = [reference.greedy(prompt, 6, biases=row) for prompt, row in zip(prompts, biases, strict=True)]
    assert expected != [reference.greedy(prompt, 6) for prompt in prompts]
    for one, more in ((scope, []), (scope, [PATTERN]), (slow(scope), [])):
        assert [s.tokens for s in one.generate(prompts, hooks=hooks + more, max_tokens=6, **GREEDY)] == expected
    logits = reference.run(prompts[1], biases=biases[1])[0]
    assert_close(scope.logits(prompts[1], at="all", hooks=[pt.AttentionBias(at[1], bias)])[:, 0], logits)
    with scope.hooks(pt.AttentionBias(at[1], bias)):
        assert_close(scope.model(torch.tensor([prompts[1]]))[0], logits)
        assert_close(scope.logits(prompts[1])[0, 0], logits[-1])


def guided(reference, prompt, contrast, edits, contrast_edits, count, scale, cutoff):
    tokens = []
    for _ in range(count):
        a = reference.run(prompt + tokens, edits)[0][-1].log_softmax(dim=0)
        b = reference.run(contrast + tokens, contrast_edits)[0][-1].log_softmax(dim=0)
        tokens.append(int((a + scale * (a - b)).masked_fill(a < a.max() - cutoff, -torch.inf).argmax()))
    return tokens


def test_guidance_equals_its_formula_with_each_sides_own_edits(scope, reference):
    (*prompts, contrast), values, mean = random_tokens(3, 9, 5, 6), vectors(3, 32), vectors(32, seed=1)
    guidance = pt.Guidance(contrast, [pt.Patch(SITE, at=-1, value=mean)], scale=1.5, cutoff=2.0)
    settings = {"hooks": [pt.Patch(SITE, at=-1, value=values)], "max_tokens": 6, **GREEDY}
    expected = [
        guided(
            reference,
            prompt,
            contrast,
            [(SITE, len(prompt) - 1, lambda _, v=v: v)],
            [(SITE, 5, lambda _: mean)],
            6,
            1.5,
            2,
        )
        for prompt, v in zip(prompts, values, strict=True)
    ]
    assert expected != [sample.tokens for sample in scope.generate(prompts, **settings)]
    for one in (scope, slow(scope)):
        assert [sample.tokens for sample in one.generate(prompts, guidance=guidance, **settings)] == expected


@given(st.lists(st.integers(1, 12), min_size=1, max_size=4), st.integers(1, 3), st.integers(1, 7), st.integers(0, 99))
def test_guided_samples_do_not_depend_on_the_batch(llama, lengths, samples, batch_size, seed):
    prompts, contrasts = random_tokens(*lengths, seed=seed), random_tokens(*lengths[::-1], seed=seed + 1)
    guidance = pt.Guidance(contrasts, [pt.Add(SITE, at=0, value=vectors(len(lengths), 32)), pt.AttentionBias(0, 1.0)])
    settings = {"samples": samples, "seed": seed, "max_tokens": 7, "stop": pt.BoundaryRule("letter", "[a-z]")}
    found = llama.generate(prompts, guidance=guidance, batch_size=batch_size, temperature=1.0, **settings)
    assert found == slow(llama).generate(prompts, guidance=guidance, temperature=1.0, **settings)


@given(
    st.none() | st.integers(1, 400), st.sampled_from([1.0, 0.9, 0.3]), st.sampled_from([0.0, 0.2]), st.integers(0, 9)
)
def test_filters_keep_the_tokens_that_transformers_keeps(top_k, top_p, min_p, seed):
    logits, count = vectors(1, 300, seed=seed) / 3, 20_000
    filters = [hf.TemperatureLogitsWarper(1.5), hf.TopKLogitsWarper(top_k or 300), hf.TopPLogitsWarper(top_p)]
    expected = hf.LogitsProcessorList([*filters, hf.MinPLogitsWarper(min_p)])(None, logits).softmax(dim=1)[0]
    rows, quantiles = torch.zeros(count, dtype=torch.long), (torch.arange(count) + 0.5) / count
    tokens, _ = Sampler(1.5, top_k, top_p, min_p)(logits, rows, rows, quantiles)
    torch.testing.assert_close(tokens.bincount(minlength=300) / count, expected, atol=1.5 / count, rtol=0)


def test_log_probs_and_logits_equal_the_reference(scope, reference):
    prompts = random_tokens(3, 8)
    for prompt, sample in zip(prompts, scope.generate(prompts, max_tokens=5, top_k=9, log_probs=True), strict=True):
        logits = reference.run(prompt + sample.tokens)[0]
        expected = logits[len(prompt) - 1 : -1].log_softmax(dim=1)[range(len(sample.tokens)), sample.tokens]
        assert_close(torch.tensor(sample.log_probs), expected)
        assert_close(scope.log_probs([prompt], [sample.tokens]), expected)
        assert_close(scope.logits([prompt], at=[0, -1])[0], logits[[0, len(prompt) - 1]])
    final = scope.capture(prompts, layers=-1, at=-1).values[:, 0]
    for one in (scope, slow(scope)):
        assert_close(one.unembed(final), scope.logits(prompts)[:, 0])


def test_candidates_logits_are_finer_than_bfloat16(folder_of):
    scope, prompts = pt.Scope.load(folder_of("llama"), device="cpu", dtype="bfloat16"), random_tokens(*[6] * 8)
    scope.unembedding.data[[7, 8]] *= 20
    normed = scope.capture(prompts, "ln_final.hook_out", at=-1).values[:, 0].float()
    for one in (scope, slow(scope)):
        margins = (
            one.log_probs([prompt for prompt in prompts for _ in "ab"], [[7], [8]] * 8).view(8, 2).diff().flatten()
        )
        assert not torch.allclose(margins * 64, (margins * 64).round(), atol=1e-2)
    torch.testing.assert_close(
        margins, normed @ scope.unembedding[[7, 8]].detach().float().diff(dim=0)[0], atol=1e-3, rtol=0
    )


def test_a_model_that_takes_no_mask_of_ours_gets_the_bias_through_the_bridge(folder_of, reference_of, monkeypatch):
    monkeypatch.setattr(ModelChecks, "takes_masks", lambda checks, bridged: False)
    scope, (prompt,), hooks = pt.Scope.load(folder_of("llama")), random_tokens(7), [pt.AttentionBias(3, 2.0)]
    assert_close(scope.logits(prompt, hooks=hooks)[0, 0], reference_of("llama").run(prompt, biases=[(3, 2.0)])[0][-1])
    assert "only the bridge can bias" in scope.explain(hooks)
