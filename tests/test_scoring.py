import json

import numpy as np
import pandas as pd
import pytest
import scipy.spatial
import scipy.stats
import sentencepiece
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import StaticEmbedding
from transformers import RemBertConfig, RemBertForSequenceClassification

import parascope_tl as pt
from parascope_tl.analysis.results import paired_differences
from parascope_tl.scoring.bleurt import Bleurt
from parascope_tl.scoring.cosine import Embeddings
from parascope_tl.scoring.statistics import mean_interval
from parascope_tl.scoring.table import cosine_and_specificity, lookahead


def test_cosine_equals_sentence_transformers_and_counts_truncation(embedder):
    references, candidates = ["The tide.", "Moon", "x9" * 80, "Moon"], ["Trucks are loud.", "Moon", "", "sea"]
    scores = embedder.cosine(references, candidates)
    plain = SentenceTransformer(embedder.name, device="cpu")
    pairs = zip(plain.encode(references), plain.encode(candidates), strict=True)
    assert list(scores.cosine) == pytest.approx([1 - scipy.spatial.distance.cosine(*pair) for pair in pairs], abs=1e-5)
    assert list(scores.truncated) == [False, False, True, False]


def test_the_interval_agrees_with_scipy_and_widens_for_groups():
    values = np.random.default_rng(0).exponential(size=200)
    expected = scipy.stats.bootstrap([values], np.mean, method="percentile", random_state=0).confidence_interval
    assert mean_interval(values) == pytest.approx((values.mean(), *expected), abs=0.015)
    # Copies within a document are no new evidence.
    assert mean_interval(values.repeat(5), np.arange(200).repeat(5)) == pytest.approx(mean_interval(values))
    assert np.isnan(mean_interval([1.0, 2.0], [0, 0]).low)


class Lookup:
    """An embedder whose vectors are given."""

    def __init__(self, vectors):
        self.vectors = vectors

    def embed(self, texts):
        return Embeddings(
            torch.stack([self.vectors[text] for text in texts]), torch.zeros(len(texts), dtype=torch.bool)
        )


def test_specificity_compares_with_the_later_long_paragraphs_of_the_same_document():
    table = pd.DataFrame(
        {
            "document": [0, 0, 0, 0, 1],
            "paragraph": [0, 1, 2, 3, 0],
            "tokens": [30, 30, 2, 30, 30],
            "reference": ["one", "two", "short", "four", "other"],
            "candidate": ["g1", "g2", "g3", "g4", "g5"],
        }
    )
    vectors = dict(zip(table.reference, torch.eye(5), strict=True))
    guesses = torch.tensor([[0.5, 0.4, 0.9, 0.3, 0.3], [0.0, 0.1, 0.3, 0.3, 0.3], *[[0.3] * 5] * 3])
    scores = cosine_and_specificity(table, Lookup(vectors | dict(zip(table.candidate, guesses, strict=True))))
    np.testing.assert_array_equal(scores.specific, [1, 0, 0, np.nan, np.nan])
    np.testing.assert_array_equal(scores.chance, [1 / 3, 1 / 2, 1 / 2, np.nan, np.nan])


@given(st.lists(st.tuples(*[st.integers(0, top) for top in (1, 3, 1, 5)]), min_size=1, max_size=12))
def test_specificity_equals_its_definition(paragraphs):
    vectors = dict(enumerate(torch.randn(6, 4, generator=torch.Generator().manual_seed(0))))
    table = pd.DataFrame(paragraphs, columns=["document", "reference", "tokens", "candidate"])
    table["paragraph"] = table.groupby("document").cumcount()
    scores = cosine_and_specificity(table, Lookup(vectors), min_tokens=1)
    for row, found in zip(table.itertuples(), scores.itertuples(), strict=True):
        later = table[(table.document == row.document) & (table.paragraph > row.paragraph) & (table.tokens == 1)]
        rivals = [vectors[row.candidate] @ vectors[text] for text in set(later.reference) - {row.reference}]
        cosine = float(vectors[row.candidate] @ vectors[row.reference])
        expected = (cosine > max(rivals).item(), 1 / (len(rivals) + 1)) if rivals else (np.nan, np.nan)
        np.testing.assert_allclose((found.cosine, found.specific, found.chance), (cosine, *expected), atol=1e-5)


