"""Quicker kernels on a CPU for recurrent layers, where transformers has only its reference functions.

A layer keeps its own forward pass. Only the functions that it calls by these names are exchanged.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from types import FunctionType, MethodType
from typing import Any

import einops
import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers.activations import ACT2FN

from .changes import is_library_code

State = Float[Tensor, "batch head d_key d_value"]
_LONGEST_CHUNK = 32


def recurrent_forwards(modules: Sequence[nn.Module]) -> dict[nn.Module, Callable[..., Tensor]]:
    """Made for each call, so that a function which a user has replaced in the library since is never missed."""
    forwards: dict[nn.Module, Callable[..., Tensor]] = {}
    for module in modules:
        if (forward := _calling_exchangeable(type(module).forward)) and all(w.is_cpu for w in module.parameters()):
            forwards[module] = MethodType(_with_our_functions(forward), module)
    return forwards


def convolution_step(
    x: Float[Tensor, "batch channel token"],
    state: Float[Tensor, "batch channel earlier"],
    weight: Float[Tensor, "channel tap"],
    bias: Float[Tensor, " channel"] | None = None,
    activation: str | None = None,
) -> Float[Tensor, "batch channel token"]:
    """A sum over the taps, since a grouped convolution of a few tokens is slow. It moves the state on in place."""
    window, tokens = torch.cat([state, x], dim=-1).to(weight.dtype), x.shape[-1]
    state.copy_(window[..., tokens:])
    window, taps = (einops.rearrange(part, "... channel n -> n ... channel") for part in (window, weight))
    window = window[-(len(taps) + tokens - 1) :].to(torch.float32, memory_format=torch.contiguous_format)
    total = torch.zeros_like(window[:tokens]) if bias is None else bias.float().expand_as(window[:tokens]).clone()
    for place, tap in enumerate(taps.to(torch.float32, memory_format=torch.contiguous_format)):
        total.addcmul_(window[place : place + tokens], tap)
    result = einops.rearrange(total.to(weight.dtype), "token batch channel -> batch channel token")
    return (ACT2FN[activation](result) if activation else result).to(x.dtype)


def delta_rule_step(
    query: Float[Tensor, "batch 1 key_head d_key"],
    key: Float[Tensor, "batch 1 key_head d_key"],
    value: Float[Tensor, "batch 1 head d_value"],
    g: Float[Tensor, "batch 1 head"],
    beta: Float[Tensor, "batch 1 head"],
    initial_state: State,
    use_qk_l2norm_in_kernel: bool = False,
    **unused: Any,
) -> tuple[Float[Tensor, "batch 1 head d_value"], State]:
    """One token of the gated delta rule. The state is read once and changed in place, where the library copies it."""
    group, state = value.shape[2] // key.shape[2], initial_state.float()
    both = einops.repeat([query, key], "kind batch 1 head d -> batch (head group) kind d", group=group).float()
    if use_qk_l2norm_in_kernel:
        both = both * torch.rsqrt(both.square().sum(dim=-1, keepdim=True) + 1e-6)
    values, decay, rate = (einops.rearrange(x, "batch 1 head ... -> batch head 1 (...)") for x in (value, g, beta))
    decay = decay.float().exp()
    (query, key), (recalled, predicted) = both.chunk(2, dim=2), (both @ state * decay).chunk(2, dim=2)
    correction = (values - predicted) * rate
    output = (recalled + query @ key.mT * correction) * query.shape[-1] ** -0.5
    state.mul_(decay).addcmul_(key.mT, correction)
    return einops.rearrange(output, "batch head 1 d -> batch 1 head d").to(value.dtype), state


def _in_fitting_chunks(chunked: Callable[..., Any], query: Tensor, *args: Any, **options: Any) -> Any:
    """The library pads every prompt to chunks of 64 tokens, whose cost is their square."""
    chunks = math.ceil(query.shape[1] / _LONGEST_CHUNK)
    return chunked(query, *args, **options | {"chunk_size": math.ceil(query.shape[1] / chunks)})


def _convolve(step: Callable[..., Any], draw: Callable[..., Tensor]) -> list[Tensor]:
    state = draw(2, 3, 4)
    return [step(draw(2, 3, 1), state, draw(3, 4), draw(3), "silu"), state]


def _recur(step: Callable[..., Any], draw: Callable[..., Tensor]) -> list[Tensor]:
    inputs, state = (draw(2, 1, 3, 4), draw(2, 1, 3, 4), draw(2, 1, 3, 5)), draw(2, 3, 4, 5)
    options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return list(step(*inputs, g=-draw(2, 1, 3), beta=draw(2, 1, 3), **options))


# By the library's name for a function: what makes ours from it, and a trial that both must agree on.
_EXCHANGES: dict[str, tuple[Callable[..., Any], Callable[..., list[Tensor]]]] = {
    "causal_conv1d_update": (lambda _: convolution_step, _convolve),
    "torch_recurrent_gated_delta_rule": (lambda _: delta_rule_step, _recur),
    "torch_chunk_gated_delta_rule": (lambda theirs: partial(_in_fitting_chunks, theirs), _recur),
}


@cache
def _calling_exchangeable(decorated: Callable[..., Any]) -> FunctionType | None:
    """Its decorators serve only models that are split over devices, which never get here."""
    forward = inspect.unwrap(decorated)
    return forward if isinstance(forward, FunctionType) and _EXCHANGES.keys() & forward.__code__.co_names else None


def _with_our_functions(forward: FunctionType) -> FunctionType:
    """The same code with other globals, so that no other model in the process is touched."""
    names = dict(forward.__globals__)
    for name in _EXCHANGES.keys() & forward.__code__.co_names & names.keys():
        if is_library_code(names[name]) and _agrees(name, names[name]):
            names[name] = _EXCHANGES[name][0](names[name])
    twin = FunctionType(forward.__code__, names, None, forward.__defaults__, forward.__closure__)
    twin.__kwdefaults__ = forward.__kwdefaults__
    return twin


@cache
def _agrees(name: str, theirs: Callable[..., Any]) -> bool:
    """A function of the same name may do something else, in another family or release."""
    make, trial = _EXCHANGES[name]

    def run(step: Callable[..., Any]) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        return torch.cat([part.flatten() for part in trial(step, lambda *size: torch.rand(size, generator=generator))])

    try:
        return torch.allclose(run(theirs), run(make(theirs)), atol=1e-5)
    except Exception:  # it may be another package's GPU kernel
        return False
