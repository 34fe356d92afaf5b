"""Whole experiments, from writing their documents to scoring, through the API, the command and the script.

The peer is the same experiment with transformers as its decoder. A command's time also holds starting Python,
loading the models and writing the report, and the peer's does not.
"""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import peers
from harness import OURS, Bench, Job, main

import parascope_tl as pt
from parascope_tl.analysis.scrub import layer_scrub
from parascope_tl.analysis.temporal import temporal_scan
from parascope_tl.analysis.topic_pairs import builtin_pairs
from parascope_tl.analysis.transplant import plan_transplant
from parascope_tl.decoders.base import per_row
from parascope_tl.oracle import evaluate, load_tasks
from parascope_tl.scoring.cosine import Embedder

_COMMAND = str(Path(sys.executable).with_name("parascope-tl"))


class TransformersContinuation(pt.Continuation):
    def __init__(self, bench: Bench) -> None:
        super().__init__(bench.scope)
        self.bench = bench

    def guess(self, acts: pt.Activations, **settings: Any) -> list[list[str]]:
        repeated = acts[[row for row in range(len(acts)) for _ in range(settings["samples"])]]
        job = ([self.prompt] * len(repeated), settings["max_tokens"], "paragraph", repeated)
        rows = peers.generate_in_batches(self.bench, self.bench.options.rows, *job)
        texts = self.scope.tokenizer.batch_decode(rows, skip_special_tokens=True)
        return per_row([self.scope.boundary.first_unit(text) for text in texts], len(acts))


def measure(bench: Bench) -> None:
    if bench.wants("start-up"):
        run = partial(subprocess.run, capture_output=True)
        flags = {"--help": ["--help"], "a wrong flag": ["corpus", "--wrong"]}
        bench.compare("start-up", {name: partial(run, [_COMMAND, *words]) for name, words in flags.items()})
    scope, pair, one_pair = bench.scope, builtin_pairs()[:1], "--pair-count=1"
    embedder = cache(partial(Embedder, device=bench.device))

    def scrub(**given: Any) -> None:
        layer_scrub(scope, embedder=embedder(), samples=12, step=2, **given)

    def scan(samples: int = 32, **given: Any) -> None:
        temporal_scan(scope, pair, embedder=embedder(), samples=samples, step=2, **given)

    def guided_scan() -> None:
        scan(samples=4, decoder=pt.GuidedContinuation(scope))

    def transplant() -> None:
        plan_transplant(scope, pair, embedder=embedder(), samples=1, ranges=1)

    def oracle() -> None:
        evaluate(pt.Oracle.untrained(scope), load_tasks(), texts=8, baselines=False)

    peer = TransformersContinuation(bench)
    _compare(bench, "scrub", scrub, "layer-scrub --samples=12 --step=2", partial(scrub, decoder=peer))
    _compare(bench, "scan", scan, f"temporal {one_pair} --samples=32 --step=2", partial(scan, decoder=peer))
    _compare(bench, "guided", guided_scan, f"temporal {one_pair} --samples=4 --step=2 --decoder=guided")
    _compare(bench, "transplant", transplant, f"plan-transplant {one_pair} --samples=1 --ranges=1")
    _compare(bench, "oracle", oracle, "oracle eval --texts=8 --no-baselines")


def _compare(bench: Bench, job: str, in_python: Job, command: str, peer: Job | None = None) -> None:
    if not bench.wants(f"experiment {job}"):
        return
    given = {"model": bench.options.model, "device": bench.device, "dtype": str(bench.dtype).split(".")[1]}
    name, *flags = [*command.split(), *(f"--{flag}={value}" for flag, value in given.items())]
    contenders: dict[str, Job] = {OURS: in_python, "the command": partial(_run, [_COMMAND, name, *flags])}
    if (script := Path(__file__).parent.parent / f"{name.replace('-', '_')}.py").exists():
        contenders["the script"] = partial(_run, [sys.executable, str(script), *flags])
    bench.compare(f"experiment {job}", contenders | ({"transformers": peer} if peer else {}))


def _run(command: Sequence[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*command, "--out", folder], check=True, capture_output=True)


if __name__ == "__main__":
    main(measure)
