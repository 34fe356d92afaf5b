"""A corpus's training paragraphs, for the decoders that learn to write them."""

from collections.abc import Iterator, Sequence

from ..data.corpus import Corpus
from ..data.recapture import with_sites
from ..hooks.activations import Activations
from ..scope import Scope


def training_rows(corpus: Corpus, sites: Sequence[str], most: int, scope: Scope) -> Iterator[tuple[int, Activations]]:
    """Each shard's number and training rows, up to `most` rows in all."""
    taken, stored = 0, [site for site in sites if site in corpus.sites]
    for shard in range(corpus.n_shards):
        if taken < most and len(acts := corpus.shard(shard, "train", stored)[: most - taken]):
            taken += len(acts)
            yield shard, with_sites(scope, acts, sites)
    if taken < 2:
        raise corpus.empty_split("train")
