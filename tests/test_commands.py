import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import tiny
from filelock import FileLock

import parascope_tl as pt
from parascope_tl import commands
from parascope_tl.cli import main
from parascope_tl.data.writing_prompts import builtin_prompts
from parascope_tl.viz.explorer import holds_explorer
from parascope_tl.viz.views import without_escapes

ROOT = Path(__file__).parent.parent
OUTPUTS = {"config.json", "results.csv", "samples.jsonl", "report.html"}


@pytest.fixture
def flags(folder_of, embedder, tmp_path):
    return ["--quick", "--model", folder_of("llama"), "--embedder", embedder.name, "--out", str(tmp_path / "out")]


def test_the_scrub_script_takes_pairs_from_flags_and_a_file(flags, tmp_path, monkeypatch):
    (tmp_path / "pairs.csv").write_text("Topic A;Topic B;Paragraph A;Paragraph B\n=tea;jazz;Hot.;Cool.\n")
    extra = ["--pair", "sea", "trucks", "--pairs", str(tmp_path / "pairs.csv"), "--step", "1", "--samples", "12"]
    monkeypatch.setattr(sys, "argv", ["layer_scrub.py", *flags, *extra])
    runpy.run_path(str(ROOT / "experiments/layer_scrub.py"), run_name="__main__")
    assert {path.name for path in (tmp_path / "out").iterdir()} >= OUTPUTS | {"scrub.png"}
    results = pd.read_csv(tmp_path / "out/results.csv")
    assert len(results) == 2 * 2 * 5 * 2  # pairs, directions, depths, references
    assert set(results.topic) == {"sea", "trucks", "'=tea", "jazz"}
    options = json.loads((tmp_path / "out/config.json").read_text())["options"]
    assert (options["samples"], options["max_tokens"]) == (12, 16)  # a flag beats --quick, even at its default


def test_the_demo(flags, tmp_path, capsys):
    main(["demo", *flags])
    assert {path.name for path in (tmp_path / "out").iterdir()} >= OUTPUTS | {"scrub.png", "cosine.png"}
    assert list(pd.read_csv(tmp_path / "out/results.csv").method)[:3] == ["guided", "continuation", "logits only"]
    printed, first = capsys.readouterr().out, pd.read_json(tmp_path / "out/samples.jsonl", lines=True).iloc[0]
    assert holds_explorer(tmp_path / "out/report.html")
    assert printed.index("  guessed ") < printed.index("How close") < printed.index("Which language")
    assert printed.split("  guessed ")[1].split()[0] == without_escapes(first.candidate).split()[0]


def test_a_folder_with_other_results_or_a_live_run_is_refused(flags, tmp_path):
    with pytest.raises(SystemExit, match="Cannot load the model"):
        main(["layer-scrub", *flags, "--model", str(tmp_path / "absent")])
    main(["layer-scrub", *flags])
    before = (tmp_path / "out/results.csv").read_text()
    with pytest.raises(SystemExit, match="seed is 0 there and 1 here"):
        main(["layer-scrub", *flags, "--seed", "1"])
    with FileLock(tmp_path / "out/.lock"), pytest.raises(SystemExit, match="Another run"):
        main(["layer-scrub", *flags])
    main(["layer-scrub", *flags])
    assert (tmp_path / "out/results.csv").read_text() == before


PARSE_EVERY_COMMAND = """
import contextlib, sys
from parascope_tl.cli import find_commands, main
main(["--help"])
for name in find_commands():
    for flag in ("--help", "--no-such-flag"):
        with contextlib.suppress(SystemExit):
            main([*name.split(), flag])
print(sorted({"torch", "pandas", "numpy", "transformers", "matplotlib"} & set(sys.modules)))
"""


def test_help_and_a_wrong_flag_load_no_heavy_library():
    done = subprocess.run([sys.executable, "-c", PARSE_EVERY_COMMAND], capture_output=True, text=True, check=True)
    assert "--quick" in done.stdout
    assert "--no-such-flag" in done.stderr
    assert done.stdout.splitlines()[-1] == "[]"


