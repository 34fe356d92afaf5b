import os
import signal
import subprocess
import sys
import time

import pytest
from reference import assert_close

import parascope_tl as pt
from parascope_tl.analysis.paragraphs import held_out_rows
from parascope_tl.cli import main
from parascope_tl.data.writing_prompts import builtin_prompts
from parascope_tl.files import atomic

PROMPTS = [f"Topic {number}" for number in range(10)]
SMALL = {"max_tokens": 12, "shard_size": 4, "temperature": 1.0}


def test_a_corpus_holds_what_write_and_capture_give(scope, tmp_path):
    corpus = pt.write_corpus(scope, PROMPTS, tmp_path, **SMALL)
    documents = scope.write(PROMPTS, max_tokens=12, temperature=1.0)
    assert list(pt.Corpus(tmp_path).documents()) == documents
    assert corpus.sites == ["blocks.2.hook_attn_out", "blocks.2.hook_mlp_out"]
    stored = pt.Activations.concatenate(list(corpus.shards()))
    assert_close(stored.values, scope.capture([own for own in documents if own.paragraphs], corpus.sites).values)


def test_splits_are_by_document_and_repeated_prompts_stay_together(llama, tmp_path):
    texts = [(f"Topic {number % 20}", f"One {number}.\n\nTwo.") for number in range(40)]
    corpus = pt.write_corpus(llama, texts, tmp_path, test=0.3, validation=0.3, shard_size=16)
    splits = [corpus.take(split) for split in ("train", "validation", "test")]
    assert sum(map(len, splits)) == 80
    assert sum(len({own.prompt for own in acts.documents.values()}) for acts in splits) == 20
    assert len(corpus.take("train", documents=9)) == 18


@pytest.mark.parametrize("failing_write", range(8))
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
