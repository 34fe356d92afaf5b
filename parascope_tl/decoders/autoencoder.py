"""The interface of a text autoencoder."""

from abc import ABC, abstractmethod
from typing import Any

from jaxtyping import Float
from torch import Tensor

from ..maps.examples import Encoder


class Autoencoder(ABC):
    """Subclass it, set `encoder` and write `decode` to add your own."""

    encoder: Encoder
    held_out: float = 1.0
    """The test share of the corpus that it was trained on, if it was trained on one."""

    @property
    def identity(self) -> Any:
        """Changes whenever the decoded texts would, so that stored ones are not reused wrongly."""
        return self.encoder.name

    @abstractmethod
    def decode(self, embeddings: Float[Tensor, "row width"], **settings: Any) -> list[list[str]]:
        """Each row's samples. `settings` are those of a decoder."""