def test_score_keeps_the_other_columns_and_summarises_each_method(embedder, tmp_path, capsys):
    (tmp_path / "in.csv").write_text(
        "My table\nID;Method;Reference;Candidate\n007;same;The sea;The sea\nNA;blank;Moon;\n"
    )
    main(["score", str(tmp_path / "in.csv"), "--out", str(tmp_path / "out.jsonl"), "--embedder", embedder.name])
    same, blank = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert (same["ID"], blank["ID"], blank["candidate"]) == ("007", "NA", "")
    assert blank["cosine"] < same["cosine"] == pytest.approx(1, abs=1e-5)
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["method", "same", "blank"]


def test_a_score_table_gives_the_same_after_a_spreadsheet_has_saved_it(embedder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    clean = pd.DataFrame(
        {"method": method, "document": document, "paragraph": paragraph, "tokens": 25}
        | {"reference": text, "candidate": text[: len(method) + document]}
        for method in ("continuation", "blind", "cheat-5")
        for document, story in enumerate(tiny.STORIES.values())
        for paragraph, text in enumerate(story)
    )

    def resaved(table, name):
        shouted = table.assign(method=table.method.str.upper()).rename(columns=str.title)
        shouted.to_csv(name, sep=";", decimal=",", index=False, encoding="utf-8-sig")
        return name

    clean.to_json("clean.jsonl", orient="records", lines=True)
    for table, out in [("clean.jsonl", "a.jsonl"), (resaved(clean, "decoded.csv"), "b.jsonl")]:
        main(["score", table, "--embedder", embedder.name, "--out", out])
    scored = pd.read_json("a.jsonl", lines=True, precise_float=True)
    main(["report", "a.jsonl", "--out", "a"])
    assert "specific" in set(pd.read_csv("a/results.csv").score)
    for table in ("b.jsonl", resaved(scored, "scored.csv")):
        main(["report", table, "--out", "b"])
        pd.testing.assert_frame_equal(pd.read_csv("b/results.csv"), pd.read_csv("a/results.csv"))


def test_the_stages_give_what_the_whole_experiment_gives(flags, folder_of, embedder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    encoder = ["--encoder", shutil.copytree(tiny.save_embedder(tmp_path / "e", seed=1), "encoder")]
    stories = [
        {"prompt": f"{n} {word}", "text": "\n\n".join(paragraph * 3 for paragraph in story) + f" {n}"}
        for n in range(9)
        for word, story in tiny.STORIES.items()
    ]
    pd.DataFrame(stories).to_csv("texts.csv", index=False)
    corpus = ["--texts", "texts.csv", "--documents", "27", "--test", "0.3", "--validation", "0.2"]
    autoencoder = [*encoder, "--autoencoder-model", folder_of("gpt2"), "--autoencoder-tokens", "12"]
    decoding = ["--test-documents", "3", "--max-tokens", "12", "--cheats", "5"]
    monkeypatch.setattr(sys, "argv", ["paragraph_decoding.py", *flags, *corpus, *autoencoder, *decoding])
    runpy.run_path(str(ROOT / "experiments/paragraph_decoding.py"), run_name="__main__")
    assert {path.name for path in Path("out").iterdir()} >= OUTPUTS | {"violins-filtered.png"}

    main(["corpus", "--model", folder_of("llama"), *corpus, "--out", "corpus"])
    main(["autoencoder", "corpus", *autoencoder, "--out", "ae"])
    main(["probe", "corpus", *encoder, "--out", "probe"])
    main(["probe", "corpus", *encoder, "--context-only", "--out", "control"])
    oracle = ["--oracle-tokens", "8", "--oracle-paragraphs", "8"]
    main(["paragraph-oracle", "corpus", *oracle, "--out", "oracle"])
    main(["paragraph-oracle", "corpus", *oracle, "--logits-only", "--out", "logits"])
    main(
        [
            "decode",
            "corpus",
            "--oracle",
            "oracle",
            "--logits-oracle",
            "logits",
            "--probe",
            "probe",
            "--context-probe",
            "control",
            "--autoencoder",
            "ae",
            *decoding,
            "--out",
            "d.jsonl",
        ]
    )
    main(["score", "d.jsonl", "--embedder", embedder.name, "--out", "s.jsonl"])
    main(["report", "s.jsonl", "--out", "staged"])
    whole = pd.read_csv("out/results.csv")
    pd.testing.assert_frame_equal(pd.read_csv("staged/results.csv"), whole)
    assert {
        "oracle",
        "oracle, reranked",
        "oracle, logits only",
        "guided",
        "logits only",
        "oracle, shuffled",
        "first token only",
        "TAE, shuffled",
        "context probe",
        "previous paragraph",
    } < set(whole.method)
    assert set(whole.rows) == {"filtered", "unfiltered"}


def test_the_table_without_training_is_of_test_prompts_and_keeps_their_kinds_apart(folder_of, embedder, tmp_path):
    sizes = ["--test-documents", "4", "--document-tokens", "30", "--max-tokens", "3", "--temperature", "2"]
    command = ["paragraph-decoding", "--model", folder_of("llama"), "--embedder", embedder.name, "--no-train", *sizes]
    command += ["--greedy", "--min-tokens", "2", "--out", str(tmp_path), "--methods", "guided"]
    main([*command, "logits only"])
    assert not (tmp_path / "paragraph-oracle").exists()
    documents = list(pt.Corpus(tmp_path / "corpus").documents())
    assert [document.prompt for document in documents] == list(builtin_prompts(4, split="test"))
    samples, results = pd.read_json(tmp_path / "samples.jsonl", lines=True), pd.read_csv(tmp_path / "results.csv")
    free = {"previous paragraph", "guided, shuffled", "unrelated paragraph"}
    assert set(samples.method) == {"guided", "logits only"} | free
    listed = samples.query("method == 'guided' and tokens >= 20 and document % 2 == 0").cosine
    found = results.query("rows == 'listed' and score == 'cosine' and method == 'guided'")
    assert found["mean"].item() == pytest.approx(listed.mean())
    with pytest.raises(SystemExit, match="no method 'TAE' here"):
        main([*command, "TAE"])


def test_the_encoder_may_not_be_the_scoring_embedder(flags, embedder):
    with pytest.raises(SystemExit, match="flatter"):
        main(["paragraph-decoding", *flags, "--encoder", embedder.name])


def test_a_users_own_files_are_not_overwritten(flags, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/results.csv").write_text("mine")
    with pytest.raises(SystemExit, match="would be lost"):
        main(["layer-scrub", *flags])
    assert (tmp_path / "out/results.csv").read_text() == "mine"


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


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("corpus --temperature -1 --out c", "--temperature must be 0 or more"),
        ("oracle eval o --seed -1 --out e", "--seed must be 0 or more"),
        ("probe c --out .", "is a folder"),
        ("paragraph-decoding --test-documents 1", "2 or more"),
        ("watch caf\udce9", "prompt must be valid UTF-8"),
        ("corpus --test nan --out c", "--test must be a finite number"),
        ("cheat-sweep --cheats 1 99999999999999999999", "--cheats must be a finite number"),
        ("score t.csv --embedder= --out s.jsonl", "--embedder must be filled in"),
        ("corpus --texts two\nlines.csv --out c", "two lines.csv"),
        ("demo --model cut", "Cannot load the model"),
    ],
)
def test_a_mistake_is_one_message(command, message, folder_of, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights = shutil.copytree(folder_of("llama"), tmp_path / "cut") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-99])
    with pytest.raises(SystemExit, match=message):
        main(command.split(" "))


