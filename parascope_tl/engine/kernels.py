"""Quicker library kernels for the modules of a model that is ours, swapped in for the length of a block."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import einops
import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from .. import private
from ..files.hashing import tensor_hash
from .recurrent_kernels import recurrent_forwards

Forwards = dict[nn.Module, Callable[..., Tensor]]

GROUPED_ATTENTION = "parascope_tl_sdpa"
"""The name under which transformers knows `grouped_attention`. Only our unbridged models ask for it."""
_SLICES_PER_THREAD = 2
# With more rows, putting the slices together again costs more than they save.
_MOST_SLICED_ROWS = 384
_TYPICAL_ROWS = 128
_MOST_SHORT_KEYS, _FEWEST_PAIRS, _ELEMENTS_IN_CACHE = 64, 64, 2**20
_IS_PLAIN_RMS_NORM: WeakKeyDictionary[type, bool] = WeakKeyDictionary()


class PackedWeights:
    """Copies of bfloat16 weights in oneDNN's layout, which a step of a few rows reads a third faster."""

    def __init__(self) -> None:
        self._copies: WeakKeyDictionary[nn.Linear, tuple[str, Tensor]] = WeakKeyDictionary()

    def of(self, layer: nn.Linear) -> Tensor:
        """The whole weight is hashed each time, because an edit through `.data` leaves no other trace."""
        content = tensor_hash(layer.weight)
        if self._copies.get(layer, [None])[0] != content:
            self._copies[layer] = content, private.onednn_packed(layer.weight.detach(), _TYPICAL_ROWS)
        return self._copies[layer][1]


@contextmanager
def fast_kernels(model: nn.Module, packed: PackedWeights | None = None, gradients: bool = False) -> Iterator[None]:
    """Fuse LoRA layers and, without gradients, the norms; on a CPU, also speed up linear and recurrent layers."""
    modules = [module for module in model.modules() if "forward" not in vars(module)]
    forwards: Forwards = {layer: partial(_fused_lora, layer) for layer in modules if _is_plain_lora(layer)}
    if not gradients:
        forwards |= _cpu_linears(modules, packed) | recurrent_forwards(modules)
        forwards |= {norm: partial(_rms_norm, norm) for norm in modules if _is_rms_norm(norm)}
    with ExitStack() as stack:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
            stack.callback(vars(module).pop, "forward")
        yield


