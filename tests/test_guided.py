import re
import tomllib
from importlib.resources import files

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_close, random_tokens, vectors
from sklearn.linear_model import Ridge

import parascope_tl as pt
from parascope_tl.decoders import Keywords, OracleParaScope, OracleParaScopeConfig, keywords, train_paragraph_oracle
from parascope_tl.oracle.trainer import Training

GREEDY = {"temperature": 0.0, "ignore_eos": True, "stop": None, "max_tokens": 5}
FINAL = "blocks.2.hook_resid_post"


def typical_runs(scope, reference):
    """Plain transformers' logits and states on the built-in text: at the boundaries, and in mid-paragraph."""
    runs = [], []
    for prompt, reply in tomllib.loads((files("parascope_tl.decoders") / "typical_text.toml").read_text()).items():
        document = scope.read(prompt, "\n\n".join(reply))
        logits, states = reference.run(document.tokens, read=scope.sites())
        for paragraph in document.paragraphs:
            for run, place in zip(runs, (paragraph.boundary, (paragraph.boundary + paragraph.end) // 2), strict=True):
                run.append((logits[place], torch.stack([states[site][place] for site in scope.sites()])))
    return [[torch.stack(column) for column in zip(*run, strict=True)] for run in runs]


def test_the_means_and_keywords_equal_the_reference(llama, reference_of):
    reference, donors, reader = reference_of("llama"), random_tokens(3, 6, 9, 12), Keywords(llama)
    runs = typical_runs(llama, reference)
    assert_close(reader.typical.means, torch.stack([states.mean(dim=0) for _, states in runs]))
    texts = [reference.tokenizer.decode(token) for token in range(len(reference.tokenizer))]
    words = [token for token, text in enumerate(texts) if re.fullmatch(r" [A-Za-z][a-z]{3,}", text)]
    rows = reference.model.lm_head.weight.detach()[words].numpy()

    def direction(logits):
        scaled = (logits[words] - logits[words].mean()).numpy() / np.linalg.norm(rows - rows.mean(axis=0), axis=1)
        return scaled / np.linalg.norm(scaled)

    typical = [np.stack([direction(row) for row in logits]) for logits, _ in runs]
    for donor, found in zip(donors, reader.words(llama.capture(donors, at=-1)), strict=True):
        seen = direction(reference.run(donor)[0][-1])
        nearest = max(typical, key=lambda kind: seen @ kind.mean(axis=0) / np.linalg.norm(kind.mean(axis=0)))
        spread, centred = (nearest - nearest.mean(axis=0)).T, seen - nearest.mean(axis=0)
        ridge = Ridge(alpha=(spread**2).sum(axis=0).mean(), fit_intercept=False).fit(spread, centred)
        scores = centred - ridge.predict(spread)
        assert found == [texts[words[n]][1:] for n in np.argsort(-scores) if scores[n] >= 0.7 * scores.max()][:6]


@pytest.mark.parametrize("kind", [pt.GuidedContinuation, pt.LogitsOnly])
def test_guided_text_equals_the_reference(scope, reference, kind):
    donors, decoder, reader = random_tokens(9, 4), kind(scope), Keywords(scope)
    acts = scope.capture(donors, decoder.sites, at=-1)
    bias, blank = float(kind is pt.GuidedContinuation), pt.Blind(scope).prompt

    def log_probs(prompt, written, states):
        edits = [(site, len(prompt) - 1, lambda _, value=states[site]: value) for site in decoder.sites]
        return reference.run(prompt + written, edits, biases=[(len(prompt) - 1, bias)])[0][-1].log_softmax(dim=-1)

    for donor, words, nearest, texts in zip(donors, *reader.read(acts), decoder.decode(acts, **GREEDY), strict=True):
        opening = reference.tokenizer.encode(f"Keywords: {', '.join(words)}", add_special_tokens=False)
        prompt = [blank[0], *opening, *scope.codec.encode_after(opening, "\n\n")] if words else blank
        states = {site: state[-1] for site, state in reference.run(donor, read=decoder.sites)[1].items()}
        means, written = dict(zip(scope.sites(), reader.typical.means[nearest], strict=True)), []
        for _ in range(5):
            a, b = log_probs(prompt, written, states), log_probs(blank, written, means)
            written.append(int((a + 0.7 * (a - b)).masked_fill(a < a.max() - 3.5, -torch.inf).argmax()))
        assert texts == [reference.text_after(prompt, written)]


def test_only_guided_continuation_is_moved_by_the_hidden_layers(llama):
    acts = llama.capture(random_tokens(5, 6, 7, 8), at=-1)
    scrambled = {site: acts[site] if site == FINAL else 5 * acts[site].flip(0) for site in acts.sites}
    other = pt.Activations.from_tensors(llama, scrambled)
    for kind, is_moved in [(pt.GuidedContinuation, True), (pt.LogitsOnly, False), (Keywords, False)]:
        assert (kind(llama).decode(acts, **GREEDY) != kind(llama).decode(other, **GREEDY)) == is_moved


@given(st.lists(st.integers(0, 7), min_size=1, max_size=5))
def test_a_rows_keywords_do_not_depend_on_the_other_rows(llama, rows):
    acts, decoder = llama.capture(random_tokens(8), at="all"), pt.GuidedContinuation(llama)
    every = decoder.keywords(acts)
    assert decoder.keywords(acts[rows]) == [every[row] for row in rows]


def test_other_forms_of_a_keyword_and_weak_words_are_left_out():
    vocabulary = ["tides", "Tide", "oceans", "oceanic", "moon", "tidy"]
    assert keywords._strongest(torch.tensor([10, 9.5, 9, 8.5, 8, 6.9]), vocabulary, 6) == ["tides", "oceans", "moon"]


def test_typical_states_are_measured_once_and_again_when_the_model_changes(load):
    scope = load("llama")
    first = Keywords(scope).typical
    assert Keywords(scope, 3).typical is first
    with scope.hooks(pt.Add("blocks.0.hook_resid_post", value=vectors(32))):
        assert not torch.allclose(Keywords(scope).typical.means, first.means)
    assert_close(Keywords(scope).typical.means, first.means)
    with torch.no_grad():
        scope.token_embeddings.mul_(2)
    assert not torch.allclose(Keywords(scope).typical.means, first.means)


def test_keywords_refuse_what_they_cannot_read(llama, load):
    decoder = pt.GuidedContinuation(llama)
    with pytest.raises(pt.ParascopeError, match=f"needs {FINAL}"):
        decoder.keywords(llama.capture([[5]], layers=0, at=-1))
    with pytest.raises(pt.ParascopeError, match="cannot be used with"):
        decoder.keywords(load("qwen3").capture([[5]], at=-1))


def test_on_real_weights_the_topic_is_named_before_it_is_written(smol):
    topics = ["honeybees", "volcanoes", "chocolate", "dinosaurs"]
    documents = [smol.read(f"Write a paragraph about {topic}.", "Here.") for topic in topics]
    acts, decoder = smol.capture(documents), pt.GuidedContinuation(smol)
    texts = decoder.decode(acts, temperature=0, max_tokens=10)
    for readings in (decoder.keywords(acts), texts):
        assert sum(topic[:5] in " ".join(row).lower() for topic, row in zip(topics, readings, strict=True)) >= 3


@pytest.mark.parametrize("logits_only", [False, True])
def test_oracle_parascope_learns_to_write_each_rows_paragraph(corpus, llama, tmp_path, logits_only):
    config = OracleParaScopeConfig(tokens=4, logits_only=logits_only)
    trained = train_paragraph_oracle(
        corpus, tmp_path, llama, config=config, training=Training(epochs=12, batch_size=16, rate=1e-2)
    )
    loaded, acts = OracleParaScope.load(llama, tmp_path), llama.capture(list(corpus.documents("test")), trained.sites)
    assert loaded.sites == ([FINAL] if logits_only else llama.sites())
    assert loaded.decode(acts, **GREEDY) == trained.decode(acts, **GREEDY)
    # The first token is the donor's own guess, which no adapter can change, so it is given here.
    answers = [document.paragraph_tokens(index)[:4] for document, index in acts.sources]

    def loss(scope, prompts, hooks):
        parts = scope.log_probs(prompts, answers, hooks=hooks).split([len(answer) for answer in answers])
        return -float(torch.cat([part[1:] for part in parts]).mean())

    prompts, hooks = loaded.prompts(acts), loaded.hooks(acts)
    assert loss(loaded.adapter.scope, prompts, hooks) < 0.25 * loss(llama, prompts, hooks)
