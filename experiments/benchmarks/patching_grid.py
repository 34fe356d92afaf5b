"""A grid of layers by positions, against TransformerLens's own function and a batched one in transformers."""

from functools import partial
from typing import Any

import torch
from harness import OURS, Bench, Job, main
from torch import Tensor
from transformer_lens.patching import get_act_patch_resid_pre

import parascope_tl as pt

_TEXT = "When Mary and John went to the shop, John gave a drink to"


def measure(bench: Bench) -> None:
    if not bench.wants("patching"):
        return
    scope, count = bench.scope, max(1, bench.options.rows // 32)
    tokens = scope.codec.encode(_TEXT)
    # Each pair starts with a token of its own, and differs at one token a third of the way in.
    clean = torch.tensor([[100 + pair, *tokens[1:]] for pair in range(count)], device=bench.device)
    corrupted = clean.clone()
    corrupted[:, len(tokens) // 3] += 1
    contenders: dict[str, Job] = {
        OURS: partial(pt.activation_patching, scope, clean.tolist(), corrupted.tolist(), _metric, progress=False),
        "TransformerLens": partial(_lens_grid, bench, clean, corrupted),
        "transformers": partial(_batched_grid, bench, clean, corrupted),
    }
    bench.compare(f"patching, {count} pairs of {len(tokens)} tokens", contenders)


def _metric(logits: Tensor) -> Tensor:
    return logits[..., 500:600].float().mean()


@torch.no_grad()
def _lens_grid(bench: Bench, clean: Tensor, corrupted: Tensor) -> Tensor:
    model = bench.scope.model
    _, cache = model.run_with_cache(clean, names_filter=bench.scope.sites("hook_resid_pre"))
    return get_act_patch_resid_pre(model, corrupted, cache, lambda logits: _metric(logits[:, -1]))


@torch.no_grad()
def _batched_grid(bench: Bench, clean: Tensor, corrupted: Tensor) -> Tensor:
    """A pass for each layer, with a copy of the pairs for each position from the first that differs."""
    plain, (pairs, length) = bench.plain, clean.shape
    places = torch.eye(length, dtype=torch.bool, device=bench.device)[int((clean != corrupted).nonzero()[:, 1].min()) :]
    is_patched, copies = places.repeat_interleave(pairs, 0).unsqueeze(2), len(places)

    def patch(states: Tensor, module: Any, args: tuple[Tensor]) -> Tensor:
        return states.repeat(copies, 1, 1).where(is_patched, args[0])

    grid = []
    for block, states in zip(plain.model.layers, plain(clean, output_hidden_states=True).hidden_states, strict=False):
        with block.register_forward_pre_hook(partial(patch, states)):
            logits = plain(corrupted.repeat(copies, 1), use_cache=False, logits_to_keep=1).logits
        grid.append(torch.stack([_metric(run) for run in logits.split(pairs)]))
    return torch.stack(grid)


if __name__ == "__main__":
    main(measure)
