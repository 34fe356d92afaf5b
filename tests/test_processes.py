"""Two real processes, started by torchrun, against one."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time

import pandas as pd
import pytest
import tiny
import torch
from reference import assert_close
from safetensors.torch import load_file

import parascope_tl as pt
from parascope_tl.analysis import topic_pairs
from parascope_tl.cli import main

# One launch runs every command, because starting takes longer than they do.
WORKER = """
import json, os, sys, time
from parascope_tl import processes
from parascope_tl.cli import main
from parascope_tl.analysis import topic_pairs
from parascope_tl.data import corpus_writer
topic_pairs._are_nearer_another_topic = lambda embedder, texts: [False] * len(texts)
if os.environ.get("HANG") and os.environ["RANK"] == "1":
    write = corpus_writer.write_json_lines
    def hang(path, records):
        if path.name == "shard-00003.jsonl":
            open("pid.partial", "w").write(str(os.getpid())); os.rename("pid.partial", "pid"); time.sleep(600)
        write(path, records)
    corpus_writer.write_json_lines = hang
for command in json.load(open(sys.argv[1])):
    main(command)
with processes.together("cpu"):
    assert processes.joined(["é"] * processes.rank() + [None]) == [None, "é", None]
"""


def launch(folder, **environment):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    command += ["--master-port", str(free_port()), "../worker.py", "../commands.json"]
    return subprocess.Popen(command, cwd=folder, env=os.environ | {"OMP_NUM_THREADS": "1"} | environment)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@pytest.fixture(scope="module")
def runs(asker, embedder, tmp_path_factory):
    root, cpu = tmp_path_factory.mktemp("processes"), ["--device", "cpu"]
    exact = [*cpu, "--dtype", "float32"]  # in bfloat16, a sample depends on its batch
    model = ["--model", asker.identity.name, *exact]
    encoder = ["--encoder", str(shutil.copytree(tiny.save_embedder(root, seed=1), root / "encoder"))]
    corpus = shlex.split("--documents 40 --document-tokens 12 --shard-size 8 --test 0.2 --validation 0.2")
    # Both decode with one's weights, since a difference in rounding may turn a sample.
    parts = shlex.split("--probe ../one/probe --context-probe ../one/control --autoencoder ../one/ae --max-tokens 4")
    commands = [
        ["corpus", *model, *corpus, "--out", "corpus"],
        ["probe", "corpus", *encoder, *cpu, "--out", "probe"],
        ["probe", "corpus", *encoder, *cpu, "--context-only", "--out", "control"],
        ["autoencoder", "corpus", *encoder, *exact, "--autoencoder-model", asker.identity.name, "--out", "ae"],
        ["decode", "corpus", *parts, *exact, "--out", "decoded.jsonl"],
        ["oracle", "train", *model, *shlex.split("--tasks builtin --texts 4 --layers 2 --dropout 0 --out ao")],
        ["temporal", "--quick", *model, "--embedder", embedder.name, "--out", "temporal"],
    ]
    (root / "worker.py").write_text(WORKER)
    (root / "commands.json").write_text(json.dumps(commands))
    one, two = root / "one", root / "two"
    one.mkdir(), two.mkdir()
    with contextlib.chdir(one), pytest.MonkeyPatch.context() as patch:
        # As in the worker: a random model's paragraphs are on no topic.
        patch.setattr(topic_pairs, "_are_nearer_another_topic", lambda embedder, texts: [False] * len(texts))
        for command in commands:
            main(command)

    doomed = launch(two, HANG="1")
    while doomed.poll() is None and not ((two / "pid").exists() and (two / "corpus/shard-00004.safetensors").exists()):
        time.sleep(0.1)
    os.kill(int((two / "pid").read_text()), signal.SIGKILL)
    assert doomed.wait(60) != 0
    with pytest.raises(pt.ParascopeError, match="unfinished"):
        pt.Corpus(two / "corpus")
    kept = {path: path.stat().st_mtime_ns for path in two.glob("corpus/shard-*") if path.suffix != ".json"}
    assert launch(two).wait(300) == 0
    return one, two, kept


def test_a_killed_worker_loses_only_its_shard(runs):
    _, _, kept = runs
    assert len(kept) == 2 * 4
    assert all(path.stat().st_mtime_ns == before for path, before in kept.items())


def test_the_documents_and_decodings_are_the_same(runs):
    one, two, _ = runs
    assert list(pt.Corpus(two / "corpus").documents()) == list(pt.Corpus(one / "corpus").documents())
    assert_close(pt.Corpus(two / "corpus").take("train").values, pt.Corpus(one / "corpus").take("train").values)
    for name, column in [("decoded.jsonl", "candidate"), ("temporal/samples.jsonl", "text")]:
        first, second = (pd.read_json(own / name, lines=True, dtype=False)[column] for own in (one, two))
        assert list(first) == list(second)


@pytest.mark.parametrize(
    "name", ["probe", "ae/autoencoder.safetensors", "ae/adapter_model.safetensors", "ao/adapter_model.safetensors"]
)
def test_what_is_fitted_is_the_same_within_rounding(runs, name):
    one, two, _ = runs
    torch.testing.assert_close(load_file(two / name), load_file(one / name), atol=2e-4, rtol=1e-2)
