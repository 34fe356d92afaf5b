"""From a name, a folder or a user's own transformers model to a bridge. Loading never installs anything."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformer_lens.factories.architecture_adapter_factory import ArchitectureAdapterFactory
from transformer_lens.model_bridge.sources import build_bridge_config_from_hf, build_bridge_from_module
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PreTrainedModel,
)
from transformers.utils import cached_file, find_adapter_config_file

from .. import private
from ..errors import ParascopeError, loading
from .backends import is_lens_model, require_causal
from .changes import foreign_hooks
from .unbridged import detached_copy

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def pick_dtype(device: torch.device, stored: torch.dtype | None) -> torch.dtype:
    """bfloat16 for a checkpoint that is stored in it, on hardware that has it. Any other would lose digits there."""
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bfloat16 = device.type == "cpu" and private.cpu_has_bfloat16()
    return torch.bfloat16 if stored == torch.bfloat16 and has_bfloat16 else torch.float32


def as_dtype(dtype: str | torch.dtype | None) -> torch.dtype | None:
    if isinstance(dtype, str) and dtype not in DTYPES:
        raise ParascopeError(f"Unknown dtype {dtype!r}. Use one of {list(DTYPES)}.")
    return DTYPES[dtype] if isinstance(dtype, str) else dtype


def load_bridge(
    name: str, device: torch.device, dtype: torch.dtype | None, device_map: Any, merge: bool, **source: Any
) -> tuple[Any, Any]:
    """The bridge and an untouched tokenizer.

    TransformerLens's own loader is not used: it takes some folder names for hub aliases, and runs pip for a
    multimodal model.
    """
    with loading("model", name):
        adapter_file = find_adapter_config_file(name, revision=source["revision"])
        has_own = {
            file: not adapter_file or _has_file(name, file, source["revision"])
            for file in ("config.json", "tokenizer_config.json")
        }
        base = name if has_own["config.json"] else _base_of(name, source["revision"])
    base_source = source if base == name else source | {"revision": None}
    with loading("model", base):
        tokenizer_name, tokenizer_source = (name, source) if has_own["tokenizer_config.json"] else (base, base_source)
        tokenizer = AutoTokenizer.from_pretrained(tokenizer_name, **tokenizer_source)
        model = _load_model(base, device, dtype, device_map, base_source)
    if base != name:
        model = _with_adapter(model, name, base, source["revision"], merge)
    bridge, snapshot = (
        bridge_of(model, tokenizer, name),
        Path(adapter_file or cached_file(name, "config.json", revision=source["revision"])).parent,
    )
    bridge.cfg.revision = snapshot.name if snapshot.parent.name == "snapshots" else None  # the hub cache's layout
    return bridge, tokenizer


def require_language_model(model: Any) -> None:
    inner = _under_peft(model)
    if not is_lens_model(model) and (not isinstance(inner, PreTrainedModel) or inner.get_output_embeddings() is None):
        raise ParascopeError(
            f"Scope wraps a causal language model of TransformerLens, transformers or PEFT, not a "
            f"{type(model).__name__}. For a name or folder, use Scope.load."
        )


def _under_peft(model: Any) -> Any:
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def bridge_of(model: Any, tokenizer: Any, name: str | None = None) -> Any:
    """A bridge on a copy that shares the model's weights, because bridging rewrites a model's modules."""
    inner = _under_peft(model)
    name = name or inner.name_or_path or type(inner).__name__
    require_causal(inner.config, name)
    if any(foreign_hooks(inner.modules(), ())):
        raise ParascopeError("The model has hooks of your own, which a bridge would not run. Add them to scope.model.")
    if hasattr(model, "active_peft_config") and model.active_peft_config.is_prompt_learning:
        raise ParascopeError("The adapter works by adding tokens to the prompt, which is not supported. Use LoRA.")
    bridge = _bridged(detached_copy(inner), tokenizer, name)
    if _bypasses_an_adapter(bridge):
        bridge = _bridged(detached_copy(inner, merge=True), tokenizer, name)
    return bridge


def untouched_tokenizer(model: Any) -> Any:
    """TransformerLens alters its tokenizer, so one is loaded again from the same place."""
    altered = getattr(model, "tokenizer", None)
    name = getattr(model, "name_or_path", "") if altered is None else altered.name_or_path
    if not name and altered is None:
        raise ParascopeError("The model has no tokenizer. Pass one: Scope(model, tokenizer=...).")
    if not name:
        return altered
    with loading("tokenizer", name):
        fresh = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if altered is not None:
        fresh.chat_template = altered.chat_template
    return fresh


def _has_file(name: str, file: str, revision: str | None) -> bool:
    try:
        return bool(cached_file(name, file, revision=revision))
    except OSError:
        return False


def _base_of(adapter: str, revision: str | None) -> str:
    from peft import PeftConfig

    if not (base := PeftConfig.from_pretrained(adapter, revision=revision).base_model_name_or_path):
        raise ParascopeError(f"The adapter {adapter} names no base model. Load both with PEFT, and pass that to Scope.")
    return base


def _load_model(name: str, device: torch.device, dtype: torch.dtype | None, device_map: Any, source: dict) -> Any:
    config = AutoConfig.from_pretrained(name, **source)
    require_causal(config, name)
    dtype = dtype or pick_dtype(device, config.dtype or config.get_text_config().dtype)
    options = {"config": config, "dtype": dtype, "attn_implementation": "eager", "device_map": device_map, **source}
    if source["trust_remote_code"] and config.architectures:  # TransformerLens mends some models' own code
        lens_config = build_bridge_config_from_hf(config, config.architectures[0], name, dtype)
        ArchitectureAdapterFactory.select_architecture_adapter(lens_config).prepare_loading(name, options)
    is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or hasattr(config, "auto_map")
    if is_causal and config.sub_configs and not source["trust_remote_code"]:
        del options["config"]  # so that transformers may take the text model out of a multimodal checkpoint
    model = (AutoModelForCausalLM if is_causal else AutoModelForImageTextToText).from_pretrained(name, **options)
    return model if device_map or getattr(model, "is_quantized", False) else model.to(device)


def _with_adapter(model: Any, adapter: str, base: str, revision: str | None, merge: bool) -> Any:
    from peft import PeftModel, get_peft_model_state_dict, load_peft_weights

    misfit = f"The adapter {adapter} does not fit {base}, which it names as its base. Correct adapter_config.json."
    with loading("adapter", adapter):
        stored = load_peft_weights(adapter, device="cpu", revision=revision)
    try:
        tuned = PeftModel.from_pretrained(model, adapter, revision=revision)
    except (RuntimeError, ValueError) as error:
        raise ParascopeError(f"{misfit} Cause: {' '.join(str(error).split())[:200]}") from None
    lora_keys = ({key for key in keys if "lora_" in key} for keys in (stored, get_peft_model_state_dict(tuned)))
    if len(next(lora_keys)) != len(next(lora_keys)):  # PEFT only warns of these
        raise ParascopeError(f"{misfit} It has weights for another number of layers.")
    return tuned.merge_and_unload() if merge else tuned


def _bridged(model: Any, tokenizer: Any, name: str) -> Any:
    model.set_attn_implementation("eager")
    try:
        return build_bridge_from_module(
            model, type(model).__name__, hf_config=model.config, tokenizer=copy.deepcopy(tokenizer), model_name=name
        )
    except ValueError as error:
        cause = str(error).partition("\n")[0]
        raise ParascopeError(f"TransformerLens cannot bridge {name}, a {type(model).__name__}: {cause:.200}") from error


def _bypasses_an_adapter(bridge: Any) -> bool:
    """A bridge splits a fused matrix into copies, and then no longer calls the layer that held it."""
    model, called = bridge.original_model, set[nn.Module]()
    layers = {module for module in model.modules() if hasattr(type(module), "merge") and not module.merged}
    handles = [layer.register_forward_hook(lambda layer, *_: called.add(layer)) for layer in layers]
    if layers:
        with torch.no_grad():
            model(input_ids=torch.tensor([[5, 6]], device=model.device))
    for handle in handles:
        handle.remove()
    return called != layers
