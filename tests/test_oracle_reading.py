"""What an oracle reads: tokens, segments and whole texts, fine-tunes and differences. Against plain PEFT."""

import json

import peft
import pytest
import torch
from reference import Reference, assert_close
from test_conversations import CHAT
from test_oracle import INJECTED, LAYERS, TEXTS, by_hand, release
from test_untrained_oracle import CANDIDATES, QUESTION, ByHand, as_tensor, fixed_opening  # noqa: F401

import parascope_tl as pt
from parascope_tl.cli import main

SITES = [f"blocks.{layer}.hook_resid_post" for layer in LAYERS]


@pytest.fixture(scope="module")
def fine_tune(asker, tmp_path_factory):
    """A LoRA folder, and plain PEFT with that adapter on."""
    folder, reference = tmp_path_factory.mktemp("tuned"), Reference(asker.identity.name)
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules=["v_proj", "down_proj"], init_lora_weights=False)
    peft.get_peft_model(reference.model, config).eval().save_pretrained(folder)
    return str(folder), reference


@pytest.fixture(scope="module")
def tuned(fine_tune):
    return pt.Scope.load(fine_tune[0], device="cpu", dtype="float32")


@pytest.fixture(scope="module")
def recipe(asker):
    return ByHand(asker.identity.name, LAYERS)


def states_of(reference, tokens, at):
    return {site: state[at] for site, state in reference.run(tokens, read=SITES)[1].items()}


def test_each_token_a_segment_and_the_whole_sequence(asker, recipe):
    oracle = pt.Oracle.untrained(asker, layers=LAYERS)
    every, segments = (asker.capture(TEXTS[:2], SITES, at=at) for at in ("all", slice(2, 6)))
    assert [part.rows[0].positions for part in segments.by_input()] == [(2, 3, 4, 5), (2, 3)]
    places = [(1, slice(n, n + 1)) for n in range(4)] + [(n, at) for at in (slice(2, 6), slice(None)) for n in (0, 1)]
    expected = recipe.probabilities([states_of(recipe.reference, TEXTS[n], at) for n, at in places])
    found = [
        oracle.probabilities(acts, QUESTION, CANDIDATES) for acts in (every[7:], segments.by_input(), every.by_input())
    ]
    assert_close(torch.cat(list(map(as_tensor, found))), expected)


def test_the_untrained_oracle_reads_a_fine_tune_and_its_difference(asker, tuned, fine_tune, recipe):
    oracle, at = pt.Oracle.untrained(asker, layers=LAYERS, target=tuned), slice(-2, None)
    new, old = (scope.capture(TEXTS, SITES, at=[-2, -1]) for scope in (tuned, asker))
    after, before = ([states_of(model, text, at) for text in TEXTS] for model in (fine_tune[1], recipe.reference))
    assert_close(as_tensor(oracle.probabilities(new, QUESTION, CANDIDATES)), recipe.probabilities(after))

    typical = {site: torch.cat([row[site] for row in recipe.references()]) for site in SITES}
    spread = {site: (states - states.mean(0)).norm(dim=1).median() for site, states in typical.items()}
    moved = []
    for left, right in zip(after, before, strict=True):
        size = max((left[site] - right[site]).norm(dim=1).max() / spread[site] for site in SITES)
        moved.append({site: typical[site].mean(0) + (left[site] - right[site]) / size for site in SITES})
    assert_close(as_tensor(oracle.probabilities(3 * (new - old), QUESTION, CANDIDATES)), recipe.probabilities(moved))
    with pytest.raises(pt.ParascopeError, match="Row 0 has a zero"):
        oracle.probabilities(old - old, QUESTION, CANDIDATES)


