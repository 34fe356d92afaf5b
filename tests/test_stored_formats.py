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
from parascope_tl.decoders import oracle as paragraph_oracle
from parascope_tl.decoders.lora_autoencoder import AutoencoderConfig, LoraAutoencoder, train_autoencoder
from parascope_tl.decoders.oracle import OracleParaScope
from parascope_tl.decoders.oracle_training import train_paragraph_oracle
from parascope_tl.files.cache import Cache
from parascope_tl.oracle import config as oracle_config
from parascope_tl.oracle.adapter import Adapter
from parascope_tl.oracle.jobs import training_job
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
    finished = train_autoencoder(corpus, "autoencoder", model, encoder, design=AutoencoderConfig(tokens=6, rank=1))
    assert pt.TAE(probe, finished).decode(corpus.take("test")[:2], temperature=0) == EXPECTED["tae"]
    embed, embedded = encoder.embed, []
    encoder.embed = lambda texts: embedded.extend(texts) or embed(texts)
    assert_close(ShardEmbeddings(corpus, 0, encoder).embed(["0 sea"]).vectors, embed(["0 sea"]).vectors)
    assert len(embedded) == 1  # the check that the encoder is still the same


def test_a_corpus_gains_hashes_on_a_rerun_and_stays_the_one_that_was_trained_on(model):
    before, shard = pt.Corpus("corpus"), Path("corpus/shard-00000.safetensors")
    texts, written = [(document.prompt, document.text) for document in before.documents()], shard.stat().st_mtime_ns
    after = pt.write_corpus(model, texts, "corpus", test=0.3, validation=0.3)
    assert after.digest == before.digest == pt.Probe.load("probe.safetensors").origin.corpus
    assert shard.stat().st_mtime_ns == written
    assert list(map(after.split_of, after.documents())) == list(map(before.split_of, before.documents()))
    shard.write_bytes(shard.read_bytes()[:-8] + bytes(8))
    with pytest.raises(pt.ParascopeError, match="is damaged"):
        pt.Corpus("corpus").shard(0)


def test_a_corpus_keeps_its_held_out_documents_and_leaves_out_their_copies(model, caplog):
    corpus = pt.Corpus("corpus")
    assert [document.prompt for document in corpus.documents("test")] == ["2 sea", "2 trucks"]
    assert not list(corpus.documents("train"))  # each of its three texts is also held out
    pt.Probe.load("probe.safetensors").require_testable_on(corpus)
    assert "may have seen test texts" in caplog.text


def test_a_finished_training_run_is_recognised_and_another_model_is_not(model, folder_of):
    for name, layout in [("oracle", oracle_config.LAYOUT), ("paragraph-oracle", paragraph_oracle.LAYOUT)]:
        settings = layout.format.load_manifest(Path(name, "job.json"))
        settings = {key: value for key, value in settings.items() if key not in ("model", "probe_and_autoencoder")}
        with training_job(Path(name), layout, model, settings) as checkpoint:
            assert checkpoint is None
    other = pt.Scope.load(folder_of("llama", seed=1), device="cpu")
    with pytest.raises(pt.ParascopeError, match="cannot be used with"):
        train_autoencoder(pt.Corpus("corpus"), "autoencoder", other, pt.Embedder("encoder", "cpu"))


@pytest.mark.parametrize("folder", [Path(), Path("version-2")])
def test_a_checkpoint_resumes(model, folder):
    examples, steps = [Example([5, 6, 7 + n], [9, n + 10]) for n in range(5)], []
    training, path = Training(batch_size=2, rate=1e-2, epochs=2), folder / "checkpoint.safetensors"
    losses = train(Adapter.create(model, 1, 2), examples, lambda rows: steps.append(rows) or [], training, None, path)[
        "losses"
    ]
    assert len(steps) == 2
    assert losses == pytest.approx(json.loads((folder / "expected.json").read_text())["losses"], abs=1e-3)


@pytest.mark.parametrize("run", ["run", "version-2/run"])
def test_a_run_folder_and_a_cache_entry(model, run):
    assert Cache("cache").get(["key"]) == "value"
    Path(run, "results.csv").touch()
    flags = [
        "layer-scrub",
        "--quick",
        "--model",
        "model",
        "--embedder",
        "encoder",
        "--dtype",
        "float32",
        "--out",
        run,
        "--max-tokens",
        "2",
    ]
    with pytest.raises(SystemExit, match=r"settings: samples is 1 there and 2 here\."):
        main([*flags, "--samples", "2"])
    main([*flags, "--samples", "1"])


def test_an_oracle_job_of_version_1_is_the_same_job_today(model):
    before = Path("oracle/adapter_model.safetensors").read_bytes()
    sizes = ["--texts", "1", "--layer-indices", "1", "2", "--rank", "1", "--dropout", "0"]
    main(["oracle", "train", "--model", "model", "--dtype", "float32", "--tasks", "builtin", *sizes, "--out", "oracle"])
    assert Path("oracle/adapter_model.safetensors").read_bytes() == before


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


@pytest.fixture
def expected(model):
    """What the files of version 2 gave when they were written."""
    return json.loads(Path("version-2/expected.json").read_text())


def test_activations_and_the_corpus_of_version_2(model, expected):
    acts, corpus = pt.Activations.load("version-2/activations.safetensors"), pt.Corpus("version-2/corpus")
    documents, steer = list(corpus.documents()), pt.Add("blocks.0.hook_resid_post", None, torch.ones(32))
    assert (acts.model.checksum, acts.model.fingerprint) == (model.identity.checksum, model.identity.fingerprint)
    assert_close(acts.values, model.capture(documents[:1], hooks=[steer]).values)
    assert_close(
        pt.Activations.concatenate(list(corpus.shards())).values, model.capture(documents, corpus.sites).values
    )
    assert list(map(corpus.split_of, documents)) == expected["splits"]
    texts = [(document.prompt, document.text) for document in documents]
    again = pt.write_corpus(model, texts, corpus.folder, test=0.3, validation=0.3, shard_size=4)
    assert again.manifest == corpus.manifest


def test_the_decoders_and_oracles_of_version_2(model, expected):
    corpus, probe = pt.Corpus("version-2/corpus"), pt.Probe.load("version-2/probe.safetensors")
    acts = model.capture(next(corpus.documents()), model.sites() + corpus.sites)
    assert_close(probe.predict(acts)[0], torch.tensor(expected["probe"]))
    design, encoder = AutoencoderConfig(tokens=6, rank=1, slots=2), pt.Embedder("encoder", "cpu")
    finished = train_autoencoder(corpus, "version-2/autoencoder", model, encoder, design=design)
    assert pt.TAE(probe, finished).decode(acts, temperature=0) == expected["tae"]
    oracle = OracleParaScope.load(model, "version-2/paragraph-oracle")
    assert oracle.decode(acts, temperature=0) == expected["paragraph oracle"]
    assert_close(pt.Oracle.load(model, "version-2/oracle").p_yes(acts, "Is it?"), torch.tensor(expected["p_yes"]))


def test_training_again_keeps_a_finished_paragraph_oracle_of_version_1(model):
    corpus = pt.Corpus("corpus")
    acts = model.capture(list(corpus.documents())[:1], model.sites() + corpus.sites)
    kept = train_paragraph_oracle(corpus, "paragraph-oracle", model)
    assert kept.decode(acts, temperature=0) == EXPECTED["paragraph oracle"]
