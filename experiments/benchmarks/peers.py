"""Generation and capture as a careful user of TransformerLens or of transformers would write them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
import torch._inductor.config
import transformer_lens
from harness import Bench, Job
from torch import Tensor, nn
from transformers import CompileConfig, ContinuousBatchingConfig, GenerationConfig, StaticCache, StoppingCriteria

import parascope_tl as pt
from parascope_tl.hooks.positions import left_pad

TEMPERATURE = 0.3
_PAGE = 32


class ParagraphEnd(StoppingCriteria):
    """Lets transformers finish once every row has."""

    def __init__(self, scope: pt.Scope, start: int) -> None:
        self.scope, self.start = scope, start

    def __call__(self, ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        texts = self.scope.tokenizer.batch_decode(ids[:, self.start :])
        return torch.tensor([self.scope.boundary.is_complete(text) for text in texts], device=ids.device)


def transplant(value: Tensor, state: Tensor, at: int = -1) -> Tensor:
    if state.shape[1] > 1:  # the prefill
        state[:, at] = value[:, 0].to(state)
    return state


def lens_generate(model: Any, prompts: Tensor, acts: pt.Activations | None, tokens: int, whole: bool) -> None:
    hooks = [(s, lambda state, hook, s=s: transplant(acts[s], state)) for s in acts.sites] if acts else []
    with model.hooks(fwd_hooks=hooks):
        model.generate(prompts, max_new_tokens=tokens, temperature=TEMPERATURE, stop_at_eos=whole, verbose=False)


@contextmanager
def transplanted(bench: Bench, states: Sequence[Tensor | None], at: int = -1) -> Iterator[None]:
    """The next pass gets these states at one token: the embedding, then each layer's. Later steps have no hook."""
    decoder, handles = bench.plain.model, dict[nn.Module, Any]()

    def once(value: Tensor, module: nn.Module, args: Any, state: Tensor) -> Tensor:
        handles[module].remove()
        return transplant(value, state, at)

    with ExitStack() as stack:
        for module, value in zip([decoder.embed_tokens, *decoder.layers], states, strict=False):
            if value is not None:
                handles[module] = stack.enter_context(module.register_forward_hook(partial(once, value)))
        yield


def transformers_generate(
    bench: Bench,
    prompts: Sequence[Sequence[int]],
    tokens: int,
    stop: str | None,
    acts: pt.Activations | None = None,
    compiled: bool = False,
) -> Tensor:
    """`stop` is 'paragraph', 'eos' or None."""
    ids, mask = (tensor.to(bench.device) for tensor in left_pad(prompts))
    with ExitStack() as stack:
        if acts:
            stack.enter_context(transplanted(bench, [acts[site] for site in acts.sites]))
        return bench.plain.generate(
            ids,
            attention_mask=mask.long(),
            do_sample=True,
            temperature=TEMPERATURE,
            top_k=0,
            max_new_tokens=tokens,
            eos_token_id=bench.scope.tokenizer.eos_token_id if stop else None,
            pad_token_id=0,
            stopping_criteria=[ParagraphEnd(bench.scope, ids.shape[1])] if stop == "paragraph" else [],
            **stack.enter_context(_compiling(bench, *ids.shape)) if compiled else {},
        )[:, ids.shape[1] :]


@contextmanager
def _compiling(bench: Bench, rows: int, prompt_length: int) -> Iterator[dict[str, Any]]:
    config = CompileConfig(dynamic=False, mode="default" if bench.device.type == "cpu" else "reduce-overhead")
    config._compile_all_devices = True
    with torch._inductor.config.patch(freezing=True):
        (held := _static_cache(bench, rows, prompt_length)).reset()
        yield {"past_key_values": held, "compile_config": config}


@cache
def _static_cache(bench: Bench, rows: int, prompt_length: int) -> StaticCache:
    """Frozen code holds on to its cache, so one serves every run of a batch size."""
    return StaticCache(bench.plain.config, max_cache_len=prompt_length + max(bench.options.equal_tokens))