@pytest.mark.parametrize("subtracts", [False, True])
def test_a_released_oracle_reads_a_fine_tune_and_its_difference(asker, tuned, fine_tune, recipe, subtracts, tmp_path):
    answerer = release(asker.identity.name, tmp_path)
    oracle = pt.Oracle.load(asker, tmp_path, target=tuned)
    new, old = (scope.capture(TEXTS, SITES, at=slice(2, 5)) for scope in (tuned, asker))
    answers = oracle.ask((new - old if subtracts else new).by_input(), "Why", max_tokens=5, ignore_eos=True)
    for text, answer in zip(TEXTS, answers, strict=True):
        after, before = (states_of(model, text, slice(2, 5)) for model in (fine_tune[1], recipe.reference))
        values = torch.cat([after[site] - subtracts * before[site] for site in SITES])
        tokens, slots = by_hand(answerer, text, "Why", len(values) // len(SITES))
        edits = [
            (INJECTED, slot, lambda h, v=value: h + 1.5 * h.norm() * v / v.norm())
            for (_, slot, _), value in zip(slots, values, strict=True)
        ]
        assert answer == answerer.text_after(tokens, answerer.greedy(tokens, 5, edits)).strip()


def test_a_difference_stays_one_and_other_mixtures_of_models_are_refused(asker, tuned, tmp_path):
    new, old = (scope.capture(TEXTS, SITES, at=-1) for scope in (tuned, asker))
    (difference := new - old).save(tmp_path / "a.safetensors")
    differences = [pt.Activations.load(tmp_path / "a.safetensors"), -difference.mean(), difference + difference[0]]
    assert all(acts.is_difference for acts in [*differences, new.mean() - old.mean(), old[0] - old[1]])
    assert not any(acts.is_difference for acts in (old + difference, new - difference, (old + old) / 2))
    assert_close((old + difference).values, new.values)
    for mixture in (lambda: new + old, lambda: new[0] - old[1]):
        with pytest.raises(pt.ParascopeError, match="cannot be used with"):
            mixture()
    with pytest.raises(pt.ParascopeError, match="Join one kind"):
        pt.Activations.concatenate([new, difference])


@pytest.fixture
def ask(asker, tmp_path, monkeypatch):
    """Runs the command, and gives the rows that the oracle got."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "chat.json").write_text(json.dumps(CHAT))
    seen, probabilities = [], pt.Oracle.probabilities
    monkeypatch.setattr(pt.Oracle, "probabilities", lambda *given: seen.extend(given[1]) or probabilities(*given))
    asking = ["oracle", "ask", "--model", asker.identity.name, "--question", QUESTION, "--candidates", *CANDIDATES]
    return lambda *flags: main([*asking, *flags]) or seen


@pytest.mark.parametrize(
    ("flags", "texts"),
    [
        (["--text", "The sea.", "Loud trucks"], [".", " trucks"]),
        (["--text", "The sea.", "--last", "2", "--each"], [" sea", "."]),
        (["--text", "The sea.", "Hi", "--no-chat", "--at", "all"], ["<bos>The sea.", "<bos>Hi"]),
        (["--text", "The sea.", "--no-chat", "--at=-2:"], [" sea."]),
        (["--text", "The sea.", "--no-chat", "--at", "1"], ["The"]),
        (["--text", "The moon pulls the sea.", "--span", "moon pulls"], [" moon pulls"]),
        (["--text", "The moon pulls the sea.", "--span", "moon pulls", "--last", "1"], [" pulls"]),
        (["--text", "The sea.\n\nLoud", "--at", "boundaries", "--each"], ["<bos>", ".\n\n"]),
        (["--text", "Hi", "--system", "The sea.", "--turn", "system"], ["The sea."]),
        (["--text", "Hi", "--prefill", "The sea"], [" sea"]),
        (["--conversation", "chat.json", "--turn", "user", "--occurrence", "0"], ["Name a sea."]),
        (["--conversation", "chat.json", "--turn", "assistant"], ["The moon pulls the sea."]),
    ],
)
def test_the_command_takes_positions_by_meaning(ask, asker, flags, texts, capsys):
    embeddings = asker.token_embeddings
    with pytest.MonkeyPatch.context() as patch:  # the embedding shows which tokens were read
        capture, first = pt.Scope.capture, "blocks.0.hook_resid_pre"
        patch.setattr(pt.Scope, "capture", lambda s, given, sites, **more: capture(s, given, [*sites, first], **more))
        rows = ask(*flags)
    assert [asker.codec.decode(torch.cdist(row[first][0], embeddings).argmin(1).tolist()) for row in rows] == texts
    assert len(capsys.readouterr().out.strip().split("\n")) == 1 + len(texts)


def test_the_command_reads_a_difference(ask, asker, fine_tune, recipe):
    (row,) = ask("--text", "The sea.", "--no-chat", "--at", "1:3", "--target", fine_tune[0], "--difference")
    tokens = asker.codec.encode("The sea.")
    after, before = (states_of(model, tokens, slice(1, 3)) for model in (fine_tune[1], recipe.reference))
    assert row.is_difference
    assert_close([row[site][0] for site in SITES], [after[site] - before[site] for site in SITES])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--span", "moon"], "'moon' is not in the text"),
        (["--span", "sea"], "occurs 2 times"),
        (["--turn", "system"], "no system turn"),
        (["--at", "90:"], "names no token"),
        (["--at", "first"], "--at must be"),
        (["--at", "all", "--span", "sea"], "Give only one"),
        (["--occurrence", "1"], "Give --span or --turn"),
        (["--difference"], "--target"),
        (["--conversation", "chat.json"], "Drop one"),
    ],
)
def test_positions_that_name_nothing_are_refused(ask, flags, message):
    with pytest.raises(SystemExit, match=message):
        ask("--text", "The sea, the sea.", *flags)