def test_specificity_holds_a_vector_for_each_text_and_not_for_each_pair(embedder, monkeypatch):
    sizes, embed = [], embedder.embed
    monkeypatch.setattr(embedder, "embed", lambda texts: sizes.append(len(texts)) or embed(texts))
    texts = [f"{n}" for n in range(100)]
    table = pd.DataFrame({"document": 0, "paragraph": range(100), "tokens": 30, "reference": texts, "candidate": "a"})
    assert cosine_and_specificity(table, embedder).chance[0] == 1 / 100
    assert sizes == [101]


def test_lookahead_reads_the_cheat_curve():
    curve = {0: 0.1, 1: 0.2, 5: 0.6, 10: 0.7}
    assert [lookahead(score, curve) for score in (0.0, 0.2, 0.4, 0.65, 0.9)] == pytest.approx([0, 1, 3, 7.5, np.inf])


def test_pairing_finds_a_small_steady_gain():
    base = np.random.default_rng(0).normal(size=50)
    parts = [
        pd.DataFrame({"method": m, "document": range(50), "paragraph": 0, "cosine": base + gain})
        for m, gain in [("a", 0.01), ("b", 0), ("c", 0)]
    ]
    assert list(paired_differences(pd.concat(parts), "cosine", "b").verdict) == ["above", "not told apart"]


def test_bleurt_loads_the_published_layout(tmp_path):
    with (tmp_path / "spm.model").open("wb") as file:
        sentences = iter(tiny.TRAINING_TEXT[0].split("\n\n"))
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=sentences,
            model_writer=file,
            vocab_size=34,
            hard_vocab_limit=False,
            control_symbols="[CLS],[SEP]",
            minloglevel=2,
        )
    sizes = {
        "vocab_size": 40,
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 16,
        "initializer_range": 0.5,
    }
    torch.manual_seed(0)
    plain = RemBertForSequenceClassification(RemBertConfig(**sizes, input_embedding_size=8, num_labels=1)).eval()
    weights = {
        name.replace("rembert.", "bleurt.").replace("embedding_hidden_mapping_in", "embedding_projection"): weight
        for name, weight in plain.state_dict().items()
    }
    save_file(weights | {"bleurt.embeddings.position_ids": torch.arange(512)[None]}, tmp_path / "model.safetensors")
    published = {"model_type": "bleurt", "embedding_size": 8, "id2label": {"0": "LABEL_0"}}
    (tmp_path / "config.json").write_text(json.dumps(sizes | published))

    pairs = [("The tide rises.", "The moon"), ("sea", ""), ("a day " * 400, "loud")]
    scores = Bleurt(str(tmp_path), "cpu").score(*zip(*pairs, strict=True))
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "spm.model"))
    for (reference, candidate), found in zip(pairs, scores.bleurt, strict=True):
        second = [*pieces.encode(candidate), pieces["[SEP]"]]
        first = [pieces["[CLS]"], *pieces.encode(reference)[: 510 - len(second)], pieces["[SEP]"]]
        segments = torch.tensor([[0] * len(first) + [1] * len(second)])
        assert found == pytest.approx(
            plain(torch.tensor([first + second]), token_type_ids=segments).logits.item(), abs=1e-4
        )
    assert list(scores.bleurt_truncated) == [False, False, True]


def test_a_static_embedder(llama, tmp_path):
    torch.manual_seed(0)
    model = SentenceTransformer(modules=[StaticEmbedding(llama.tokenizer.backend_tokenizer, embedding_dim=8)])
    model.save(str(tmp_path))
    found = pt.Embedder(str(tmp_path), "cpu").cosine(["The sea"], ["Trucks"])
    assert found.cosine[0] == pytest.approx(float(model.similarity(*model.encode(["The sea", "Trucks"]))), abs=1e-5)


def test_specificity_keeps_each_models_documents_apart(embedder):
    tables = [
        pd.DataFrame({"paragraph": [0, 1], "reference": story, "candidate": story[0], "model": name})
        for name, story in tiny.STORIES.items()
    ]
    table = pd.concat(tables, ignore_index=True).assign(document=0, tokens=30)
    assert list(cosine_and_specificity(table, embedder).chance.dropna()) == [0.5] * len(tables)
    assert list(cosine_and_specificity(table, embedder).specific.dropna()) == [1] * len(tables)
    with pytest.raises(pt.ParascopeError, match="several references"):
        cosine_and_specificity(table.drop(columns="model"), embedder)
