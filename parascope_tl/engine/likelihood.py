"""Logits at chosen positions, and how likely given answers are, for scoring and for training."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..hooks.attaching import CurrentPass, PositionedHook
from ..hooks.positions import TokenIndices, TokenMap
from .engine import Call, Engine
from .packing import PackedBatch

Reduce = Callable[[Float[Tensor, "place vocab"], Int[Tensor, " wanted"], Int[Tensor, " wanted"]], Tensor]
"""Gets a pass's logits, the place of each wanted position among them, and its number in the whole call."""


def logits_at(engine: Engine, call: Call, wanted: Sequence[Sequence[int]]) -> Float[Tensor, "position vocab"]:
    """In float32 on the CPU, sequence after sequence."""
    return _at_positions(engine, call, wanted, None, lambda logits, places, _: logits[places].float().cpu())


class _FinalStates(PositionedHook):
    """Gives the end of the model a batch of states in place of one token's."""

    def __init__(self, site: str, current_pass: CurrentPass, states: Float[Tensor, "row d_model"]) -> None:
        super().__init__(site, current_pass)
        self._states = states

    def find(self, token_map: TokenMap) -> TokenIndices:
        return TokenIndices.at(torch.zeros(2, 1, dtype=torch.long).unbind())

    def apply(self, activation: Tensor, hook: Any, token_map: TokenMap, indices: TokenIndices) -> Tensor:
        return self._states.to(activation).unsqueeze(1)


def unembed(engine: Engine, call: Call, site: str, states: Float[Tensor, "row d_model"]) -> Float[Tensor, "row vocab"]:
    """The call is one token's. Its pass ends in the model's own norm, unembedding and scaling, whatever those are."""
    with engine.running(call, [_FinalStates(site, engine.current_pass, states)]) as executor:
        (packed,), rows = executor.pack(executor.sequences.tokens), torch.arange(len(states))
        return executor.prefill(packed, (rows, torch.zeros_like(rows))).float().cpu()


def answer_log_probs(engine: Engine, call: Call, answers: Sequence[Sequence[int]]) -> Float[Tensor, " token"]:
    """Of every answer token, answer after answer. Each sequence is a prompt and its answer but for the last token."""
    assert call.sequences is not None
    labels = torch.tensor([token for answer in answers for token in answer])
    ends = zip(map(len, call.sequences.tokens), answers, strict=True)
    wanted = [range(end - len(answer), end) for end, answer in ends]
    return _at_positions(
        engine,
        call,
        wanted,
        labels,
        lambda logits, places, numbers: logits.float().log_softmax(-1)[places, labels[numbers]],
    )


def _at_positions(
    engine: Engine, call: Call, wanted: Sequence[Sequence[int]], labels: Int[Tensor, " wanted"] | None, reduce: Reduce
) -> Tensor:
    starts, parts, order = [0, *accumulate(map(len, wanted))], list[Tensor](), list[Tensor]()
    with engine.running(call) as executor:

        def score(packed: PackedBatch) -> None:
            if not (positions := [(member, position) for member in packed.members for position in wanted[member]]):
                return
            numbers = torch.cat([torch.arange(*starts[member : member + 2]) for member in packed.members])
            (batch, column), places = torch.stack(packed.places(positions)).unique(dim=1, return_inverse=True)
            logits = executor.prefill(
                packed, (batch, column), exact=None if labels is None else labels[numbers].unique()
            )
            parts.append(reduce(logits, places, numbers))
            order.append(numbers)

        for packed in executor.pack(executor.sequences.tokens, most_rows=call.batch_size):
            if call.gradients:  # every pass is held until the backward one, so halves would need as much
                score(packed)
            else:
                executor.within_memory(packed, score)
    return torch.cat(parts)[torch.cat(order).argsort()]
