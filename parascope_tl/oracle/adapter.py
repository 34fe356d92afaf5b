"""A LoRA adapter over a Scope's weights.

It sits on a plain transformers model that shares those weights and has hook points of its own. So its keys are
PEFT's own, and the studied model never has an adapter to switch off.
"""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from jaxtyping import Float
from peft import LoraConfig, PeftConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from peft.tuners import lora
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

from ..engine.backends import Bridge, ModelClass
from ..engine.unbridged import Twin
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
        backend = base.runner.backend
        if not isinstance(backend, Bridge) or backend.is_processed():
            raise ParascopeError("LoRA training needs a TransformerBridge on unprocessed weights. Use Scope.load.")
        if backend.is_split():
            raise ParascopeError("An adapter needs the whole model on one device. Load it without device_map.")
        twin = Twin(base.model)
        for module in twin.model.modules():  # PEFT freezes what it wraps, which must not freeze the user's model
            for name, weight in module.named_parameters(recurse=False):
                module._parameters[name] = nn.Parameter(weight.data, requires_grad=False)
        self.scope = Scope(_Adapted(backend, twin), boundary=base.boundary)
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self.peft = get_peft_model(twin.model, config).eval()
        self._simple_layers = list(filter(_is_simple, twin.model.modules())) if base.dtype != torch.float16 else []
        for layer in self._simple_layers:
            layer.fused_forward = partial(_fused_forward, layer)
            if base.dtype == torch.float32:  # in bfloat16, most of a small update would be rounded away
                layer.merged_weight = partial(_merged_weight, layer)

    @classmethod
    def create(cls, base: Scope, rank: int, alpha: float, dropout: float = 0.0, seed: int = 0) -> Self:
        """An untrained adapter on every linear layer but the unembedding."""
        options = {"r": rank, "lora_alpha": alpha, "lora_dropout": dropout}
        return cls(base, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **options), seed)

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
        found, wanted = ({(key, w.shape) for key, w in own.items()} for own in (stored, adapter._weights()))
        if found != wanted:
            raise ParascopeError(f"{misfit} {min(found ^ wanted)[0]} is missing, unexpected or of another shape.")
        set_peft_model_state_dict(adapter.peft, stored)
        return adapter

    @staticmethod
    def base_name(folder: Path) -> str:
        return _read_config(folder).base_model_name_or_path or ""

    @contextmanager
    def quick_training(self) -> Iterator[None]:
        """The same sums in fewer passes over memory, and in bfloat16 if the model is. The weights stay float32."""
        with ExitStack() as stack:
            for layer in self._simple_layers:
                layer.forward = layer.fused_forward
                stack.callback(vars(layer).pop, "forward")
            self.scope.runner.refresh()  # now, because its checks must not meet dropout
            yield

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
    backend = scope.runner.backend
    if backend.is_processed():
        raise ParascopeError(
            "An adapter needs unprocessed weights. Use Scope.load, or HookedTransformer.from_pretrained_no_processing."
        )
    if isinstance(backend, Bridge):
        return scope
    options = {"device": scope.device, "dtype": scope.dtype, "boundary": scope.boundary}
    second = Scope.load(scope.tokenizer.name_or_path, **options)  # type: ignore[arg-type]
    second.identity.require(scope.identity, "The adapter's copy of the model")
    return second


def _is_simple(layer: Any) -> bool:
    is_plain = type(layer) is lora.Linear and type(layer.base_layer) is nn.Linear and not layer.lora_variant
    return is_plain and not any(layer.lora_bias.values())


def _fused_forward(layer: Any, x: Float[Tensor, "... d_in"]) -> Float[Tensor, "... d_out"]:
    name = layer.active_adapters[0]
    down, up = (own[name].weight.to(x.dtype) for own in (layer.lora_A, layer.lora_B))
    flat = x.flatten(end_dim=-2)
    low = nn.functional.linear(layer.lora_dropout[name](flat), down) * layer.scaling[name]
    summed = torch.addmm(layer.base_layer(flat), low, up.T)
    return summed.unflatten(0, x.shape[:-1])


def _merged_weight(layer: Any) -> Tensor:
    return layer.weight + layer.get_delta_weight(layer.active_adapters[0])


class _HookedPlain(nn.Module):
    """As much of TransformerLens's interface as a Runner uses, around a plain model."""

    def __init__(self, bridge: Any, twin: Twin) -> None:
        super().__init__()
        self.original_model, self.cfg, self.tokenizer = twin.model, bridge.cfg, None
        self.hook_dict = {}
        for name, original in bridge.hook_dict.items():
            if twin.reaches(original):
                point = self.hook_dict[name] = HookPoint()
                point.name = name
                twin.relay(original, point)
        self.points = nn.ModuleList(self.hook_dict.values())

    def add_hook(self, name: str, hook: Any) -> None:
        self.hook_dict[name].add_hook(hook)


class _Adapted(Bridge):
    def __init__(self, base: ModelClass, twin: Twin) -> None:
        super().__init__(_HookedPlain(base.model, twin), base.tokenizer)
        self.generation_config, self.is_plain, self.base_model = base.generation_config, True, base.model
