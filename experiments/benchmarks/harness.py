"""What the benchmarks share: the models, timing, peak memory, the machine's limits and the table."""

import copy
import ctypes
import gc
import platform
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pandas as pd
import psutil
import torch
import tyro
from random_model import random_model
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoModelForCausalLM, GenerationConfig

import parascope_tl as pt
from parascope_tl.data.writing_prompts import builtin_prompts
from parascope_tl.defaults import SMALL_MODEL
from parascope_tl.engine.loading import as_dtype, pick_dtype
from parascope_tl.files.tables import write_csv
from parascope_tl.hardware import pick_device, reuse_freed_memory

OURS, OURS_AT_MAX = "parascope-tl", "parascope-tl, max"
Job = Callable[[], Any]


@dataclass(frozen=True)
class Options:
    model: str = SMALL_MODEL
    """A Llama-style model. hooks.py also takes GPT-2 and Pythia."""
    shape: str | None = None
    """In its place, random weights: smollm2-135m, smollm2-1.7b, llama-3.2-3b, qwen3-1.7b, qwen3-4b or qwen3.5-0.8b."""
    rows: int = 128
    """Generations in a large batch. The other jobs' sizes follow it."""
    few_rows: tuple[int, ...] = (1, 8)
    """Batches as in a notebook."""
    peer_batches: tuple[int, ...] = ()
    """Smaller batches in which transformers also generates, to find its best."""
    samples: tuple[int, ...] = (1,)
    """Samples per donor. With 1, every row is a different boundary, so rows share no work."""
    equal_tokens: tuple[int, ...] = (96,)
    """The length of every row in a run with equal token counts."""
    max_tokens: int = 128
    """The limit in a whole job, where a row may end with its paragraph."""
    repeats: int = 3
    """Each time is the median of so many runs."""
    only: tuple[str, ...] = ()
    """Run the jobs whose names hold one of these words."""
    without: tuple[str, ...] = ()
    """Leave out the peers whose names hold one of these words."""
    compiled: bool = False
    """Add transformers under torch.compile, with a static cache and frozen weights. That takes minutes a shape."""
    max_speed: bool = False
    """Where the job is one call that generates, also time it with fast="max"."""
    device: str | None = None
    dtype: str | None = None
    seed: int = 0
    out: Path | None = None
    """A CSV file for the table."""
    quick: bool = False
    """A tiny model and tiny jobs, to see that it runs."""


