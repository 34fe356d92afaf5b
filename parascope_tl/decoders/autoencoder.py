"""The interface of a text autoencoder."""

import uuid
from abc import ABC, abstractmethod
from typing import Any, Unpack

from jaxtyping import Float
from torch import Tensor

from ..probes.encoders import Encoder
from ..text.sampling import shows_sampling
from .base import DecodingOptions


class Autoencoder(ABC):
    """Turns a text into an embedding and back. To add one, subclass it, set `encoder` and write `decode`."""

    encoder: Encoder
    """Gives a text's embedding."""
    held_out: float = 1.0
    """The test share of the corpus that it was trained on, if it was trained on one."""

    @property
    def identity(self) -> Any:
        """Stored decodings are used again while this stays the same. By default it is this object's alone."""
        return vars(self).setdefault("_identity", uuid.uuid4().hex)

    @property
    def cache_key(self) -> Any:
        """All of the autoencoder that a stored result depends on, which is its `identity`."""
        return self.identity

    @abstractmethod
    @shows_sampling()
    def decode(self, embeddings: Float[Tensor, "row width"], **settings: Unpack[DecodingOptions]) -> list[list[str]]:
        """Write embeddings out as text.

        Args:
            embeddings: One a row, in the encoder's space.
            **settings: Those that the caller of a decoder gave.

        Returns:
            For each row, a text for each sample.
        """
