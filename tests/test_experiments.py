"""Each experiment on a constructed case whose answer is known, and through its script."""

import base64
import json
import re
import runpy
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch
from matplotlib.image import imread
from reference import Fixed
from sentence_transformers import SentenceTransformer

import parascope_tl as pt
from parascope_tl.analysis import transplant
from parascope_tl.analysis.agreement import between_methods, between_scores
from parascope_tl.analysis.cheat_curve import cheat_sweep
from parascope_tl.analysis.model_sweep import Sizes, model_sweep
from parascope_tl.analysis.outline import PROBE, SAME, SECOND, UNRELATED, outline_study
from parascope_tl.analysis.probe_weights import weight_norms
from parascope_tl.analysis.scrub import Scrub
from parascope_tl.analysis.temporal import temporal_scan
from parascope_tl.analysis.topic_pairs import TopicPair, write_in_turn, write_pairs
from parascope_tl.analysis.transplant import plan_transplant
from parascope_tl.cli import main
from parascope_tl.data.chat import ChatModel
from parascope_tl.decoders.autoencoder import Autoencoder
from parascope_tl.engine.scheduler import Scheduler
from parascope_tl.probes.probe import Origin
from parascope_tl.scoring.judge import Judge
from parascope_tl.scoring.rubrics import OUTLINE_RUBRIC
from parascope_tl.scoring.table import MIN_TOKENS
from parascope_tl.text.sampling import Generation

ROOT = Path(__file__).parent.parent
PAIRS = [
    TopicPair("sea", "trucks", paragraph_a="The tide rises.", paragraph_b="Trucks are loud!"),
    TopicPair("tea", "km", paragraph_a="Hot, green, a cup?", paragraph_b="They go 99 km"),
]


class Scripted(pt.Decoder):
    name, sites = "scripted", ("blocks.0.hook_resid_pre",)

    def __init__(self, write):
        self.write = write

    def guess(self, acts, samples=1, **settings):
        self.acts = acts
        return [[self.write(acts.documents[row.document], row)] * samples for row in acts.rows]


@pytest.fixture
def loops(monkeypatch):
    calls, finish = [], Scheduler.finish
    monkeypatch.setattr(Scheduler, "finish", lambda loop: calls.append(len(loop.samples)) or finish(loop))
    return calls


def test_the_temporal_scan_finds_a_switch_at_the_boundary(llama, embedder, loops):
    decoder = Scripted(lambda document, row: document.paragraphs[row.position >= document.paragraphs[1].boundary].text)
    scan = temporal_scan(llama, PAIRS, decoder=decoder, embedder=embedder, reach=3, samples=2)
    curve = scan.curve.pivot(index="offset", columns="reference", values="mean")
    assert list(curve["second paragraph"] > 0.9999) == [False] * 3 + [True] * 4
    assert list(curve["first paragraph"] > 0.9999) == [True] * 3 + [False] * 4
    boundary, colours = scan.documents[0].paragraphs[1].boundary, scan.show(0).props["values"]
    assert colours[boundary - 1] < 0 < colours[boundary]
    assert len(decoder.acts.values.unique(dim=0)) > 4
    temporal_scan(llama, PAIRS, decoder=decoder, embedder=embedder, reach=3, replace_token=True)
    assert len(decoder.acts.values.unique(dim=0)) <= 3  # the embedding of a blank line, wherever it stands
    temporal_scan(llama, PAIRS, embedder=embedder, reach=3, samples=5, max_tokens=2)
    assert loops == [2 * 7 * 5]


TRANSPLANTED = [TopicPair(f"sea {n}", "trucks " * (n + 3), "x", f"{n}", "One.", "Two.") for n in range(6)]