def test_the_type_that_was_used_is_recorded_and_a_rerun_must_keep_it(flags, folder_of, tmp_path):
    scrub = ["layer-scrub", *flags, "--samples", "1", "--max-tokens", "2"]
    default = str(pt.Scope.load(folder_of("llama")).dtype).removeprefix("torch.")
    main(scrub)
    assert json.loads((tmp_path / "out/config.json").read_text())["options"]["dtype"] == default
    main([*scrub, "--dtype", default])
    with pytest.raises(SystemExit, match=f"dtype is '{default}' there and 'float16' here"):
        main([*scrub, "--dtype", "float16"])
    scrub += ["--out", str(tmp_path / "coarse")]
    main([*scrub, "--dtype", "float16"])
    with pytest.raises(SystemExit, match=f"dtype is 'float16' there and '{default}' here"):
        main(scrub)


def test_a_run_folder_is_kept_from_other_weights_and_other_commands(flags, folder_of, tmp_path):
    model = shutil.copytree(folder_of("llama"), tmp_path / "model")
    flags = [*flags, "--model", str(model), "--samples", "1", "--max-tokens", "2"]
    main(["layer-scrub", *flags])
    before = (tmp_path / "out/results.csv").read_text()
    shutil.copytree(folder_of("llama", seed=1), model, dirs_exist_ok=True)
    with pytest.raises(SystemExit, match="cannot be used with"):
        main(["layer-scrub", *flags])
    with pytest.raises(SystemExit, match="another command"):
        main(["temporal", *flags])
    assert (tmp_path / "out/results.csv").read_text() == before


