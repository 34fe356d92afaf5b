"""The explorer's Python side, driven by the messages that its page sends."""

import json
import queue
from dataclasses import astuple

import pandas as pd
import pytest
import torch
from explored import FAULTY_TOKEN, PROMPT, REPLY, Scripted, hook_count

import parascope_tl as pt
from parascope_tl.analysis.readings import Reader
from parascope_tl.cli import main

SHORT = {"max_tokens": 5}
TOPICS = Reader("question", "What is it about?", None, ("the sea", "trucks"))
SCRIPTED = Reader("decoder", Scripted.name)


class Page:
    """Stands in for the front end. Messages pass through JSON, as they do in a notebook."""

    def __init__(self, scope, document=None, **options):
        self.explorer = pt.explore(scope, document or scope.read(PROMPT, REPLY), **{"decoding": SHORT} | options)
        self.widget, self._inbox = self.explorer._widget, queue.Queue()
        self.widget.send = lambda message: self._inbox.put(json.loads(json.dumps(message)))

    def send(self, kind, **fields):
        self.explorer._worker.receive(json.loads(json.dumps({"type": kind, **fields})))

    def want(self, reader, first, last=None, each=False):
        wanted = [[astuple(reader), first, first if last is None else last, each]]
        self.send("want", document=self.widget.page["document"]["number"], wanted=wanted)

    def until(self, is_last=lambda message: message == {"type": "status", "text": None}):
        messages = [self._inbox.get(timeout=60)]
        while not is_last(messages[-1]):
            messages.append(self._inbox.get(timeout=60))
        return messages

    def read(self, *wanted, **options):
        """The last reading that is sent for each span."""
        self.want(*wanted, **options)
        sent = [message for message in self.until() if message["type"] == "readings"]
        self.python = sent and sent[-1]["python"]
        return {(first, last): reading for message in sent for first, last, reading in message["rows"]}

    def value(self, reader, first, last=None):
        return self.read(reader, first, last)[first, last or first]["value"]


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("prompt", ["given", "sampled", "conversation", "plain"])
def test_the_copied_python_prints_the_reading(llama, prompt, temperature):
    talk = [{"role": "system", "content": "Be 'brief'.\n"}, {"role": "user", "content": PROMPT}]
    document = {
        "given": lambda: llama.read(PROMPT, REPLY),
        "sampled": lambda: llama.write(PROMPT, max_tokens=12, temperature=2.0)[0],
        "conversation": lambda: llama.read([*talk, {"role": "assistant", "content": "Well:"}], REPLY),
        "plain": lambda: llama.read(PROMPT, REPLY, chat=False),
    }[prompt]()
    controls, decoding = [pt.Continuation(llama, mode="sublayers")], SHORT | {"temperature": temperature, "seed": 3}
    page = Page(llama, document, second=llama.read("Trucks", "They are loud."), controls=controls, decoding=decoding)
    described, last = page.widget.page["document"], len(document.tokens) - 3
    assert ("scope.read" in described["python"]) == (prompt != "sampled")
    decoders = [
        Reader("decoder", card["name"], (1, 1) if card["narrows"] else None) for card in page.widget.page["decoders"]
    ]
    patches = [Reader("patch"), Reader("patch", layers=(0, 1), source=(page.widget.page["second"]["number"], 9))]
    for reader in [Reader("keywords"), *decoders, *patches, TOPICS, Reader("question", 'Who said "hi"?', (1, 2))]:
        first, printed = last - 2 * (reader.kind == "question"), []
        value = page.value(reader, first, last)
        names = {"pt": pt, "scope": llama, "controls": controls, "print": lambda *parts, to=printed: to.extend(parts)}
        exec(f"{described['python']}\nfirst, last = {first}, {last}\n{page.python}", names)
        if reader.candidates:
            assert value == pytest.approx(list(printed[0].iloc[0]), abs=1e-3)
        else:
            assert value == (printed[0] if reader.kind == "keywords" else " ".join(printed)), reader


def test_every_family_and_model_class_can_be_explored(scope):
    page = Page(scope, decoding={"max_tokens": 2})
    acts = scope.capture(page.explorer.document, at=12)
    guess = pt.GuidedContinuation(scope).decode(acts, max_tokens=2, temperature=0)
    assert [[page.value(Reader("decoder", "guided"), 12)]] == guess
    odds = pt.Oracle.untrained(scope).probabilities(acts, TOPICS.name, TOPICS.candidates)
    assert page.value(TOPICS, 12) == pytest.approx(list(odds.iloc[0]), abs=1e-3)


