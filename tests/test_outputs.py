"""We replace or delete only what we wrote."""

import json
import shutil
from pathlib import Path

import pytest

import parascope_tl as pt
from parascope_tl.decoders.lora_autoencoder import LoraAutoencoder, train_autoencoder
from parascope_tl.decoders.oracle import OracleParaScope, OracleParaScopeConfig
from parascope_tl.files.atomic import check_table, save_table
from parascope_tl.oracle.adapter import Adapter

FIXTURES = Path(__file__).parent / "fixtures"
TEXTS = [("A", "One.\n\nTwo.")]


@pytest.fixture(scope="module")
def writers():
    """Each way to write from Python, and a name that it writes in the folder that it is given."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(FIXTURES)
        scope = pt.Scope.load("model", device="cpu", dtype="float32")
        acts, probe = pt.Activations.load("activations.safetensors"), pt.Probe.load("probe.safetensors")
        corpus, encoder = pt.Corpus(FIXTURES / "corpus"), pt.Embedder("encoder", "cpu")
        untrained = OracleParaScope(scope, Adapter.create(scope, 1, 2), OracleParaScopeConfig())
        return {
            "activations": (lambda folder: acts.save(folder / "model.safetensors"), "model.safetensors"),
            "probe": (lambda folder: probe.save(folder / "model.safetensors"), "model.safetensors"),
            "corpus": (lambda folder: pt.write_corpus(scope, TEXTS, folder), "manifest.json"),
            "adapter": (Adapter.create(scope, 1, 2).save, "adapter_config.json"),
            "oracle": (pt.Oracle.load(scope, "oracle").save, "ao_config.json"),
            "autoencoder": (LoraAutoencoder.load("autoencoder", scope).save, "autoencoder.safetensors"),
            "paragraph oracle": (untrained.save, "paragraph-oracle.safetensors"),
            "training": (lambda folder: train_autoencoder(corpus, folder, scope, encoder), "checkpoint.safetensors"),
        }


SAVERS = ["activations", "probe", "corpus", "adapter", "oracle", "autoencoder", "paragraph oracle"]


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("writer", [*SAVERS, "training"])
def test_a_models_folder_and_a_foreign_file_are_refused_and_unchanged(writers, writer, tmp_path):
    write, name = writers[writer]
    model, foreign = shutil.copytree(FIXTURES / "model", tmp_path / "model"), tmp_path / "foreign"
    foreign.mkdir()
    (foreign / name).write_text("[1, 2]")
    (tmp_path / "link").symlink_to(model)
    before = snapshot(tmp_path)
    for folder in (model, model / "inside", tmp_path / "link", foreign):
        with pytest.raises(pt.ParascopeError, match="would be lost" if folder == foreign else "model's folder"):
            write(folder)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("writer", SAVERS)
def test_our_own_output_is_written_again_beside_a_users_files(writers, writer, tmp_path):
    write, name = writers[writer]
    for theirs in ("notes.txt", ".thesis.partial"):
        (tmp_path / theirs).write_text("mine")
    before = snapshot(tmp_path)
    write(tmp_path)
    write(tmp_path)
    assert (tmp_path / name).exists()
    assert before.items() <= snapshot(tmp_path).items()


def test_an_adapter_replaces_only_one_of_its_own_kind(writers, tmp_path):
    folder = shutil.copytree(FIXTURES / "oracle", tmp_path / "oracle")
    for other in ("adapter", "autoencoder", "training"):
        with pytest.raises(pt.ParascopeError, match="would be lost"):
            writers[other][0](folder)
    (folder / "job.json").unlink()
    writers["oracle"][0](folder)


@pytest.mark.parametrize("content", [b"[]", b"\xff\xfe", b"[" * 100_000, b"9" * 5000, b'{"version": "1.0"}'], ids=len)
def test_a_foreign_manifest_is_named_in_one_line(content, tmp_path):
    (tmp_path / "manifest.json").write_bytes(content)
    with pytest.raises(pt.ParascopeError, match=r"manifest\.json is (not a|truncated or damaged)"):
        pt.Corpus(tmp_path)


def test_a_users_lock_file_is_not_emptied(writers, tmp_path):
    (tmp_path / ".lock").write_text("mine")
    with pytest.raises(pt.ParascopeError, match="would be lost"):
        writers["corpus"][0](tmp_path)
    assert (tmp_path / ".lock").read_text() == "mine"


def test_a_table_is_replaced_only_if_nothing_of_the_users_is_lost(tmp_path):
    path, rows = tmp_path / "out.jsonl", [{"prompt": word} for word in "abc"]
    path.write_text(json.dumps(rows[0]) + "\n")
    with pytest.raises(pt.ParascopeError, match="would be lost"):
        save_table(path, rows[1:])
    save_table(path, rows)
    save_table(path, rows[1:])
    with pytest.raises(pt.ParascopeError, match="also an input"):
        save_table(path, rows, inputs=["a/hub-name", tmp_path / "." / "out.jsonl"])
    path.write_text(path.read_text() + '{"prompt": "added by the user"}\n')
    with pytest.raises(pt.ParascopeError, match="would be lost"):
        check_table(path)
    check_table(path, recognise=lambda old: True)
