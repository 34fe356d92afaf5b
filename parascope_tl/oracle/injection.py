"""How activations enter an oracle: the prompt with its slots, and the hooks that fill them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import einops
from jaxtyping import Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..errors import ParascopeError
from ..hooks.interventions import AttentionBias, Hook, Inject, Patch
from ..hooks.positions import At
from ..text.codec import Codec
from .config import Combination, OracleConfig, sites_of


@dataclass(frozen=True)
class Query:
    """One question about the vectors of some layers."""

    vectors: Float[Tensor, "layer position d_model"]
    layers: Combination
    question: str


def own_layer_hooks(states: Mapping[str, Tensor], at: At, bias: float) -> list[Hook]:
    """Put each state back at the site that it was read from, and draw the later tokens' attention to those slots."""
    return [*(Patch(site, at=at, value=value) for site, value in states.items()), AttentionBias(at, bias)]


def request_tokens(codec: Codec, text: str, question: str = "") -> list[int]:
    """A text and a question up to where the answer starts: a user's turn or, for a base model, a document."""
    request = text + (_after_text(codec, question) if question else "")
    if codec.tokenizer.chat_template:
        return codec.encode_chat(request, literal=True)
    return [codec.start, *codec.encode_after([codec.start], f"{request}\nAnswer:", literal=True)]


def _after_text(codec: Codec, question: str) -> str:
    return f"\n{question}" if codec.tokenizer.chat_template else f"\nQuestion: {question}"


class Injection(ABC):
    """An injection format. Asking and training use nothing else of it."""

    def __init__(self, codec: Codec, config: OracleConfig) -> None:
        self._codec, self._config = codec, config
        self.tokens = lru_cache(2**16)(self._tokens)
        self.slots = lru_cache(None)(self._slots)

    @staticmethod
    def of(codec: Codec, config: OracleConfig) -> "Injection":
        return (OwnLayer if config.injection == "own-layer" else Released)(codec, config)

    def prompts(self, queries: Sequence[Query]) -> list[list[int]]:
        return [self.tokens(query.layers, query.vectors.shape[1], query.question) for query in queries]

    @abstractmethod
    def hooks(self, queries: Sequence[Query]) -> list[Hook]:
        """The edits that fill the slots of `prompts(queries)`."""

    @abstractmethod
    def _tokens(self, layers: Combination, positions: int, question: str) -> list[int]:
        """The prompt, up to where the answer starts."""

    @abstractmethod
    def _slots(self, layers: Combination, positions: int) -> list[int]:
        """Found without the question, so that a placeholder in one is only text."""


class OwnLayer(Injection):
    """A slot for each position, which gets each layer's state at that same layer. A frozen model can read it."""

    def __init__(self, codec: Codec, config: OracleConfig) -> None:
        super().__init__(codec, config)
        # Two requests that differ in one letter show what the template puts before and after it.
        first, second = (request_tokens(codec, f"Text: {letter}") for letter in "ab")
        self._start, self._end = _common_start(first, second), _common_start(first[::-1], second[::-1])[::-1]
        if not (placeholder := codec.encode_after(self._start, config.special_token)):
            raise ParascopeError("The placeholder is empty. Give a short text, such as ' ?'.")
        self._placeholder = placeholder[-1]

    def hooks(self, queries: Sequence[Query]) -> list[Hook]:
        hooks: list[Hook] = []
        for layers in dict.fromkeys(query.layers for query in queries):
            # A batch may mix sets of layers. Each set's hooks give the other rows no position.
            nothing = queries[0].vectors.new_empty(len(layers), 0, queries[0].vectors.shape[-1])
            vectors = [query.vectors if query.layers == layers else nothing for query in queries]
            rows = [einops.rearrange(row, "layer position d -> position layer d") for row in vectors]
            states = dict(zip(sites_of(layers), pad_sequence(rows, batch_first=True).unbind(2), strict=True))
            hooks += own_layer_hooks(states, [self.slots(layers, len(row)) for row in rows], self._config.slot_bias)
        return hooks

    def _tokens(self, layers: Combination, positions: int, question: str) -> list[int]:
        before = self._start + [self._placeholder] * positions
        return before + self._codec.encode_after(before, _after_text(self._codec, question), literal=True) + self._end

    def _slots(self, layers: Combination, positions: int) -> list[int]:
        return list(range(len(self._start), len(self._start) + positions))


class Released(Injection):
    """A slot for each layer and position, all added at one early layer. Only a trained adapter can read it."""

    def __init__(self, codec: Codec, config: OracleConfig) -> None:
        super().__init__(codec, config)
        ids = codec.encode_after(codec.encode_part("Layer: 0\n"), config.special_token)
        if len(ids) != 1:
            raise ParascopeError(
                f"The placeholder {config.special_token!r} is {len(ids)} tokens for this model, and must be one. "
                "Choose a special_token that is in its vocabulary."
            )
        self._placeholder = ids[0]

    def hooks(self, queries: Sequence[Query]) -> list[Hook]:
        config = self._config
        order = "(layer position)" if config.order == "layer" else "(position layer)"
        values = [einops.rearrange(query.vectors, f"layer position d -> {order} d") for query in queries]
        return [
            Inject(
                f"blocks.{config.hook_onto_layer}.hook_resid_post",
                at=[self.slots(query.layers, query.vectors.shape[1]) for query in queries],
                value=pad_sequence(values, batch_first=True),
                scale=config.steering_coefficient,
                detach=True,
            )
        ]

    def _prefix(self, layers: Combination, positions: int) -> str:
        repeats, slots = (1, positions) if self._config.order == "layer" else (positions, 1)
        return "".join(f"Layer: {layer}\n{self._config.special_token * slots} \n" for layer in layers) * repeats

    def _tokens(self, layers: Combination, positions: int, question: str) -> list[int]:
        tokens = self._codec.encode_chat(self._prefix(layers, positions) + question, literal=True)
        assert all(tokens[slot] == self._placeholder for slot in self.slots(layers, positions))
        return tokens

    def _slots(self, layers: Combination, positions: int) -> list[int]:
        tokens = self._codec.encode_chat(self._prefix(layers, positions) + "Why")
        slots = [place for place, token in enumerate(tokens) if token == self._placeholder]
        if len(slots) != len(layers) * positions:
            raise ParascopeError(
                f"The prompt needs {len(layers) * positions} placeholders {self._config.special_token!r}, but has "
                f"{len(slots)} once tokenised. Choose a special_token that stays one token beside itself."
            )
        return slots


def _common_start(first: list[int], second: list[int]) -> list[int]:
    return first[: next(place for place, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])]