def test_trained_decoders_and_oracles_give_their_own_readings(asker, trained):
    decoders, oracle = [trained.tae(asker), trained.paragraph_oracle(asker)], trained.oracle(asker)
    page = Page(asker, decoders=decoders, oracle=oracle)
    document = page.explorer.document
    for decoder in decoders:
        guess = decoder.decode(asker.capture(document, decoder.sites, at=12), temperature=0, **SHORT)
        assert [[page.value(Reader("decoder", decoder.name), 12)]] == guess
    answer = oracle.ask(asker.capture(document, at=[[11, 12]]), "Why?", **SHORT)
    assert [page.value(Reader("question", "Why?"), 11, 12)] == answer


def test_a_patch_is_what_plain_transformers_gives(llama, reference_of):
    document, second = llama.read(PROMPT, REPLY), llama.read("Trucks", "They are loud.")
    page, model = Page(llama, document, second=second, decoding={"max_tokens": 1}), reference_of("llama").model
    last, found = len(document.tokens) - 2, []
    for source in range(len(second.tokens)):
        token = model(torch.tensor([second.tokens[: source + 1]])).logits[0, -1].argmax().item()
        found.append(page.value(Reader("patch", source=(page.widget.page["second"]["number"], source)), last))
        assert found[-1] == ("" if token in llama.eos_tokens else llama.codec.decode([token]).strip())
    assert len(set(found)) > 3


def test_a_range_of_layers_narrows_what_is_read(llama):
    page, last = Page(llama), len(llama.read(PROMPT, REPLY).tokens) - 2
    assert page.value(TOPICS, last) != page.value(Reader("question", TOPICS.name, (0, 0), TOPICS.candidates), last)
    for name in ("guided", "continuation"):
        wide, narrow = (page.read(Reader("decoder", name, layers), 5, last, each=True) for layers in (None, (1, 1)))
        assert wide != narrow
    assert pt.GuidedContinuation(llama, layers=0).sites == llama.sites(layers=[0, -1])


def test_readings_are_lazy_batched_and_remembered(llama):
    page = Page(llama, decoders=[decoder := Scripted(llama)])
    assert page.explorer.table().empty
    assert list(page.read(SCRIPTED, 6)) == [(6, 6)]
    assert len(page.read(SCRIPTED, 4, 16, each=True)) == 12
    assert page.read(SCRIPTED, 5) == {}
    assert decoder.batches == [[6], [4, 5], list(range(7, 15)), [15, 16]]
    page.send("hello")
    assert len(page.until()[0]["rows"]) == len(page.explorer.table()) == 13


def test_a_sampled_reading_does_not_depend_on_its_batch(llama):
    reader, pages = Reader("decoder", "guided"), [Page(llama, decoding=SHORT | {"temperature": 1.0}) for _ in range(2)]
    together = pages[0].read(reader, 5, 8, each=True)
    assert [together[index, index]["value"] for index in (8, 6)] == [pages[1].value(reader, index) for index in (8, 6)]


def test_text_arrives_as_it_is_decoded(llama):
    page = Page(llama, decoding={"max_tokens": 8})
    page.want(Reader("decoder", "continuation"), 9)
    *drafts, final = [message["rows"][0][2] for message in page.until() if message["type"] == "readings"]
    assert len({draft["partial"] for draft in drafts}) > 3
    assert final["value"].startswith(drafts[1]["partial"])


@pytest.mark.parametrize("stop", ["cancel", "another click", "close"])
def test_stopped_work_leaves_no_hook_and_no_reading(llama, stop):
    page = Page(llama, decoders=[decoder := Scripted(llama)])
    before, decoder.is_endless = hook_count(llama), True
    page.want(SCRIPTED, 9)
    page.until(lambda message: message["type"] == "readings")
    if stop == "another click":
        page.want(Reader("keywords"), 5)
    else:
        page.explorer.close() if stop == "close" else page.send("cancel")
    page.until()
    assert hook_count(llama) == before
    assert Scripted.name not in set(page.explorer.table().reader)
    decoder.is_endless = False
    assert page.value(SCRIPTED, 9).endswith("at 9.")


def test_more_urgent_work_goes_before_a_reading_that_has_begun(llama):
    page = Page(llama, decoders=[decoder := Scripted(llama)])
    decoder.is_endless = True
    page.want(SCRIPTED, 9)
    page.until(lambda message: message["type"] == "readings")
    wanted = [[astuple(reader), 9, 9, False] for reader in (TOPICS, SCRIPTED)]
    page.send("want", document=page.widget.page["document"]["number"], wanted=wanted)
    page.until(lambda message: message["type"] == "readings" and message["reader"][0] == "question")
    decoder.is_endless = False
    page.until()
    assert set(page.explorer.table().reader) == {TOPICS.name, Scripted.name}


