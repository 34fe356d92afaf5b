"""An oracle's prompt: a slot for each layer and position, then the question."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import einops
from jaxtyping import Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..errors import ParascopeError
from ..hooks.interventions import Inject
from ..text.codec import Codec
from .config import Combination, OracleConfig


@dataclass(frozen=True)
class Query:
    vectors: Float[Tensor, "layer position d_model"]
    layers: Combination
    question: str
    source: Hashable
    """Queries with the same source have the same vectors, so they share the slots' computation."""


def numbered(sources: Sequence[Hashable]) -> list[int]:
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(source, len(numbers)) for source in sources]


class Prompter:
    def __init__(self, codec: Codec, config: OracleConfig) -> None:
        self._codec, self._config = codec, config
        ids = codec.encode_part(config.special_token)
        if len(ids) != 1:
            raise ParascopeError(
                f"The placeholder {config.special_token!r} is {len(ids)} tokens for this model, and must be one. "
                "Choose a special_token that is in its vocabulary."
            )
        self._placeholder = ids[0]
        self.tokens = lru_cache(2**16)(self._tokens)
        self.slots = lru_cache(None)(self._find_slots)

    def prompts(self, queries: Sequence[Query]) -> list[list[int]]:
        return [self.tokens(own.layers, own.vectors.shape[1], own.question) for own in queries]

    def injection(self, queries: Sequence[Query]) -> Inject:
        config = self._config
        order = "(layer position)" if config.order == "layer" else "(position layer)"
        values = [einops.rearrange(own.vectors, f"layer position d_model -> {order} d_model") for own in queries]
        return Inject(
            f"blocks.{config.hook_onto_layer}.hook_resid_post",
            at=[self.slots(own.layers, own.vectors.shape[1]) for own in queries],
            value=pad_sequence(values, batch_first=True),
            scale=config.steering_coefficient,
            detach=True,
        )

    def _prefix(self, layers: Combination, positions: int) -> str:
        repeats, slots = (1, positions) if self._config.order == "layer" else (positions, 1)
        return "".join(f"Layer: {layer}\n{self._config.special_token * slots} \n" for layer in layers) * repeats

    def _tokens(self, layers: Combination, positions: int, question: str) -> list[int]:
        if not isinstance(question, str) or not question.strip():
            raise ParascopeError(f"The question {question!r:.60} is empty or not text.")
        tokens = self._codec.encode_chat(self._prefix(layers, positions) + question, literal=True)
        assert all(tokens[slot] == self._placeholder for slot in self.slots(layers, positions))
        return tokens

    def _find_slots(self, layers: Combination, positions: int) -> list[int]:
        """Found without the question, so that a placeholder in one is only text."""
        tokens = self._codec.encode_chat(self._prefix(layers, positions) + "Why")
        slots = [place for place, token in enumerate(tokens) if token == self._placeholder]
        if len(slots) != len(layers) * positions:
            raise ParascopeError(
                f"The prompt needs {len(layers) * positions} placeholders {self._config.special_token!r}, but has "
                f"{len(slots)} once tokenised. Choose a special_token that stays one token beside itself."
            )
        return slots
