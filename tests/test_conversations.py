"""Conversations, reasoning, text in its context, and positions by meaning."""

import copy
import datetime
from dataclasses import replace

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_close, script, slow, vectors

import parascope_tl as pt
from parascope_tl.text.boundaries import PARAGRAPH, SENTENCE
from parascope_tl.text.codec import Codec
from parascope_tl.text.documents import find_paragraphs

SITE, LAST = "blocks.1.hook_resid_post", "blocks.2.hook_resid_post"
GREEDY = {"temperature": 0.0, "ignore_eos": True}
V = vectors(32)
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Name a sea."},
    {"role": "assistant", "content": "The moon pulls the sea."},
    {"role": "user", "content": "user"},
]
THINKING = tiny.CHAT_TEMPLATE.replace(
    "assistant\n", "assistant\n<think>\n{% if not enable_thinking %}</think>\n{% endif %}"
)


def with_template(scope, template, **options):
    tokenizer = tiny.make_tokenizer("merged", True)
    tokenizer.chat_template = template
    return pt.Scope(scope.model, tokenizer=tokenizer, **options)


def text_at(document, positions):
    return "".join(document.pieces[position] for position in positions)


def test_a_document_knows_its_turns(scope, reference):
    document = scope.read(CHAT, "Trucks.\n\nLoud.")
    whole = reference.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    assert document.tokens[: document.prompt_length] == whole == scope.to_tokens(CHAT)[0]
    expected = [*((m["role"], m["content"]) for m in CHAT), ("assistant", "Trucks.\n\nLoud.")]
    assert [(turn.role, text_at(document, range(turn.start, turn.end))) for turn in document.turns] == expected
    assert pt.Document.from_dict(document.to_dict()) == document
    assert scope.capture([*CHAT, {"role": "assistant", "content": document.text}]).documents[0] == document


def test_a_prefilled_reply_goes_on(scope, reference):
    (document,) = scope.write(CHAT[:3], max_tokens=4, **GREEDY)
    prompt = reference.tokenizer.apply_chat_template(CHAT[:3], continue_final_message=True, return_dict=False)
    assert document.tokens == prompt + reference.greedy(prompt, 4)
    assert document.turns[-1].text == CHAT[2]["content"] + document.text


@given(st.text(" \nTheab.é", min_size=1, max_size=12).filter(str.strip), st.sampled_from(["a", "The sea", "day. "]))
def test_a_reply_is_encoded_and_decoded_in_its_context(reference_of, text, prompt):
    tokenizer = reference_of("llama2").tokenizer
    codec = Codec(tokenizer, None)
    context = tokenizer.encode(prompt)
    for literal in (False, True):
        tokens = codec.encode_after(context, text, literal=literal)
        assert tokenizer.decode(context + tokens, skip_special_tokens=True) == prompt + text
        assert codec.decode_after(context, tokens) == text == "".join(codec.pieces(tokens, context))


def test_a_llama_2_tokenizer_adds_and_drops_no_space(folder_of, reference_of):
    scope, tokenizer = pt.Scope.load(folder_of("llama2")), reference_of("llama2").tokenizer
    assert scope.read("a.", "\n\nThe sea", chat=False).tokens == tokenizer.encode("a.\n\nThe sea")
    assert scope.read("", "The sea", chat=False).tokens == tokenizer.encode("The sea")
    assert scope.read("a", "The sea").text == "The sea"
    with script(scope, tokenizer.encode("The sea", add_special_tokens=False)):
        assert scope.generate(["a"], temperature=0)[0].text == " The sea"


def test_a_template_prints_a_fixed_date_that_can_be_set(llama):
    dated = "{{ strftime_now('%d %B %Y') }}" + tiny.CHAT_TEMPLATE
    assert llama.codec.decode(with_template(llama, dated).prompt_tokens("Hi")).startswith("01 January 2026<")
    for date in ("2031-05-06", datetime.date(2031, 5, 6)):
        assert llama.codec.decode(with_template(llama, dated, date=date).prompt_tokens("Hi")).startswith("06 May 2031<")


@pytest.mark.parametrize("rule", [PARAGRAPH, SENTENCE])
@pytest.mark.parametrize(
    "marks",
    [
        ("<think>\n", "\n</think>\n\n"),
        ("[THINK]", "[/THINK]"),
        ("<|channel>thought\n", "<channel|>"),
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ],
)
def test_reasoning_is_told_from_the_answer_and_markers_are_no_units(marks, rule):
    text = f"{marks[0]}Hmm.\n\nYes.{marks[1]}The sea."
    found = find_paragraphs(list(text), rule, 0)
    assert [(unit.text, unit.part) for unit in found] == [
        ("Hmm.", "reasoning"),
        ("Yes.", "reasoning"),
        ("The sea.", "answer"),
    ]
    assert [text[unit.boundary + 1 : unit.end] for unit in found] == ["Hmm.", "Yes.", "The sea."]