def test_a_whole_transplant_sets_the_first_token_and_a_random_one_does_not(llama, embedder, loops, monkeypatch):
    edits, make = [], transplant._edits
    monkeypatch.setattr(transplant, "_edits", lambda *args: edits.extend(make(*args)) or edits)
    result = transplant.plan_transplant(
        llama, TRANSPLANTED, embedder=embedder, ranges=3, samples=1, max_tokens=1, temperature=0
    )
    texts = (
        result.samples.query("opening == 'free'").set_index(["condition", "layers", "pair", "side"]).text.sort_index()
    )
    donors = list(texts[transplant.CEILING])
    assert list(texts[transplant.DONOR, "layers 0 to 2"]) == list(texts[transplant.DONOR, "layers 2 to 2"]) == donors
    assert list(texts[transplant.RANDOM, "layers 0 to 2"]) != donors != list(texts[transplant.UNTOUCHED])
    donor, random = edits[2].value[6:8].norm(dim=-1)
    assert donor == pytest.approx(random)
    effects = (
        result.effects.query("opening == 'free'").set_index(["condition", "layers", "reference"])["mean"].sort_index()
    )
    assert list(effects[transplant.DONOR, "layers 0 to 2"]) == pytest.approx(list(effects[transplant.CEILING]))
    assert loops == [12 * 22]


def test_a_transplant_after_a_given_opening_equals_the_reference(llama, reference_of, embedder):
    settings = {"samples": 1, "max_tokens": 5, "temperature": 0, "ignore_eos": True, "stop": None}
    result = transplant.plan_transplant(llama, TRANSPLANTED[:2], embedder=embedder, ranges=1, kept_tokens=2, **settings)
    held = result.samples[(result.samples.opening == transplant.KEPT) & (result.samples.pair == 0)].query("side == 0")
    reference, (recipient, donor) = reference_of("llama"), write_pairs(llama, TRANSPLANTED[:1], embedder, 48)[0]
    here, there = (document.paragraphs[-1].boundary for document in (recipient, donor))
    states, opening = reference.run(donor.tokens, read=llama.sites())[1], recipient.tokens[here + 1 : here + 3]
    for row in held.itertuples():
        prompt = (
            donor.tokens[: there + 1] if row.condition == transplant.CEILING else recipient.tokens[: here + 1]
        ) + opening
        back = row.token == transplant.NEIGHBOUR
        edits = [(site, here - back, lambda _, new=state[there - back]: new) for site, state in states.items()]
        edits, biases = (
            edits * (row.condition == transplant.DONOR),
            [(here - back, -1e30)] * (row.condition == transplant.HIDDEN),
        )
        assert row.text == reference.text_after(prompt, reference.greedy(prompt, 5, edits, biases))
    means = result.samples.groupby(["opening", "condition", "token"]).donor.mean()[transplant.KEPT, transplant.HIDDEN]
    found = result.boundary_effects.set_index(["reference", "opening", "condition"])["mean"]
    expected = means[transplant.BOUNDARY] - means[transplant.NEIGHBOUR]
    assert found["donor", transplant.KEPT, transplant.HIDDEN] == pytest.approx(expected)


def test_the_cheat_curve_reaches_one_when_all_is_shown(llama, embedder, loops):
    documents = [llama.read(f"{n}", text) for n, text in enumerate(["Twelve grey boats", "Quick fox jumps"])]
    exact = Scripted(lambda document, row: document.paragraphs[0].text)
    with llama.hooks(only_eos(llama)):
        curve = cheat_sweep(
            llama, llama.capture(documents), [1, 3, 100], decoders=[exact], embedder=embedder, min_tokens=5
        )
    guesses = curve.samples.query("document == 0").set_index("method").candidate
    assert guesses["cheat-3"] == llama.codec.decode(documents[0].paragraph_tokens(0)[:3])
    scores = curve.scores.set_index(["score", "method"])["mean"]
    assert scores["cosine", "cheat-100"] == pytest.approx(1) == scores["cosine", "scripted"]
    assert scores["lookahead", "scripted"] > 99
    assert loops[0] == 2 * 3


def only_eos(scope):
    ending = torch.nn.functional.one_hot(torch.tensor(scope.tokenizer.eos_token_id), scope.model.cfg.d_vocab)
    return "unembed.hook_out", lambda logits, hook: 100.0 * ending.expand_as(logits)


class Nearest(Autoencoder):
    """Writes the known text whose embedding is nearest."""

    def __init__(self, encoder, texts):
        self.encoder, self.texts = encoder, texts

    def decode(self, embeddings, **settings):
        nearest = torch.cdist(embeddings, self.encoder.embed(self.texts).vectors).argmin(dim=1)
        return [[self.texts[index]] for index in nearest]


