import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from reference import script
from transformers import AutoTokenizer

import parascope_tl as pt
from parascope_tl.defaults import SMALL_MODEL
from parascope_tl.text.boundaries import PARAGRAPH, SENTENCE
from parascope_tl.text.codec import Codec
from parascope_tl.text.documents import find_paragraphs


@pytest.fixture(scope="module", params=["split", "merged", "whole", SMALL_MODEL, "openai-community/gpt2"])
def codec(request):
    style = request.param
    return Codec(AutoTokenizer.from_pretrained(style) if "/" in style else tiny.make_tokenizer(style), None)


def test_the_tiny_tokenizers_have_the_styles_they_stand_for():
    def around_blank_line(style):
        codec = Codec(tiny.make_tokenizer(style), None)
        return [piece for piece in codec.pieces(codec.encode_part("day.\n\nThe")) if "\n" in piece]

    assert [around_blank_line(style) for style in ("split", "merged", "whole")] == [["\n", "\n"], [".\n\n"], ["\n\n"]]


texts = st.sampled_from(["The tide rises.", "**Trucks**", "潮汐。", "🌊 ok", "Émile\nwrote", "1. a", "\ufffd x"])
gaps = st.sampled_from(["\n\n", "\n\n\n\n", "\r\n\r\n", "\n \t\n", " \n\n  ", "\r\n\r\n\r\n"])


@given(st.sampled_from(["", "\n", "\n\n "]), st.lists(st.tuples(texts, gaps), min_size=1, max_size=5))
def test_a_boundary_is_the_last_token_before_the_text(codec, lead, parts):
    tokens = codec.encode_part(lead + "".join(text + gap for text, gap in parts))
    paragraphs = find_paragraphs(codec.pieces(tokens), PARAGRAPH, offset=0)
    assert [paragraph.text for paragraph in paragraphs] == [text for text, _ in parts]
    before = lead
    for paragraph, (text, gap) in zip(paragraphs, parts, strict=True):
        assert before.startswith(codec.tokenizer.decode(tokens[: paragraph.boundary + 1]))
        assert not before.startswith(codec.tokenizer.decode(tokens[: paragraph.boundary + 2]))
        assert codec.tokenizer.decode(tokens[paragraph.boundary + 1 : paragraph.end]).strip() == text
        before += text + gap


def test_sentences():
    expected = ["Dr. J. Smith paid 3.50, e.g. in cash.", 'He said "Go!"', "Why?", "1. Tea", "好。", "是"]
    text = " ".join(expected[:3]) + "\n1. Tea\n\n好。是"
    assert [text[start:end] for start, end in SENTENCE.spans(text)] == expected


def test_the_rule_is_pluggable(llama):
    for rule, expected in [("sentence", ["a; b.", "C."]), (pt.BoundaryRule("clause", ";"), ["a", "b. C."])]:
        document = pt.Scope(llama.model, boundary=rule).read("Hi", "a; b. C.")
        assert [paragraph.text for paragraph in document.paragraphs] == expected


def test_ids_equal_an_untouched_tokenizers(scope, reference):
    plain = reference.tokenizer
    chat = plain.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True)["input_ids"]
    for own in (scope, pt.Scope(scope.model)):
        document = own.read("Hi", "The sea.")
        assert document.tokens[: document.paragraphs[0].boundary + 1] == chat
        assert own.codec.encode("The sea.") == plain("The sea.")["input_ids"]
        assert own.codec.encode(plain.decode(chat)).count(plain.bos_token_id) <= 1
        assert pt.Continuation(own).prompt == [plain.bos_token_id, *plain.encode("\n\n", add_special_tokens=False)]


def test_written_documents_keep_the_sampled_ids(llama):
    spelt_out = [token for letter in "The sea.\n\nThe moon" for token in llama.codec.encode_part(letter)]
    assert spelt_out != llama.codec.encode_part("The sea.\n\nThe moon")
    with script(llama, spelt_out):
        (document,) = llama.write("Hi", temperature=0.0)
    assert document.tokens[document.prompt_length : -1] == spelt_out
    assert (document.text, document.finish) == ("The sea.\n\nThe moon", "eos")
    assert document.paragraphs[1].boundary == document.prompt_length + 9