def test_a_template_can_open_the_reasoning(llama):
    scope = with_template(llama, THINKING)
    document = scope.read("Hi", "Hmm.\n</think>\n\nThe sea.\n\nMore.", thinking=True)
    assert (document.reasoning, document.answer) == ("Hmm.", "The sea.\n\nMore.")
    assert [p.text for p in scope.capture(document, at=pt.Boundaries("answer")).paragraphs] == ["The sea.", "More."]
    assert scope.read("Hi", "The sea.").answer == "The sea."
    assert with_template(llama, THINKING, thinking=True).read("Hi", "The sea.").reasoning == "The sea."


@pytest.mark.parametrize(
    ("at", "text"),
    [
        (pt.Span("moon pulls"), " moon pulls"),
        (pt.Span("sea", occurrence=-1), " sea"),
        (pt.Span("Trucks are"), "Trucks are"),
        (pt.Turn("user", 0), "Name a sea."),
        (pt.Turn("system", last=True), "."),
        (pt.Matching("lou"), " loud"),
        (slice(1, 3), "<|im_start|>s"),
        ([[2], []], "s"),
    ],
)
def test_positions_by_meaning_are_the_same_in_a_capture_and_an_edit(llama, reference_of, at, text):
    documents = [llama.read(CHAT, "Trucks are loud")] * 2
    acts = llama.capture(documents, SITE, at=at)
    positions = [row.position for row in acts.rows if row.document == 0]
    assert text_at(documents[0], positions) == text
    edits = [(SITE, position, lambda h: h + V) for position in positions]
    states = reference_of("llama").run(documents[0].tokens, read=[SITE])[1][SITE]
    assert_close(acts.values[: len(positions), 0], states[positions])
    found = llama.logits(documents, hooks=[pt.Add(SITE, at=at, value=V)])[0, 0]
    assert_close(found, reference_of("llama").run(documents[0].tokens, edits)[0][-1])


def test_every_token_of_texts_of_unequal_length(scope, reference):
    acts = scope.capture(["The sea", "The moon pulls the sea"], LAST, at="all")
    expected = [reference.run(document.tokens, read=[LAST])[1][LAST] for document in acts.documents.values()]
    assert_close(acts.values[:, 0], torch.cat(expected))


def test_a_selector_stays_where_it_was_before_the_reply(llama):
    steer = pt.Add(SITE, at=pt.Turn(), value=V)
    (document,) = llama.write("Name a sea.", hooks=[steer], max_tokens=6, **GREEDY)
    logits = llama.logits(document, at=slice(document.prompt_length - 1, -1), hooks=[steer])
    assert logits.argmax(dim=-1).flatten().tolist() == document.tokens[document.prompt_length :]


@pytest.mark.parametrize("at", ["boundaries", pt.Matching("[a-h]")])
def test_an_edit_fires_at_tokens_that_the_model_generates(llama, reference_of, at):
    scope = pt.Scope(llama.model, tokenizer=llama.tokenizer, boundary=pt.BoundaryRule("letter", "[a-h]"))
    steer, settings = pt.Add(SITE, at=at, value=V), {"samples": 4, "max_tokens": 24, "temperature": 1.0, "chat": False}
    documents, acts = scope.write_and_capture(["The sea"], LAST, hooks=[steer], **settings)
    assert documents == slow(scope).write(["The sea"], hooks=[steer], **settings)
    assert documents != scope.write(
        ["The sea"], hooks=[pt.Add(SITE, at=-1, value=V * (at == "boundaries"))], **settings
    )
    assert_close(acts.values, scope.capture(documents, LAST, hooks=[steer]).values)
    document = scope.read("The sea", "XYa ZZbW", chat=False)
    positions = (pt.Boundaries() if at == "boundaries" else at).find(document)
    edits = [(SITE, position, lambda h: h + V) for position in positions]
    if at == "boundaries":  # the space after a separator also stands before a new unit
        edits.append((SITE, positions[1] - 1, lambda h: h + V))
    assert_close(scope.logits(document, hooks=[steer])[0, 0], reference_of("llama").run(document.tokens, edits)[0][-1])


def test_edits_take_heads_patterns_and_a_scale_for_each_row(scope, reference):
    prompts, value = [[5, 6, 7]] * 3, vectors(4, 8)
    edit = pt.Add("blocks.[01].attn.hook_z", at=-1, value=value, heads=[[0], [1, 3], [1, 3]], scale=[1.0, 1.0, -2.0])
    for found, heads, scale in zip(scope.logits(prompts, hooks=[edit])[:, 0], edit.heads, edit.scale, strict=True):
        added = (scale * value * torch.tensor([[head in heads] for head in range(4)])).flatten()
        edits = [(f"blocks.{layer}.attn.hook_z", 2, lambda h, added=added: h + added) for layer in (0, 1)]
        assert_close(found, reference.run(prompts[0], edits)[0][-1])