class Rule(ChatModel):
    def __init__(self, rule):
        super().__init__([], None)
        self.rule = rule

    def _replies(self, prompts, max_tokens):
        return ((prompt, self.rule(prompt)) for prompt in prompts)


def test_an_outline_that_the_prompt_decides_is_decoded(corpus, embedder):
    outlines = {"tide": "1. Sea 2. Moon", "loud": "- Trucks!!", "green": "a) tea?"}
    outliner = Rule(lambda prompt: "Here it is:\n\n" + next(text for word, text in outlines.items() if word in prompt))
    autoencoder = Nearest(embedder, list(outlines.values()))
    study = outline_study(corpus, autoencoder, outliner, Rule(lambda _: "Other"), embedder=embedder)
    right = (study.samples.candidate == study.samples.reference).groupby(study.samples.method).mean()
    assert right[PROBE] > 0.9 > right[f"{PROBE}, shuffled"]
    assert right[SECOND] == 0

    def verdict(prompt):
        same = len(set(re.findall(r"^(?:reference|candidate): (.*)", prompt, re.MULTILINE))) == 1
        return str({dimension.name: int(same) for dimension in OUTLINE_RUBRIC}).replace("'", '"')

    judged = study.judged(Judge(Rule(verdict), OUTLINE_RUBRIC)).groupby("method").judge_identical.mean()
    assert judged[SAME] == 1 > judged[UNRELATED]
    assert len(OUTLINE_RUBRIC) == 10


def test_the_sweep_studies_each_model_once_for_one_autoencoder(folder_of, embedder, tmp_path, monkeypatch):
    studied, models, usual = [], [folder_of("llama"), folder_of("qwen3")], Nearest(embedder, ["a", "b"])
    options = {"embedder": embedder, "sizes": Sizes(8, 3, 12), "max_tokens": 4}
    monkeypatch.setattr(
        "parascope_tl.analysis.model_sweep.write_corpus",
        lambda scope, *args, **more: studied.append(scope.identity.name) or pt.write_corpus(scope, *args, **more),
    )

    def sweep(names, autoencoder=usual, **more):
        return model_sweep(names, tmp_path, autoencoder, load=partial(pt.Scope.load, device="cpu"), **options, **more)

    first, both = sweep(models[:1]), sweep(models)
    assert studied == models
    assert set(sweep(models[:1], Nearest(embedder, ["c"])).samples.query("method == 'TAE'").candidate) == {"c"}
    pd.testing.assert_frame_equal(both.samples[: len(first.samples)], first.samples)
    exact = sweep(
        models, decoders=lambda _: [Scripted(lambda document, row: document.paragraphs[row.paragraph].text)]
    ).scores
    assert list(exact.query("method == 'scripted' and score == 'cosine'")["mean"]) == pytest.approx([1, 1])


def test_the_sweep_gives_a_base_model_titles_and_a_chat_model_requests(folder_of, embedder, tmp_path):
    def load(name):
        scope = pt.Scope.load(folder_of("llama"), device="cpu")
        scope.tokenizer.chat_template = scope.tokenizer.chat_template if name == "chat" else None
        return scope

    options = {"embedder": embedder, "sizes": Sizes(4, 2, 8), "load": load, "max_tokens": 2}
    model_sweep(["base", "chat"], tmp_path, Nearest(embedder, ["a", "b"]), **options)
    for name, has_titles in [("base", True), ("chat", False)]:
        documents = list(pt.Corpus(tmp_path / name / "corpus").documents("test"))
        assert [document.prompt.startswith("An introduction to") for document in documents] == [has_titles] * 2


def test_norms_are_those_of_each_sites_block(llama):
    sites = llama.sites(["hook_attn_out", "hook_mlp_out"], layers=[1, 2])
    probe = pt.Probe(4 * 5, 3, None, Origin(llama.identity, sites, "", "", 0.1))
    probe.network[0].weight.data = torch.randn(20, 3)
    norms = weight_norms(probe)
    assert list(norms["mean"]) == pytest.approx(
        [np.linalg.norm(block) for block in probe.network[0].weight.data.split(5)]
    )
    assert list(zip(norms.layer, norms.kind, strict=True)) == [
        (1, "attention"),
        (1, "MLP"),
        (2, "attention"),
        (2, "MLP"),
    ]


