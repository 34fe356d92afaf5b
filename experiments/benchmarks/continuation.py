"""Continuation ParaScope against TransformerLens's and transformers' own generation, on the same transplants."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
import torch
import tyro
from torch import Tensor
from transformers import AutoModelForCausalLM, GenerationConfig, StoppingCriteria

import parascope_tl as pt
from parascope_tl.data.writing_prompts import builtin_prompts
from parascope_tl.defaults import SMALL_MODEL

TEMPERATURE = 0.3


@dataclass(frozen=True)
class Options:
    model: str = SMALL_MODEL
    """A Llama-style model."""
    rows: int = 128
    """Generations in the batch."""
    samples: tuple[int, ...] = (1,)
    """Samples per donor. With 1, every row is a different boundary, so rows share no work."""
    equal_tokens: int = 96
    """The length of every row in the run with equal token counts."""
    max_tokens: int = 128
    """The limit in the whole job, where a row may end with its paragraph."""
    device: str | None = None
    dtype: str | None = None


class ParagraphEnd(StoppingCriteria):
    """Lets transformers finish once every row has, as a careful user would."""

    def __init__(self, scope: pt.Scope, start: int) -> None:
        self.scope, self.start = scope, start

    def __call__(self, ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        texts = self.scope.tokenizer.batch_decode(ids[:, self.start :])
        return torch.tensor([self.scope.boundary.is_complete(text) for text in texts], device=ids.device)


def transplant(value: Tensor, state: Tensor) -> Tensor:
    if state.shape[1] > 1:  # the prefill
        state[:, -1] = value[:, 0].to(state)
    return state


def with_bridge(scope: pt.Scope, prompts: Tensor, acts: pt.Activations, tokens: int, whole: bool) -> None:
    hooks = [(site, lambda state, hook, site=site: transplant(acts[site], state)) for site in acts.sites]
    with scope.model.hooks(fwd_hooks=hooks):
        scope.model.generate(prompts, max_new_tokens=tokens, temperature=TEMPERATURE, stop_at_eos=whole, verbose=False)


def with_transformers(
    plain: Any, scope: pt.Scope, prompts: Tensor, acts: pt.Activations, tokens: int, whole: bool
) -> None:
    with ExitStack() as stack:
        for module, site in zip([plain.model.embed_tokens, *plain.model.layers], acts.sites, strict=True):
            stack.enter_context(
                module.register_forward_hook(lambda _, __, state, site=site: transplant(acts[site], state))
            )
        plain.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            do_sample=True,
            temperature=TEMPERATURE,
            top_k=0,
            max_new_tokens=tokens,
            eos_token_id=scope.tokenizer.eos_token_id if whole else None,
            pad_token_id=0,
            stopping_criteria=[ParagraphEnd(scope, prompts.shape[1])] if whole else [],
        )


def with_ours(decoder: pt.Decoder, donors: pt.Activations, samples: int, tokens: int, whole: bool) -> None:
    equal = {} if whole else {"stop": None, "ignore_eos": True}
    decoder.decode(donors, samples=samples, temperature=TEMPERATURE, max_tokens=tokens, progress=False, **equal)


def seconds(job: Callable[[], Any]) -> float:
    start = time.perf_counter()
    job()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def main(options: Options) -> None:
    scope = pt.Scope.load(options.model, device=options.device, dtype=options.dtype)
    weight = next(scope.model.parameters())
    plain = AutoModelForCausalLM.from_pretrained(options.model, dtype=weight.dtype).to(weight.device)
    plain.generation_config = GenerationConfig()
    decoder = pt.Continuation(scope)
    _, boundaries = scope.write_and_capture(list(builtin_prompts(options.rows // 2 + 8, seed=1)), max_tokens=128)
    prompts = torch.tensor([decoder.prompt] * options.rows, device=weight.device)
    results = []
    for samples in options.samples:
        donors = boundaries[[row % len(boundaries) for row in range(options.rows // samples)]]
        repeated = donors[[row // samples for row in range(options.rows)]]
        contenders = {
            "parascope-tl": partial(with_ours, decoder, donors, samples),
            "bridge": partial(with_bridge, scope, prompts, repeated),
            "transformers": partial(with_transformers, plain, scope, prompts, repeated),
        }
        for contender in contenders.values():
            contender(2, False)  # warm up
        for job, tokens, whole in [
            ("equal tokens", options.equal_tokens, False),
            ("whole job", options.max_tokens, True),
        ]:
            times = {name: seconds(partial(run, tokens, whole)) for name, run in contenders.items()}
            ratios = {f"vs {name}": times[name] / times["parascope-tl"] for name in ("bridge", "transformers")}
            results.append({"job": job, "donors": len(donors), "samples": samples} | times | ratios)
    print(scope, f"with {torch.get_num_threads()} threads; seconds")
    print(pd.DataFrame(results).round(2).to_string(index=False))


if __name__ == "__main__":
    main(tyro.cli(Options))
