"""The interface of a text autoencoder."""

import uuid
from abc import ABC, abstractmethod
from typing import Any

from jaxtyping import Float
from torch import Tensor

from ..probes.encoders import Encoder


class Autoencoder(ABC):
    """Subclass it, set `encoder` and write `decode` to add your own."""

    encoder: Encoder
    held_out: float = 1.0
    """The test share of the corpus that it was trained on, if it was trained on one."""

    @property
    def identity(self) -> Any:
        """Stored decodings are used again while this stays the same. By default it is this object's alone."""
        return vars(self).setdefault("_identity", uuid.uuid4().hex)

    @property
    def cache_key(self) -> Any:
        return self.identity

    @abstractmethod
    def decode(self, embeddings: Float[Tensor, "row width"], **settings: Any) -> list[list[str]]:
        """Each row's samples. `settings` are those of a decoder."""
