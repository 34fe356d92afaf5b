"""Attention masks that transformers cannot infer from padding: for trees, biases, and steps of a static shape."""

import inspect
from typing import Any

import einops
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

Positions = Int[Tensor, "batch token"]
Additive = Float[Tensor, "batch 1 query key"]
CustomMask = Additive | dict[str, Additive | None]


def layer_kinds(model: Any) -> set[str]:
    return set(getattr(model.config.get_text_config(), "layer_types", None) or ())


def has_known_windows(model: Any) -> bool:
    """A config may carry a window that its class does not declare, and that the model may or may not use."""
    config = model.config.get_text_config()
    is_declared = layer_kinds(model) or "sliding_window" in inspect.signature(type(config)).parameters
    return "chunked_attention" not in layer_kinds(model) and bool(
        is_declared or not getattr(config, "sliding_window", 0)
    )


def ancestors(positions: Positions) -> Bool[Tensor, "batch query key"]:
    """For trees in depth-first order: a token's subtree ends at the next token that is no deeper."""
    columns = torch.arange(positions.shape[1], device=positions.device)
    queries, keys = einops.rearrange(columns, "query -> query 1"), columns
    ends_subtree = (queries > keys) & (positions.unsqueeze(2) <= positions.unsqueeze(1))
    ends = torch.where(ends_subtree, queries.int(), len(columns)).amin(dim=1, keepdim=True)
    return (queries == keys) | ((queries > keys) & (queries < ends) & (positions >= 0).unsqueeze(1))


def custom_mask(
    model: Any,
    visible: Bool[Tensor, "batch query key"],
    queries: Positions,
    keys: Positions,
    key_bias: Float[Tensor, "batch key"] | None = None,
) -> CustomMask:
    """`visible` in the form that the model takes, with its sliding window and the bias applied by position."""
    config, dtype = model.config.get_text_config(), model.get_input_embeddings().weight.dtype
    kinds, window, lowest = layer_kinds(model), getattr(config, "sliding_window", None), torch.finfo(dtype).min
    scores = torch.zeros((), dtype=dtype, device=visible.device)
    if key_bias is not None:
        scores = torch.where(queries.unsqueeze(2) > keys.unsqueeze(1), key_bias.unsqueeze(1), 0).to(dtype)

    def additive(allowed: Tensor) -> Additive:
        return torch.where(allowed, scores.clamp(min=lowest), lowest).unsqueeze(1)

    if not window or (kinds and "sliding_attention" not in kinds):
        return additive(visible)
    near = additive(visible & (queries.unsqueeze(2) - keys.unsqueeze(1) < window))
    return dict.fromkeys(kinds) | {"full_attention": additive(visible), "sliding_attention": near} if kinds else near
