"""Matrix products through oneDNN, which on a CPU beats torch's default most at the few rows of a decode step."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor, nn

from .hardware import free_bytes

_TYPICAL_ROWS = 128


@contextmanager
def fast_linears(model: nn.Module, repack: bool) -> Iterator[None]:
    """Route the model's linear layers through oneDNN, without gradients.

    `repack` copies the weights into oneDNN's blocked layout if they fit. The copies last only for this
    block, so they can never be out of date.
    """
    layers = [module for module in model.modules() if type(module) is nn.Linear and _is_supported(module)]
    size = sum(layer.weight.nbytes for layer in layers)
    repack = repack and size < free_bytes(torch.device("cpu")) / 8
    try:
        for layer in layers:
            weight = layer.weight.detach()
            if repack:
                weight = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
            layer.forward = partial(_linear, weight, layer.bias)  # type: ignore[method-assign, assignment]
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _linear(weight: Tensor, bias: Tensor | None, x: Float[Tensor, "... d_in"]) -> Float[Tensor, "... d_out"]:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _is_supported(module: nn.Linear) -> bool:
    if module.weight.device.type != "cpu" or "forward" in vars(module):
        return False
    if not torch.backends.mkldnn.is_available() or "AVX" not in torch.backends.cpu.get_cpu_capability():
        return False
    dtype = module.weight.dtype
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported())
