"""What keeping the boundaries' activations adds to writing the documents."""

from dataclasses import dataclass
from timeit import timeit

import tyro

import parascope_tl as pt
from parascope_tl.data.writing_prompts import builtin_prompts
from parascope_tl.defaults import SMALL_MODEL
from parascope_tl.lens.hook_points import probe_sites


@dataclass(frozen=True)
class Options:
    model: str = SMALL_MODEL
    documents: int = 32
    max_tokens: int = 128
    repeats: int = 2
    """The two are timed in turn this often, and the best of each counts."""


def main(options: Options) -> None:
    scope, prompts = pt.Scope.load(options.model), list(builtin_prompts(options.documents, seed=1))
    sites = probe_sites(scope.runner.points)
    scope.write_and_capture(prompts[:2], sites, max_tokens=2)  # warm up
    written: list[list[pt.Document]] = []
    captured: list[tuple[list[pt.Document], pt.Activations]] = []
    jobs = (
        lambda: written.append(scope.write(prompts, max_tokens=options.max_tokens)),
        lambda: captured.append(scope.write_and_capture(prompts, sites, max_tokens=options.max_tokens)),
    )
    rounds = [[timeit(job, number=1) for job in jobs] for _ in range(options.repeats)]
    writing, both = map(min, zip(*rounds, strict=True))
    documents, acts = captured[0]
    separate = scope.capture(documents, sites).values
    print(f"{scope}\nwriting {writing:.2f} s, with capture {both:.2f} s: {both / writing - 1:+.1%}")
    print(f"same documents: {documents == written[0]}")
    print(f"relative difference from a separate capture: {(acts.values - separate).norm() / separate.norm():.1e}")


if __name__ == "__main__":
    main(tyro.cli(Options))
