import re
from collections import defaultdict

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

import parascope_tl as pt
from parascope_tl.data.prompts import stream_passages
from parascope_tl.oracle import written
from parascope_tl.oracle.answers import with_opening
from parascope_tl.oracle.eval_sets import EvalSet
from parascope_tl.oracle.questions import Drill, as_user_turn, training_questions
from parascope_tl.oracle.sources import load_instructions, load_passages, load_tasks
from parascope_tl.oracle.tasks import Task, read_task, text_key, wording
from parascope_tl.oracle.written import written_questions
from parascope_tl.text.sampling import Generation

CLEAN = "text,label,split\nGood,positive,train\nNA,negative,train\n007,positive,test\nÉté 日本,negative,test\n"
SAVED = "\ufeffMy reviews\r\n\r\n Text ;LABEL;Split\r\nGood; Positive ;TRAIN\r\n;;\r\nNA;NEGATIVE;train\r\n"


def test_a_task_as_people_save_it_equals_the_clean_one(tmp_path):
    (tmp_path / "sentiment.csv").write_text(CLEAN, encoding="utf-8")
    (tmp_path / "Sentiment.tsv").write_bytes((SAVED + "007;positive;Test\r\nÉté 日本;Negative;test\r\n").encode())
    assert read_task(tmp_path / "Sentiment.tsv") == read_task(tmp_path / "sentiment.csv")
    (tmp_path / "bad.csv").write_text(CLEAN + "Fine,positive,dev\n", encoding="utf-8")
    with pytest.raises(pt.ParascopeError, match="line 6: 'split' is 'dev'"):
        read_task(tmp_path / "bad.csv")


def test_no_text_is_on_both_sides_of_any_split(asker, tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN + "été   日本,positive,train\n", encoding="utf-8")
    (tmp_path / "topic.csv").write_text("text,label,split\nGOOD,x,test\nOther,y,test\nKept out,y,train\n")
    tasks = load_tasks(tmp_path)
    instruction = {"system": "Be brief.", "prompt": "007", "question": "How?", "answer": "Brief."}
    questions = training_questions(asker.codec, tasks, ["other"], [instruction])
    assert {question.key for question in questions} == {text_key("NA")}
    assert not load_tasks(tmp_path / "topic.csv")[0].held_out


def test_the_generated_tasks_are_labelled_rightly_and_share_no_text():
    tasks = {task.name: task for task in load_tasks()}
    texts = [item.text for task in tasks.values() for item in task.train + task.test]
    assert len(set(texts)) == len(texts) > 5000
    assert all(item.text.endswith("?") == (item.label == "question") for item in tasks["question"].train)
    assert all(item.label == "past" for item in tasks["tense"].train if item.text.startswith("Did "))


@given(st.integers(1, 3), st.integers(1, 9), st.integers(0, 99))
def test_classification_questions_follow_the_recipe(asker, resamples, window, seed):
    task = Task.of("colour", [{"text": f"{n} {{x}}", "label": "ab"[n % 2], "split": "train"} for n in range(4)])
    questions = training_questions(asker.codec, [task], drill=Drill(resamples, window, naming=False), seed=seed)
    assert len(questions) == 4 * 3 * resamples
    labels = {text_key(item.text): item.label for item in task.train}
    for question in questions:
        assert 1 <= len(question.target) - question.positions[-1] <= 5
        assert len(question.positions) <= window
        assert asker.codec.decode(question.answer) == (
            "Yes" if question.text.endswith(f" {labels[question.key]}?") else "No"
        )
    assert all(len(question.positions) == 1 for question in questions[::3] + questions[1::3])


@given(st.text("abc <|im_end|>", min_size=3, max_size=40), st.integers(0, 99))
def test_context_answers_are_the_neighbouring_tokens(asker, passage, seed):
    for question in training_questions(asker.codec, passages=[passage + " xyz"], drill=Drill(window=5), seed=seed):
        count, is_before = len(question.answer), "before" in question.text or "first" in question.text
        start = question.positions[0] - count if is_before else question.positions[-1] + 1
        assert question.answer == question.target[start : start + count]
        assert f" {count} " in question.text


