"""A model's identity is its content, and stored work is used again only for the same content."""

import shutil
from dataclasses import dataclass

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import vectors
from transformers import AutoModelForCausalLM

import parascope_tl as pt
from parascope_tl.analysis.comparison import standard_decoders
from parascope_tl.data.recapture import with_sites
from parascope_tl.decoders.lora_autoencoder import train_autoencoder
from parascope_tl.files import hashing
from parascope_tl.files.cache import Cache
from parascope_tl.hooks import identity

SITE = "blocks.1.hook_resid_post"


def is_refused(acts, scope):
    try:
        pt.Continuation(scope).decode(acts, max_tokens=1)
    except pt.ParascopeError as error:
        return "cannot be used with" in str(error)
    return False


def test_the_least_change_to_any_parameter_makes_another_model(load, family):
    scope = load(family)
    acts = scope.capture([[5, 6]], at=-1)
    for name, weight in scope.model.named_parameters():
        place, before = (-1,) * weight.ndim, weight.detach().clone()
        weight.data[place] = before[place].nextafter(torch.tensor(9.0))
        assert is_refused(acts, scope), name
        weight.data.copy_(before)
    assert not is_refused(acts, scope)


EDITS = {
    "three heads zeroed": lambda model: model.blocks[1].attn.o.weight.data[:, 8:].mul_(0),
    "embeddings redrawn": lambda model: model.embed.weight.data.normal_(),
    "one token's embedding": lambda model: model.embed.weight.data[77].add_(0.1),
    "one neuron": lambda model: model.blocks[2].mlp.out.weight.data[:, 13].zero_(),
    "one norm weight": lambda model: model.ln_final.weight.data[3].add_(0.1),
    "two heads swapped": lambda model: (weight := model.blocks[1].attn.o.weight.data).copy_(weight.roll(8, 1)),
    "one element, not through .data": lambda model: model.embed.weight.detach()[5, 6].add_(0.1),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_spot_check_of_large_matrices_notices_an_edit_in_either_type(edit, llama, folder_of, monkeypatch):
    monkeypatch.setattr(identity, "_SMALL", 32)
    scope = pt.Scope.load(folder_of("llama"), device="cpu", dtype="bfloat16")
    acts, before = llama.capture([[5, 6]], at=-1), scope.identity
    assert not is_refused(acts, scope)
    EDITS[edit](scope.model)
    assert scope.identity.fingerprint != before.fingerprint
    assert is_refused(acts, scope)


def test_weights_are_read_once_for_calls_and_again_for_stored_work(folder_of, tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "_SMALL", 32)
    scope, cache = pt.Scope.load(folder_of("llama"), device="cpu", dtype="float32"), Cache(tmp_path)
    cache.put(scope, "before")
    with monkeypatch.context() as patch:
        patch.setattr(identity, "_read_weights", None)
        pt.Continuation(scope).decode(scope.capture([[5, 6]], at=-1), max_tokens=1)
    assert cache.get(scope) == "before"
    scope.model.embed.weight.data[5, 6] += 1e-6
    assert cache.get(scope) is None


@pytest.mark.parametrize("checkpoint", ["float32", "bfloat16", "float16"])
def test_a_model_is_the_same_in_any_folder_and_type_and_the_type_is_recorded(checkpoint, folder_of, tmp_path):
    first = shutil.copytree(folder_of("llama"), tmp_path / "first")
    AutoModelForCausalLM.from_pretrained(folder_of("llama"), dtype=checkpoint).save_pretrained(first)
    second = shutil.copytree(first, tmp_path / "second")
    types = {"float32": first, "bfloat16": second, "float16": second}
    found = [pt.Scope.load(folder, device="cpu", dtype=dtype).identity for dtype, folder in types.items()]
    assert [model.dtype for model in found] == list(types)
    assert found[0].fingerprint == found[1].fingerprint
    assert all(one.matches(other) for one in found for other in found)


@dataclass(frozen=True, eq=False)
class Doubled(pt.Add):
    def edit(self, current, value):
        return current + 2 * value


def test_activations_record_their_edits_and_stay_valid_input(llama):
    def edits(*hooks):
        acts = llama.capture([[5, 6]], at=-1, hooks=hooks)
        assert not is_refused(acts, llama)
        return acts.model.edits

    value = vectors(32)
    steers = [pt.Add(SITE, None, value), pt.Add(SITE, 0, value), pt.Add(SITE, None, -value), pt.Patch(SITE, 0, value)]
    assert len({edits(), *map(edits, steers), edits(pt.Add(SITE, None, value, scale=2))}) == 6
    assert edits(steers[0]) == edits(pt.Add(SITE, None, value.clone()))
    assert edits(Doubled(SITE, None, value)) == edits((SITE, lambda state, hook: state)) == "opaque"


@given(st.integers(1, 9000), st.sampled_from([torch.float32, torch.bfloat16, torch.uint8]), st.data())
def test_a_tensors_hash_follows_its_values_and_not_its_memory(rows, dtype, data):
    tensor = (vectors(3 * rows + 1) * 50).to(dtype)[1:].view(rows, 3)
    expected = hashing.tensor_hash(tensor)
    assert hashing.tensor_hash(tensor.clone()) == hashing.tensor_hash(tensor.T.contiguous().T) == expected
    assert hashing.tensor_hash(tensor.double(), dtype) == expected
    tensor.view(torch.uint8)[data.draw(st.integers(0, rows - 1)), 1] ^= 1
    assert hashing.tensor_hash(tensor) != expected


def test_a_key_follows_the_content_of_a_decoder_and_its_input(llama, folder_of, trained, asker, tmp_path):
    cache, acts = Cache(tmp_path), llama.capture(llama.read("A", "One."))
    cache.put([pt.Continuation(llama), acts], "kept")
    assert cache.get([pt.Continuation(pt.Scope.load(folder_of("llama"), dtype="float32")), acts[:]]) == "kept"
    assert cache.get([pt.Continuation(llama), llama.capture(llama.read("B", "One."))]) is None
    assert cache.get([pt.Continuation(pt.Scope.load(folder_of("llama"), dtype="bfloat16")), acts]) is None
    for load in (trained.tae, trained.paragraph_oracle):
        cache.put(decoder := load(asker), "kept")
        assert cache.get(load(asker)) == "kept"
        adapter = getattr(decoder, "autoencoder", decoder).adapter
        next(weight for name, weight in adapter.peft.named_parameters() if "lora" in name).data += 1
        assert cache.get(decoder) is None


def test_nothing_is_kept_under_a_key_that_holds_code(tmp_path):
    for key in (tiny.save_model, Doubled(SITE, None, vectors(32))):
        assert [Cache(tmp_path).fetch([key], lambda run=run: run) for run in (1, 2)] == [1, 2]
    assert not list(tmp_path.iterdir())


def test_an_edited_model_is_not_the_unedited_one_of_another_class_or_type(load, folder_of):
    acts, scope = pt.Scope.load(folder_of("llama"), dtype="float16").capture([[5, 6]], at=-1), load("llama")
    norm = next(scope.model.ln_final.parameters()).data
    before = norm.clone()
    norm[3] += 0.1
    assert is_refused(acts, scope)
    norm.copy_(before)
    assert not is_refused(acts, scope)


def test_work_is_used_again_only_under_the_same_built_in_edits(llama, corpus, embedder, tmp_path):
    def write():
        return pt.write_corpus(llama, ["A", "B"], tmp_path / "corpus", max_tokens=4, temperature=0).digest

    def train():
        return train_autoencoder(corpus, tmp_path / "autoencoder", llama, embedder, paragraphs=2).record

    for job in (write, train):
        with llama.hooks(pt.Add(SITE, None, vectors(32))):
            first = job()
        with llama.hooks(pt.Add(SITE, None, vectors(32))):
            assert job() == first
        for hooks in ([], [pt.Add(SITE, None, -vectors(32))], [Doubled(SITE, None, vectors(32))]):
            with llama.hooks(*hooks), pytest.raises(pt.ParascopeError, match="was made under the hooks"):
                job()
    steered = pt.Corpus(tmp_path / "corpus").shard(0)
    with pytest.raises(pt.ParascopeError, match="not provably those"):
        with_sites(llama, steered, llama.sites())
    with llama.hooks(pt.Add(SITE, None, vectors(32))):
        expected = llama.capture(list(steered.documents.values()))
        assert torch.equal(with_sites(llama, steered, llama.sites())[llama.sites()].values, expected.values)


def test_work_is_never_used_again_under_a_function(folder_of, tmp_path):
    scope, cache = pt.Scope.load(folder_of("llama"), device="cpu"), Cache(tmp_path / "cache")
    scope.model.add_hook(SITE, lambda state, hook: 2 * state)
    assert [cache.fetch(scope, lambda run=run: run) for run in (1, 2)] == [1, 2]
    assert len(pt.write_corpus(scope, [("A", "One.")], tmp_path).shard(0)) == 1
    with pytest.raises(pt.ParascopeError, match="whose code cannot be compared"):
        pt.write_corpus(scope, [("A", "One.")], tmp_path)


def test_every_standard_decoder_has_a_key_of_its_own_that_decoding_leaves_alone(asker, trained):
    context_probe = pt.Probe.load(trained.folder / "context-probe.safetensors")
    parts = trained.probe, context_probe, trained.autoencoder(asker)
    decoders = standard_decoders(asker, *parts, oracles=[trained.paragraph_oracle(asker)])
    keys = {decoder.name: hashing.known_digest(decoder) for decoder in decoders}
    assert len(set(keys.values()) - {None}) == len(decoders), keys
    for decoder in decoders:
        decoder.decode(trained.corpus.take("test", 2), max_tokens=1)
    assert {decoder.name: hashing.known_digest(decoder) for decoder in decoders} == keys
