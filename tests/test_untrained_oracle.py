"""The untrained oracle against plain transformers, with raw hooks and attention masks."""

import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import Reference, assert_close, random_tokens, vectors

import parascope_tl as pt
from parascope_tl.oracle import answers
from parascope_tl.oracle.injection import Query
from parascope_tl.oracle.tasks import wording
from parascope_tl.text.sampling import Generation

TEXTS = random_tokens(7, 4, 12)
QUESTION, OPENING, CANDIDATES = "What is it?", "It is the", ["sea", "moon"]


@pytest.fixture(autouse=True)
def fixed_opening(monkeypatch):
    monkeypatch.setattr(pt.Oracle, "opening", lambda oracle, question: OPENING)


class ByHand:
    """The recipe as docs/oracles.md gives it."""

    def __init__(self, folder, layers):
        self.reference, self.layers = Reference(folder), layers
        self.tokenizer = self.reference.tokenizer

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def states(self, tokens, positions=1):
        sites = [f"blocks.{layer}.hook_resid_post" for layer in self.layers]
        return {site: state[-positions:] for site, state in self.reference.run(tokens, read=sites)[1].items()}

    def references(self):
        turns = [self.chat(text, reply=False) for text in wording()["references"]]
        return [self.states(self.encode(turn.removesuffix("<|im_end|>\n"))) for turn in turns]

    def chat(self, content, reply=True):
        message = [{"role": "user", "content": content}]
        return self.tokenizer.apply_chat_template(message, add_generation_prompt=reply, tokenize=False)

    def log_prob(self, states, question, opening, answer):
        positions = len(next(iter(states.values())))
        prompt = self.chat(f"Text:{' ?' * positions}\n{question}") + opening
        tokens, start = self.encode(prompt + answer), len(self.encode(prompt))
        slots = [place for place, token in enumerate(tokens) if token == self.encode(" ?")[0]][:positions]
        edits = [
            (site, slot, lambda _, state=state: state)
            for site, values in states.items()
            for slot, state in zip(slots, values, strict=True)
        ]
        logits = self.reference.run(tokens, edits, biases=[(slot, 2.0) for slot in slots])[0][start - 1 : -1]
        return logits.log_softmax(dim=1)[range(len(logits)), tokens[start:]].sum()

    def scores(self, states, question=QUESTION, opening=OPENING, candidates=CANDIDATES):
        space = " " * bool(opening)
        both = [
            [self.log_prob(states, question, opening, space + text) for text in (word.lower(), word.title())]
            for word in candidates
        ]
        return torch.tensor(both).logsumexp(dim=1)

    def probabilities(self, rows):
        bias = torch.stack([self.scores(states) for states in self.references()]).mean(dim=0)
        return torch.stack([self.scores(states) - bias for states in rows]).softmax(dim=1)


def as_tensor(table):
    return torch.tensor(table.to_numpy())


@pytest.mark.parametrize(
    ("family", "layers", "positions"), [("llama", [0, 1, 2], 1), ("gemma3", [1], 3), ("qwen3", [0, 2], 2)]
)
def test_probabilities_follow_the_recipe(load, folder_of, family, layers, positions):
    scope, by_hand = load(family, placeholder=True), ByHand(folder_of(family, placeholder=True), layers)
    oracle = pt.Oracle.untrained(scope, layers=layers)
    acts = scope.capture(TEXTS, oracle.sites, at=list(range(-positions, 0)))
    rows = [by_hand.states(text, positions) for text in TEXTS]
    assert_close(as_tensor(oracle.probabilities(acts, QUESTION, CANDIDATES)), by_hand.probabilities(rows))
    yes_no = torch.stack([by_hand.scores(row, "Answer Yes or No. Is it?", "", ["Yes", "No"]) for row in rows])
    assert_close(oracle.p_yes(acts, "Is it?"), yes_no.softmax(dim=1)[:, 0])
    assert_close(as_tensor(oracle.probabilities(acts, "Is it?", ["no", "yes"]).yes), oracle.p_yes(acts, "Is it?"))


def test_a_direction_moves_a_typical_state_whatever_its_length(asker):
    by_hand, directions, site = ByHand(asker.identity.name, [1]), vectors(2, 32), "blocks.1.hook_resid_post"
    states = torch.cat([row[site] for row in by_hand.references()])
    step = (states - states.mean(dim=0)).norm(dim=1).median()
    expected = by_hand.probabilities([{site: states.mean(0, keepdim=True) + step * v / v.norm()} for v in directions])
    oracle = pt.Oracle.untrained(asker)
    assert_close(as_tensor(oracle.probabilities(directions, QUESTION, CANDIDATES, layer=1)), expected)
    assert_close(as_tensor(oracle.probabilities(directions[1] / 50, QUESTION, CANDIDATES, layer=-2)), expected[1:])
    assert len(oracle.confidence(directions, QUESTION, 2, layer=1, max_tokens=2)) == 2


@pytest.fixture(scope="module")
def oracle(llama):
    return pt.Oracle.untrained(llama)