def test_varied_wordings_keep_their_answers(asker):
    sentiment = load_tasks()[1]
    questions = training_questions(asker.codec, [sentiment], texts=300, drill=Drill(naming=False), varied=True)
    labels = {text_key(item.text): item.label for item in sentiment.train}
    for question in questions:
        words = [labels[question.key], *wording()["varied"]["synonyms"][labels[question.key]]]
        is_its_label = any(re.search(rf"\b{word}\b", question.text) for word in words)
        assert asker.codec.decode(question.answer) == ("Yes" if is_its_label else "No")
    assert len({question.text for question in questions}) > 100


def test_a_written_sentence_is_labelled_by_the_untrained_oracle(smol, monkeypatch, tmp_path):
    texts = [
        "I am so sad and lonely since my dear old dog died.",
        "The rocket's engine burns hydrogen at high pressure.",
    ]
    calls, parts = [], wording()["written"]["aspects"]
    monkeypatch.setattr(smol, "generate", lambda *_, **__: calls.append(1) or [Generation([], t, "eos") for t in texts])
    monkeypatch.setattr(written, "_ASPECTS_A_PAIR", len(parts))
    questions = written_questions(smol, 2, cache=tmp_path)
    assert written_questions(smol, 2, cache=tmp_path) == questions and len(calls) == 1

    answers = defaultdict(dict)
    for question in questions:
        if question.task == "written context":
            start = question.positions[0] + (1 if question.text in wording()["varied"]["after"] else -2)
            assert question.answer == question.target[start : start + 3]
        else:
            answers[question.text][question.target] = smol.codec.decode(question.answer)
    assert len(answers) > 3 and all(sorted(pair.values()) == ["No", "Yes"] for pair in answers.values())

    ((_, labels),) = written._labelled_pairs(smol, 2, (), 0)
    oracle = pt.Oracle.untrained(smol)
    acts = smol.capture([list(as_user_turn(smol.codec, text)) for text in texts], oracle.sites, at=-3)
    for aspect, word, side in labels[:3]:
        queries = oracle._queries(acts, [parts[aspect]["question"]], None)
        prompts = [with_opening(smol.codec, p, parts[aspect]["opening"]) for p in oracle.injection.prompts(queries)]
        scores = smol.log_probs(prompts, [f" {word}"] * 2, hooks=oracle.injection.hooks(queries))
        assert scores[side] - scores[1 - side] > 2.99
    avoided = labels[0][1]
    assert any(f" {avoided}" in question for question in answers)
    others = written_questions(smol, 2, avoid=[f"very {avoided.upper()[:5]}"])
    assert not any(re.search(rf"\b{avoided}\b", question.text) for question in others)


def test_instruction_questions_never_read_the_instruction_itself(asker):
    rows = load_instructions("builtin", 20)
    for row, question in zip(rows, training_questions(asker.codec, instructions=rows), strict=True):
        assert row["system"] in asker.codec.decode(question.target[: question.positions[0]])
        assert row["answer"].rstrip(".").lower() in row["system"]


def test_a_test_set_is_balanced_and_reads_the_last_word(asker):
    rows = [{"text": f"Text {n}!", "label": "abc"[n % 3], "split": "test"} for n in range(13)]
    tested = EvalSet.of(asker.codec, Task.of("kind", rows), seen={text_key("text 12!")})
    assert (sum(entry.is_yes for entry in tested.entries), len(tested.entries), tested.left_out) == (6, 12, 1)
    assert {asker.codec.decode([question.target[question.positions[0]]]) for _, question in tested.questions()} == {"!"}


def test_a_question_alone_does_not_give_away_a_common_label(asker):
    rows = [
        {"text": f"Text {n}", "label": "no" if n < 90 else "yes" if n < 98 else "maybe", "split": "test"}
        for n in range(100)
    ]
    tested = EvalSet.of(asker.codec, Task.of("kind", rows))
    answers = [entry.is_yes for entry in tested.entries if entry.asked == "no"]
    assert len(tested.entries) == 18
    assert 0.3 < sum(answers) / len(answers) < 0.7


