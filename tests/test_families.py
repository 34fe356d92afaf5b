"""Every family by every feature, held to plain transformers in float32. The manual's table is made from this."""

import os
import re
import socket
import subprocess
from pathlib import Path

import peft
import pytest
import tiny
import torch
from reference import Reference, assert_close, random_tokens, slow, vectors

import parascope_tl as pt
from parascope_tl.analysis.topic_pairs import TopicPair
from parascope_tl.oracle.adapter import Adapter
from parascope_tl.oracle.trainer import Example, Training, train

PAGE = Path(__file__).parent.parent / "docs" / "models.md"
SITE = "blocks.1.hook_resid_post"
GREEDY = {"temperature": 0.0, "ignore_eos": True}
TRUNK, *TWIGS = random_tokens(9, 4, 1, 2, 6)
RAGGED = [TRUNK + TWIGS[0], TWIGS[1], TRUNK, TWIGS[2], TWIGS[3]]


def capture(scope, reference, **_):
    acts = scope.capture(RAGGED, at=[0, -1])
    for row, tokens in enumerate(RAGGED):
        for site, states in reference.run(tokens, read=acts.sites)[1].items():
            assert_close(acts[site][row], states[[0, -1]])
    assert_close(scope.unembed(acts[site][-1]), reference.run(tokens)[0][[0, -1]])
    copies, values = [TRUNK, TWIGS[0]] * 6, vectors(12, 32)  # which share their lowest layer
    found = scope.logits(copies, hooks=[pt.Add(SITE, at=0, value=values)])[:, 0]
    for logits, tokens, value in list(zip(found, copies, values, strict=True))[-3:]:
        assert_close(logits, reference.run(tokens, [(SITE, 0, lambda h, v=value: h + v)])[0][-1])


