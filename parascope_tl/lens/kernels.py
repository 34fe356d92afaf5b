"""Quicker library kernels for a model's modules, swapped in for the length of a block without gradients."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from .hardware import free_bytes

_TYPICAL_ROWS = 128
_IS_PLAIN_RMS_NORM: WeakKeyDictionary[type, bool] = WeakKeyDictionary()


@contextmanager
def fast_kernels(model: nn.Module, repack: bool) -> Iterator[None]:
    """On a CPU, linear layers go through oneDNN, which gains most at a few rows. On a GPU, norms are fused.

    `repack` copies the weights into oneDNN's blocked layout if they fit. The copies last only for this
    block, so they can never be out of date.
    """
    on_cpu = next(model.parameters()).is_cpu
    with ExitStack() as stack:
        for module, forward in (_onednn_linears(model, repack) if on_cpu else _fused_norms(model)).items():
            module.forward = forward  # type: ignore[method-assign]
            stack.callback(vars(module).pop, "forward")
        yield


def attention_for_changing_shapes() -> Any:
    """cuDNN's attention plans anew for every length, which takes far longer than the pass."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def _onednn_linears(model: nn.Module, repack: bool) -> dict[nn.Module, Callable[..., Tensor]]:
    layers: list[Any] = [module for module in model.modules() if type(module) is nn.Linear and _has_onednn(module)]
    repack = repack and sum(layer.weight.nbytes for layer in layers) < free_bytes(torch.device("cpu")) / 8
    if not repack:
        return {layer: partial(_linear, layer.weight.detach(), layer.bias) for layer in layers}
    # A copy is made anyway, so an adapter's update can be added into it.
    adapted: list[Any] = [
        module for module in model.modules() if hasattr(module, "merged_weight") and _has_onednn(module)
    ]
    inner = {part for module in adapted for part in module.modules()}
    forwards: dict[nn.Module, Callable[..., Tensor]] = {}
    for layer in [*adapted, *(layer for layer in layers if layer not in inner)]:
        weight = layer.merged_weight() if layer in adapted else layer.weight.detach()
        forwards[layer] = partial(_linear, torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS), layer.bias)
    return forwards


def _linear(weight: Tensor, bias: Tensor | None, x: Float[Tensor, "... d_in"]) -> Float[Tensor, "... d_out"]:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _has_onednn(module: Any) -> bool:
    if not module.weight.is_cpu or "forward" in vars(module):
        return False
    if not torch.backends.mkldnn.is_available() or "AVX" not in torch.backends.cpu.get_cpu_capability():
        return False
    dtype = module.weight.dtype
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported())


def _fused_norms(model: nn.Module) -> dict[nn.Module, Callable[..., Tensor]]:
    norms = [module for module in model.modules() if hasattr(module, "variance_epsilon")]
    return {norm: partial(_rms_norm, norm) for norm in norms if "forward" not in vars(norm) and _is_rms_norm(norm)}


def _rms_norm(norm: Any, x: Float[Tensor, "... width"]) -> Float[Tensor, "... width"]:
    return nn.functional.rms_norm(x, norm.weight.shape, norm.weight, norm.variance_epsilon)


def _is_rms_norm(norm: Any) -> bool:
    """Judged by what one module of its class computes, since some centre the input or offset the weight."""
    kind = type(norm)
    if kind not in _IS_PLAIN_RMS_NORM:
        _IS_PLAIN_RMS_NORM[kind] = False
        if kind.__name__.endswith("RMSNorm") and list(norm._parameters) == ["weight"] and norm.weight.ndim == 1:
            x = torch.linspace(-1, 3, len(norm.weight)).to(norm.weight).unsqueeze(0)
            _IS_PLAIN_RMS_NORM[kind] = torch.allclose(norm.forward(x), _rms_norm(norm, x), rtol=0.02, atol=1e-4)
    return _IS_PLAIN_RMS_NORM[kind]
