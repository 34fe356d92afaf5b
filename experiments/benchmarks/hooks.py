"""Generation under a user's own hook, and with a steering vector for each row, against the same hook in the peers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import peers
import torch
from harness import Bench, Job, main
from torch import Tensor, nn

import parascope_tl as pt

_PROMPT_TOKENS = 8
# By family, the projection whose input is hook_z.
_OUTPUT_PROJECTIONS = ("self_attn.o_proj", "attn.c_proj", "attention.dense")


def measure(bench: Bench) -> None:
    options, cfg = bench.options, bench.scope.model.cfg
    tokens, generator = options.equal_tokens[0], torch.Generator().manual_seed(options.seed)
    prompts = torch.randint(10, 1000, (options.rows, _PROMPT_TOKENS), generator=generator).tolist()
    modules = dict(bench.plain.named_modules())
    projections = [name for name in modules if name.endswith(_OUTPUT_PROJECTIONS)]
    projection = projections[len(projections) // 2]
    block = projection.rsplit(".", 2)[0]
    layer, size = int(block.rpartition(".")[2]), f"{options.rows} rows of {tokens} tokens"
    compare = partial(_compare, bench, prompts, tokens)

    if bench.wants("no hook"):
        compare(f"no hook, {size}", [], {})
    if bench.wants("plain hook"):
        ours = (f"blocks.{layer}.attn.hook_z", _without_first_head)

        def flat(module: nn.Module, args: tuple[Tensor]) -> Tensor:
            return _without_first_head(args[0].unflatten(-1, (cfg.n_heads, -1))).flatten(-2)

        def bridge(count: int) -> None:
            with bench.scope.model.hooks(fwd_hooks=[ours]):
                peers.lens_generate(bench.scope.model, torch.tensor(prompts, device=bench.device), None, count, False)

        with modules[projection].register_forward_pre_hook(flat):
            more: dict[str, Any] = {
                "bridge": bridge,
                "generate_batch": partial(peers.continuous_batching, bench, prompts),
            }
            compare(f"plain hook, {size}", [ours], more)
    if bench.wants("steered"):
        vectors = torch.randn(options.rows, cfg.d_model, generator=generator).to(bench.device, bench.dtype)

        def steer(module: nn.Module, args: Any, state: Tensor) -> Tensor:
            return state + vectors.unsqueeze(1)

        with modules[block].register_forward_hook(steer):
            compare(f"steered, {size}", [pt.Add(f"blocks.{layer}.hook_resid_post", "all", vectors)], {})


def _without_first_head(z: Tensor, hook: Any = None) -> Tensor:
    z[..., 0, :] = 0
    return z


def _compare(
    bench: Bench, prompts: list[list[int]], tokens: int, job: str, hooks: list[Any], more: dict[str, Callable[..., Any]]
) -> None:
    settings: dict[str, Any] = {"hooks": hooks, "temperature": peers.TEMPERATURE, "ignore_eos": True, "progress": False}

    def contenders(count: int) -> dict[str, Job]:
        plain = partial(peers.transformers_generate, bench, prompts, count, None)
        return {
            **bench.ours(lambda scope: scope.generate(prompts, max_tokens=count, **settings)),
            "transformers": plain,
            **({"compiled": partial(plain, compiled=True)} if bench.options.compiled else {}),
            **{name: partial(peer, count) for name, peer in more.items()},
        }

    torch.compiler.reset()  # code that was compiled for another hook must not be used again
    floor = bench.floor(len(prompts) * (tokens + _PROMPT_TOKENS - 1), tokens)
    bench.compare(job, contenders(tokens), contenders(4), floor)


if __name__ == "__main__":
    main(measure)
