"""Quicker library kernels for a model's modules, swapped in for the length of a block without gradients."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from .attention import quick_attention_steps
from .linears import cpu_linears

_IS_PLAIN_RMS_NORM: WeakKeyDictionary[type, bool] = WeakKeyDictionary()


@contextmanager
def fast_kernels(model: nn.Module, may_copy: bool) -> Iterator[None]:
    """Fuse the norms and, on a CPU, speed up the linear layers and attention.

    `may_copy` allows copies of the weights. They last only for this block, so they can never be out of date.
    """
    is_cpu = next(model.parameters()).is_cpu
    linears = cpu_linears(model, may_copy) if is_cpu else {}
    with quick_attention_steps() if is_cpu else nullcontext(), ExitStack() as stack:
        for module, forward in [*linears.items(), *_fused_norms(model).items()]:
            module.forward = forward  # type: ignore[method-assign]
            stack.callback(vars(module).pop, "forward")
        yield


def attention_for_changing_shapes() -> Any:
    """cuDNN's attention plans anew for every length, which takes far longer than the pass."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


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
