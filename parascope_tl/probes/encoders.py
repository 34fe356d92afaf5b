"""Text encoders: what a probe needs of one, its stored embeddings, and telling whether it has changed."""

from collections.abc import Sequence
from typing import Protocol
from weakref import WeakKeyDictionary

import einops
import torch
from jaxtyping import Float
from torch import Tensor

from ..data.corpus import Corpus
from ..errors import ParascopeError
from ..files.formats import Format
from ..files.hashing import digest
from ..hooks.activations import Activations
from ..scoring.cosine import Embeddings

FORMAT = Format("embeddings", 1)

_SENTENCE = "The tide comes in twice a day."
_MARK_WIDTH = 16


class Encoder(Protocol):
    """What a probe needs of a text encoder: a `name` and `embed`. Embedder is one."""

    name: str

    def embed(self, texts: Sequence[str]) -> Embeddings:
        """A vector for each text.

        Args:
            texts: At least one.
        """


def mark_of(encoder: Encoder) -> list[float]:
    """The start of one fixed text's embedding. A folder keeps its name when it is trained again, but not this."""
    return encoder.embed([_SENTENCE]).vectors[0, :_MARK_WIDTH].tolist()


def require_unchanged(encoder: Encoder, mark: list[float] | None, artefact: str) -> None:
    if mark and not within_rounding(torch.tensor(mark_of(encoder)), torch.tensor(mark)):
        raise ParascopeError(f"{artefact} was made before the encoder {encoder.name} changed. Make it again.")


def within_rounding(found: Float[Tensor, " width"], stored: Float[Tensor, " width"]) -> bool:
    return found.shape == stored.shape and bool((found - stored).norm() <= 0.01 * stored.norm())


def context_features(acts: Activations, encoder: Encoder) -> Float[Tensor, "row input"]:
    """Embeddings of the prompt, of the last text before the row, and the mean over all the texts before it."""
    contexts = [[document.prompt, *document.texts_before(index)] for document, index in acts.sources]
    vectors = encoder.embed([text for texts in contexts for text in texts]).vectors
    by_row = vectors.split(list(map(len, contexts)))
    parts = [torch.stack([context[0], context[-1], context[1:].mean(dim=0)]) for context in by_row]
    return einops.rearrange(parts, "row part width -> row (part width)")


_hashes: WeakKeyDictionary[Encoder, str] = WeakKeyDictionary()


def _hash_once(encoder: Encoder) -> str | None:
    """Every shard asks for it, on every pass."""
    if not hasattr(type(encoder), "cache_key"):
        return None
    return _hashes.get(encoder) or _hashes.setdefault(encoder, digest(encoder)[:16])


class ShardEmbeddings:
    """An encoder for one shard's prompts and paragraphs. They are embedded once, and kept beside the corpus."""

    def __init__(self, corpus: Corpus, shard: int, encoder: Encoder) -> None:
        self.name = encoder.name
        documents = corpus.shard(shard, sites=[]).documents.values()
        texts = list(dict.fromkeys(text for doc in documents for text in doc.texts_before(len(doc.paragraphs))))
        path = corpus.folder / "embeddings" / f"{digest([encoder.name, texts])[:24]}.safetensors"
        self._places = {text: place for place, text in enumerate(texts)}
        content, is_valid = _hash_once(encoder), False
        if path.exists():
            tensors, manifest = FORMAT.load(path)
            self.all = Embeddings(**tensors)
            is_valid = manifest.get("content", content) == content and self._agrees_with(encoder)
        if not is_valid:
            self.all = encoder.embed(texts)
            FORMAT.save(path, vars(self.all), {"encoder": encoder.name, "content": content, "shard": shard})

    def _agrees_with(self, encoder: Encoder) -> bool:
        """This also serves for an encoder whose content is unknown, or has changed since it was hashed."""
        shortest = [min(self._places, key=lambda text: (not text, len(text)))]
        return within_rounding(encoder.embed(shortest).vectors[0], self.embed(shortest).vectors[0])

    def embed(self, texts: Sequence[str]) -> Embeddings:
        places = [self._places[text] for text in texts]
        return Embeddings(self.all.vectors[places], self.all.truncated[places])
