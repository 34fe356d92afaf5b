"""Quicker routes through torch for a linear layer on an x86 CPU, without gradients."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import einops
import torch
from jaxtyping import Float
from torch import Tensor, nn

from ..hardware import free_bytes

_SLICES_PER_THREAD = 2
# With more rows, putting the slices together again costs more than they save.
_MOST_SLICED_ROWS = 384
_TYPICAL_ROWS = 128
# Of the free memory. Repacked weights are read three times as fast, which is most of a step with few rows.
_SHARE_FOR_COPIES = 1 / 3


def cpu_linears(model: nn.Module, may_copy: bool) -> dict[nn.Module, Callable[[Tensor], Tensor]]:
    """A forward method for each layer that gains by one. With `may_copy`, and if the copies fit, an adapter is added
    into float32 weights and bfloat16 ones are repacked."""
    if not torch.backends.mkldnn.is_available() or "AVX" not in torch.backends.cpu.get_cpu_capability():
        return {}
    modules: list[Any] = list(model.modules())
    layers = [module for module in modules if type(module) is nn.Linear and _is_suited(module)]
    room = _SHARE_FOR_COPIES * free_bytes(torch.device("cpu"))
    may_copy = may_copy and sum(layer.weight.nbytes for layer in layers) < room
    adapted = [own for own in modules if may_copy and hasattr(own, "merged_weight") and _is_suited(own)]
    inner = {part for module in adapted for part in module.modules()}
    weights = {own: own.merged_weight() for own in adapted} | {own: own.weight for own in layers if own not in inner}
    fused = {own: own.fused_forward for own in modules if hasattr(own, "fused_forward") and _is_suited(own)}
    return fused | {own: _forward(weight.detach(), own.bias, may_copy) for own, weight in weights.items()}


def _is_suited(layer: Any) -> bool:
    dtype = layer.weight.dtype
    has_kernels = dtype == torch.float32 or (dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported())
    return has_kernels and layer.weight.is_cpu and "forward" not in vars(layer)


def _forward(weight: Float[Tensor, "d_out d_in"], bias: Tensor | None, may_copy: bool) -> Callable[[Tensor], Tensor]:
    threads = torch.get_num_threads()
    count = max(own for own in range(1, _SLICES_PER_THREAD * threads + 1) if len(weight) % own == 0)
    if weight.dtype == torch.float32 and count >= threads:
        slices = einops.rearrange(weight, "(slice part) d_in -> slice d_in part", slice=count)
        return partial(_sliced, weight, slices, bias)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS) if may_copy else weight
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")


def _sliced(
    weight: Tensor, slices: Float[Tensor, "slice d_in part"], bias: Tensor | None, x: Float[Tensor, "... d_in"]
) -> Float[Tensor, "... d_out"]:
    """A batched product gives each thread whole slices. MKL shares out a single product far less well."""
    (count, width, part), leading = slices.shape, x.shape[:-1]
    if (rows := math.prod(leading)) > _MOST_SLICED_ROWS:
        return nn.functional.linear(x, weight, bias)
    # Not einops, which at one row would take as long as the product.
    products = torch.bmm(x.reshape(1, rows, width).expand(count, -1, -1), slices)
    result = products.transpose(0, 1).reshape(*leading, count * part)
    return result if bias is None else result.add_(bias)
