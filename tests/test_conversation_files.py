"""Conversations and reasoning in prompt files, in a corpus and at the command line."""

import json
import shutil

import pandas as pd
import pytest
import tiny
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_close
from test_conversations import CHAT, THINKING, with_template

import parascope_tl as pt
from parascope_tl.cli import main
from parascope_tl.data import read_prompts, read_texts
from parascope_tl.data.splits import SplitRule
from parascope_tl.decoders.controls import PreviousParagraph
from parascope_tl.probes.encoders import context_features

REPLY = "Hmm.\n\nWell.\n</think>\n\nThe sea.\n\nMore."


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + turns


def table(path, *rows):
    if path.suffix == ".csv":
        pd.DataFrame(rows).map(lambda c: json.dumps(c) if isinstance(c, list) else c).to_csv(path, index=False)
    elif path.suffix == ".parquet":
        pd.DataFrame(rows).to_parquet(path)
    else:
        path.write_text(json.dumps(rows) if path.suffix == ".json" else "\n".join(map(json.dumps, rows)))
    return str(path)


@pytest.fixture(scope="module")
def thinker(folder_of, tmp_path_factory):
    folder = shutil.copytree(folder_of("llama"), tmp_path_factory.mktemp("thinker") / "model")
    (folder / "chat_template.jinja").write_text(THINKING)
    return str(folder)


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".parquet"])
def test_a_prompt_file_holds_conversations(tmp_path, suffix):
    path = table(tmp_path / f"a{suffix}", {"Messages": CHAT}, {"Messages": chat("Hi", "Sure")})
    assert list(read_prompts(path)) == [CHAT, chat("Hi", "Sure")]
    rows = [{"prompt": "Hi", "system": "Be brief.", "prefill": "<think>\n"}, {"prompt": "[1] {x}"}]
    path = table(tmp_path / f"b{suffix}", *rows)
    assert list(read_prompts(path)) == [chat("Hi", "<think>\n", system="Be brief."), "[1] {x}"]


def test_texts_come_with_their_conversations(tmp_path):
    parts = [{"role": "User", "content": [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}], "name": "x"}]
    rows = [
        {"messages": chat("Hi", "One.", "More", "Two.")},
        {"messages": parts, "text": "One."},
        {"prompt": "Hi", "system": "Be brief.", "text": "One."},
        {"text": "One."},
    ]
    assert list(read_texts(table(tmp_path / "a.jsonl", *rows))) == [
        (chat("Hi", "One.", "More"), "Two."),
        (chat("Hi"), "One."),
        (chat("Hi", system="Be brief."), "One."),
        ("", "One."),
    ]


@pytest.mark.parametrize(
    ("reader", "row", "message"),
    [
        (read_prompts, {"messages": "Hello"}, "line 2.*list of messages"),
        (read_prompts, {"messages": [{"from": "human", "value": "Hi"}]}, "line 2.*list of messages"),
        (read_prompts, {"prompt": "[{'role': 'user', 'content': 'Hi'}]"}, "line 2.*in JSON"),
        (read_prompts, {"messages": [], "id": 1}, "line 2.*blank"),
        (read_prompts, {"messages": [{"role": "user", "content": [{"image_url": "a.png"}]}]}, "line 2.*text alone"),
        (read_prompts, {"messages": [{"role": "assistant", "content": "", "tool_calls": [1]}]}, "Tool calls"),
        (read_prompts, {"messages": CHAT, "system": "Be long."}, "row 2.*system message already"),
        (read_prompts, {"messages": CHAT[:3], "prefill": "So"}, "row 2.*reply already"),
        (read_texts, {"messages": CHAT}, "row 2.*not the assistant's"),
        (read_texts, {"text": "One.", "system": "Be brief."}, "row 2.*Give a prompt"),
    ],
)
def test_a_broken_conversation_is_refused_with_its_place(tmp_path, reader, row, message):
    with pytest.raises(pt.ParascopeError, match=message):
        list(reader(table(tmp_path / "a.jsonl", {"prompt": "Hi", "text": "One."}, row)))


