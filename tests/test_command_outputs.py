"""No command changes an input, a model or a file that the toolkit did not write."""

import contextlib
import json
import shutil
from dataclasses import dataclass, fields
from pathlib import Path

import pandas as pd
import pytest

import parascope_tl as pt
from parascope_tl.cli import main, run
from parascope_tl.commands import Command, find_commands

WRITERS = [name for name, command in find_commands().items() if "out" in {field.name for field in fields(command)}]
# Each command gets those of these flags that it has, so that a new command is covered too.
FLAGS = {
    "model": "model",
    "models": "model",
    "autoencoder_model": "model",
    "embedder": "embedder",
    "encoder": "embedder",
    "prompts": "prompts.jsonl",
    "pairs": "pairs.jsonl",
    "tasks": "tasks",
    "scores": "scored.jsonl",
    "trained": "trained",
    "probe": "trained/probe.safetensors",
    "context_probe": "trained/context-probe.safetensors",
    "autoencoder": "trained/autoencoder",
}
POSITIONAL = {"corpus": "trained/corpus", "table": "scored.jsonl", "oracle": "trained/oracle", "prompt": "tasks"}
FOREIGN = [".thesis.partial", "report.html", "results.csv", "config.json", "manifest.json", "job.json", "mine.jsonl"]
FOREIGN += ["samples.jsonl", "probe.safetensors", "adapter_model.safetensors", "rubric.png", ".cache/mine"]
SCORED = {"method": "m", "reference": "a", "candidate": "b", "document": 0, "paragraph": 0, "tokens": 1, "cosine": 0}


def contents(folder="."):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


