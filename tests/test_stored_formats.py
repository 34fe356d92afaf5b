"""Files as the release that introduced each format wrote them. They are never made again: they must keep opening."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from reference import assert_close
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import parascope_tl as pt
from parascope_tl.cli import main
from parascope_tl.decoders.lora_autoencoder import Design, LoraAutoencoder, train_autoencoder
from parascope_tl.decoders.oracle import OracleParaScope
from parascope_tl.files.cache import Cache
from parascope_tl.oracle.adapter import Adapter
from parascope_tl.oracle.trainer import Example, Training, train
from parascope_tl.probes.encoders import ShardEmbeddings

FIXTURES = Path(__file__).parent / "fixtures"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "copy"))
    return pt.Scope.load("model", device="cpu", dtype="float32")


def test_activations_and_the_corpus(model):
    acts, corpus = pt.Activations.load("activations.safetensors"), pt.Corpus("corpus")
    acts.model.require(model.identity, "The fixture")
    assert_close(acts.values, model.capture(list(acts.documents.values())).values)
    assert_close(corpus.shard(0).values, model.capture(list(corpus.documents()), corpus.sites).values)


def test_the_probe_the_autoencoder_and_stored_embeddings(model):
    corpus, probe, encoder = pt.Corpus("corpus"), pt.Probe.load("probe.safetensors"), pt.Embedder("encoder", "cpu")
    assert_close(probe.predict(corpus.take("test"))[0], torch.tensor(EXPECTED["probe"]))
    finished = train_autoencoder(corpus, "autoencoder", model, encoder, design=Design(tokens=6, rank=1))
    assert pt.TAE(probe, finished).decode(corpus.take("test")[:2], temperature=0) == EXPECTED["tae"]
    embed, embedded = encoder.embed, []
    encoder.embed = lambda texts: embedded.extend(texts) or embed(texts)
    assert_close(ShardEmbeddings(corpus, 0, encoder).embed(["0 sea"]).vectors, embed(["0 sea"]).vectors)
    assert len(embedded) == 1  # the check that the encoder is still the same


def test_a_checkpoint_resumes(model):
    examples, steps = [Example([5, 6, 7 + n], [9, n + 10]) for n in range(5)], []
    training, path = Training(batch_size=2, rate=1e-2, epochs=2), Path("checkpoint.safetensors")
    losses = train(Adapter.create(model, 1, 2), examples, lambda rows: steps.append(rows) or [], training, None, path)[
        "losses"
    ]
    assert len(steps) == 2
    assert losses == pytest.approx(EXPECTED["losses"], abs=1e-3)


def test_a_run_folder_and_a_cache_entry(model):
    assert Cache("cache").get(["key"]) == "value"
    Path("run/results.csv").touch()
    flags = ["layer-scrub", "--quick", "--model", "model", "--embedder", "encoder", "--out", "run", "--max-tokens", "2"]
    with pytest.raises(SystemExit, match=r"settings: samples is 1 there and 2 here\."):
        main([*flags, "--samples", "2"])
    main([*flags, "--samples", "1"])


def test_both_oracles(model):
    corpus = pt.Corpus("corpus")
    acts = model.capture(list(corpus.documents())[:1], model.sites() + corpus.sites)
    assert OracleParaScope.load(model, "paragraph-oracle").decode(acts, temperature=0) == EXPECTED["paragraph oracle"]
    assert_close(pt.Oracle.load(model, "oracle").p_yes(acts, "Is it?"), torch.tensor(EXPECTED["p_yes"]))


@pytest.mark.parametrize(
    ("name", "load"),
    [
        ("activations.safetensors", lambda _: pt.Activations.load("activations.safetensors")),
        ("corpus/manifest.json", lambda _: pt.Corpus("corpus")),
        ("probe.safetensors", lambda _: pt.Probe.load("probe.safetensors")),
        ("autoencoder/autoencoder.safetensors", lambda model: LoraAutoencoder.load("autoencoder", model)),
        ("oracle/oracle.json", lambda model: pt.Oracle.load(model, "oracle")),
        (
            "paragraph-oracle/paragraph-oracle.safetensors",
            lambda model: OracleParaScope.load(model, "paragraph-oracle"),
        ),
    ],
)
def test_a_newer_version_is_refused(model, name, load):
    if name.endswith(".json"):
        Path(name).write_text(json.dumps(json.loads(Path(name).read_text()) | {"version": 99}))
    else:
        with safe_open(FIXTURES / name, "pt") as file:
            manifest = json.loads(file.metadata()["manifest"]) | {"version": 99}
        save_file(load_file(FIXTURES / name), name, {"manifest": json.dumps(manifest)})
    with pytest.raises(pt.ParascopeError, match=r"version 99.*Upgrade parascope-tl"):
        load(model)
