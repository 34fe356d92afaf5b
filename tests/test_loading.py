"""From a folder, an adapter or a user's own object to a Scope."""

import json
import shutil

import peft
import pytest
import torch
import transformers as hf
from reference import assert_close, random_tokens

import parascope_tl as pt
from parascope_tl import hardware, private
from parascope_tl.oracle.adapter import Adapter

(TOKENS,) = random_tokens(7)


def last_logits(model):
    with torch.no_grad():
        return model(input_ids=torch.tensor([TOKENS])).logits[0, -1]


def tuned(folder):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(hf.AutoModelForCausalLM.from_pretrained(folder), config).eval()


@pytest.mark.parametrize("alias", ["qwen3-4b", "gpt2-small"])
def test_a_folder_with_the_name_of_a_hub_alias_is_the_folder(folder_of, reference_of, alias, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(folder_of("llama"), alias)
    assert_close(pt.Scope.load(alias).logits(TOKENS)[0, 0], last_logits(reference_of("llama").model))


@pytest.mark.parametrize(
    ("stored", "used"),
    [(torch.bfloat16, "bfloat16"), (torch.float16, "float32"), (torch.float32, "float32"), (None, "float32")],
)
def test_the_default_type_is_never_coarser_than_the_checkpoints(folder_of, stored, used, tmp_path, monkeypatch):
    monkeypatch.setattr(private, "cpu_has_bfloat16", lambda: True)
    config = shutil.copytree(folder_of("neox", dtype=stored or torch.float16), tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | ({} if stored else {"dtype": None})))
    scope = pt.Scope.load(config.parent, device="cpu")
    assert str(scope.dtype) == f"torch.{used}"
    assert scope.capture([TOKENS], at=-1).model.dtype == used


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_lora_folder_loads(folder_of, family, merge, tmp_path):
    model = tuned(folder_of(family))
    model.save_pretrained(tmp_path)
    scope = pt.Scope.load(tmp_path, merge=merge)
    assert_close(scope.logits(TOKENS)[0, 0], last_logits(model))
    assert_close(scope.model(torch.tensor([TOKENS]))[0, -1], last_logits(model))
    assert not scope.identity.matches(pt.Scope.load(folder_of(family)).identity)


@pytest.mark.parametrize("other", ["gpt2", "gemma4", "phi3"])
def test_an_adapter_for_another_model_is_refused(folder_of, other, tmp_path):
    tuned(folder_of("llama")).save_pretrained(tmp_path)
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": folder_of(other)}))
    with pytest.raises(pt.ParascopeError, match=r"adapter .* does not fit .* Correct adapter_config\.json"):
        pt.Scope.load(tmp_path)


@pytest.mark.parametrize("has_adapter", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_users_own_model_is_wrapped_and_left_as_it_was(folder_of, family, has_adapter):
    model = tuned(folder_of(family)) if has_adapter else hf.AutoModelForCausalLM.from_pretrained(folder_of(family))
    expected, keys, config = last_logits(model), list(model.state_dict()), model.config.to_dict()
    scope = pt.Scope(model)
    assert_close(scope.logits(TOKENS)[0, 0], expected)
    assert_close(Adapter.create(scope, 2, 4).scope.logits(TOKENS)[0, 0], expected)
    assert scope.token_embeddings is model.get_input_embeddings().weight
    assert torch.equal(last_logits(model), expected)
    assert (list(model.state_dict()), model.config.to_dict()) == (keys, config)


def test_hooks_on_a_users_own_model_are_not_silently_lost(folder_of):
    model = hf.AutoModelForCausalLM.from_pretrained(folder_of("llama"))
    model.model.norm.register_forward_hook(lambda _, __, out: 2 * out)
    with pytest.raises(pt.ParascopeError, match=r"hooks of your own.*scope\.model"):
        pt.Scope(model)


def test_an_adapter_works_on_a_split_model(folder_of, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = tuned(folder_of("llama"))
    model.save_pretrained("adapter")
    on_cpu = ["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head", "model.layers.0", "model.layers.2"]
    split = pt.Scope.load(folder_of("llama"), device_map=dict.fromkeys(on_cpu, "cpu") | {"model.layers.1": "disk"})
    before = split.logits(TOKENS)
    assert_close(Adapter.load(split, "adapter").scope.logits(TOKENS)[0, 0], last_logits(model))
    assert_close(split.logits(TOKENS), before)


def test_an_adapter_works_on_a_model_in_eight_bits(folder_of, tmp_path):
    tuned(folder_of("llama")).save_pretrained(tmp_path)

    def quantised():
        config = hf.BitsAndBytesConfig(load_in_8bit=True)
        return hf.AutoModelForCausalLM.from_pretrained(folder_of("llama"), quantization_config=config, device_map="cpu")

    scope, expected = pt.Scope(quantised()), last_logits(peft.PeftModel.from_pretrained(quantised(), tmp_path))
    assert_close(scope.logits(TOKENS)[0, 0], last_logits(quantised()))
    assert_close(Adapter.load(scope, tmp_path).scope.logits(TOKENS)[0, 0], expected)


def test_models_with_an_encoder_are_refused(folder_of, tmp_path):
    hf.T5Config().save_pretrained(shutil.copytree(folder_of("llama"), tmp_path / "t5"))
    with pytest.raises(pt.ParascopeError, match="has an encoder"):
        pt.Scope.load(tmp_path / "t5")


def test_apples_gpu_is_taken_only_as_transformer_lens_would(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("mps"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for name in ("is_available", "is_built"):
        monkeypatch.setattr(torch.backends.mps, name, lambda: True)
    monkeypatch.delenv("TRANSFORMERLENS_ALLOW_MPS", raising=False)
    assert hardware.pick_device().type == "cpu"
    monkeypatch.setenv("TRANSFORMERLENS_ALLOW_MPS", "1")
    assert hardware.pick_device().type == "mps"


@pytest.mark.parametrize(
    "message",
    [
        "MPS backend out of memory (MPS allocated: 8.9 GB, other allocations: 0.2 GB, max allowed: 9.07 GB).",
        "DefaultCPUAllocator: not enough memory: you tried to allocate 9 bytes.",
        "DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes.",
    ],
)
def test_running_out_of_memory_is_recognised_on_every_system(message):
    assert hardware.is_out_of_memory(RuntimeError(message))
    assert not hardware.is_out_of_memory(RuntimeError("size mismatch"))