REFUSING = (
    "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + tiny.CHAT_TEMPLATE
)
SKIPPING = tiny.CHAT_TEMPLATE.replace("in messages", "in messages if m.role != 'system'")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda s: s.capture(CHAT, at=pt.Span("a river")), "'a river' is not in the text. Give it with the same case"),
        (
            lambda s: s.capture(CHAT, at=pt.Span("sea")),
            "occurs 2 times. Lengthen it, or choose one with occurrence=0 to 1",
        ),
        (lambda s: s.generate(CHAT, hooks=[pt.Ablate(SITE, pt.Span("sea"))]), "Ablate at .*row 0.*occurs 2 times"),
        (lambda s: s.capture(CHAT, at=pt.Turn("tool")), "no tool turn.*Its turns are system, user, assistant, user"),
        (lambda s: s.capture("The sea", at=pt.Turn()), "Pass a conversation"),
        (lambda s: s.capture("The sea", at=pt.Matching("x")), "names no token"),
        (lambda s: with_template(s, REFUSING).write(CHAT), r"refuses the roles system.*No system role.*first user"),
        (lambda s: with_template(s, SKIPPING).write(CHAT), "leaves out message 0, which has the role 'system'"),
        (lambda s: s.write([{"role": "user", "text": "Hi"}]), "Message 0.*`content`"),
        (lambda s: s.write(CHAT, chat=False), "needs the chat template"),
        (lambda s: s.write("Hi", thinking=True), "no thinking mode"),
        (lambda s: with_template(s, THINKING).write("Hi", chat=False, thinking=True), "no thinking mode"),
        (lambda s: with_template(s, THINKING, date="May"), "Write it as in 2026-01-01"),
        (lambda s: s.logits("Hi", hooks=[pt.Ablate("attn.hook_z", heads=4)]), "no head 4. Use heads from 0 to 3"),
        (lambda s: s.logits("Hi", hooks=[pt.Ablate(SITE, heads=0)]), "no head axis"),
        (lambda s: s.logits("Hi", hooks=[pt.Add(SITE, value=V, scale=[1, 2])]), "2 scales for 1 rows"),
    ],
)
def test_a_mistake_names_its_cause_and_fix(llama, mistake, message):
    with pytest.raises(pt.ParascopeError, match=message):
        mistake(llama)


@pytest.mark.parametrize("middle", ["</think>", "<b>", "<"])
def test_streaming_pauses_at_each_paragraph_but_not_at_half_a_marker(llama, middle):
    with script(llama, f"Aa\n\n{middle}\n\nBb\n\nCc"):
        *pauses, (document, _) = llama.stream("Hi", "blocks.1.hook_resid_post", max_tokens=40, temperature=0)
    assert [acts.rows[0].position for _, acts in pauses] == [paragraph.boundary for paragraph in document.paragraphs]
    assert_close(torch.cat([acts.values for _, acts in pauses]), llama.capture(document, pauses[0][1].sites).values)


def test_an_edit_is_at_the_end_of_a_prefill_in_every_call_that_predicts(llama):
    chat = [{"role": "user", "content": "Hi"}, {"role": "Assistant", "content": "The tide rises"}]
    hooks = [pt.Add("blocks.1.hook_resid_post", -1, 3 * vectors(32))]
    (sample,) = llama.generate(chat, hooks=hooks, max_tokens=1, temperature=0, log_probs=True)
    from_logits = llama.logits(chat, hooks=hooks)[0, 0].log_softmax(dim=0)[sample.tokens]
    assert_close(from_logits, torch.tensor(sample.log_probs))
    assert_close(from_logits, llama.log_probs(chat, [sample.tokens], hooks=hooks))
    assert llama.capture(chat).paragraphs[0].text == "The tide rises"


def test_a_contrast_conversation_has_turns(llama):
    contrast, edit = [{"role": "user", "content": "Hi you"}], pt.Ablate("blocks.0.hook_resid_post", pt.Turn("user"))
    span = llama.write([contrast], max_tokens=1)[0].turns[-2]
    by_meaning, by_number = (
        llama.generate([[5, 6]], guidance=pt.Guidance([contrast], hooks=[replace(edit, at=at)]), max_tokens=6)
        for at in (edit.at, list(range(span.start, span.end)))
    )
    assert by_meaning == by_number


def test_thinking_needs_a_template_that_has_it(llama):
    scope = pt.Scope(llama.model, tokenizer=copy.deepcopy(llama.tokenizer))
    scope.tokenizer.chat_template = "{{ messages[0].content }}"
    with pytest.raises(pt.ParascopeError, match="no thinking mode"):
        scope.prompt_tokens("Hi", thinking=True)
    scope.tokenizer.chat_template += "{% if enable_thinking %}<think>{% endif %}"
    assert scope.codec.decode(scope.prompt_tokens("Hi", thinking=True)).endswith("Hi<think>")
