import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_close

import parascope_tl as pt
from parascope_tl.analysis.comparison import held_out_rows
from parascope_tl.cli import main
from parascope_tl.data import corpus_writer
from parascope_tl.data.corpus import stored_digest
from parascope_tl.data.splits import SplitRule, split_of_key, text_key
from parascope_tl.data.writing_prompts import builtin_prompts
from parascope_tl.files import atomic
from parascope_tl.files.formats import Format

PROMPTS = [f"Topic {number}" for number in range(10)]
SMALL = {"max_tokens": 12, "shard_size": 4, "temperature": 1.0}


def test_a_corpus_holds_what_write_and_capture_give(scope, tmp_path):
    corpus = pt.write_corpus(scope, PROMPTS, tmp_path, **SMALL)
    documents = scope.write(PROMPTS, max_tokens=12, temperature=1.0)
    assert list(pt.Corpus(tmp_path).documents()) == documents
    assert corpus.sites == ["blocks.2.hook_attn_out", "blocks.2.hook_mlp_out"]
    stored = pt.Activations.concatenate(list(corpus.shards()))
    assert_close(stored.values, scope.capture([doc for doc in documents if doc.paragraphs], corpus.sites).values)


def test_splits_are_by_document_and_repeated_prompts_stay_together(llama, tmp_path):
    texts = [(f"Topic {number % 20}", f"One {number}.\n\nTwo.") for number in range(40)]
    corpus = pt.write_corpus(llama, texts, tmp_path, test=0.3, validation=0.3, shard_size=16)
    splits = [corpus.take(split) for split in ("train", "validation", "test")]
    assert sum(map(len, splits)) == 80
    assert sum(len({doc.prompt for doc in acts.documents.values()}) for acts in splits) == 20
    assert len(corpus.take("train", documents=9)) == 18


@pytest.mark.parametrize("failing_write", range(11))
def test_a_failure_at_any_write_resumes_to_the_same_corpus(llama, tmp_path, monkeypatch, failing_write):
    writes, fsync = iter(range(99)), os.fsync

    def full_disk(descriptor):
        if next(writes) == failing_write:
            raise OSError("No space left on device")
        fsync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(atomic.os, "fsync", full_disk)
        pt.write_corpus(llama, PROMPTS, tmp_path / "a", **SMALL)
    with pytest.raises(pt.ParascopeError, match=r"unfinished|no corpus file"):
        pt.Corpus(tmp_path / "a")
    finished = {path: path.stat().st_mtime_ns for path in (tmp_path / "a").glob("*.safetensors")}
    resumed, whole = (pt.write_corpus(llama, PROMPTS, tmp_path / name, **SMALL) for name in "ab")
    assert list(resumed.documents()) == list(whole.documents())
    assert all(path.stat().st_mtime_ns == written for path, written in finished.items())


def test_a_killed_command_resumes_with_every_document_once(folder_of, tmp_path):
    flags = ["--model", folder_of("llama"), "--documents", "120", "--shard-size", "3", "--document-tokens", "16"]
    arguments = ["corpus", *flags, "--out", str(tmp_path)]
    child = subprocess.Popen([sys.executable, "-c", "from parascope_tl.cli import main; main()", *arguments])
    while child.poll() is None and not (tmp_path / "shard-00002.jsonl").exists():
        time.sleep(0.005)
    child.kill()
    assert child.wait() == -signal.SIGKILL
    main(arguments)
    corpus = pt.Corpus(tmp_path)
    assert [document.prompt for document in corpus.documents()] == list(builtin_prompts(120))
    assert sum(map(len, corpus.shards())) == sum(len(document.paragraphs) for document in corpus.documents())
    assert not list(tmp_path.glob(".*.partial"))


