"""A user's own decoder, encoder, sites and base model, and files that change between runs."""

import json
import shutil
from types import SimpleNamespace

import pandas as pd
import pytest
import tiny
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import StaticEmbedding

import parascope_tl as pt
from parascope_tl.analysis.probe_weights import weight_norms
from parascope_tl.analysis.topic_pairs import TopicPair, write_in_turn, write_pairs
from parascope_tl.analysis.transplant import plan_transplant
from parascope_tl.cli import main
from parascope_tl.decoders.lora_autoencoder import LoraAutoencoder
from parascope_tl.oracle import trainer
from parascope_tl.oracle.questions import training_questions
from parascope_tl.oracle.sources import load_tasks
from parascope_tl.oracle.training import train_oracle
from parascope_tl.probes.probe import Origin
from parascope_tl.scoring.planning import cosine_and_specificity

PAIR = TopicPair("tea", "jazz", paragraph_a="Hot.", paragraph_b="Cool.")


class Own(pt.Decoder):
    name = "own"

    def __init__(self, guesses=(), sites=()):
        self.guesses, self.sites = guesses, sites

    def guess(self, acts, **settings):
        return self.guesses


@pytest.mark.parametrize("guesses", [["one", "two"], [["one"]], [["one"], []], [[1], [2]]])
def test_guesses_of_another_shape_are_refused(llama, guesses):
    with pytest.raises(pt.ParascopeError, match="a list of texts for each of the 2 rows"):
        Own(guesses).decode(llama.capture([[5], [6]], at=-1))


@pytest.mark.parametrize("experiment", [pt.layer_scrub, plan_transplant])
def test_a_site_outside_the_layers_gets_no_depth(llama, embedder, experiment):
    with pytest.raises(pt.ParascopeError, match="is in no layer"):
        experiment(
            llama, [PAIR], decoder=Own(sites=["blocks.1.hook_resid_post", "ln_final.hook_out"]), embedder=embedder
        )


def test_norms_need_sites_of_one_width(llama):
    origin = Origin(llama.identity, ["blocks.0.attn.hook_z", "blocks.0.mlp.hook_post"], "", "", 0.1)
    with pytest.raises(pt.ParascopeError, match="one width"):
        weight_norms(pt.Probe(32 + 64, 3, None, origin))


def test_an_encoder_that_changes_under_its_name(corpus, embedder):
    def encoder(sign):
        embed = lambda texts: type(own := embedder.embed(texts))(sign * own.vectors, own.truncated)  # noqa: E731
        return SimpleNamespace(name="my-encoder", embed=embed)

    before, after = (pt.fit_probe(corpus, encoder(sign), penalties=[1.0]) for sign in (1, -1))
    acts = corpus.take("test")
    torch.testing.assert_close(after.predict(acts), -before.predict(acts))
    with pytest.raises(pt.ParascopeError, match="before the encoder my-encoder changed"):
        pt.TAE(before, SimpleNamespace(encoder=encoder(-1)))


def test_a_static_embedder(llama, tmp_path):
    torch.manual_seed(0)
    model = SentenceTransformer(modules=[StaticEmbedding(llama.tokenizer.backend_tokenizer, embedding_dim=8)])
    model.save(str(tmp_path))
    found = pt.Embedder(str(tmp_path), "cpu").cosine(["The sea"], ["Trucks"])
    assert found.cosine[0] == pytest.approx(float(model.similarity(*model.encode(["The sea", "Trucks"]))), abs=1e-5)


def test_an_autoencoders_model_takes_the_type_of_the_studied_one(trained, folder_of):
    other = pt.Scope.load(folder_of("qwen3"), device="cpu", dtype="float16")
    assert LoraAutoencoder.load(trained.folder / "autoencoder", other).adapter.scope.dtype == torch.float16


@pytest.mark.parametrize("write", [write_pairs, write_in_turn])
def test_a_base_models_prompt_does_not_run_into_the_text(llama, write):
    assert all(own.prompt.endswith(".\n\n") for own in write(llama, [PAIR], 4, chat=False)[0])


def test_specificity_keeps_each_models_documents_apart(embedder):
    tables = [
        pd.DataFrame({"paragraph": [0, 1], "reference": story, "candidate": story[0], "model": name})
        for name, story in tiny.STORIES.items()
    ]
    table = pd.concat(tables, ignore_index=True).assign(document=0, tokens=30)
    assert list(cosine_and_specificity(table, embedder).chance.dropna()) == [0.5] * len(tables)
    assert list(cosine_and_specificity(table, embedder).specific.dropna()) == [1] * len(tables)
    with pytest.raises(pt.ParascopeError, match="several references"):
        cosine_and_specificity(table.drop(columns="model"), embedder)


def test_results_outlast_a_changed_input_and_a_stray_report(folder_of, embedder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scrub = ["layer-scrub", "--quick", "--model", folder_of("llama"), "--embedder", embedder.name]
    scrub += ["--pairs", "pairs.csv", "--out", "out"]
    (tmp_path / "pairs.csv").write_text("topic_a,topic_b,paragraph_a,paragraph_b\ntea,jazz,Hot.,Cool.\n")
    main(scrub)
    before = {path: path.read_bytes() for path in tmp_path.glob("out/*.*")}
    (tmp_path / "pairs.csv").write_text("topic_a,topic_b,paragraph_a,paragraph_b\nsea,jazz,Wet.,Cool.\n")
    with pytest.raises(SystemExit, match=r"pairs\.csv has changed"):
        main(scrub)
    row = {"method": "m", "reference": "a", "candidate": "b", "document": 0, "paragraph": 0, "tokens": 1, "cosine": 0}
    (tmp_path / "scored.jsonl").write_text(json.dumps(row))
    with pytest.raises(SystemExit, match="would be lost"):
        main(["report", "scored.jsonl", "--out", "out"])
    assert before == {path: path.read_bytes() for path in tmp_path.glob("out/*.*")}


def test_training_that_ran_out_of_memory_can_be_corrected_in_its_folder(asker, tmp_path, monkeypatch):
    questions, loss = training_questions(asker.codec, load_tasks(), texts=2), trainer.answer_loss

    def short_of_memory(adapter, batch, *args):
        if len(batch) > 12:
            raise torch.OutOfMemoryError
        return loss(adapter, batch, *args)

    monkeypatch.setattr(trainer, "answer_loss", short_of_memory)
    with pytest.raises(pt.ParascopeError, match="Lower batch_size"):
        train_oracle(asker, questions, tmp_path, layers=1)
    assert train_oracle(asker, questions, tmp_path, layers=1, training=trainer.Training(batch_size=2)).config.record


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("corpus --temperature -1 --out c", "--temperature must be 0 or more"),
        ("oracle eval o --seed -1 --out e", "--seed must be 0 or more"),
        ("probe c --out .", "is a folder"),
        ("paragraph-decoding --test-documents 1", "2 or more"),
        ("demo --model cut", "Cannot load the model"),
    ],
)
def test_a_mistake_is_one_message(command, message, folder_of, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights = shutil.copytree(folder_of("llama"), tmp_path / "cut") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-99])
    with pytest.raises(SystemExit, match=message):
        main(command.split())