@pytest.fixture
def files(trained, asker, embedder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for source, name in [(trained.folder, "trained"), (asker.identity.name, "model"), (embedder.name, "embedder")]:
        shutil.copytree(source, name)
    Path("foreign/.cache").mkdir(parents=True)
    for name in FOREIGN:
        Path("foreign", name).write_text('{"prompt": "mine"}\n')
    Path("tasks").mkdir()
    Path("tasks/mood.csv").write_text("text,label\nGood.,happy\nBad.,sad\n")
    Path("prompts.jsonl").write_text('{"prompt": "The sea", "note": "mine"}\n')
    Path("pairs.jsonl").write_text('{"topic_a": "tea", "topic_b": "jazz"}\n')
    Path("scored.jsonl").write_text(json.dumps(SCORED))


@pytest.fixture
def no_loading(monkeypatch):
    def fail(*args, **options):
        pytest.fail("A model was loaded before the output was checked.")

    monkeypatch.setattr(pt.Scope, "load", fail)
    monkeypatch.setattr(pt.Embedder, "__init__", fail)


def arguments_and_inputs(name):
    positional, flags = [], {}
    for field in fields(find_commands()[name]):
        if "Positional" in str(field.type):
            positional.append(POSITIONAL[field.name])
        elif field.name in FLAGS and "Suppress" not in str(field.type):
            flags["--" + field.name.replace("_", "-")] = FLAGS[field.name]
    return [*name.split(), *positional, *(word for pair in flags.items() for word in pair)], [
        *positional,
        *flags.values(),
    ]


@pytest.mark.parametrize("name", WRITERS)
def test_an_input_a_model_or_a_foreign_file_as_output_is_refused_before_any_work(name, files, no_loading):
    arguments, inputs = arguments_and_inputs(name)
    Path("link.jsonl").symlink_to(inputs[0])
    in_model = ["model", "model/model.safetensors", "model/new.jsonl", "model/new/folder", "embedder"]
    foreign = ["foreign", *(f"foreign/{file}" for file in FOREIGN)]
    before = contents()
    for out in [*inputs, "link.jsonl", *in_model, *foreign]:
        with pytest.raises(
            SystemExit, match=r"also an input|model's folder|would be lost|is a file|is a folder|\.jsonl,"
        ):
            main([*arguments, "--out", out])
    assert contents() == before


@pytest.mark.parametrize(
    "command",
    [
        "corpus --model model --documents 2 --document-tokens 4",
        "layer-scrub --quick --model model --embedder embedder --samples 1 --max-tokens 2",
        "autoencoder trained/corpus --autoencoder-model model --encoder embedder --autoencoder-paragraphs 4",
        "report scored.jsonl",
    ],
)
def test_files_of_other_names_outlast_a_run_and_its_repeat_in_their_folder(command, files):
    Path("shared/.cache").mkdir(parents=True)
    for name in (".thesis.partial", "thesis.tex", ".cache/mine"):
        Path("shared", name).write_text("mine")
    before = contents("shared")
    for _ in range(2):
        main([*command.split(), "--out", "shared"])
    assert before.items() < contents("shared").items()


def test_a_table_is_replaced_only_while_it_is_as_we_wrote_it(files):
    for count in ("3", "2"):
        main(["prompts", "--documents", count, "--out", "made.jsonl"])
    assert len(pd.read_json("made.jsonl", lines=True)) == 2
    edited = Path("made.jsonl").read_text() + '{"prompt": "mine"}\n'
    Path("made.jsonl").write_text(edited)
    with pytest.raises(SystemExit, match="would be lost"):
        main(["prompts", "--documents", "2", "--out", "made.jsonl"])
    assert Path("made.jsonl").read_text() == edited


def test_decodings_with_no_receipt_are_ours_until_a_column_is_added(files):
    row = {"method": "m", "document": 0, "paragraph": 0, "tokens": 1, "cut": False, "sample": 0}
    row |= {"reference": "a", "candidate": "b", "encoder": "e", "cosine": 7}
    score = ["score", "scored.jsonl", "--embedder", "embedder", "--out", "old.jsonl"]
    Path("old.jsonl").write_text(json.dumps(row | {"my label": "good"}))
    with pytest.raises(SystemExit, match="would be lost"):
        main(score)
    Path("old.jsonl").write_text(json.dumps(row))
    main(score)
    assert json.loads(Path("old.jsonl").read_text())["cosine"] <= 1


def test_two_corpora_decoded_into_one_folder_keep_their_own_decodings(files, asker):
    """They have the same model, prompts and settings, but one was written under an edit."""
    prompts, settings = [f"{n} tide" for n in range(12)], {"max_tokens": 6, "test": 0.3, "validation": 0.2}
    settings["sites"] = pt.Corpus("trained/corpus").sites
    plain = pt.write_corpus(asker, prompts, "plain", **settings)
    with asker.hooks(pt.Add("blocks.0.hook_resid_post", at=-1, value=30 * asker.token_embeddings[9].detach())):
        steered = pt.write_corpus(asker, prompts, "steered", **settings)
    assert [document.text for document in plain.documents()] != [document.text for document in steered.documents()]
    flags = "--probe trained/probe.safetensors --context-probe trained/context-probe.safetensors"
    flags += " --autoencoder trained/autoencoder --test-documents 2 --max-tokens 3 --cheats 1"
    for corpus, out in [("plain", "both/a"), ("steered", "both/b"), ("steered", "alone/b")]:
        main(["decode", corpus, *flags.split(), "--out", f"{out}.jsonl"])
    assert Path("alone/b.jsonl").read_text() == Path("both/b.jsonl").read_text() != Path("both/a.jsonl").read_text()


def test_a_cache_that_leads_into_a_model_is_refused(files, no_loading):
    Path(".cache").symlink_to("model")
    with pytest.raises(SystemExit, match="model's folder"):
        main(["score", "scored.jsonl", "--out", "again.jsonl"])


def test_a_run_that_made_nothing_has_no_claim_on_later_files(files):
    scrub = ["layer-scrub", "--quick", "--model", "model", "--embedder", "absent", "--out", "out"]
    with contextlib.suppress(SystemExit), pytest.MonkeyPatch.context() as patch:
        patch.setattr(pt.Scope, "load", lambda *args, **options: Path("absent").read_text())
        main(scrub)
    Path("out/results.csv").write_text("mine")
    with pytest.raises(SystemExit, match="would be lost"):
        main(scrub)


def test_a_new_command_is_guarded_with_no_code_of_its_own(files):
    @dataclass(frozen=True, kw_only=True)
    class Copy(Command):
        source: Path
        out: Path

        def run(self):
            self.out.write_text("lost")

    with pytest.raises(SystemExit, match="also an input"):
        run(Copy, ["--source", "prompts.jsonl", "--out", "prompts.jsonl"])