def attention_for_changing_shapes() -> Any:
    """cuDNN's attention plans anew for every length, which takes far longer than the pass."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def grouped_attention(
    module: nn.Module,
    query: Float[Tensor, "batch head query d_head"],
    key: Float[Tensor, "batch kv_head key d_head"],
    value: Float[Tensor, "batch kv_head key d_value"],
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Float[Tensor, "batch query head d_value"], None]:
    """In a decode step on a CPU, heads that share their keys become one head with several queries."""
    batch, heads, queries, width = query.shape
    is_per_head = options.get("position_bias") is not None or (
        attention_mask is not None and attention_mask.shape[1] > 1
    )
    if queries > 1 or is_per_head or options.get("dropout") or not query.is_cpu:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    # Not einops, which at one row would take as long as the attention.
    group = heads // key.shape[1]
    packed = query.reshape(batch, -1, group, width)
    is_short = key.shape[2] <= _MOST_SHORT_KEYS and batch * key.shape[1] >= _FEWEST_PAIRS
    if is_short and query.dtype == torch.bfloat16:
        scale = options.get("scaling") or width**-0.5
        return _attention_by_products(packed, key, value, attention_mask, scale).view(batch, 1, heads, -1), None
    if group == 1 and query.dtype == torch.bfloat16:  # the kernel for one query is slower than that for two
        packed = packed.repeat(1, 1, 2, 1)
    mixed = nn.functional.scaled_dot_product_attention(packed, key, value, attention_mask, scale=options.get("scaling"))
    return mixed[:, :, :group].reshape(batch, 1, heads, -1), None


def _attention_by_products(
    query: Float[Tensor, "batch kv_head query d_head"], key: Tensor, value: Tensor, mask: Tensor | None, scale: float
) -> Float[Tensor, "batch kv_head query d_value"]:
    """The fused kernel has a fixed cost for each row and head, which few keys do not repay. This runs in float32."""
    mixed, step = [], max(1, _ELEMENTS_IN_CACHE // key[0].numel())
    if mask is not None:
        mask = (torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask).expand(len(key), -1, -1, -1)
    for rows in (slice(start, start + step) for start in range(0, len(key), step)):
        scores = (query[rows].float() @ key[rows].float().mT).mul_(scale)
        mixed.append((scores if mask is None else scores.add_(mask[rows])).softmax(dim=-1) @ value[rows].float())
    return torch.cat(mixed).to(query.dtype)


AttentionInterface.register(GROUPED_ATTENTION, grouped_attention)


def _rms_norm(norm: Any, x: Float[Tensor, "... width"]) -> Float[Tensor, "... width"]:
    return nn.functional.rms_norm(x, norm.weight.shape, norm.weight, norm.variance_epsilon)


def _is_rms_norm(norm: Any) -> bool:
    """Judged by what one module of its class computes, since some centre the input or offset the weight."""
    kind = type(norm)
    if "variance_epsilon" in vars(norm) and kind not in _IS_PLAIN_RMS_NORM:
        _IS_PLAIN_RMS_NORM[kind] = False
        names = [name for name, _ in norm.named_parameters()]
        if kind.__name__.endswith("RMSNorm") and names == ["weight"] and norm.weight.ndim == 1:
            x = torch.linspace(-1, 3, len(norm.weight)).to(norm.weight).unsqueeze(0)
            _IS_PLAIN_RMS_NORM[kind] = torch.allclose(norm.forward(x), _rms_norm(norm, x), rtol=0.02, atol=1e-4)
    return _IS_PLAIN_RMS_NORM.get(kind, False)


def _is_plain_lora(layer: Any) -> bool:
    """One active adapter with no variant, on an ordinary layer. In float16 the fused sums could overflow."""
    if (type(layer).__module__, type(layer).__name__) != ("peft.tuners.lora.layer", "Linear"):
        return False
    is_ordinary = type(layer.base_layer) is nn.Linear and layer.weight.dtype != torch.float16
    is_on = list(layer.lora_A) == layer.active_adapters[:1] and not layer.disable_adapters and not layer.merged
    return (
        is_ordinary and is_on and not layer.weight.is_meta and not (layer.lora_variant or any(layer.lora_bias.values()))
    )


def _fused_lora(layer: Any, x: Float[Tensor, "... d_in"]) -> Float[Tensor, "... d_out"]:
    """The same sums in fewer passes over memory, and in bfloat16 if the model is. The weights stay float32."""
    name = layer.active_adapters[0]
    down, up = (matrices[name].weight.to(x.dtype) for matrices in (layer.lora_A, layer.lora_B))
    flat = x.flatten(end_dim=-2)
    low = nn.functional.linear(layer.lora_dropout[name](flat), down) * layer.scaling[name]
    return torch.addmm(layer.base_layer(flat), low, up.T).unflatten(0, x.shape[:-1])


def _cpu_linears(modules: Sequence[Any], packed: PackedWeights | None) -> Forwards:
    if not private.has_onednn_linear() or "AVX" not in torch.backends.cpu.get_cpu_capability():
        return {}
    dtypes = (torch.float32, torch.bfloat16) if private.cpu_has_bfloat16() else (torch.float32,)
    layers = [m for m in modules if type(m) is nn.Linear and m.weight.is_cpu and m.weight.dtype in dtypes]
    layers = [layer for layer in layers if type(layer.weight) is nn.Parameter]  # not a quantised tensor
    return {layer: _linear(layer, packed) for layer in layers}


def _linear(layer: nn.Linear, packed: PackedWeights | None) -> Callable[[Tensor], Tensor]:
    weight, threads = layer.weight.detach(), torch.get_num_threads()
    if weight.dtype == torch.bfloat16:
        return partial(_bfloat16_linear, weight, packed.of(layer) if packed else weight, layer.bias)
    count = max(count for count in range(1, _SLICES_PER_THREAD * threads + 1) if len(weight) % count == 0)
    if count < threads:
        return partial(private.onednn_linear, weight, layer.bias)
    slices = einops.rearrange(weight, "(slice part) d_in -> slice d_in part", slice=count)
    return partial(_sliced_linear, weight, slices, layer.bias)


def _bfloat16_linear(
    weight: Tensor, for_onednn: Tensor, bias: Tensor | None, x: Float[Tensor, "... d_in"]
) -> Float[Tensor, "... d_out"]:
    """oneDNN rearranges the weights in each product. For one row, torch's own kernel reads them as they lie."""
    if x.numel() == x.shape[-1]:
        return private.linear_without_onednn(weight, bias, x)
    return private.onednn_linear(for_onednn, bias, x)


def _sliced_linear(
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
