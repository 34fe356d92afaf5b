"""What a probe needs of a text encoder, and telling whether the one behind a name has changed."""

from collections.abc import Sequence
from typing import Protocol

import torch
from jaxtyping import Float
from torch import Tensor

from ..errors import ParascopeError
from ..scoring.cosine import Embeddings

_SENTENCE = "The tide comes in twice a day."
_MARK_WIDTH = 16


class Encoder(Protocol):
    name: str

    def embed(self, texts: Sequence[str]) -> Embeddings: ...


def mark_of(encoder: Encoder) -> list[float]:
    """The start of one fixed text's embedding. A folder keeps its name when it is trained again, but not this."""
    return encoder.embed([_SENTENCE]).vectors[0, :_MARK_WIDTH].tolist()


def require_unchanged(encoder: Encoder, mark: list[float] | None, artefact: str) -> None:
    if mark and not within_rounding(torch.tensor(mark_of(encoder)), torch.tensor(mark)):
        raise ParascopeError(f"{artefact} was made before the encoder {encoder.name} changed. Make it again.")


def within_rounding(found: Float[Tensor, " width"], stored: Float[Tensor, " width"]) -> bool:
    return found.shape == stored.shape and bool((found - stored).norm() <= 0.01 * stored.norm())
