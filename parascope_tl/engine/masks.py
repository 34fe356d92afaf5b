"""Attention masks for passes that transformers cannot infer from padding: trees, and steps of a fixed shape."""

from typing import Any

import einops
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

Positions = Int[Tensor, "batch token"]
Additive = Float[Tensor, "batch 1 query key"]


def can_take_own_masks(model: Any) -> bool:
    """Whether attention is the library's standard one, which knows of nothing but the mask."""
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    return bool(model._supports_attention_backend) and kinds <= {"full_attention", "sliding_attention"}


def ancestors(positions: Positions) -> Bool[Tensor, "batch query key"]:
    """For trees in depth-first order: a token's subtree ends at the next token that is no deeper."""
    columns = torch.arange(positions.shape[1], device=positions.device)
    queries, keys = einops.rearrange(columns, "query -> query 1"), columns
    ends_subtree = (queries > keys) & (positions.unsqueeze(2) <= positions.unsqueeze(1))
    ends = torch.where(ends_subtree, queries.int(), len(columns)).amin(dim=1, keepdim=True)
    return (queries == keys) | ((queries > keys) & (queries < ends) & (positions >= 0).unsqueeze(1))


def own_mask(
    model: Any, visible: Bool[Tensor, "batch query key"], queries: Positions, keys: Positions
) -> Additive | dict[str, Additive]:
    """`visible` in the form that the model takes, with its sliding window applied by position."""
    config, dtype = model.config.get_text_config(), model.get_input_embeddings().weight.dtype
    kinds, window = getattr(config, "layer_types", None), getattr(config, "sliding_window", None)

    def additive(allowed: Tensor) -> Additive:
        return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, torch.finfo(dtype).min).unsqueeze(1)

    if not window or (kinds and "sliding_attention" not in kinds):
        return additive(visible)
    near = additive(visible & (queries.unsqueeze(2) - keys.unsqueeze(1) < window))
    return {"full_attention": additive(visible), "sliding_attention": near} if kinds else near


def tree_logits(model: Any, tokens: Int[Tensor, "batch token"], positions: Positions, cache: Any = None) -> Tensor:
    mask = own_mask(model, ancestors(positions), positions, positions)
    options = {"past_key_values": cache, "use_cache": cache is not None}
    return model(input_ids=tokens, attention_mask=mask, position_ids=positions.clamp(min=0), **options).logits
