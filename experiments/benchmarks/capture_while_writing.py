"""What it costs to capture the probe's sites while writing."""

from functools import partial

from harness import OURS, Bench, Job, main

from parascope_tl.data.writing_prompts import builtin_prompts
from parascope_tl.hooks.hook_points import probe_sites


def measure(bench: Bench) -> None:
    scope, prompts = bench.scope, list(builtin_prompts(max(1, bench.options.rows // 4), bench.options.seed))
    settings = {"max_tokens": bench.options.max_tokens, "progress": False}
    both: dict[str, Job] = {
        OURS: partial(scope.write_and_capture, prompts, probe_sites(scope.hook_points), **settings),  # type: ignore[arg-type]
        "writing alone": partial(scope.write, prompts, **settings),  # type: ignore[arg-type]
    }
    bench.compare(f"capture while writing, {len(prompts)} documents", both)


if __name__ == "__main__":
    main(measure)
