"""transformers' fused attention, with a quicker decode step on a CPU."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS


@contextmanager
def quick_attention_steps() -> Iterator[None]:
    """It stands in under the name "sdpa", because some models build their masks by that name."""
    with ExitStack() as stack:
        if ALL_ATTENTION_FUNCTIONS["sdpa"] is sdpa_attention_forward:
            ALL_ATTENTION_FUNCTIONS["sdpa"] = _attend
            stack.callback(ALL_ATTENTION_FUNCTIONS.pop, "sdpa")
        yield


def _attend(
    module: nn.Module,
    query: Float[Tensor, "batch head query d_head"],
    key: Float[Tensor, "batch kv_head key d_head"],
    value: Float[Tensor, "batch kv_head key d_value"],
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Float[Tensor, "batch query head d_value"], None]:
    """The heads that share their keys become one head with several queries, so the keys are read once."""
    batch, heads, queries, width = query.shape
    is_per_head = options.get("position_bias") is not None or (
        attention_mask is not None and attention_mask.shape[1] > 1
    )
    if queries > 1 or is_per_head or options.get("dropout"):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    # Not einops, which at one row would take as long as the attention.
    group = heads // key.shape[1]
    packed = query.reshape(batch, -1, group, width)
    if group == 1 and query.dtype == torch.bfloat16:  # the kernel for one query is slower than that for two
        packed = packed.repeat(1, 1, 2, 1)
    mixed = nn.functional.scaled_dot_product_attention(packed, key, value, attention_mask, scale=options.get("scaling"))
    return mixed[:, :, :group].reshape(batch, 1, heads, -1), None