def continuous_batching(bench: Bench, prompts: Sequence[list[int]], tokens: int) -> None:
    """Its passes join all rows in one, so it takes only a hook that treats every token alike."""
    sampling = GenerationConfig(
        do_sample=True, temperature=TEMPERATURE, top_k=0, max_new_tokens=tokens, eos_token_id=-1
    )
    pages = len(prompts) * (1 + (tokens + max(map(len, prompts))) // _PAGE)
    sizes = ContinuousBatchingConfig(page_size=_PAGE, num_blocks=2 * pages, max_batch_tokens=sum(map(len, prompts)))
    replies = bench.plain.generate_batch(list(prompts), sampling, sizes)
    assert [len(reply.generated_tokens) for reply in replies.values()] == [tokens] * len(prompts)


def generate_in_batches(
    bench: Bench,
    size: int,
    prompts: Sequence[Sequence[int]],
    tokens: int,
    stop: str | None,
    acts: pt.Activations | None = None,
) -> list[list[int]]:
    parts = [slice(start, start + size) for start in range(0, len(prompts), size)]
    batches = (transformers_generate(bench, prompts[part], tokens, stop, acts and acts[part]) for part in parts)
    return [row for batch in batches for row in batch.tolist()]


def in_each_batch_size(bench: Bench, prompts: Sequence[Sequence[int]], *job: Any) -> dict[str, Job]:
    sizes = {f"transformers, batches of {size}": size for size in bench.options.peer_batches if size < len(prompts)}
    return {
        name: partial(generate_in_batches, bench, size, prompts, *job)
        for name, size in ({"transformers": len(prompts)} | sizes).items()
    }


def by_length(texts: Sequence[Sequence[int]], size: int) -> list[list[Sequence[int]]]:
    ordered = sorted(texts, key=len)
    return [ordered[start : start + size] for start in range(0, len(ordered), size)]


@torch.no_grad()
def transformers_capture(bench: Bench, texts: Sequence[Sequence[int]], layers: int, size: int) -> list[Tensor]:
    """The last token's attention and MLP outputs in the last layers, with no unembedding."""
    kept: list[Tensor] = []

    def keep(module: nn.Module, args: Any, output: Any) -> None:
        kept.append((output[0] if isinstance(output, tuple) else output)[:, -1].to("cpu", copy=True))

    with ExitStack() as stack:
        for block in bench.plain.model.layers[-layers:]:
            stack.enter_context(block.self_attn.register_forward_hook(keep))
            stack.enter_context(block.mlp.register_forward_hook(keep))
        for batch in by_length(texts, size):
            ids, mask = (tensor.to(bench.device) for tensor in left_pad(batch))
            bench.plain.model(ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0), use_cache=False)
    return kept


@torch.no_grad()
def lens_capture(bench: Bench, texts: Sequence[Sequence[int]], sites: Sequence[str], size: int) -> list[Tensor]:
    kept = []
    for batch in by_length(texts, size):
        ids, mask = (tensor.to(bench.device) for tensor in left_pad(batch))
        _, cache = bench.scope.model.run_with_cache(ids, attention_mask=mask.long(), names_filter=list(sites))
        kept += [cache[site][:, -1].to("cpu", copy=True) for site in sites]
    return kept


def hooked_transformer(bench: Bench) -> Any:
    """One of the model's shape with random weights, where TransformerLens still has the class."""
    if "HookedTransformer" not in vars(transformer_lens):
        return None
    shape = bench.plain.config
    config = transformer_lens.HookedTransformerConfig(
        n_layers=shape.num_hidden_layers,
        d_model=shape.hidden_size,
        d_head=shape.head_dim,
        n_heads=shape.num_attention_heads,
        n_key_value_heads=shape.num_key_value_heads,
        d_mlp=shape.intermediate_size,
        d_vocab=shape.vocab_size,
        n_ctx=2048,
        act_fn="silu",
        gated_mlp=True,
        normalization_type="RMS",
        final_rms=True,
        positional_embedding_type="rotary",
        dtype=bench.dtype,
        device=str(bench.device),
    )
    with bench.device:
        return transformer_lens.HookedTransformer(config).eval()