def test_tau_is_scipys_and_leaves_out_what_does_not_apply():
    values = np.random.default_rng(0).random((2, 12))
    cosines = {"a": values[0], "same order": values[0] ** 2, "reversed": -values[0], "other": values[1]}
    scored = pd.DataFrame(
        {"method": method, "document": n // 2, "paragraph": n % 2, "cosine": scores[n], "tokens": n, "candidate": "x"}
        | {"judge_subject": -1 if scores[n] > 0.7 else scores[n]}
        for method, scores in cosines.items()
        for n in range(12)
    )
    taus = between_methods(scored).query("first == 'a'")["mean"]
    assert list(taus) == pytest.approx([1, -1, scipy.stats.kendalltau(*values).statistic])
    assert between_scores(scored, "a").set_index(["first", "second"])["mean"][
        "cosine", "judge_subject"
    ] == pytest.approx(1)


def mean_cosines(results, samples, embedder):
    """From the texts alone, by plain sentence-transformers."""
    encode = partial(SentenceTransformer(embedder.name, device="cpu").encode, normalize_embeddings=True)
    samples = samples.assign(cosine=(encode(list(samples.reference)) * encode(list(samples.candidate))).sum(axis=1))
    if "model" in samples:
        samples = samples[samples.tokens >= MIN_TOKENS]
    results = results.query("score == 'cosine'") if "score" in results else results
    return results.set_index("method")["mean"], samples.groupby("method").cosine.mean()


def cosines_by_offset(results, samples, embedder):
    reported = results.query("reference == 'second paragraph'").set_index("offset")["mean"]
    assert list(reported.index) == list(range(-4, 5))
    return reported, samples.groupby("offset").second.mean()


def changes_from_untouched(results, samples, embedder):
    design = ["condition", "opening", "layers", "token"]
    means = samples.groupby(design).donor.mean()
    before = means[transplant.UNTOUCHED].groupby("opening").mean()
    changes = means.drop(transplant.UNTOUCHED).sub(before, level="opening")
    return results.query("reference == 'donor'").set_index(design)["mean"], changes


def tau_of_the_given_scores(results, samples, embedder):
    tau = scipy.stats.kendalltau(*([n * len(method) % 5 for n in range(6)] for method in ("TAE", "x"))).statistic
    return results.query("kind == 'tau between methods'").set_index("second")["mean"], pd.Series({"x": tau})


def accuracies(results, samples, embedder):
    keys, yes_no = ["format", "task", "method"], samples[samples.format == "yes/no"]
    assert yes_no.is_right.equals((yes_no.p_yes > 0.5) == yes_no.is_yes)
    return results.set_index(keys).accuracy, samples.groupby(keys).is_right.mean()


REPORTED_AND_RECOMPUTED = {
    "temporal": cosines_by_offset,
    "plan_transplant": changes_from_untouched,
    "probe_analysis": tau_of_the_given_scores,
    "oracle_layers": accuracies,
}


@pytest.mark.parametrize(
    ("name", "flags", "figure"),
    [
        ("temporal", "--trained {trained} --decoder oracle --replace", "temporal"),
        ("plan_transplant", "", "transplant"),
        ("cheat_sweep", "--trained {trained} --decoder tae", "cheat"),
        ("cheat_sweep", "", "cheat"),
        ("outline", "--trained {trained} --outliner {model} --second-outliner {model} --test-documents 4", "outline"),
        ("probe_analysis", "--trained {trained} --scores {scores}", "tau"),
        ("oracle_layers", "--orders --best-layer --untrained --passages builtin --passage-count 2", "reliance"),
        ("model_sweep", "--models {model} --autoencoder-model {model} --encoder {encoder}", "models"),
    ],
)
def test_results_follow_from_the_samples(name, flags, figure, asker, trained, embedder, tmp_path, monkeypatch):
    model, scores = asker.identity.name, tmp_path / "scores.csv"
    rows = [
        {"method": m, "document": n, "paragraph": 0, "tokens": n, "cosine": n * len(m) % 5}
        for m in ("TAE", "x")
        for n in range(6)
    ]
    pd.DataFrame(rows).assign(reference="a", candidate="b").to_csv(scores)
    given = flags.format(
        trained=trained.folder, model=model, scores=scores, encoder=trained.probe.origin.encoder
    ).split()
    given += ["--model", model] * (name != "model_sweep") + ["--embedder", embedder.name] * (name != "oracle_layers")
    monkeypatch.setattr(sys, "argv", [name, "--quick", "--out", str(tmp_path / "out"), *given])
    runpy.run_path(str(ROOT / f"experiments/{name}.py"), run_name="__main__")
    results = pd.read_csv(tmp_path / "out/results.csv")
    samples = pd.DataFrame(map(json.loads, (tmp_path / "out/samples.jsonl").read_text().splitlines()))
    reported, recomputed = REPORTED_AND_RECOMPUTED.get(name, mean_cosines)(results, samples, embedder)
    assert len(reported) > 0
    assert reported.to_dict() == pytest.approx(recomputed.to_dict(), abs=1e-4)
    picture = tmp_path / f"out/{figure}.png"
    assert imread(picture).std() > 0
    assert base64.b64encode(picture.read_bytes()).decode() in (tmp_path / "out/report.html").read_text()
    assert json.loads((tmp_path / "out/config.json").read_text())["command"] == name.replace("_", "-")


def test_a_decoder_that_needs_training_says_so():
    with pytest.raises(SystemExit, match="Give --trained"):
        main(["temporal", "--decoder", "tae"])


SHORT_PAIR = TopicPair("tea", "jazz", paragraph_a="Hot.", paragraph_b="Cool.")


@pytest.mark.parametrize("experiment", [pt.layer_scrub, plan_transplant])
def test_a_site_outside_the_layers_gets_no_depth(llama, embedder, experiment):
    with pytest.raises(pt.ParascopeError, match="is in no layer"):
        experiment(
            llama,
            [SHORT_PAIR],
            decoder=Fixed(sites=["blocks.1.hook_resid_post", "ln_final.hook_out"]),
            embedder=embedder,
        )


def test_norms_need_sites_of_one_width(llama):
    origin = Origin(llama.identity, ["blocks.0.attn.hook_z", "blocks.0.mlp.hook_post"], "", "", 0.1)
    with pytest.raises(pt.ParascopeError, match="one width"):
        weight_norms(pt.Probe(32 + 64, 3, None, origin))


@pytest.mark.parametrize("write", [write_pairs, write_in_turn])
def test_a_base_model_gets_documents_and_no_request(folder_of, embedder, write):
    scope = pt.Scope.load(folder_of("llama"), device="cpu")
    scope.tokenizer.chat_template = None
    documents, places = write(scope, [SHORT_PAIR], embedder, 4)
    assert documents[-1].paragraphs[places[-1]].text == "Cool."
    before = "".join(documents[-1].pieces[: documents[-1].paragraphs[places[-1]].boundary + 1])
    assert "jazz" in before
    assert "Write" not in before


def test_the_blank_line_that_replaces_a_token_adds_no_space(folder_of, embedder, monkeypatch):
    scope = pt.Scope.load(folder_of("llama2"), device="cpu")
    document = scope.read("tea", "Hot.\n\nCool.")
    # As if the tokenizer had merged the blank line into the full stop.
    first = replace(document.paragraphs[0], end=document.paragraphs[1].boundary + 1)
    document = replace(document, paragraphs=[first, document.paragraphs[1]])
    monkeypatch.setattr("parascope_tl.analysis.temporal.write_in_turn", lambda *_: ([document], [1]))
    read, capture = [], scope.capture
    monkeypatch.setattr(scope, "capture", lambda rows, *args, **more: read.extend(rows) or capture(rows, *args, **more))
    temporal_scan(scope, [SHORT_PAIR], decoder=Scripted(lambda *_: "a"), embedder=embedder, reach=1, replace_token=True)
    assert scope.codec.decode(read[-1]).endswith("Hot.\n\n\n\n")


class WordCounts:
    """An embedder for which a text is about the topics that it names."""

    def cosines(self, references, candidates):
        counts = {name: list(map(str.count, candidates, topics)) for name, topics in references.items()}
        return pd.DataFrame(counts).assign(truncated=False)


@pytest.mark.checks_topics
@pytest.mark.parametrize("experiment", [pt.layer_scrub, plan_transplant, temporal_scan])
def test_an_off_topic_paragraph_is_never_a_reference(llama, experiment, monkeypatch):
    stray = Generation([], "More on cleaning your house.", "eos")
    monkeypatch.setattr(llama, "generate", lambda prompts, **settings: [stray] * len(prompts))
    with pytest.raises(pt.ParascopeError, match=r"about 'tea'.*cleaning your house.*off that topic"):
        experiment(
            llama, [("tea", "jazz")], embedder=WordCounts(), **{"ranges": 1} if experiment is plan_transplant else {}
        )


@pytest.mark.checks_topics
def test_a_topic_that_the_model_does_not_turn_to_is_asked_for_alone(llama, monkeypatch, caplog):
    replies = iter([["On tea.", "More tea."], ["On jazz."]])
    monkeypatch.setattr(llama, "generate", lambda *_, **__: [Generation([], text, "eos") for text in next(replies)])
    documents, _ = write_pairs(llama, [TopicPair("tea", "jazz")], WordCounts(), 4)
    assert [document.paragraphs[1].text for document in documents] == ["On tea.", "On jazz."]
    assert "did not turn to 'jazz'" in caplog.text


def test_a_scrub_of_chosen_heads_moves_those_alone(llama, embedder):
    def texts(**chosen):
        scrub = pt.layer_scrub(
            llama, [SHORT_PAIR], embedder=embedder, samples=4, max_tokens=6, temperature=1.0, **chosen
        )
        return list(scrub.samples.text)

    whole = texts(sites="hook_attn_out")
    assert texts(sites="attn.hook_z", heads=list(range(llama.model.cfg.n_heads))) == whole
    assert texts(sites="attn.hook_z", heads=[0]) != whole
    with pytest.raises(pt.ParascopeError, match="no head axis"):
        texts(heads=[0])
    with pytest.raises(pt.ParascopeError, match="its own sites"):
        texts(sites="attn.hook_z", decoder=pt.Continuation(llama))


def scrub_of(lower, upper, samples=12, noise=0.0, seed=0, step=1):
    """From the mean cosines with the lower and the upper donor's paragraph at each depth."""
    depth = np.arange(0, len(lower), step).repeat(samples)
    a, b = np.array([lower, upper])[:, depth] + np.random.default_rng(seed).normal(0, noise, (2, len(depth)))
    table = pd.DataFrame({"pair": 0, "direction": "A below", "depth": depth, "cosine_a": a, "cosine_b": b})
    return Scrub([SHORT_PAIR], [], table)


def test_the_depths_do_not_jump_where_the_curves_run_level():
    lower, upper = [0.0] * 18 + [0.2] * 7 + [0.45], [0.5] * 18 + [0.2] * 7 + [0.0]
    found = pd.concat(scrub_of(lower, upper, noise=0.1, seed=seed).switches for seed in range(20))
    assert set(found.lost) == set(found.gained) == {18}


def test_the_step_is_the_least_squares_one():
    for curve in np.random.default_rng(0).normal(np.linspace(0, 6, 9), size=(10, 9)):
        errors = [cut * curve[:cut].var() + (9 - cut) * curve[cut:].var() for cut in range(1, 9)]
        assert scrub_of(curve, -curve).switches.gained[0] == 1 + np.argmin(errors)


def test_the_interval_covers_skipped_depths_and_a_second_step_as_good():
    skipped = scrub_of([0] * 5 + [1] * 5, [1] * 5 + [0] * 5, step=3).switches.iloc[0]
    assert (skipped.lost, skipped.lost_low, skipped.lost_high) == (6, 4, 6)
    tied = scrub_of([0] * 3 + [1] * 3 + [2] * 3, [0] * 9, noise=0.1).switches.iloc[0]
    assert (tied.gained_low, tied.gained_high) == (3, 6)


def test_a_missing_switch_has_a_reason():
    one_sided = scrub_of([0, 0, 1], [0.1] * 3)
    assert list(one_sided.switches.iloc[0][["lost", "gained"]].isna()) == [True, False]
    assert "does not read 'jazz'" in repr(one_sided)
    assert "more samples" in repr(scrub_of([0, 0, 1], [1, 0, 0], samples=1))
