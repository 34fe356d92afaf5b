"""Our own time and memory at ten times the corpus, the prompt's length and the number of samples."""

import tempfile
from functools import partial

from harness import Bench, main

import parascope_tl as pt
from parascope_tl.data.writing_prompts import builtin_prompts


def measure(bench: Bench) -> None:
    if not bench.wants("scaling"):
        return
    scope, rows, tokens = bench.scope, bench.options.rows, bench.options.max_tokens

    def corpus(documents: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            pt.write_corpus(scope, list(builtin_prompts(documents)), folder, max_tokens=tokens, shard_size=rows)

    def long_prompts(length: int) -> None:
        prompts = [[(row + 3 + 7 * n) % 1000 for n in range(length)] for row in range(max(1, rows // 8))]
        scope.generate(prompts, max_tokens=tokens, ignore_eos=True, progress=False)

    def samples(count: int) -> None:
        scope.generate(["The"], samples=count, temperature=1.0, max_tokens=tokens, ignore_eos=True, progress=False)

    for name, job, size in [
        ("documents", corpus, rows),
        ("prompt tokens", long_prompts, 2 * tokens),
        ("samples", samples, rows),
    ]:
        bench.compare(f"scaling, {name}", {str(count): partial(job, count) for count in (size, 10 * size)})


if __name__ == "__main__":
    main(measure)