def test_a_key_given_in_place_of_its_variable_is_never_written(flags, tmp_path):
    with pytest.raises(SystemExit, match="not the key"):
        main(["outline", *flags, "--key-variable", "sk-made-up"])
    assert not (tmp_path / "out").exists()


@pytest.fixture
def base_model(folder_of, tmp_path):
    folder = shutil.copytree(folder_of("llama"), tmp_path / "base")
    (folder / "chat_template.jinja").unlink()
    return str(folder)


def test_a_base_model_writes_and_reads_a_corpus_with_no_flag(base_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("texts.csv").write_text('prompt,text\nThe sea,"It rises.\n\nIt falls."\n')
    main(["corpus", "--model", base_model, "--texts", "texts.csv", "--out", "read"])
    assert "".join(next(pt.Corpus("read").documents()).pieces).endswith("The sea\n\nIt rises.\n\nIt falls.")
    for folder, flag in [("written", []), ("told", ["--no-chat"])]:
        main(["corpus", "--model", base_model, "--documents", "2", "--document-tokens", "4", "--out", folder, *flag])
    assert list(pt.Corpus("written").documents()) == list(pt.Corpus("told").documents())
    assert all(document.prompt.startswith("An introduction to") for document in pt.Corpus("written").documents())


def test_a_template_prints_the_date_that_is_given_and_a_corpus_has_only_one(base_model, tmp_path):
    Path(base_model, "chat_template.jinja").write_text("{{ strftime_now('%d.%m.%Y') }} {{ messages[0].content }}")
    corpus = [
        "corpus",
        "--model",
        base_model,
        "--documents",
        "2",
        "--document-tokens",
        "4",
        "--out",
        str(tmp_path / "c"),
    ]
    main([*corpus, "--date", "1999-12-31"])
    assert all("31.12.1999" in "".join(document.pieces) for document in pt.Corpus(tmp_path / "c").documents())
    with pytest.raises(SystemExit, match="other settings"):
        main(corpus)
    with pytest.raises(SystemExit, match="'Friday' is not"):
        main([*corpus, "--date", "Friday"])


NEW_EXPERIMENT = '''
from dataclasses import dataclass

import pandas as pd

from parascope_tl.commands import Experiment, Results
from parascope_tl.viz.report import Report


@dataclass(frozen=True, kw_only=True)
class Depth(Experiment):
    """Count the layers."""

    notes: str

    name = "depth"

    def run(self):
        scope = self.load_scope(self.model)
        table = pd.DataFrame({"layers": [scope.n_layers]})
        return Results(Report("Depth"), table, table, scope)
'''


def test_one_new_file_is_an_experiment_with_a_guarded_run_folder(flags, llama, tmp_path, monkeypatch, capsys):
    (tmp_path / "depth.py").write_text(NEW_EXPERIMENT)
    monkeypatch.setattr(commands, "__path__", [*commands.__path__, str(tmp_path)])
    main(["--help"])
    assert "depth               Count the layers." in capsys.readouterr().out
    (notes := tmp_path / "notes.txt").write_text("one")
    main(["depth", *flags, "--notes", str(notes)])
    assert list(pd.read_csv(tmp_path / "out/results.csv").layers) == [llama.n_layers]
    notes.write_text("two")
    with pytest.raises(SystemExit, match=r"notes\.txt has changed"):
        main(["depth", *flags, "--notes", str(notes)])


def test_the_autoencoder_command_trains_as_the_function_does_by_default(trained):
    job = json.loads((trained.folder / "autoencoder/job.json").read_text())
    assert (job["batch_size"], job["rate"]) == (8, 1e-3)
