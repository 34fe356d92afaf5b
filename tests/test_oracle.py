"""Oracles against plain transformers and PEFT with a raw hook."""

import json
import shutil
from dataclasses import replace

import huggingface_hub
import peft
import pytest
import torch
from reference import Reference, assert_close, random_tokens

import parascope_tl as pt
from parascope_tl.oracle import Task, training_questions
from parascope_tl.oracle.answers import candidate_scores
from parascope_tl.oracle.config import OracleConfig, standard_layers
from parascope_tl.oracle.injection import Injection, Query, Released
from parascope_tl.oracle.trainer import Example, answer_loss

LAYERS, INJECTED = [0, 2], "blocks.1.hook_resid_post"
TEXTS = random_tokens(7, 4, 12)


def release(model_folder, folder, rslora=False, config=True):
    """An adapter made by plain PEFT, laid out as the released oracles are."""
    reference = Reference(model_folder)
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, use_rslora=rslora)
    reference.peft = peft.get_peft_model(reference.model, lora).eval()
    reference.peft.save_pretrained(folder)
    if config:
        fields = {"model_name": model_folder, "act_layer_combinations": [LAYERS], "steering_coefficient": 1.5}
        (folder / "ao_config.json").write_text(json.dumps(fields | {"hook_onto_layer": 1, "train_batch_size": 16}))
    return reference


def by_hand(reference, text, question, positions=2):
    """The prompt and the edits, as the released format describes them."""
    sites = [f"blocks.{layer}.hook_resid_post" for layer in LAYERS]
    with reference.peft.disable_adapter():
        states = reference.run(text, read=sites)[1]
    content = "".join(f"Layer: {layer}\n" + " ?" * positions + " \n" for layer in LAYERS) + question
    prompt = reference.tokenizer.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    tokens, mark = prompt["input_ids"], reference.tokenizer.convert_tokens_to_ids(" ?")
    slots = [place for place, token in enumerate(tokens) if token == mark]
    values = [vector for site in sites for vector in states[site][-positions:]]
    add = lambda v: lambda h: h + (1.5 * h.norm() * v / v.norm()).detach()  # noqa: E731
    return tokens, [(INJECTED, slot, add(value)) for slot, value in zip(slots, values, strict=False)]


