import json
import re

import numpy as np
import pandas as pd
import peft
import pytest
import sklearn.metrics
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import Reference, assert_close

import parascope_tl as pt
from parascope_tl.analysis.oracle_layers import Budget, Variant, compare_layers, standard_variants
from parascope_tl.cli import main
from parascope_tl.oracle import trainer, training
from parascope_tl.oracle.evaluation import evaluate
from parascope_tl.oracle.questions import Drill, as_user_turn, training_questions
from parascope_tl.oracle.sources import load_tasks
from parascope_tl.oracle.tasks import Task
from parascope_tl.oracle.trainer import Training
from parascope_tl.oracle.training import Lora, train_oracle
from parascope_tl.scoring.statistics import auroc_interval

# The last token gives the label away.
ROWS = [
    {
        "text": f"{n} {'xz'[n % 2]}",
        "label": "ab"[n % 2],
        "split": "train" if n < 240 else "test",
        "question": "{label}?",
    }
    for n in range(280)
]
TASK = Task.of("kind", ROWS)


def at_the_last_token(scope):
    return Drill(window=1, offsets=(len(scope.codec.user_ending) + 1,))


@pytest.mark.parametrize("injection", ["own-layer", "released"])
def test_an_oracle_learns_what_its_slots_hold_and_not_what_anothers_do(asker, tmp_path, injection):
    questions = training_questions(asker.codec, [TASK], drill=at_the_last_token(asker))
    schedule = Training(epochs=3, batch_size=12, rate=5e-3)
    oracle = train_oracle(
        asker, questions, tmp_path, injection=injection, layers=[0, 1], lora=Lora(8, 0), training=schedule
    )
    scores = evaluate(pt.Oracle.load(asker, tmp_path), [TASK], formats=["yes/no"]).by_task.set_index("method")
    assert scores.accuracy["oracle"] > 0.95
    assert scores.accuracy["linear probe"] == 1
    assert scores.accuracy_low["shuffled activations"] < 0.5 < scores.accuracy_high["shuffled activations"]

    plain = peft.PeftModel.from_pretrained(Reference(asker.identity.name).model, tmp_path)
    tokens = torch.tensor([[5, 6, 7]])
    assert_close(plain(input_ids=tokens).logits, oracle.adapter.peft(input_ids=tokens).logits)
    assert json.loads((tmp_path / "ao_config.json").read_text())["act_layer_combinations"] == [[0, 1]]
    swapped = Task("kind", [], TASK.train[:5] + TASK.test[:4])
    assert evaluate(pt.Oracle.load(asker, tmp_path), [swapped], baselines=False).left_out == 5


@pytest.mark.parametrize("block", [2**29, 300])
def test_each_text_is_run_once_and_a_stopped_run_resumes_exactly(asker, tmp_path, monkeypatch, block):
    questions, read = training_questions(asker.codec, [TASK], texts=36, drill=Drill(3, 4)), []
    capture, save = asker.capture, trainer._save
    monkeypatch.setattr(training, "_BLOCK", block)
    monkeypatch.setattr(asker, "capture", lambda *args, **more: read.extend(args[0]) or capture(*args, **more))

    def run(name):
        oracle = train_oracle(asker, questions, tmp_path / name, layers=1, training=Training(batch_size=3, rate=1e-3))
        return oracle.adapter.peft.state_dict()

    whole = run("whole")
    assert len(read) == 36

    def save_and_stop(*args):
        save(*args)
        raise KeyboardInterrupt

    monkeypatch.setattr(trainer, "_save", save_and_stop)
    with pytest.raises(KeyboardInterrupt):
        run("stopped")
    with pytest.raises(pt.ParascopeError, match="no finished oracle"):
        pt.Oracle.load(asker, tmp_path / "stopped")
    torch.testing.assert_close(run("stopped"), whole, atol=0, rtol=0)
    with pytest.raises(pt.ParascopeError, match="injection is 'own-layer' there"):
        train_oracle(asker, questions, tmp_path / "whole", layers=1, injection="released")