def test_an_error_is_a_reading_that_leaves_the_model_clean_and_is_tried_again(llama):
    page, before = Page(llama, decoders=[decoder := Scripted(llama)]), hook_count(llama)
    for _ in range(2):
        assert page.read(SCRIPTED, FAULTY_TOKEN)[FAULTY_TOKEN, FAULTY_TOKEN]["error"].startswith(
            "RuntimeError: No good"
        )
    assert (hook_count(llama), len(decoder.batches)) == (before, 2)
    assert "two or more" in page.read(Reader("question", "Why?", None, ("one",)), 4)[4, 4]["error"]


def test_readings_are_forgotten_when_the_model_changes(folder_of):
    scope = pt.Scope.load(folder_of("llama"), device="cpu", dtype="float32")
    page = Page(scope)
    before = page.value(TOPICS, 12)
    with torch.no_grad():
        next(weight for name, weight in scope.model.named_parameters() if "mlp" in name).mul_(-3)
    assert page.read(TOPICS, 12) == {}
    assert page.explorer.table().empty
    assert page.value(TOPICS, 12) != before


@pytest.mark.parametrize("chat", [True, False])
def test_an_edited_prompt_is_answered_as_write_would(llama, chat):
    page = Page(llama, "The sea", chat=chat, max_tokens=9, seed=4)
    first = page.explorer.document
    assert first == llama.write("The sea", chat=chat, max_tokens=9, seed=4)[0]
    page.send("write", messages=[{"role": "user", "content": "sea " * 600}], isSecond=False)
    assert ["context holds 512" in m["text"] for m in page.until() if m["type"] == "error"] == [True]
    assert page.explorer.document is first
    page.send("write", messages=[{"role": "user", "content": "Trucks"}], isSecond=False)
    page.until()
    assert page.explorer.document == llama.write("Trucks", chat=chat, max_tokens=9, seed=4)[0]
    assert page.widget.page["document"]["messages"] == [{"role": "user", "content": "Trucks"}]


def test_saving_reads_every_token_and_replaces_only_a_saved_explorer(llama, tmp_path):
    decoder = Scripted(llama, pt.ParascopeError)
    explorer = pt.explore(llama, llama.read(PROMPT, REPLY), decoders=[decoder], decoding=SHORT)
    (tmp_path / "mine.html").write_text("mine")
    with pytest.raises(pt.ParascopeError, match="would be lost"):
        explorer.save(tmp_path / "mine.html")
    assert not decoder.batches
    assert explorer.save(tmp_path) == explorer.save(tmp_path, ["Why?"]) == tmp_path / "report.html"
    table = explorer.table()
    assert list(table.groupby("reader")["first"].nunique()) == [len(explorer.document.tokens)] * 7
    assert list(table.dropna(subset="error")["first"]) == [FAULTY_TOKEN]
    with pytest.raises(pt.ParascopeError, match="context holds"):
        explorer.save(tmp_path, ["Why? " * 600])
    assert explorer.save(tmp_path).exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"layers": [0, 2]}, "no gaps"),
        ({"samples": 2}, "leave out `samples`"),
        ({"decoding": {"tokens": 2}}, "no setting called"),
        ({"decoders": [pt.Blind]}, "Pass a Decoder"),
        ({"questions": {"Why?": "yes, no"}}, "two or more"),
        ({"questions": [" "]}, "as a text"),
    ],
)
def test_bad_options_are_refused(llama, options, cause):
    with pytest.raises(pt.ParascopeError, match=cause):
        pt.explore(llama, PROMPT, **options)


def test_the_command_saves_what_the_function_reads(llama, tmp_path):
    flags = f"--quick --model {llama.identity.name} --document-tokens 6 --max-tokens 3 --seed 2 --out {tmp_path}"
    main(["explore", PROMPT, *flags.split(), "--questions", f"{TOPICS.name} | the sea, trucks", "Why?"])
    questions = {TOPICS.name: TOPICS.candidates, "Why?": ()}
    explorer = pt.explore(llama, PROMPT, questions=questions, decoding={"max_tokens": 3}, max_tokens=6, seed=2)
    explorer.view()
    saved = pd.read_json(tmp_path / "samples.jsonl", lines=True, dtype=False)
    assert list(saved.reading.dropna()) == list(explorer.table().reading.dropna())
    assert list(saved.probability.dropna()) == pytest.approx(list(explorer.table().probability.dropna()), abs=1e-3)
    assert "CircuitsVis" not in (tmp_path / "report.html").read_text()
    with pytest.raises(SystemExit, match="two or more candidates"):
        main(["explore", PROMPT, "--questions", "Why? | one"])
