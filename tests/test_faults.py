"""A full disk or Ctrl-C at the writes of the long stages, and mistakes at the command line."""

import errno
import json
import os
import re
import shutil
from itertools import count
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import parascope_tl as pt
from parascope_tl.cli import main
from parascope_tl.decoders.lora_autoencoder import LoraAutoencoder
from parascope_tl.decoders.oracle import OracleParaScope


@pytest.fixture
def stages(asker, trained):
    """Each stage's command, and what loads its result."""
    model, corpus = asker.identity.name, str(trained.corpus.folder)
    encoder = ["--encoder", trained.probe.origin.encoder]
    return {
        "oracle": (
            [
                "oracle",
                "train",
                "--model",
                model,
                "--tasks",
                "builtin",
                "--texts",
                "1",
                "--written",
                "0",
                "--rank",
                "2",
            ],
            lambda folder: pt.Oracle.load(asker, folder),
        ),
        "autoencoder": (
            ["autoencoder", corpus, *encoder, "--autoencoder-model", model, "--autoencoder-paragraphs", "4"],
            lambda folder: LoraAutoencoder.load(folder, asker),
        ),
        "paragraph oracle": (
            ["paragraph-oracle", corpus, "--oracle-paragraphs", "4"],
            lambda folder: OracleParaScope.load(asker, folder),
        ),
    }


@pytest.mark.parametrize("stage", ["oracle", "autoencoder", "paragraph oracle"])
def test_a_fault_at_any_write_leaves_nothing_that_loads_and_resumes(stage, stages, tmp_path, monkeypatch):
    (command, load), folder, sync = stages[stage], tmp_path / "faulty", os.fsync
    main([*command, "--out", str(tmp_path / "whole")])
    for failing in count():
        writes, fault = count(), [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt][failing % 2]

        def fail(file, writes=writes, failing=failing, fault=fault):
            if next(writes) == failing:
                raise fault
            sync(file)

        monkeypatch.setattr(os, "fsync", fail)
        try:
            main([*command, "--out", str(folder)])
            break
        except SystemExit as stop:
            assert stop.code == 130 or "No space left" in stop.code
        with pytest.raises(pt.ParascopeError):
            load(folder)
    assert failing >= 4
    load(folder)
    torch.testing.assert_close(
        *(load_file(path / "adapter_model.safetensors") for path in (folder, tmp_path / "whole"))
    )
    with pytest.raises(SystemExit, match="seed is 0 there and 1 here"):
        main([*command, "--seed", "1", "--out", str(folder)])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("oracel train", "The nearest is"),
        ("oracle train --tasks absent.csv --out x", "no file at absent.csv"),
        ("oracle train --held-out colour --out x", "no task 'colour'"),
        ("oracle train --model MODEL --layers 9 --out x", "1 to 3 layers"),
        ("oracle train --dropout 2 --out x", "dropout must be"),
        ("oracle ask . --text a --question b", "not a PEFT adapter"),
        ("temporal --samples 99999999999", "at most 10,000,000 samples"),
        ("temporal --model MODEL --quick --reference-tokens 9999 --embedder EMBEDDER", "context holds 512"),
        ("plan-transplant --model MODEL --ranges 7 --embedder EMBEDDER", "cannot make 7 ranges"),
        ("outline --trained nowhere", "holds no trained decoders"),
        ("probe-analysis", "Give --trained"),
        ("watch hello --max-tokens 0", "at least 1"),
        ("watch hello --model MODEL --device-map sideways", "sideways"),
    ],
)
def test_a_mistake_ends_in_one_message(flags, message, asker, embedder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=re.escape(message)) as stop:
        main(flags.replace("MODEL", asker.identity.name).replace("EMBEDDER", embedder.name).split())
    assert "\n" not in stop.value.code


def test_a_models_own_code_runs_only_when_asked_for(folder_of, tmp_path):
    folder = shutil.copytree(folder_of("llama"), tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own"}
    (folder / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoConfig": "own.Config"}}))
    with pytest.raises(pt.ParascopeError, match="custom code"):
        pt.Scope.load(folder)
    assert not (tmp_path / "ran").exists()


def test_nothing_is_unpickled():
    source = "".join(path.read_text(encoding="utf-8") for path in Path(pt.__file__).parent.rglob("*.py"))
    assert not re.findall(r"pickle|torch\.load|_object(?:_list)?\(", source)
