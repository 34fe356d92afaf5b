"""Whole experiments, from writing their documents to scoring, through the API, the command and the script.

The peer is the same experiment with transformers as its decoder. A command's time also holds starting Python,
loading the models and writing the report, and the peer's does not.
"""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import peers
from harness import OURS, Bench, Job, main

import parascope_tl as pt
from parascope_tl.analysis.scrub import layer_scrub
from parascope_tl.analysis.temporal import temporal_scan
from parascope_tl.analysis.topic_pairs import builtin_pairs
from parascope_tl.decoders.base import per_row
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
    _compare(bench, "layer-scrub", layer_scrub, [], samples=12, step=2)
    _compare(
        bench, "temporal", partial(temporal_scan, pairs=builtin_pairs()[:1]), ["--pair-count=1"], samples=32, step=2
    )


def _compare(bench: Bench, name: str, experiment: Callable[..., Any], flags: list[str], **settings: int) -> None:
    if not bench.wants(f"experiment {name}"):
        return
    options = bench.options
    in_python = partial(experiment, bench.scope, embedder=Embedder(device=bench.device), **settings)
    given = settings | {"model": options.model, "device": bench.device, "dtype": str(bench.dtype).split(".")[1]}
    flags = [*(f"--{flag}={value}" for flag, value in given.items()), *flags]
    script = Path(__file__).parent.parent / f"{name.replace('-', '_')}.py"
    contenders: dict[str, Job] = {
        OURS: in_python,
        "the command": partial(_run, [_COMMAND, name, *flags]),
        "the script": partial(_run, [sys.executable, str(script), *flags]),
        "transformers": partial(in_python, decoder=TransformersContinuation(bench)),
    }
    bench.compare(f"experiment {name}", contenders)


def _run(command: Sequence[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*command, "--out", folder], check=True, capture_output=True)


if __name__ == "__main__":
    main(measure)