def test_a_corpus_of_conversations_is_what_the_scope_writes_and_resumes_only_as_it_was(llama, tmp_path):
    scope, sources = with_template(llama, THINKING), [CHAT, "Hi", CHAT[:3]]
    options = {"max_tokens": 6, "shard_size": 2, "thinking": True}
    corpus = pt.write_corpus(scope, sources, tmp_path, **options)
    documents = scope.write(sources, max_tokens=6, temperature=0.3, thinking=True)
    assert list(corpus.documents()) == documents
    assert_close(corpus.shard(0).values, scope.capture(documents[:2], corpus.sites).values)
    assert pt.write_corpus(scope, sources, tmp_path, **options).digest == corpus.digest
    for other, change in [
        ([CHAT[1:], *sources[1:]], {}),
        (sources, {"thinking": False}),
        (sources, {"part": "answer"}),
    ]:
        with pytest.raises(pt.ParascopeError, match=r"there and .* here"):
            pt.write_corpus(scope, other, tmp_path, **options | change)
    with pytest.raises(pt.ParascopeError, match="not one prompt"):
        pt.write_corpus(scope, CHAT, tmp_path / "new")
    with pytest.raises(pt.ParascopeError, match=r"Document 1.*need a chat template"):
        pt.write_corpus(with_template(llama, None), sources, tmp_path / "new")


WORDS = st.sampled_from("abcdefgh")


