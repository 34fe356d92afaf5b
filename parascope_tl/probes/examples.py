"""A probe's inputs and targets, in chunks that are loaded when they are needed."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import einops
import torch
from jaxtyping import Float
from torch import Tensor

from ..data.corpus import Corpus
from ..data.splits import Split
from ..files.formats import Format
from ..files.hashing import digest
from ..hardware import free_bytes
from ..hooks.activations import Activations
from ..scoring.cosine import Embeddings
from .encoders import Encoder, within_rounding
from .probe import Probe, features_of

FORMAT = Format("embeddings", 1)

Chunk = tuple[Float[Tensor, "row input"], Float[Tensor, "row output"]]
Chunks = Sequence[Callable[[], Chunk]]


class Normalised:
    """Chunks as the probe's network sees them. As many as fit stay in memory."""

    def __init__(self, chunks: Chunks, probe: Probe) -> None:
        self._chunks, self._probe = chunks, probe
        self._kept: dict[int, Chunk] = {}
        self._room = free_bytes(probe.inputs.mean.device) // 4

    def __len__(self) -> int:
        return len(self._chunks)

    def __getitem__(self, index: int) -> Chunk:
        if index in self._kept:
            return self._kept[index]
        inputs, targets = self._chunks[index]()
        chunk = self._probe.inputs(inputs), self._probe.targets(targets)
        self._room -= chunk[0].nbytes + chunk[1].nbytes
        if self._room >= 0:
            self._kept[index] = chunk
        return chunk

    def __iter__(self) -> Iterator[Chunk]:
        return (self[index] for index in range(len(self)))


def corpus_chunks(corpus: Corpus, split: Split, encoder: Encoder, sites: Sequence[str]) -> Chunks:
    """Activations at `sites` or, with none, embeddings of the context, against the paragraphs' embeddings."""

    def load(shard: int) -> Chunk:
        acts, known = corpus.shard(shard, split, sites), ShardEmbeddings(corpus, shard, encoder)
        inputs = features_of(acts, sites) if sites else context_features(acts, known)
        return inputs, known.embed([paragraph.text for paragraph in acts.paragraphs]).vectors

    chunks = [partial(load, shard) for shard in range(corpus.n_shards) if len(corpus.shard(shard, split, []))]
    if not chunks:
        raise corpus.empty_split(split)
    return chunks


def context_features(acts: Activations, encoder: Encoder) -> Float[Tensor, "row input"]:
    """Embeddings of the prompt, of the last text before the row, and the mean over all the texts before it."""
    contexts = [[own.prompt, *(earlier.text for earlier in own.paragraphs[:index])] for own, index in acts.sources]
    vectors = encoder.embed([text for texts in contexts for text in texts]).vectors
    parts = [torch.stack([own[0], own[-1], own.mean(dim=0)]) for own in vectors.split(list(map(len, contexts)))]
    return einops.rearrange(parts, "row part width -> row (part width)")


class ShardEmbeddings:
    """An encoder for one shard's prompts and paragraphs. They are embedded once, and kept beside the corpus."""

    def __init__(self, corpus: Corpus, shard: int, encoder: Encoder) -> None:
        self.name = encoder.name
        documents = corpus.shard(shard, sites=[]).documents.values()
        texts = list(
            dict.fromkeys(text for own in documents for text in (own.prompt, *(p.text for p in own.paragraphs)))
        )
        path = corpus.folder / "embeddings" / f"{digest([encoder.name, texts])[:24]}.safetensors"
        self._places = {text: place for place, text in enumerate(texts)}
        if path.exists():
            self.all = Embeddings(**FORMAT.load(path)[0])
        if not (path.exists() and self._agrees_with(encoder)):
            self.all = encoder.embed(texts)
            FORMAT.save(path, vars(self.all), {"encoder": encoder.name, "shard": shard})

    def _agrees_with(self, encoder: Encoder) -> bool:
        """A folder keeps its name when it is trained again."""
        shortest = [min(self._places, key=lambda text: (not text, len(text)))]
        return within_rounding(encoder.embed(shortest).vectors[0], self.embed(shortest).vectors[0])

    def embed(self, texts: Sequence[str]) -> Embeddings:
        places = [self._places[text] for text in texts]
        return Embeddings(self.all.vectors[places], self.all.truncated[places])
