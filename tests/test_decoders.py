import pytest
import tiny
import torch
from reference import Fixed, Reference

import parascope_tl as pt
from parascope_tl.analysis.comparison import Cached, decode_all, held_out_rows, standard_decoders, with_shuffled
from parascope_tl.decoders import lora_autoencoder
from parascope_tl.decoders.baselines import AutoDecoded, Cheat, Regenerated
from parascope_tl.decoders.controls import PreviousParagraph, Shuffled
from parascope_tl.decoders.lora_autoencoder import AutoencoderConfig, LoraAutoencoder, train_autoencoder
from parascope_tl.decoders.tae import Reranked
from parascope_tl.files.cache import Cache
from parascope_tl.oracle.trainer import Training

GREEDY = {"temperature": 0.0, "max_tokens": 20}
TEXTS = [text for story in tiny.STORIES.values() for text in story]


@pytest.fixture(scope="module")
def probe(corpus, embedder):
    return pt.fit_probe(corpus, embedder)


@pytest.fixture(scope="module")
def autoencoder(corpus, llama, embedder, tmp_path_factory):
    """Trained, saved and loaded again."""
    folder, training = tmp_path_factory.mktemp("autoencoder"), Training(epochs=25, batch_size=16, rate=1e-2)
    train_autoencoder(corpus, folder, llama, embedder, design=AutoencoderConfig(tokens=20, rank=8), training=training)
    return LoraAutoencoder.load(folder)


def share_exact(decoder, acts):
    guesses = decoder.decode(acts, **GREEDY)
    return sum(texts == [truth.text] for texts, truth in zip(guesses, acts.paragraphs, strict=True)) / len(acts)


def test_tae_reads_held_out_paragraphs_and_shuffling_takes_that_away(corpus, probe, autoencoder):
    acts, tae = corpus.take("test")[::2], pt.TAE(probe, autoencoder)
    assert share_exact(AutoDecoded(autoencoder), acts) == 1
    assert share_exact(tae, acts) > 0.7
    assert share_exact(Shuffled(tae), acts) < 0.5


def test_reranking_keeps_the_sample_nearest_to_the_probe(corpus, probe, embedder):
    class EveryText(pt.Decoder):
        name = "every text"

        def guess(self, acts, samples, **settings):
            return [(TEXTS * 2)[:samples]] * len(acts)

    acts, decoder = corpus.take("test")[::2], Reranked(EveryText(), probe, embedder, candidates=6)
    nearest = (probe.predict(acts) @ embedder.embed(TEXTS).vectors.T).argmax(dim=1)
    assert decoder.decode(acts, samples=2) == [[TEXTS[place]] * 2 for place in nearest]


def test_cheat_and_regenerated_equal_the_reference(llama, folder_of):
    reference, document = Reference(folder_of("llama")), llama.read("Hi", "The tide rises.\n\nThe moon pulls the sea.")
    acts, settings = llama.capture(document, [])[1], {"temperature": 0.0, "max_tokens": 5}
    shown, context = (
        reference.tokenizer.encode("The moon", add_special_tokens=False),
        document.tokens[: acts.rows[0].position + 1],
    )
    cheated = shown + reference.greedy(pt.Blind(llama).prompt + shown, 5)
    assert Cheat(llama, 2).decode(acts, **settings) == [[reference.tokenizer.decode(cheated).split("\n\n")[0].strip()]]
    expected = reference.tokenizer.decode(reference.greedy(context, 5)).strip()
    assert Regenerated(llama).decode(acts, **settings) == [[expected]]


def test_decoders_do_not_repeat_the_draws_that_wrote_the_document(llama):
    settings = {"temperature": 2.0, "max_tokens": 8, "seed": 0}
    acts = llama.capture(llama.write("Hi", **settings), [])[0]
    assert Regenerated(llama).decode(acts, **settings) != [[acts.paragraphs[0].text]]


def test_only_decoders_that_say_so_see_the_true_paragraph(llama, corpus, embedder, probe, autoencoder):
    decoders = with_shuffled(standard_decoders(llama, probe, pt.fit_probe(corpus, embedder, sites=[]), autoencoder))
    sites = llama.sites() + probe.sites
    first, second = (
        llama.capture([llama.read(prompt, f"Hot, green?\n\n{ending}") for prompt in ("1 tea", "2 tea")], sites)[[1, 3]]
        for ending in (TEXTS[0], TEXTS[2])
    )
    for decoder in decoders:
        assert (decoder.decode(first, **GREEDY) != decoder.decode(second, **GREEDY)) == decoder.sees_truth, decoder


def test_the_previous_paragraph_of_the_first_is_the_prompt(llama):
    assert PreviousParagraph().decode(llama.capture(llama.read("Hi", "One.\n\nTwo."), [])) == [["Hi"], ["One."]]


def test_missing_sites_are_captured_and_decodings_are_remembered(llama, corpus, tmp_path, monkeypatch):
    decoder = Cached(pt.Continuation(llama), Cache(tmp_path))
    acts = held_out_rows(llama, corpus, [decoder], documents=3)
    assert torch.equal(acts.values, llama.capture(list(acts.documents.values())).values)
    table = decode_all([decoder], acts, max_tokens=4)
    monkeypatch.setattr(pt.Continuation, "guess", None)
    assert decode_all([decoder], acts, max_tokens=4).equals(table)
    with pytest.raises(TypeError):
        decode_all([decoder], acts, max_tokens=5)


def test_regenerating_near_the_end_of_the_context(llama):
    acts = llama.capture(llama.read("Hi", "9" * 480 + "\n\nThe sea."), [])
    assert [len(samples) for samples in Regenerated(llama).decode(acts, samples=2, max_tokens=30)] == [2, 2]


@pytest.mark.parametrize("guesses", [["one", "two"], [["one"]], [["one"], []], [[1], [2]]])
def test_guesses_of_another_shape_are_refused(llama, guesses):
    with pytest.raises(pt.ParascopeError, match="a list of texts for each of the 2 rows"):
        Fixed(guesses).decode(llama.capture([[5], [6]], at=-1))


def test_an_autoencoders_model_takes_the_type_of_the_studied_one(trained, folder_of):
    other = pt.Scope.load(folder_of("qwen3"), device="cpu", dtype="float16")
    assert LoraAutoencoder.load(trained.folder / "autoencoder", other).adapter.scope.dtype == torch.float16


def test_an_autoencoder_trains_on_each_text_as_it_follows_the_prompt(
    corpus, embedder, folder_of, tmp_path, monkeypatch
):
    """Encoded alone, a text gains a space under a tokenizer like Llama 2's."""
    scope, examples = pt.Scope.load(folder_of("llama2"), device="cpu", dtype="float32"), []
    monkeypatch.setattr(lora_autoencoder, "train", lambda _, given, *rest: examples.extend(given) or {})
    train_autoencoder(corpus, tmp_path, scope, embedder, paragraphs=2)
    for example, truth in zip(examples, corpus.take("train", sites=[]).paragraphs[:2], strict=True):
        assert scope.tokenizer.decode(example.prompt + example.answer[:-1]).endswith(f"\n{truth.text}")