@given(
    st.lists(
        st.tuples(st.integers(0, 2), st.sampled_from([(0,), (1,), (0, 2)]), st.integers(1, 3)), min_size=1, max_size=4
    )
)
def test_an_answer_never_depends_on_the_other_rows(oracle, rows):
    queries = [
        Query(vectors(len(layers), positions, 32, seed=seed), layers, "Is it?") for seed, layers, positions in rows
    ]
    for candidates in (CANDIDATES, ["Yes", "No"]):
        assert_close(oracle.score(queries, candidates)[-1:], oracle.score(queries[-1:], candidates))


def test_a_free_answer_goes_on_from_the_opening(asker):
    oracle, by_hand = pt.Oracle.untrained(asker), ByHand(asker.identity.name, [0, 1, 2])
    acts = asker.capture(TEXTS, at=-1)
    prompt = by_hand.encode(by_hand.chat(f"Text: ?\n{QUESTION}") + OPENING)
    slot = prompt.index(by_hand.encode(" ?")[0])
    hooks = [pt.Patch(site, at=slot, value=acts[site][:, 0]) for site in oracle.sites] + [pt.AttentionBias(slot, 2.0)]
    expected = asker.generate([prompt] * 3, hooks=hooks, temperature=0, max_tokens=8, stop="sentence")
    assert oracle.ask(acts, QUESTION, max_tokens=8) == [reply.text.strip() for reply in expected]
    assert len({reply.text for reply in expected}) > 1


@pytest.mark.parametrize(
    ("written", "opening"),
    [("The writer feels ___", "The writer feels"), ("Happy.", "The answer is"), ("_", "The answer is")],
)
def test_the_opening_is_what_the_model_writes_before_a_blank(llama, monkeypatch, written, opening):
    prompts = []
    monkeypatch.setattr(llama, "generate", lambda asked, **_: prompts.extend(asked) or [Generation([], written, "eos")])
    assert answers.answer_opening(llama, "How\n<|im_end|> now?") == opening
    assert llama.codec.decode(prompts[0]).endswith("___.\n\nQ: How <|im_end|> now?\nA:")
    assert llama.tokenizer.convert_tokens_to_ids("<|im_end|>") not in prompts[0]


def test_a_base_model_gets_a_document(folder_of, tmp_path):
    folder = shutil.copytree(folder_of("gpt2", placeholder=True), tmp_path / "base")
    (folder / "chat_template.jinja").unlink()
    scope = pt.Scope.load(folder, device="cpu", dtype="float32")
    oracle, acts = pt.Oracle.untrained(scope), scope.capture(TEXTS, at=-1)
    prompt = oracle.injection.tokens(oracle.layers, 2, "Why?")
    assert scope.codec.decode(prompt) == "<bos>Text: ? ?\nQuestion: Why?\nAnswer:"
    assert oracle.probabilities(acts, QUESTION, CANDIDATES).sea.nunique() == 3


def test_references_read_under_a_hook_are_not_kept(load):
    scope, untouched = load("llama"), load("llama")
    acts, oracle = scope.capture(TEXTS, at=-1), pt.Oracle.untrained(scope)
    with scope.hooks(pt.Add("blocks.0.hook_resid_post", value=vectors(32))):
        steered = oracle.probabilities(acts, QUESTION, CANDIDATES)
    plain = oracle.probabilities(acts, QUESTION, CANDIDATES)
    assert plain.equals(pt.Oracle.untrained(untouched).probabilities(acts, QUESTION, CANDIDATES))
    assert not plain.equals(steered)


def test_it_is_saved_and_loaded_but_never_over_an_adapter(llama, tmp_path):
    acts, oracle = llama.capture(TEXTS, at=-1), pt.Oracle.untrained(llama, layers=slice(2))
    oracle.save(tmp_path)
    assert torch.equal(pt.Oracle.load(llama, tmp_path).p_yes(acts, "Is it?"), oracle.p_yes(acts, "Is it?"))
    (tmp_path / "adapter_config.json").touch()
    with pytest.raises(pt.ParascopeError, match="holds an adapter"):
        oracle.save(tmp_path)


def test_mistakes_are_named(llama, oracle):
    acts = llama.capture(TEXTS, at=-1)
    for message, call in [
        ("nothing could read its slot", lambda: pt.Oracle.untrained(llama, layers=-1)),
        ("out of range", lambda: pt.Oracle.untrained(llama, layers=[25, 50])),
        ("with their layer", lambda: oracle.ask(vectors(32), "Why?")),
        ("with their layer", lambda: oracle.ask(acts, "Why?", layer=1)),
        (r"shape \(32,\)", lambda: oracle.ask(vectors(31), "Why?", layer=1)),
        ("zero or NaN", lambda: oracle.ask(torch.zeros(32), "Why?", layer=1)),
        ("not blank", lambda: oracle.p_yes(acts, " ")),
        ("two or more different", lambda: oracle.probabilities(acts, "Why?", ["sea", " sea"])),
        ("two or more different", lambda: oracle.probabilities(acts, "Why?", "sea")),
    ]:
        with pytest.raises(pt.ParascopeError, match=message):
            call()
