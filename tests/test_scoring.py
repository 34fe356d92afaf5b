import numpy as np
import pytest
import scipy.spatial
import scipy.stats
from sentence_transformers import SentenceTransformer

from parascope_tl.scoring.statistics import mean_interval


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