def test_one_training_setting_changes_one_thing(asker, tmp_path):
    questions = training_questions(asker.codec, [TASK], texts=2)
    train_oracle(asker, questions, tmp_path / "usual", layers=1)
    train_oracle(asker, questions, tmp_path / "changed", layers=1, training=Training(batch_size=8))
    usual, changed = (json.loads((tmp_path / name / "job.json").read_text()) for name in ("usual", "changed"))
    assert changed == usual | {"batch_size": 8}


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 4)), min_size=2, max_size=30))
def test_auroc_equals_scikit_learns(cases):
    truths, scores = zip(*[*cases, (True, 2), (False, 1)], strict=True)
    found = auroc_interval(truths, scores, np.arange(len(truths)) // 2)
    assert found.mean == pytest.approx(sklearn.metrics.roc_auc_score(truths, scores))
    assert 0 <= found.low <= found.high <= 1


def test_ablation_finds_the_one_layer_that_an_oracle_reads(asker, tmp_path, monkeypatch):
    marks = asker.capture([asker.codec.encode_chat("1 x", reply=False)], "blocks.1.hook_resid_post", at=-3)

    def read_layer_1(oracle, queries, candidates):
        near = torch.stack(
            [torch.cosine_similarity(query.vectors[1, -1], marks.values[0, 0], dim=0) for query in queries]
        )
        yes = ((near > near.mean()) == torch.tensor([query.question == "a?" for query in queries])).float()
        return torch.stack([yes, 1 - yes], dim=1)

    monkeypatch.setattr(pt.Oracle, "score", read_layer_1)
    study = compare_layers(asker, [TASK], tmp_path, [Variant(3)], budget=Budget(12, 40, 40, 40), lora=Lora(2, 0))
    drops = study.reliance.set_index("layer")["mean"]
    assert (drops[0], drops[2]) == (0, 0)
    assert drops[1] > 0.2
    assert [value != 0 for value in study.show("kind").props["values"]] == [False, True, False]


def test_the_untrained_comparison_gives_what_each_oracle_gives_alone(asker, tmp_path):
    variants = standard_variants([1], best_layer=False, all_layers=3, trained=False)
    study = compare_layers(asker, [TASK], tmp_path, variants, budget=Budget(12, 8, 8, 2, 1))
    found = study.evaluation.answers.groupby("method").p_yes
    for name, layers in [("3L, untrained", None), ("1L, untrained", 1)]:
        alone = evaluate(
            pt.Oracle.untrained(asker, layers=layers), [TASK], texts=8, formats=["candidates"], baselines=False
        )
        assert list(found.get_group(name)) == pytest.approx(list(alone.answers.p_yes[:8]), abs=1e-4)
    assert [path.name for path in tmp_path.iterdir()] == [".cache"]


def test_the_oracle_commands(asker, tmp_path, capsys):
    folder, model = str(tmp_path / "oracle"), ["--model", asker.identity.name]
    sizes = ["--texts", "2", "--passage-count", "2", "--instruction-count", "2", "--layers", "1", "--rank", "2"]
    main(["oracle", "train", *model, *sizes, "--written", "6", "--out", folder])
    assert re.search(r"8 of context, 2 of system prompt, \d of written context", capsys.readouterr().out)
    ask = ["oracle", "ask", folder, "--text", "The sea.", "Trucks.", "--question", "Why?", "How?", "--layers", "0"]
    for flags, column, lines in [
        ([], "answer", 5),
        (["--candidates", "Yes", "No"], "Yes", 5),
        (["--samples", "2"], "among_samples", 3),
    ]:
        main([*ask, *flags, "--max-tokens", "2"])
        printed = capsys.readouterr().out.strip().split("\n")
        assert column in printed[0]
        assert len(printed) == lines
    main(["oracle", "eval", folder, "--texts", "4", "--probe-texts", "8", "--out", str(tmp_path / "eval")])
    groups = pd.read_csv(tmp_path / "eval/results.csv").groupby("group").task.agg(set)
    assert groups.to_dict() == {
        "held out": {"topic", "number", "question"},
        "trained on": {"tense", "sentiment", "gender"},
    }


def test_the_commands_need_no_trained_oracle(llama, tmp_path, capsys):
    model = ["--model", llama.identity.name, "--dtype", "float32"]
    main(["oracle", "ask", *model, "--text", "The sea.", "--question", "What?", "--candidates", "sea", "moon"])
    acts = llama.capture([as_user_turn(llama.codec, "The sea.")], at=-len(llama.codec.user_ending) - 1)
    expected = pt.Oracle.untrained(llama).probabilities(acts, "What?", ["sea", "moon"])
    assert capsys.readouterr().out.split()[-2:] == [f"{p:.3f}" for p in expected.iloc[0]]

    pd.DataFrame(ROWS).rename(columns={"text": "statement"}).to_csv(tmp_path / "kind.csv", index=False)
    data = ["--tasks", str(tmp_path / "kind.csv"), "--text-column", "statement", "--probe-texts", "20"]
    main(["oracle", "eval", *model, *data, "--texts", "8", "--out", str(tmp_path / "eval")])
    results = pd.read_csv(tmp_path / "eval/results.csv").set_index(["format", "method"])
    methods = ["oracle", "shuffled activations", "linear probe", "model reads the text"]
    assert list(results.index) == [(name, method) for name in ("candidates", "yes/no") for method in methods]
    assert results.accuracy["candidates", "linear probe"] == 1


def test_candidates_are_marked_against_each_texts_own_label(llama):
    rows = [{"text": f"{n} {'xyz'[n % 3]}", "label": ["sea", "moon", "tide"][n % 3], "split": "test"} for n in range(9)]
    task, oracle = Task.of("thing", rows), pt.Oracle.untrained(llama)
    answers = evaluate(oracle, [task], formats=["candidates"], baselines=False).answers
    real, shuffled = (answers[answers.method == name] for name in ("oracle", "shuffled activations"))
    acts = llama.capture([as_user_turn(llama.codec, text) for text in real.text], at=-len(llama.codec.user_ending) - 1)
    chosen = list(oracle.probabilities(acts, "What is the thing of the text?", task.labels).idxmax(axis=1))
    labels = {row["text"]: row["label"] for row in rows}
    assert (list(real.answer), list(shuffled.answer)) == (chosen, chosen[1:] + chosen[:1])
    assert list(answers.is_right) == list(answers.answer == answers.text.map(labels))
    assert len(set(chosen)) > 1


def test_one_command_trains_everything_that_later_calls_load(trained, asker, llama):
    acts = asker.capture(list(trained.corpus.documents("test"))[:2], trained.corpus.sites)
    for decoder in (trained.tae(asker), trained.paragraph_oracle(asker)):
        assert [len(row) for row in decoder.decode(acts, samples=2)] == [2] * 4
    assert len(trained.oracle(asker).ask(acts, "What is this about?")) == 4
    with pytest.raises(pt.ParascopeError, match="cannot be used with"):
        trained.paragraph_oracle(llama)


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