@pytest.mark.parametrize("by", ["prompt", "text"])
@given(st.lists(st.tuples(WORDS, st.lists(WORDS, min_size=2, max_size=4)), min_size=8, max_size=20))
def test_no_held_out_text_is_in_a_training_conversation(llama, by, drawn):
    documents = [
        llama.read(chat(*texts[: len(texts) // 2 * 2 - 1], system=system), texts[-1]) for system, texts in drawn
    ]
    rule = SplitRule.fit(documents, {"split_by": by, "test": 0.3, "validation": 0.2})
    splits = {name: [d for d in documents if rule.split_of(d) == name] for name in ("train", "validation", "test")}
    trained_on = {turn.text for d in splits["train"] for turn in d.turns if turn.role == "assistant"}
    assert trained_on.isdisjoint(d.text for d in splits["test"] + splits["validation"])
    asked = [{tuple(t.text for t in d.turns if t.role == "user") for d in split} for split in splits.values()]
    assert sum(map(len, asked)) == len(set().union(*asked))


@pytest.mark.parametrize("by", ["prompt", "text"])
@pytest.mark.parametrize("texts", [("Example", "Answer", "{}"), ("{}", "Answer {}", "Go on.")])
def test_shared_examples_or_a_shared_follow_up_leave_every_split_filled(llama, by, texts):
    documents = [llama.read(chat(*(text.format(n) for text in texts)), f"Reply {n}") for n in range(20)]
    rule = SplitRule.fit(documents, {"split_by": by, "test": 0.3, "validation": 0.2})
    assert set(map(rule.split_of, documents)) == {"train", "validation", "test"}


def test_the_context_controls_see_the_whole_conversation(llama, embedder):
    prefilled = [*CHAT, {"role": "assistant", "content": "<think>Well.\n\nSo"}]
    acts = llama.capture([llama.read(CHAT, "One."), llama.read(prefilled, " one.\n\nTwo.")])
    assert PreviousParagraph().decode(acts) == [["user"], ["So"], ["one."]]
    vectors = embedder.embed([*(message["content"] for message in CHAT), "Well.", "So", "one."]).vectors
    prompt, last, mean = context_features(acts, embedder)[2].chunk(3)
    assert_close([prompt, last, mean], [vectors[3], vectors[-1], vectors.mean(dim=0)])


@pytest.mark.parametrize("part", ["reasoning", "answer"])
def test_either_part_is_stored_and_decoded(thinker, tmp_path, part):
    texts = table(tmp_path / "texts.jsonl", *({"messages": chat(f"Hi {n}", f"{REPLY} {n}")} for n in range(10)))
    making = ["corpus", "--model", thinker, "--texts", texts, "--thinking", "--system", "Be brief.", "--test", "0.5"]
    for name, flags in {"both": [], "one": ["--part", part]}.items():
        main([*making, *flags, "--out", str(tmp_path / name)])
    stored = pt.Corpus(tmp_path / "one").shard(0)
    assert [paragraph.part for paragraph in stored.paragraphs] == [part] * 20
    assert stored.documents[0].turns[0].text == "Be brief."
    decoding = ["--methods", "continuation", "--max-tokens", "3", "--out", str(tmp_path / "out.jsonl")]
    tables = []
    for name, flags in {"both": ["--part", part], "one": []}.items():
        main(["decode", str(tmp_path / name), *flags, *decoding])
        tables.append(pd.read_json(tmp_path / "out.jsonl", lines=True))
    assert tables[0].equals(tables[1])
    assert set(tables[0].part) == {part}
    assert set(tables[0].paragraph) == ({0, 1} if part == "reasoning" else {2, 3})


def test_every_decoder_trains_and_is_scored_on_one_part_of_conversations(thinker, embedder, tmp_path):
    rows = ({"messages": chat("Hi", "Hello.", f"Say {n}", f"{REPLY} {n}")} for n in range(14))
    encoder = shutil.copytree(tiny.save_embedder(tmp_path, seed=1), tmp_path / "encoder")
    models = ["--model", thinker, "--autoencoder-model", thinker, "--embedder", embedder.name, "--encoder", encoder]
    data = ["--texts", table(tmp_path / "texts.jsonl", *rows), "--thinking", "--part", "answer", "--max-tokens", 3]
    main(["paragraph-decoding", "--quick", *map(str, [*models, *data, "--out", tmp_path / "out"])])
    samples = pd.read_json(tmp_path / "out/samples.jsonl", lines=True)
    assert {"TAE", "context probe", "oracle", "guided"} <= set(samples.method)
    assert set(samples.part) == {"answer"}


@pytest.mark.parametrize("part", ["reasoning", "answer"])
def test_either_part_is_watched(llama, embedder, part):
    scope, events = with_template(llama, THINKING), []
    plan = iter([*scope.codec.encode_after([5], REPLY), scope.tokenizer.eos_token_id])

    def force(logits, hook):
        logits[:, -1, next(plan)] += 100
        return logits

    options = {"thinking": True, "part": part, "hooks": [("unembed.hook_out", force)], "show": events.append}
    forecasts = pt.watch(scope, CHAT, PreviousParagraph(), embedder=embedder, max_tokens=60, **options).forecasts
    expected = {"reasoning": [[0, "user", "Hmm."], [1, "Hmm.", "Well."]]}
    expected["answer"] = [[2, "Well.", "The sea."], [3, "The sea.", "More."]]
    assert forecasts[["paragraph", "text", "truth"]].to_numpy().tolist() == expected[part]
    assert "".join(event for event in events if isinstance(event, str)).strip() == REPLY
    assert sum(not isinstance(event, str) for event in events) == 4


@pytest.mark.parametrize("rows", [CHAT[1:3], [{"messages": CHAT[1:3]}]])
def test_the_watch_command_takes_a_conversation(thinker, embedder, tmp_path, monkeypatch, rows):
    seen, stream = [], pt.Scope.stream

    def spy(scope, prompt, *sites, **options):
        seen.append((scope, scope.prompt_tokens(prompt, options["chat"], options["thinking"])))
        return stream(scope, prompt, *sites, **options)

    monkeypatch.setattr(pt.Scope, "stream", spy)
    flags = ["--conversation", table(tmp_path / "chat.json", *rows), "--system", "Be brief.", "--prefill", "Well"]
    flags += ["--thinking", "--no-fast", "--boundary", "sentence", "--decoder", "continuation", "--max-tokens", "3"]
    main(["watch", "user", "--model", thinker, "--embedder", embedder.name, *flags])
    ((scope, tokens),) = seen
    template = hf.AutoTokenizer.from_pretrained(thinker).apply_chat_template
    expected = template(CHAT, tokenize=False, add_generation_prompt=True, enable_thinking=True) + "Well"
    assert (scope.codec.decode(tokens), scope.fast, scope.boundary.name) == (expected, False, "sentence")


def test_the_prompts_command_keeps_conversations_and_bad_flags_are_refused(tmp_path):
    path = table(tmp_path / "in.jsonl", {"messages": CHAT}, {"prompt": "Hi"})
    main(["prompts", "--prompts", path, "--out", str(tmp_path / "out.jsonl")])
    assert list(read_prompts(tmp_path / "out.jsonl")) == [CHAT, "Hi"]
    for flags, message in [
        (["--conversation", path], "has 2 conversations"),
        ([], "nothing to answer"),
        (["Hi", "--thinking", "--no-chat"], "Drop --no-chat"),
    ]:
        with pytest.raises(SystemExit, match=message):
            main(["watch", *flags])