class Bench:
    def __init__(self, options: Options) -> None:
        self.options, self.device = options, pick_device(options.device)
        self.dtype, self.results = (
            as_dtype(options.dtype) or pick_dtype(self.device, torch.bfloat16),
            list[dict[str, Any]](),
        )
        reuse_freed_memory()  # as our commands do; here the peers gain by it too
        torch.backends.cuda.enable_cudnn_sdp(False)  # it would slow the peers, since it plans anew for each length
        if options.shape:
            self.plain, tokenizer, folder = random_model(options.shape, self.device, self.dtype, options.seed)
            given = {"hf_model": copy.deepcopy(self.plain), "device": self.device, "dtype": self.dtype}
            self.scope = pt.Scope(TransformerBridge.boot_transformers(folder, **given), tokenizer=tokenizer)
        else:
            self.scope = pt.Scope.load(options.model, device=self.device, dtype=self.dtype)
            self.plain = AutoModelForCausalLM.from_pretrained(options.model, dtype=self.dtype).to(self.device)
        self.plain.generation_config = GenerationConfig()

    @cached_property
    def written(self) -> tuple[list[pt.Document], pt.Activations]:
        """Documents with about `rows` boundaries, and the residual stream there."""
        prompts = list(builtin_prompts(self.options.rows // 3 + 2, seed=self.options.seed + 1))
        return self.scope.write_and_capture(prompts, max_tokens=self.options.max_tokens, progress=False)

    @cached_property
    def limits(self) -> tuple[float, float]:
        """Operations a second in a large matrix product, and bytes a second in reading a large tensor."""
        side = 2048 if self.device.type == "cpu" else 8192
        square, long = (
            torch.rand(*size, device=self.device, dtype=self.dtype) for size in [(side, side), (64, side, side)]
        )
        product, read = (min(self._seconds(job) for _ in range(5)) for job in (lambda: square @ square, long.sum))
        return 2 * side**3 / product, long.nbytes / read

    def floor(self, tokens: int, passes: int, without: int = 0) -> float:
        """The least time in which this machine could multiply by the weights, or read them, so often.

        `without` is the number of weights that the job does not need.
        """
        weights, (operations, reading) = self.plain.num_parameters() - without, self.limits
        return max(2 * weights * tokens / operations, weights * self.dtype.itemsize * passes / reading)

    def wants(self, job: str) -> bool:
        return not self.options.only or any(word in job for word in self.options.only)

    def compare(
        self,
        job: str,
        contenders: Mapping[str, Job],
        warm_up: Mapping[str, Job] | None = None,
        floor: float | None = None,
    ) -> None:
        """Time the contenders in turns, so that a slow minute falls on all."""
        wanted = {name: run for name, run in contenders.items() if not any(w in name for w in self.options.without)}
        warm_up = warm_up or {}
        if self.device.type == "cuda":  # a process pays once for loading kernels, and our graphs fit one shape
            warm_up = {name: run if name.startswith(OURS) else warm_up.get(name, run) for name, run in wanted.items()}
        first = {name: self._seconds(run) for name, run in warm_up.items() if name in wanted}
        rounds = [{name: self._measure(run) for name, run in wanted.items()} for _ in range(self.options.repeats)]
        found = {name: sorted(times[name] for times in rounds)[len(rounds) // 2] for name in wanted}
        for name, (seconds, memory) in found.items():
            row = {"job": job, "by": name, "seconds": seconds, "times ours": seconds / found.get(OURS, [seconds])[0]}
            row |= {"extra MB": memory / 2**20, "of the limit": floor and floor / seconds, "warm-up": first.get(name)}
            self.results.append(row)
        print(pd.DataFrame(self.results[-len(found) :]).round(3).to_string(index=False, header=False), flush=True)

    def ours(self, job: Callable[[pt.Scope], Any]) -> dict[str, Job]:
        scopes = {OURS: self.scope}
        if self.options.max_speed:
            scopes[OURS_AT_MAX] = pt.Scope(self.scope.model, tokenizer=self.scope.tokenizer, fast="max")
        return {name: partial(job, scope) for name, scope in scopes.items()}

    def _seconds(self, job: Job) -> float:
        self._settle()
        start = time.perf_counter()
        job()
        self._settle()
        return time.perf_counter() - start

    def _settle(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def _measure(self, job: Job) -> tuple[float, int]:
        """Seconds, and the peak of memory above what was held before."""
        gc.collect()
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            return self._seconds(job), torch.cuda.max_memory_allocated() - before
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)
        process, done = psutil.Process(), threading.Event()
        seen = [process.memory_info().rss]

        def look() -> None:
            while not done.wait(0.02):
                seen.append(process.memory_info().rss)

        threading.Thread(target=look, daemon=True).start()
        seconds = self._seconds(job)
        done.set()
        return seconds, max(seen) - seen[0]


def main(*measures: Callable[[Bench], None]) -> None:
    options = tyro.cli(Options)
    if options.quick:
        options = tyro.cli(
            Options, default=Options(shape="tiny", rows=6, few_rows=(1,), equal_tokens=(8,), max_tokens=12, repeats=1)
        )
    bench = Bench(options)
    for measure in measures:
        measure(bench)
    (operations, reading), table = bench.limits, pd.DataFrame(bench.results)
    place = torch.cuda.get_device_name() if bench.device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"\n{options.shape or options.model} in {bench.dtype} on {place}, torch {torch.__version__}")
    print(f"Limits: {operations / 1e9:,.0f} GFLOP/s, {reading / 1e9:,.0f} GB/s")
    print(table.round(3).to_string(index=False, na_rep=""))
    if options.out:
        write_csv(options.out, table)
