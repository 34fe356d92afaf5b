"""Every use of a private name of torch, transformers, TransformerLens or accelerate.

A release may take any of them away. `missing` says when one has, and calls then take the reference route, which needs
none of them.
"""

import copy
from collections.abc import Callable, Iterable
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn

_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_MODULE_NAMES = ("_modules", "_parameters", "_buffers", *_HOOK_TABLES)
_MODEL_NAMES = ("_supports_sdpa", "_supports_attention_backend")
_WRAPPED = "_original_component"


def missing(root: Any) -> str | None:
    """The first name that the fast route needs and this model lacks."""
    needed = [(root, name) for name in _MODULE_NAMES]
    if config := getattr(root, "config", None):  # a HookedTransformer has none
        needed += [(config, "_attn_implementation"), *((root, name) for name in _MODEL_NAMES)]
    return next((name for owner, name in needed if not hasattr(owner, name)), None)


def walk(roots: Iterable[nn.Module]) -> list[nn.Module]:
    """As `modules()`, several times quicker, because it makes no names."""
    found = list(dict.fromkeys(roots))
    seen = set(found)
    for module in found:
        for child in module._modules.values():
            if child is not None and child not in seen:
                seen.add(child)
                found.append(child)
    return found


def tensors(module: nn.Module) -> list[Tensor | None]:
    return [*module._parameters.values(), *module._buffers.values()]


def weight_holders(root: nn.Module) -> list[tuple[nn.Module, dict[str, Any], dict[str, Any]]]:
    """The modules that have tensors, in the order of `modules()`, each with its parameters and its buffers."""
    if missing(root):
        tables = [
            (m, dict(m.named_parameters(recurse=False)), dict(m.named_buffers(recurse=False))) for m in root.modules()
        ]
        return [entry for entry in tables if entry[1] or entry[2]]
    found: dict[nn.Module, None] = {}
    waiting: list[nn.Module | None] = [root]
    while waiting:  # several times quicker, because it makes no names
        if (module := waiting.pop()) is not None and module not in found:
            found[module] = None
            waiting += list(module._modules.values())[::-1]
    return [(module, module._parameters, module._buffers) for module in found if module._parameters or module._buffers]


def edit_count(tensor: Tensor) -> int:
    """How often torch has seen it changed in place."""
    return 0 if tensor.is_inference() else getattr(tensor, "_version", 0)


def has_processed_weights(bridge: Any) -> bool:
    return bool(getattr(bridge, "_weights_processed", bridge.compatibility_mode))


def hook_tables(module: nn.Module, backward: bool = False) -> list[dict[int, Callable[..., Any]]]:
    """A module's forward hooks, and any `backward` ones, by torch's number for each."""
    return [table for name in _HOOK_TABLES[: 4 if backward else 2] if (table := getattr(module, name, None))]


def unwrapped(module: nn.Module) -> nn.Module:
    """The transformers module inside a bridge's component."""
    while (inner := vars(module).get("_modules", {}).get(_WRAPPED)) is not None:
        module = inner
    return module


def bare_copy(module: nn.Module, copies: dict[nn.Module, nn.Module]) -> nn.Module:
    """A module tree with the same tensors and settings, but no bridge and no hooks. `copies` gets each pair."""
    module = unwrapped(module)
    if module not in copies:
        twin = copies[module] = object.__new__(type(module))
        for name, value in vars(module).items():
            if name not in ("forward", "_compiled_call_impl"):
                is_table = isinstance(value, dict | set)
                vars(twin)[name] = (
                    type(value)() if is_table and "_hooks" in name else copy.copy(value) if is_table else value
                )
        twin._modules = {
            name: None if child is None else bare_copy(child, copies) for name, child in module._modules.items()
        }
        if "_hf_hook" in vars(module):  # accelerate moves tensors between devices in a wrapper of `forward`
            twin._old_forward = type(twin).forward.__get__(twin)
            twin.forward = update_wrapper(partial(vars(module)["forward"].func, twin), twin._old_forward)  # type: ignore[arg-type]
    return copies[module]


def has_standard_attention(model: Any) -> bool:
    """Whether its layers call the attention function that their config names, which knows of nothing but the mask."""
    return getattr(model, "_supports_attention_backend", False)


def has_fused_attention(model: Any) -> bool:
    return model._supports_sdpa


def set_attention(config: Any, name: str) -> None:
    config._attn_implementation = name


def cpu_has_bfloat16() -> bool:
    return getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()


def has_onednn_linear() -> bool:
    names = ("_reorder_linear_weight", "_linear_pointwise")
    has_switch = torch.backends.mkldnn.is_available() and hasattr(torch._C, "_set_mkldnn_enabled")
    return has_switch and all(hasattr(torch.ops.mkldnn, name) for name in names)


def onednn_packed(weight: Tensor, typical_rows: int) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, typical_rows)


def onednn_linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def linear_without_onednn(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    """The switch is the whole process's. Whichever thread finds it on turns it on again."""
    if not torch.backends.mkldnn.enabled:
        return nn.functional.linear(x, weight, bias)
    try:
        torch._C._set_mkldnn_enabled(False)
        return nn.functional.linear(x, weight, bias)
    finally:
        torch._C._set_mkldnn_enabled(True)