def generation(scope, reference, **_):
    values = vectors(5, 32)
    edits = [[(SITE, len(prompt) - 1, lambda h, v=v: h + v)] for prompt, v in zip(RAGGED, values, strict=True)]
    expected = [reference.greedy(prompt, 6, edit) for prompt, edit in zip(RAGGED, edits, strict=True)]
    add, watch = pt.Add(SITE, at=-1, value=values), (SITE, lambda state, hook: None)
    for one, hooks in ((scope, [add]), (scope, [add, watch]), (slow(scope), [add])):
        assert [sample.tokens for sample in one.generate(RAGGED, hooks=hooks, max_tokens=6, **GREEDY)] == expected
    settings = {"samples": 2, "max_tokens": 7, "temperature": 1.0, "stop": pt.BoundaryRule("letter", "[a-z]")}
    refilled = scope.generate(RAGGED, hooks=[add], batch_size=4, log_probs=True, **settings)
    for index, sample in enumerate(refilled):
        prompt = RAGGED[index // 2]
        logits = reference.run(prompt + sample.tokens[:-1], edits[index // 2])[0][len(prompt) - 1 :]
        assert_close(torch.tensor(sample.log_probs), logits.log_softmax(dim=1)[range(len(logits)), sample.tokens])


def sublayers(scope, reference, **_):
    sites = scope.sites(["hook_attn_out", "hook_mlp_out"], layers=0)
    acts = scope.capture(RAGGED, sites, at=-1)
    for row, tokens in enumerate(RAGGED):
        before, after = reference.run(tokens, read=["blocks.0.hook_resid_pre", "blocks.0.hook_resid_post"])[1].values()
        assert_close(acts.values[row].sum(dim=0), after[-1] - before[-1])


def attention_bias(scope, reference, **_):
    """The reference adds the bias to the mask that each attention layer is given."""
    hooks = [pt.AttentionBias(0, 2.0)]

    def add_bias(module, args, kwargs):
        mask = kwargs["attention_mask"].clone()
        mask[..., 1:, 0] += 2.0
        return args, kwargs | {"attention_mask": mask}

    found = [one.generate(RAGGED, hooks=hooks, max_tokens=4, **GREEDY) for one in (scope, slow(scope))]
    logits = scope.logits(RAGGED, hooks=hooks)[:, 0]
    layers = [m for block in reference.blocks for m in block.children() if type(m).__name__.endswith("Attention")]
    if not layers:
        return ""
    handles = [layer.register_forward_pre_hook(add_bias, with_kwargs=True) for layer in layers]
    try:
        assert_close(logits, torch.stack([reference.run(prompt)[0][-1] for prompt in RAGGED]))
        expected = [reference.greedy(prompt, 4) for prompt in RAGGED]
    finally:
        for handle in handles:
            handle.remove()
    assert [[sample.tokens for sample in samples] for samples in found] == [expected] * 2


def decoders(scope, reference, embedder, **_):
    acts, decoder = scope.capture(RAGGED[:2], at=-1), pt.Continuation(scope)
    for row, texts in enumerate(decoder.decode(acts, max_tokens=4, stop=None, **GREEDY)):
        edits = [(site, len(decoder.prompt) - 1, lambda _, v=acts[site][row, 0]: v) for site in acts.sites]
        assert texts == [reference.text_after(decoder.prompt, reference.greedy(decoder.prompt, 4, edits))]
    pair = TopicPair("tea", "jazz", paragraph_a="Hot.", paragraph_b="Cool.")
    scrub = pt.layer_scrub(scope, [pair], embedder=embedder, samples=1, max_tokens=3, temperature=0.0)
    ends = [scope.capture(document, at=document.paragraphs[-1].boundary) for document in scrub.documents]
    pure = {decoder.decode(end, max_tokens=3, temperature=0.0)[0][0] for end in ends}
    assert set(scrub.samples.text[scrub.samples.depth.isin([0, scrub.samples.depth.max()])]) == pure


def adapters(scope, reference, tmp_path, **_):
    adapter, examples = Adapter.create(scope, 2, 4, dropout=0.05), [Example(prompt, [7, 8]) for prompt in RAGGED]
    train(adapter, examples, lambda rows: [], Training(batch_size=5, rate=1e-2, epochs=2))
    adapter.save(tmp_path)
    tuned = peft.PeftModel.from_pretrained(Reference(scope.identity.name).model, tmp_path)
    with torch.no_grad():
        expected = torch.stack([tuned(input_ids=torch.tensor([prompt])).logits[0, -1] for prompt in RAGGED])
    assert_close(adapter.scope.logits(RAGGED)[:, 0], expected)
    assert not torch.allclose(scope.logits(RAGGED)[:, 0], expected, atol=1e-2)


def routers(scope, reference, **_):
    if not (sites := [site for site in scope.model.hook_dict if site.endswith("mlp.hook_expert_indices")]):
        return ""
    block = reference.blocks[int(sites[0].split(".")[1])]
    router, chosen = next(m for name, m in block.named_modules() if name.endswith(("gate", "router"))), []
    with router.register_forward_hook(lambda _, __, out: chosen.append(out[2][-1])):
        for tokens in RAGGED:
            reference.run(tokens)
    assert torch.equal(scope.capture(RAGGED, sites[0], at=-1)[sites[0]][:, 0], torch.stack(chosen))
    with pytest.raises(pt.ParascopeError, match=r"mixture of experts.*hook_expert_indices"):
        scope.capture(RAGGED, sites[0].replace("expert_indices", "post"), at=-1)
    return "yes"


FEATURES = {
    "Capture": capture,
    "Edits and generation": generation,
    "Sub-layer outputs": sublayers,
    "Attention bias": attention_bias,
    "Decoders and scrub": decoders,
    "Oracles": adapters,
    "Router choices": routers,
}


def refuse(*args, **kwargs):
    pytest.fail(f"Loading tried to start a program or open a connection: {args}")


@pytest.mark.parametrize("name", [*tiny.FAMILIES, *tiny.MORE_FAMILIES])
def test_a_family_does_what_the_manual_says(name, folder_of, embedder, tmp_path, monkeypatch):
    folder = folder_of(name, placeholder=True)
    with monkeypatch.context() as offline:
        for owner, method in ((subprocess.Popen, "__init__"), (socket.socket, "connect"), (socket, "getaddrinfo")):
            offline.setattr(owner, method, refuse)
        scope = pt.Scope.load(folder, device="cpu", dtype="float32")
    cells, reference = [], Reference(folder)
    for feature in FEATURES.values():
        try:
            cell = feature(scope=scope, reference=reference, embedder=embedder, tmp_path=tmp_path)
            cells.append("yes" if cell is None else cell)
        except pt.ParascopeError:
            cells.append("refused")
    uses = scope.explain().partition("; but")[0]
    speed = [word for word in ("unbridged", "batching", "prefixes") if word in uses]
    row = f"| {name} | {' | '.join(cells)} | {', '.join(speed)} |"
    if os.environ.get("REWRITE_DOCS"):
        PAGE.write_text(
            re.sub(rf"(?m)^\| {name} \|.*\n|(?<=\|\n)(?=\n<!-- end)", row + "\n", PAGE.read_text(), count=1)
        )
    assert row in PAGE.read_text().splitlines()