def test_other_models_sites_settings_and_truncated_files_are_refused_by_name(llama, folder_of, tmp_path):
    corpus = pt.write_corpus(llama, PROMPTS, tmp_path, **SMALL)
    with pytest.raises(pt.ParascopeError, match=f"{folder_of('llama')}.*{folder_of('gpt2')}"):
        pt.write_corpus(pt.Scope.load(folder_of("gpt2")), PROMPTS, tmp_path, **SMALL)
    with pytest.raises(pt.ParascopeError, match="sources is"):
        pt.write_corpus(llama, PROMPTS[::-1], tmp_path, **SMALL)
    with pytest.raises(pt.ParascopeError, match=r"needs blocks\.0\.hook_mlp_out.*holds blocks\.2"):
        corpus.shard(0, sites=["blocks.0.hook_mlp_out"])
    for name in ("shard-00001.jsonl", "shard-00002.safetensors"):
        whole = (tmp_path / name).read_bytes()
        (tmp_path / name).write_bytes(whole[:-20])
        with pytest.raises(pt.ParascopeError, match=f"{name} is missing or truncated"):
            pt.Corpus(tmp_path)
        pt.write_corpus(llama, PROMPTS, tmp_path, **SMALL)
        assert (tmp_path / name).read_bytes() == whole


def test_a_bad_source_is_named_before_any_work(llama, tmp_path):
    with pytest.raises(pt.ParascopeError, match=r"Document 3.*context holds 512"):
        pt.write_corpus(llama, [("A", "Fine."), ("B", "Fine."), ("C", "x9" * 600)], tmp_path, shard_size=1)
    for sources, message in [
        ([("A", 1)], "neither a prompt"),
        (["A", ("B", "C")], "each kind"),
    ]:
        with pytest.raises(pt.ParascopeError, match=message):
            pt.write_corpus(llama, sources, tmp_path, max_tokens=2)
    assert not list(tmp_path.iterdir())


def test_a_text_without_a_prompt_has_no_row_for_the_bare_start_token(llama, tmp_path):
    corpus = pt.write_corpus(llama, [("", f"One {n}.\n\nTwo.") for n in range(4)], tmp_path, test=0.9, validation=0)
    acts = held_out_rows(llama, corpus, [pt.Continuation(llama)], None)
    assert {row.paragraph for row in acts.rows} == {1}
    assert_close(acts.values, llama.capture(list(acts.documents.values()))[1::2].values)


def test_a_probe_is_not_tested_on_prompts_that_it_may_have_trained_on(llama, corpus, embedder, tmp_path):
    wider = pt.write_corpus(llama, [("A", "Fine.")], tmp_path, test=0.6)
    with pytest.raises(pt.ParascopeError, match=r"test=0\.2.*test=0\.6"):
        pt.fit_probe(corpus, embedder, penalties=[1.0]).require_testable_on(wider)


def swap(first, second, spare):
    first.rename(spare), second.rename(first), spare.rename(second)


def damage(kind, folder, other):
    for suffix in (".jsonl", ".safetensors"):
        path = folder / f"shard-00001{suffix}"
        if kind == "swapped":
            swap(path, folder / f"shard-00000{suffix}", folder / "spare")
        elif kind == "from another corpus":
            shutil.copy(other / path.name, path)
    if kind == "zeroed":
        path.write_bytes(path.read_bytes()[:-16] + bytes(16))
    elif kind == "reworded":
        path.with_suffix(".jsonl").write_text(path.with_suffix(".jsonl").read_text().replace("One", "Two", 1))


@pytest.mark.parametrize("is_finished", [True, False])
@pytest.mark.parametrize("kind", ["swapped", "from another corpus", "zeroed", "reworded"])
def test_a_changed_shard_is_noticed_and_only_it_is_remade(llama, tmp_path, monkeypatch, kind, is_finished):
    texts, folder = [(f"A{n}", f"One {n}.\n\nTwo.") for n in range(1, 7)], tmp_path / "corpus"
    whole = pt.write_corpus(llama, texts, tmp_path / "whole", shard_size=2)
    other = pt.write_corpus(llama, texts[::-1], tmp_path / "other", shard_size=2)
    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        if not is_finished:
            patch.setattr(corpus_writer._Writer, "_finish", Mock(side_effect=KeyboardInterrupt))
        pt.write_corpus(llama, texts, folder, shard_size=2)
    damage(kind, folder, other.folder)
    if is_finished:
        assert len(pt.Corpus(folder).shard(2)) == 4
        with pytest.raises(pt.ParascopeError, match=r"Shard 1 .* is damaged"):
            pt.Corpus(folder).shard(1)
    written = (last := folder / "shard-00002.safetensors").stat().st_mtime_ns
    assert pt.write_corpus(llama, texts, folder, shard_size=2).digest == whole.digest != other.digest
    assert last.stat().st_mtime_ns == written
    assert_same_files(folder, whole.folder)


