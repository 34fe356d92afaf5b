import gc

import pytest
import torch
from reference import assert_close, random_tokens

import parascope_tl as pt

KINDS = ["hook_resid_pre", "hook_attn_out", "hook_mlp_out", "hook_resid_post"]


@pytest.mark.parametrize("kinds", [KINDS, ["attn.hook_z"]])
def test_ragged_rows_equal_the_reference(scope, reference, kinds):
    rows = random_tokens(12, 3, 7, 90)
    rows[2][0] = rows[2][-1] = scope.tokenizer.pad_token_id  # a real token that looks like padding
    acts = scope.capture(rows, kinds, at=[0, 2, -1])
    assert len(acts.sites) == 3 * len(kinds)
    for index, tokens in enumerate(rows):
        for site, expected in reference.run(tokens, read=acts.sites)[1].items():
            assert_close(acts[site][index].flatten(1), expected[[0, 2, -1]])


def test_default_is_the_whole_stream_at_every_boundary(scope, reference):
    documents = [scope.read("Write.", "One.\n\nTwo two.\n\nThree."), scope.read("More, please.", "Only.")]
    acts = scope.capture(documents)
    assert acts.values.shape == (4, 4, 32)
    assert [(row.document, row.paragraph) for row in acts.rows] == [(0, 0), (0, 1), (0, 2), (1, 0)]
    for row, values in zip(acts.rows, acts.values, strict=True):
        document = documents[row.document]
        assert row.position == document.paragraphs[row.paragraph].boundary
        states = reference.run(document.tokens, read=acts.sites)[1]
        assert_close(values, torch.stack([states[site][row.position] for site in acts.sites]))


@pytest.mark.parametrize("write", [False, True])
def test_sublayer_outputs_sum_to_the_residual(scope, write):
    hooks = [pt.Add(f"blocks.1.{kind}", value=torch.ones(32)) for kind in KINDS[1:3]] if write else []
    acts = scope.capture(random_tokens(6, 4), KINDS, layers=1, at=-1, hooks=hooks)
    assert_close(acts.values[:, :3].sum(dim=1), acts.values[:, 3])


def test_attention_patterns_count_real_keys(scope, reference):
    rows = random_tokens(4, 9)
    patterns = scope.capture(rows, "blocks.1.attn.hook_pattern", at=-1)["blocks.1.attn.hook_pattern"]
    for found, tokens in zip(patterns[:, 0], rows, strict=True):
        expected = reference.model(torch.tensor([tokens]), output_attentions=True).attentions[1][0, :, -1]
        assert_close(found, torch.nn.functional.pad(expected, (0, 9 - len(tokens))))


def test_per_head_sites_are_right_when_heads_and_tokens_are_as_many(scope):
    sites = [name for name in scope.sites("blocks.0.attn.*") if name.endswith(("hook_q", "q_norm.hook_out"))]
    (tokens,) = random_tokens(6)
    four, six = (scope.capture([tokens], sites, at=[1, last]) for last in (3, 5))
    for site in sites:
        assert_close(four[site][:, 0], six[site][:, 0])


def test_later_layers_tokens_and_the_unembedding_are_skipped(scope):
    from torch.utils.flop_counter import FlopCounterMode

    def work(layer, at):
        with FlopCounterMode(display=False) as counter:
            scope.capture(random_tokens(40), f"blocks.{layer}.attn.hook_z", at=at)
        return counter.get_total_flops()

    work(0, 0)
    assert work(0, -1) < work(2, -1) / 2
    assert work(2, 9) < work(2, -1) / 3


def test_one_token_stores_one_vector_that_later_hooks_cannot_change(scope):
    rows, site = random_tokens(30), "blocks.0.hook_resid_post"
    clean = scope.capture(rows, site, at=-1)[site]
    vandal = ("blocks.1.hook_resid_pre", lambda state, hook: state.zero_())
    assert_close(scope.capture(rows, site, at=-1, hooks=[vandal])[site], clean)
    assert clean.untyped_storage().nbytes() == 32 * 4
    assert not clean.requires_grad


def test_memory_is_flat_over_many_calls(scope):
    def calls(count):
        for _ in range(count):
            scope.capture([[5, 6, 7]], at=-1)
            scope.generate([[5, 6, 7]], max_tokens=2)
        gc.collect()
        return sum(type(item) is torch.Tensor for item in gc.get_objects())

    before = calls(1)
    assert calls(25) <= before


def test_capturing_while_writing_equals_a_separate_capture(folder_of):
    # A random model writes no blank lines, so cut at some common letters; it also writes broken characters.
    scope = pt.Scope.load(folder_of("llama"), dtype="float32", boundary=pt.BoundaryRule("letters", "[a-h]"))
    for sites in (None, "attn.hook_z"):
        documents, acts = scope.write_and_capture(["A", "Longer one", "A"], sites, max_tokens=40, temperature=1.0)
        assert documents == scope.write(["A", "Longer one", "A"], max_tokens=40, temperature=1.0)
        separate = scope.capture(documents, sites)
        assert acts.rows == separate.rows
        assert len(acts) > 9
        assert_close(acts.values, separate.values)


@pytest.mark.parametrize(
    ("sites", "layers", "expected"),
    [
        ("blocks.*.hook_mlp_out", None, ["0.hook_mlp_out", "1.hook_mlp_out", "2.hook_mlp_out"]),
        ("blocks.*.hook_mlp_out", range(1, 3), ["1.hook_mlp_out", "2.hook_mlp_out"]),
        (["hook_attn_out", "hook_mlp_out"], -1, ["2.hook_attn_out", "2.hook_mlp_out"]),
        (None, slice(-2, None), ["1.hook_resid_post", "2.hook_resid_post"]),
    ],
)
def test_choosing_sites(llama, sites, layers, expected):
    assert llama.sites(sites, layers) == [f"blocks.{name}" for name in expected]


def test_positions_per_row(llama):
    rows = random_tokens(5, 8)
    both = llama.capture(rows, at=[[1], [6]])
    assert_close(both.values[1], llama.capture(rows[1], at=6).values[0])
    assert [row.position for row in both.rows] == [1, 6]