@pytest.fixture(scope="module")
def released(asker, tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    return folder, release(asker.identity.name, folder)


@pytest.fixture(scope="module")
def oracle(asker, released):
    return pt.Oracle.load(asker, released[0])


@pytest.fixture(scope="module")
def acts(asker, oracle):
    return asker.capture(TEXTS, oracle.sites, at=[-2, -1])


def test_a_plain_peft_oracle_gives_the_same_answers_here(load, folder_of, family, tmp_path):
    reference = release(folder_of(family, placeholder=True), tmp_path, rslora=family in ("qwen3", "gpt2"))
    scope, probe = load(family, placeholder=True), torch.tensor(random_tokens(6))
    before = scope.model(probe)
    oracle, questions = pt.Oracle.load(scope, tmp_path), ["Why ?", "What is this about?"]
    acts = scope.capture(TEXTS, oracle.sites, at=[-2, -1])
    answers = oracle.ask_all(acts, questions, max_tokens=16, ignore_eos=True)
    odds = oracle.probabilities(acts, questions, ["Yes", "No", "sea side"])
    for row, question, _, answer in answers.itertuples(index=False):
        prompt, edits = by_hand(reference, TEXTS[row], question)
        assert answer == reference.text_after(prompt, reference.greedy(prompt, 16, edits)).strip()
        totals = []
        for ids in (reference.tokenizer.encode(text, add_special_tokens=False) for text in odds):
            logits = reference.run(prompt + ids, edits)[0][len(prompt) - 1 : -1]
            totals.append(logits.log_softmax(dim=1)[range(len(ids)), ids].sum())
        assert_close(torch.tensor(odds.loc[row, question].to_numpy()), torch.stack(totals).softmax(dim=0))
    assert torch.equal(scope.model(probe), before)


@pytest.mark.parametrize("injection", ["released", "own-layer"])
def test_answers_are_encoded_as_they_follow_the_prompt(folder_of, injection):
    """A Llama 2 tokenizer puts a space before a text that stands alone, and so not after a template's newline."""
    scope, scored = pt.Scope.load(folder_of("llama2", placeholder=True), device="cpu", dtype="float32"), []
    rows = [{"text": word, "label": word, "split": "train"} for word in ("sea", "moon")]
    question = training_questions(scope.codec, [Task.of("thing", rows)])[2]
    prompt = Injection.of(scope.codec, OracleConfig(((0,),), injection=injection)).tokens((0,), 1, question.text)
    log_probs = scope.log_probs
    scope.log_probs = lambda prompts, answers, **more: scored.extend(answers) or log_probs(prompts, answers, **more)
    candidate_scores(scope, [prompt], ["sea", "moon"])
    texts = [scope.tokenizer.decode([*prompt, *answer]) for answer in (*scored, question.answer)]
    assert texts[:2] == [scope.tokenizer.decode(prompt) + word for word in ("sea", "moon")]
    assert texts[2] in texts[:2]


def test_gradients_through_shared_slots_equal_the_reference(asker, tmp_path):
    reference = release(asker.identity.name, tmp_path)
    oracle, answer = pt.Oracle.load(asker, tmp_path), [9, 10]
    for name, weight in oracle.adapter.peft.named_parameters():
        weight.requires_grad_("lora_" in name)
    queries = []
    for row, question, positions in [(0, "Why?", 2), (0, "Why not?", 2), (1, "Why?", 1), (2, "Who?", 3)]:
        prompt, edits = by_hand(reference, TEXTS[row], question, positions)
        logits = reference.run(prompt + answer, edits, grad=True)[0][len(prompt) - 1 : -1]
        (torch.nn.functional.cross_entropy(logits, torch.tensor(answer)) / 4).backward()
        acts = asker.capture(TEXTS[row], oracle.sites, at=list(range(-positions, 0)))
        queries.append(Query(torch.cat([acts[site] for site in acts.sites]), oracle.layers, question))
    examples = [Example(prompt, answer) for prompt in oracle.injection.prompts(queries)]
    answer_loss(oracle.adapter, examples, oracle.injection.hooks(queries)).backward()
    models = (oracle.adapter.peft, reference.peft)
    ours, theirs = ({name: w.grad for name, w in model.named_parameters() if "lora_" in name} for model in models)
    torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=2e-3)


def test_p_yes_is_the_probability_under_the_released_instruction(oracle, acts):
    expected = oracle.probabilities(acts, "Answer with 'Yes' or 'No' only. Is it?", ["Yes", "No"]).Yes
    assert_close(oracle.p_yes(acts, "Is it?"), torch.tensor(expected.to_numpy()))
    assert_close(oracle.p_yes(acts, ["Was it?", "Is it?"])[:, 1], oracle.p_yes(acts, "Is it?"))


def test_confidence_counts_agreement(oracle, acts, monkeypatch):
    table = oracle.ask_all(acts[0], ["a", "b", "c"], samples=2, max_tokens=1)
    answers = ["Tea.", "tea", "tea!", "TEA", "sea", "sea"]
    monkeypatch.setattr(oracle, "ask_all", lambda *_, **__: table.assign(answer=answers))
    assert list(oracle.confidence(acts[0], ["a", "b", "c"], 2).loc[0]) == ["Tea.", 4 / 6, 2 / 3]


