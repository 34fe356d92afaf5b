"""A LoRA adapter over a Scope's weights.

It sits on a plain transformers model that shares those weights and has hook points of its own. So its keys are
PEFT's own, and the studied model never has an adapter to switch off.
"""

import copy
import re
from pathlib import Path
from typing import Any, Self

import torch
from peft import LoraConfig, PeftConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..errors import ParascopeError, loading
from ..files.atomic import write_bytes, write_json
from ..files.formats import Format
from ..files.outputs import Layout, check_folder
from ..scope import Scope
from .jobs import ADAPTER_FILES, adapter_layout

_WEIGHTS, _CONFIG = ADAPTER_FILES
_LAYOUT = adapter_layout(Format("adapter", 1))


class Adapter:
    """`scope` generates with the adapter on. Its hook points are those of the residual stream."""

    def __init__(self, base: Scope, config: LoraConfig, seed: int = 0) -> None:
        self.scope = base.for_adapter()
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self.peft = get_peft_model(self.scope.model.original_model, config).eval()
            for layer in self.peft.modules():  # beside an offloaded weight, PEFT leaves the adapter without storage
                if isinstance(layer, LoraLayer) and any(weight.is_meta for weight in layer.lora_A.parameters()):
                    for matrices in (layer.lora_A, layer.lora_B):
                        matrices.to_empty(device=base.device)
                    layer.reset_lora_parameters(self.peft.active_adapter, True)

    @classmethod
    def create(cls, base: Scope, rank: int, alpha: float, dropout: float = 0.0, seed: int = 0) -> Self:
        """An untrained adapter on the linear layers of the blocks. A mixture of experts gets none in its MLPs."""
        options = {"r": rank, "lora_alpha": alpha, "lora_dropout": dropout}
        return cls(base, LoraConfig(task_type="CAUSAL_LM", target_modules=_linear_layers(base), **options), seed)

    @classmethod
    def load(cls, base: Scope, folder: str | Path) -> Self:
        """On a HookedTransformer, the adapter lives in a second copy of the model."""
        folder = Path(folder)
        try:
            stored = load_file(folder / _WEIGHTS)
        except (SafetensorError, OSError) as error:
            raise ParascopeError(f"{folder / _WEIGHTS} is missing or truncated ({error}). Restore it.") from None
        config = _read_config(folder)
        base = _as_bridge(base)
        misfit = f"The adapter in {folder} does not fit {base.identity.name}. Load the model that it was trained on."
        try:
            adapter = cls(base, config)
        except ParascopeError:
            raise
        except ValueError:  # none of its target modules exists
            raise ParascopeError(misfit) from None
        found, wanted = ({(key, w.shape) for key, w in weights.items()} for weights in (stored, adapter._weights()))
        if found != wanted:
            raise ParascopeError(f"{misfit} {min(found ^ wanted)[0]} is missing, unexpected or of another shape.")
        set_peft_model_state_dict(adapter.peft, stored)
        return adapter

    @staticmethod
    def base_name(folder: Path) -> str:
        return _read_config(folder).base_model_name_or_path or ""

    @property
    def cache_key(self) -> Any:
        return [self.scope, self._weights(), self.peft.active_peft_config.lora_alpha]

    def copy_weights(self, other: "Adapter") -> None:
        set_peft_model_state_dict(self.peft, other._weights())

    def save(self, folder: str | Path, layout: Layout = _LAYOUT) -> None:
        """A standard PEFT adapter, in a folder that is new or of the kind `layout`."""
        check_folder(folder, layout)
        config = copy.copy(self.peft.active_peft_config)
        config.inference_mode, config.base_model_name_or_path = True, self.scope.identity.name
        fields = {key: sorted(value) if isinstance(value, set) else value for key, value in config.to_dict().items()}
        write_bytes(Path(folder) / _WEIGHTS, save(self._weights(), {"format": "pt"} | layout.format.header({})))
        write_json(Path(folder) / _CONFIG, fields)

    def _weights(self) -> dict[str, Tensor]:
        return get_peft_model_state_dict(self.peft, save_embedding_layers=False)


def _read_config(folder: Path) -> LoraConfig:
    if not (folder / _CONFIG).is_file():
        raise ParascopeError(f"{folder} has no {_CONFIG}, so it is not a PEFT adapter. Check the path.")
    with loading("adapter", str(folder)):
        config = PeftConfig.from_pretrained(folder)
    if not isinstance(config, LoraConfig):
        raise ParascopeError(f"The adapter in {folder} is a {config.peft_type} one. Only LoRA is supported.")
    return config


def _as_bridge(scope: Scope) -> Scope:
    if scope.identity.processing != "unprocessed":
        raise ParascopeError(
            "An adapter needs unprocessed weights. Use Scope.load, or HookedTransformer.from_pretrained_no_processing."
        )
    if hasattr(scope.model, "original_model"):
        return scope
    options: dict[str, Any] = {name: getattr(scope, name) for name in ("device", "dtype", "boundary", "fast", "date")}
    second = Scope.load(scope.tokenizer.name_or_path, **options)
    second.identity.require(scope.identity, "The adapter's copy of the model")
    return second


def _linear_layers(scope: Scope) -> str:
    """A pattern for their names. PEFT's "all-linear" would also take experts, a vision tower and the like."""
    model = scope.for_adapter().model.original_model
    decoder = model.get_decoder()
    blocks = max((m for m in decoder.modules() if isinstance(m, nn.ModuleList)), key=lambda m: len(m) == scope.n_layers)
    path = next(name for name, module in model.named_modules() if module is blocks)
    layers = (name for name, module in blocks.named_modules() if isinstance(module, nn.Linear | Conv1D))
    # PEFT refuses a Mamba mixer's output projection, and takes the name of any MLP's for that of packed experts'.
    has_experts = any("experts" in name for name, _ in blocks.named_parameters())
    left_out = r"(mamba|mixer)\.out_proj$" + r"|mlp\.|moe\.|feed_forward\.|expert|router" * has_experts
    names = {name.partition(".")[2] for name in layers if not re.search(left_out, name)}
    return rf"{re.escape(path)}\.\d+\.({'|'.join(sorted(map(re.escape, names)))})"