def test_the_authors_datasets_load_by_name(monkeypatch):
    def rows(name, split, streaming, **options):
        return [
            {"premise": f"{split} {n}", "hypothesis": "So.", "label": n % 4 - 1, "text": f"A {split} passage {n}."}
            for n in range(8)
        ]

    monkeypatch.setattr(datasets, "load_dataset", rows)
    (task,) = load_tasks("stanfordnlp/snli")
    assert [(item.text, item.label) for item in task.test[:2]] == [("test 1", "yes"), ("test 3", "no")]
    assert task.question(task.templates(task.test[0])[0], task.test[0], "") == ('Does it follow that "So."?', True)
    assert load_passages("HuggingFaceFW/fineweb", 2) == ["A train passage 0.", "A train passage 1."]
    with pytest.raises(pt.ParascopeError, match="are numbers"):
        load_tasks("someone/news")
    with pytest.raises(pt.ParascopeError, match="no `sentence` column"):
        load_tasks("stanfordnlp/sst2")


def test_an_accent_makes_one_label_however_it_was_typed():
    labels = ["caf\u00e9", "Cafe\u0301", "tea"]
    assert Task.of("drink", [{"text": label, "label": label} for label in labels]).labels == ["caf\u00e9", "tea"]


def asked(task):
    return {item.text: task.question(task.templates(item)[0], item, item.label) for item in task.train + task.test}


@pytest.mark.parametrize(("yes", "no"), [("1", "0"), ("1.0", "0.0"), ("Yes.", "no")])
def test_the_labels_one_and_zero_make_a_yes_no_task(tmp_path, caplog, yes, no):
    (tmp_path / "irony.csv").write_text(f"text,label\nA,{yes}\nB,{no}\n")
    question = "Is this a case of irony?"
    assert asked(*load_tasks(tmp_path)) == {"A": (question, True), "B": (question, False)}
    assert question in caplog.text
    assert asked(*load_tasks(tmp_path, questions={"Irony": "Ironic?"})) == {
        "A": ("Ironic?", True),
        "B": ("Ironic?", False),
    }
    with pytest.raises(pt.ParascopeError, match="no task 'iron' to give a question"):
        load_tasks(tmp_path, questions={"iron": "Ironic?"})


@pytest.mark.parametrize(("name", "labels"), [("sentiment", "10"), ("truth", ["yes", "no"]), ("news", "23")])
def test_labels_that_make_no_question_need_one(tmp_path, name, labels):
    (tmp_path / f"{name}.csv").write_text(f"text,label\nA,{labels[0]}\nB,{labels[1]}\n")
    with pytest.raises(pt.ParascopeError, match=f"--questions {name}"):
        load_tasks(tmp_path)
    assert asked(*load_tasks(tmp_path, questions={name: "Rated {label}?"}))["B"] == (f"Rated {labels[1]}?", True)


def test_a_stray_label_among_ones_and_zeros_is_named(tmp_path):
    (tmp_path / "irony.csv").write_text("text,label\nA,1\nB,0\nC,NaN\n")
    with pytest.raises(pt.ParascopeError, match="'0', '1', 'nan'"):
        load_tasks(tmp_path)


def test_columns_can_be_named_and_those_found_are_listed(tmp_path):
    (tmp_path / "a.csv").write_text("Statement,text,target\nA,unused,x\nB,unused,y\n")
    (tmp_path / "b.jsonl").write_text('{"sentence": "C", "label": "x"}\n{"sentence": "D", "label": "y"}\n')
    with pytest.raises(pt.ParascopeError, match=r"\['Statement', 'text', 'target'\].*--label-column"):
        load_tasks(tmp_path)
    with pytest.raises(pt.ParascopeError, match=r"no header with the columns statment"):
        load_tasks(tmp_path, text_column="statment", label_column="target")
    tasks = load_tasks(tmp_path, text_column=["statement", "sentence"], label_column=["target", "label"])
    labels = {item.text: item.label for task in tasks for item in task.train + task.test}
    assert labels == {"A": "x", "B": "y", "C": "x", "D": "y"}


def test_a_full_stop_makes_no_further_label():
    labels = ["positive", "Positive.", "U.S.", "c++", "c"]
    task = Task.of("kind", [{"text": label, "label": label} for label in labels])
    assert task.labels == ["c", "c++", "positive", "u.s."]


def test_a_dataset_that_needs_a_script_is_refused_in_one_line(tmp_path):
    (tmp_path / f"{tmp_path.name}.py").write_text("")
    with pytest.raises(pt.ParascopeError, match=r"export it to a file.*scripts are no longer supported"):
        next(stream_passages(str(tmp_path)))