def assert_same_files(*folders):
    first, second = ({path.name: path.read_bytes() for path in folder.iterdir()} for folder in folders)
    assert first == second


def test_a_corpus_is_not_resumed_under_another_chat_template(folder_of, tmp_path):
    scope = pt.Scope.load(folder_of("llama"), device="cpu", dtype="float32")
    pt.write_corpus(scope, PROMPTS[:1], tmp_path, **SMALL)
    scope.tokenizer.chat_template = "Tuesday " + scope.tokenizer.chat_template
    with pytest.raises(pt.ParascopeError, match="tokens is"):
        pt.write_corpus(scope, PROMPTS[:1], tmp_path, **SMALL)


def texts_in(corpus, split):
    return {" ".join(document.text.lower().split()) for document in corpus.documents(split)}


def test_a_text_has_one_split_whatever_its_prompt_or_template(llama, tmp_path):
    texts = [f"One {n}.\n\nTwo." for n in range(30)]
    chat = [(f"A {text[:6]}", text) for text in texts]
    twice = [*chat, *((f"B {text[:6]}", text.upper()) for text in texts)]
    plain = [(f"{prompt}\n\n", text) for prompt, text in chat]
    corpora = [
        pt.write_corpus(llama, sources, tmp_path / str(number), chat=sources is not plain, test=0.3)
        for number, sources in enumerate([chat, twice, plain])
    ]
    tested, trained = (set().union(*(texts_in(corpus, split) for corpus in corpora)) for split in ("test", "train"))
    assert len(tested) > 4 < len(trained)
    assert not tested & trained


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 12)), max_size=20), st.sampled_from(["prompt", "text"]))
def test_no_text_and_no_prompt_is_in_two_splits(pairs, by):
    documents = [pt.Document(f"P{prompt}", f"T{text}", [], [], 0, [None]) for prompt, text in pairs]
    rule = SplitRule.fit(documents, {"split_by": by, "test": 0.3, "validation": 0.3})
    used = [(document, split) for document in documents if (split := rule.split_of(document))]
    for part in ("prompt", "text"):
        placed = {(getattr(document, part), split) for document, split in used}
        assert len(placed) == len(dict(placed))
    assert {document.text for document, _ in used} == {document.text for document in documents}
    if by == "text":
        assert len(used) == len(documents)
    else:
        assert all(split == split_of_key(document.prompt, 0.3, 0.3) for document, split in used)


def test_a_probe_is_not_tested_on_texts_that_another_corpus_trained_it_on(llama, corpus, embedder, tmp_path):
    probe, seen = pt.fit_probe(corpus, embedder, penalties=[1.0]), max(texts_in(corpus, "train"), key=text_key)
    tested = [document.text for document in corpus.documents("test")]
    probe.require_testable_on(pt.write_corpus(llama, [("A", text) for text in tested], tmp_path / "fair", test=0.2))
    linked = pt.write_corpus(llama, [("A", seen), ("A", min(tested, key=text_key))], tmp_path / "linked", test=0.2)
    with pytest.raises(pt.ParascopeError, match="trained on 1 of the test texts"):
        probe.require_testable_on(linked)


@pytest.mark.parametrize("finished", [[], ["shards"]])
@pytest.mark.parametrize("kind", ["swapped", "from another corpus"])
def test_a_corpus_without_hashes_resumes_and_remakes_misplaced_shards(llama, tmp_path, kind, finished):
    texts, folder = [(f"A{n}", f"One {n}.\n\nTwo.") for n in range(1, 7)], tmp_path / "corpus"
    other = pt.write_corpus(llama, texts[::-1], tmp_path / "other", shard_size=2)
    manifest = pt.write_corpus(llama, texts, folder, shard_size=2).manifest
    del manifest["settings"]["tokens"], manifest["settings"]["split_by"]
    version_1 = {key: manifest[key] for key in ["model", "settings", *finished]}
    Format("corpus", 1).save_manifest(folder / "manifest.json", version_1)
    damage(kind, folder, other.folder)
    written = (last := folder / "shard-00002.safetensors").stat().st_mtime_ns
    resumed = pt.write_corpus(llama, texts, folder, shard_size=2)
    assert [(document.prompt, document.text) for document in resumed.documents()] == texts
    assert last.stat().st_mtime_ns == written
    assert resumed.digest != stored_digest(version_1)
