import json
import sys
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import tiny
import torch
from reference import assert_close
from safetensors.torch import save_file

import parascope_tl as pt
from parascope_tl.data.recapture import with_sites


@pytest.fixture(scope="module")
def acts(llama):
    return llama.capture([llama.read("A", "One.\n\nTwo."), llama.read("B", "Three.\n\nFour.")])


@pytest.mark.parametrize("key", [slice(2, None), [2, 3], torch.tensor([False, False, True, True]), [-2, -1]])
def test_rows_keep_their_origin_through_slicing(acts, key):
    part = acts[key]
    assert [(row.document, row.paragraph) for row in part.rows] == [(1, 0), (1, 1)]
    assert [paragraph.text for paragraph in part.paragraphs] == ["Three.", "Four."]
    assert torch.equal(part.values, acts.values[2:])


def test_slicing_by_site(acts):
    assert torch.equal(acts[acts.sites[::-1]].values, acts.values.flip(1))
    assert torch.equal(acts[1:, "*.hook_resid_post"].values, acts.values[1:, 1:])
    with pytest.raises(pt.ParascopeError, match=r"hook_mlp_out.*holds"):
        acts["blocks.0.hook_mlp_out"]


def test_joining_separate_captures_keeps_each_rows_document(llama, acts):
    joined = pt.Activations.concatenate([acts, llama.capture(llama.read("C", "Five."))])
    assert [paragraph.text for paragraph in joined.paragraphs] == ["One.", "Two.", "Three.", "Four.", "Five."]
    bare = pt.Activations.concatenate([llama.capture(text, at=-1) for text in ("One", "Two")])
    assert [row.document for row in bare.rows] == [0, 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_saving_keeps_everything_and_values_beyond_float16(acts, tmp_path, dtype):
    large = replace(acts, tensors={site: (acts[site] + 1e5).to(dtype) for site in acts.sites[::-1]})[1:]
    large.save(tmp_path / "a.safetensors")
    loaded = pt.Activations.load(tmp_path / "a.safetensors")
    assert torch.equal(loaded.values, large.values)
    assert loaded.values.min() > 9e4
    for name in ("sites", "rows", "documents", "model"):
        assert getattr(loaded, name) == getattr(large, name)


def test_bad_files_are_refused_by_name(acts, tmp_path):
    path = tmp_path / "bad.safetensors"
    acts.save(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(pt.ParascopeError, match=r"bad\.safetensors is truncated"):
        pt.Activations.load(path)
    save_file({}, path, {"manifest": json.dumps({"format": "parascope-tl/activations", "version": 99})})
    with pytest.raises(pt.ParascopeError, match=r"version 99.*Upgrade"):
        pt.Activations.load(path)
    save_file({"weight": torch.ones(1)}, path)
    with pytest.raises(pt.ParascopeError, match="not a parascope-tl activations"):
        pt.Activations.load(path)


def test_values_needs_one_position_and_equal_widths(llama):
    with pytest.raises(pt.ParascopeError, match="one position"):
        _ = llama.capture([[5, 6]], at=[0, 1]).values


def test_a_model_is_the_same_in_any_class_or_type(scope, family, folder_of):
    other = pt.Scope.load(folder_of(family), device="cpu", dtype="bfloat16")
    acts = scope.capture([[5, 6]], at=-1)
    assert len(pt.Continuation(other).decode(acts, max_tokens=2)) == 1


def test_other_weights_are_refused_with_both_named(acts, folder_of):
    other = pt.Scope.load(folder_of("llama", seed=1))
    with pytest.raises(pt.ParascopeError) as error:
        pt.Continuation(other).decode(acts)
    assert folder_of("llama") in str(error.value)
    assert folder_of("llama", seed=1) in str(error.value)


def test_a_fine_tune_of_the_queries_alone_is_another_model(acts, folder_of):
    tuned = pt.Scope.load(folder_of("llama"), dtype="float32")
    for block in tuned.model.blocks:
        block.attn.q.weight.data += 0.05
    with pytest.raises(pt.ParascopeError, match="cannot be used with"):
        pt.Continuation(tuned).decode(acts)


def test_processed_weights_are_refused(load, family, model_class, folder_of):
    scope = load(family)
    acts = scope.capture([[5, 6]], at=-1)
    if model_class == "hooked":
        scope = pt.Scope(tiny.load_hooked(family, folder_of(family), process=True))
    else:
        scope.model.enable_compatibility_mode(disable_warnings=True)
    with pytest.raises(pt.ParascopeError, match=r"\(unprocessed.*\(processed"):
        pt.Continuation(scope).decode(acts)


def test_arithmetic_is_that_of_the_tensors_and_keeps_the_rows(llama, acts):
    values, mean = acts.values, acts.mean()
    assert_close(mean.values, values.mean(0, keepdim=True))
    assert_close((acts[2:] - acts[:2]).values, values[2:] - values[:2])
    steered = np.float32(2) * -mean / 4 + acts[acts.sites[::-1]]
    assert_close(steered[acts.sites].values, values - values.mean(0) / 2)
    assert steered.paragraphs == acts.paragraphs
    assert len(pt.Continuation(llama).decode(mean, max_tokens=1)) == 1
    for misfit in (acts[:2], acts[acts.sites[:1]]):
        with pytest.raises(pt.ParascopeError, match="do not fit"):
            acts - misfit


def test_tensors_of_ones_own_decode_as_captured_ones_do(llama, acts):
    decode = pt.Continuation(llama).decode
    made = pt.Activations.from_tensors(llama, {site: acts[site][:, 0] for site in acts.sites})
    assert decode(made, max_tokens=4) == decode(acts, max_tokens=4)
    heads = "blocks.0.attn.hook_z"
    for given, shape in [((4, 8), (1, 1, 4, 8)), ((3, 4, 8), (3, 1, 4, 8)), ((3, 2, 4, 8), (3, 2, 4, 8))]:
        assert pt.Activations.from_tensors(llama, {heads: torch.ones(given)})[heads].shape == shape
    with pytest.raises(pt.ParascopeError, match=r"shape \(4, 8\), and this tensor \(32,\)"):
        pt.Activations.from_tensors(llama, {heads: torch.ones(32)})


def test_the_display_gives_shapes_and_sites(llama):
    acts = llama.capture([[5], [6]], ["blocks.0.attn.hook_z", "hook_mlp_out"], at=0)
    acts = replace(acts, model=replace(acts.model, name="<i>"))
    assert "(2, 1, 4, 8) float32 at blocks.0.attn.hook_z; (2, 1, 32) float32 at blocks.0.hook_mlp_out" in repr(acts)
    assert all(part in acts._repr_html_() for part in ["(2, 1, 4, 8)", "&lt;i&gt;", *acts.sites])


def test_joining_does_work_in_proportion_to_the_parts(acts):
    def lines_run(parts):
        events = count()
        sys.settrace(trace := lambda *_: (next(events), trace)[1])
        try:
            pt.Activations.concatenate([replace(acts, documents={})] * parts)
        finally:
            sys.settrace(None)
        return next(events)

    assert lines_run(400) < 2.2 * lines_run(200)


def test_missing_sites_are_not_captured_without_the_edits_of_the_others(llama):
    document, steer = llama.read("A", "One.\n\nTwo."), pt.Add("blocks.0.hook_resid_post", None, torch.ones(32))
    with pytest.raises(pt.ParascopeError, match="not provably those"):
        with_sites(llama, llama.capture(document, "blocks.1.hook_mlp_out", hooks=[steer]), llama.sites())
