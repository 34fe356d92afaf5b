"""A corpus's training paragraphs, for the decoders that learn to write them."""

from collections.abc import Iterator, Sequence

from jaxtyping import Float
from torch import Tensor

from ..data.corpus import Corpus
from ..data.recapture import with_sites
from ..hooks.activations import Activations
from ..probes.encoders import Encoder, ShardEmbeddings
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


def answer_tokens(scope: Scope, acts: Activations) -> list[list[int]]:
    """Each row's paragraph in `scope`'s tokens, with an EOS if it really ended."""
    eos = scope.tokenizer.eos_token_id
    return [
        scope.codec.encode_part(document.paragraphs[index].text) + ([] if document.is_cut(index) else [eos])
        for document, index in acts.sources
    ]


def embeddings_of(corpus: Corpus, shard: int, acts: Activations, encoder: Encoder) -> Float[Tensor, "row width"]:
    return ShardEmbeddings(corpus, shard, encoder).embed([paragraph.text for paragraph in acts.paragraphs]).vectors