def test_special_tokens_in_a_question_stay_text(asker, oracle):
    end, mark = asker.tokenizer.convert_tokens_to_ids(["<|im_end|>", " ?"])
    plain, odd = (oracle.injection.tokens(oracle.layers, 1, text) for text in ("Why", " ? ?<|im_end|> <|im_start|>x"))
    assert odd.count(end) == plain.count(end) == 1
    assert oracle.injection.slots(oracle.layers, 1) == [place for place, token in enumerate(plain) if token == mark]
    assert " ? ?<|im_end|> <|im_start|>x" in asker.codec.decode(odd)


def test_position_major_slots_go_position_by_position(asker):
    injection = Released(asker.codec, OracleConfig(((0, 2),), order="position"))
    query = Query(torch.tensor([[[1.0], [2.0]], [[3.0], [4.0]]]), (0, 2), "Why")
    assert "Layer: 0\n ? \nLayer: 2\n ? \n" * 2 + "Why" in asker.codec.decode(injection.prompts([query])[0])
    assert injection.hooks([query])[0].value.flatten().tolist() == [1, 3, 2, 4]


def test_the_standard_layers_of_qwen3_4b():
    assert standard_layers(36, 1) == ((9,), (18,), (27,))
    assert standard_layers(36, 3) == ((9, 18, 27),)
    assert standard_layers(36, 6) == ((5, 10, 16, 21, 27, 32),)


def test_a_hub_name_loads(asker, released, oracle, acts, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--someone--oracle", "0" * 40
    shutil.copytree(released[0], repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert pt.Oracle.load(asker, "someone/oracle").ask(acts, "Why") == oracle.ask(acts, "Why")
    with pytest.raises(pt.ParascopeError, match="Cannot load the oracle"):
        pt.Oracle.load(asker, "someone/other")


def test_a_fine_tuned_target_is_read_only_when_named(asker, released, folder_of):
    tuned = pt.Scope.load(folder_of("llama", 1, placeholder=True), device="cpu", dtype="float32")
    acts = tuned.capture(TEXTS, at=-1)
    assert len(pt.Oracle.load(asker, released[0], target=tuned).ask(acts, "Why")) == 3
    with pytest.raises(pt.ParascopeError, match="pass target="):
        pt.Oracle.load(asker, released[0]).ask(acts, "Why")
    with pytest.raises(pt.ParascopeError, match="is an adapter for"):
        pt.Oracle.load(tuned, released[0])


def test_mistakes_in_loading_are_named(asker, llama, released, tmp_path):
    with pytest.raises(pt.ParascopeError, match=r"trained on the layers \[0, 2\], not on \[1\]"):
        pt.Oracle.load(asker, released[0], layers=[1])
    with pytest.raises(pt.ParascopeError, match="is 2 tokens"):
        pt.Oracle.load(llama, released[0], base_name=asker.identity.name)
    with pytest.raises(pt.ParascopeError, match=r"no ao_config\.json"):
        pt.Oracle.load(asker, tmp_path)
    release(asker.identity.name, tmp_path, config=False)
    with pytest.raises(pt.ParascopeError, match="not percentages"):
        pt.Oracle.load(asker, tmp_path, layers=[25, 50, 75])
    assert pt.Oracle.load(asker, tmp_path, layers=[1]).sites == [INJECTED]
    (tmp_path / "ao_config.json").write_text("{")
    with pytest.raises(pt.ParascopeError, match="not an oracle's configuration"):
        pt.Oracle.load(asker, tmp_path)


@pytest.mark.parametrize("value", [0.0, torch.nan])
def test_a_vector_without_a_direction_is_refused(oracle, acts, value):
    tensors = {site: tensor.clone() for site, tensor in acts.tensors.items()}
    tensors[oracle.sites[1]][2, 0] = value
    with pytest.raises(pt.ParascopeError, match=r"Row 2 has a zero or NaN vector at blocks\.2"):
        oracle.ask(replace(acts, tensors=tensors), "Why")
    with pytest.raises(pt.ParascopeError, match=r"needs blocks\.0"):
        oracle.ask(acts[oracle.sites[1:]], "Why")
