"""How likely given answers are after given prompts, for scoring and for training."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from jaxtyping import Float
from torch import Tensor

from ..hooks.attaching import Hook
from .engine import Runner
from .packing import Layout


def answer_log_probs(
    runner: Runner,
    prompts: Sequence[list[int]],
    answers: Sequence[list[int]],
    hooks: Sequence[Hook] = (),
    alike: Sequence[int] | None = None,
    gradients: bool = False,
) -> Float[Tensor, " token"]:
    """Of every answer token, answer after answer. Prompts with the same number in `alike` get the same edits."""
    sequences = [prompt + answer[:-1] for prompt, answer in zip(prompts, answers, strict=True)]
    lengths, room = torch.tensor([len(prompt) for prompt in prompts]), max(map(len, answers)) - 1
    starts = [0, *accumulate(map(len, answers))]
    parts, order = list[Tensor](), list[int]()
    with runner.session(hooks, gradients=gradients, long=int(lengths.sum()) > 4096) as session:

        def score(layout: Layout) -> None:
            wanted = [(row, n) for row in layout.members for n in range(len(answers[row]))]
            places = torch.stack(layout.places([(row, len(prompts[row]) - 1 + n) for row, n in wanted]))
            (batch, column), place_of = places.unique(dim=1, return_inverse=True)
            logits = session.logits_at(layout, layout.frame(torch.arange(len(prompts)), lengths, room), (batch, column))
            labels = torch.tensor([answers[row][n] for row, n in wanted])
            parts.append(logits.float().log_softmax(dim=-1)[place_of, labels])
            order.extend(starts[row] + n for row, n in wanted)

        for layout in session.arrange(sequences, session.edit_span(lengths, room)[0], alike):
            if gradients:  # every pass is held until the backward one, so halves would need as much
                score(layout)
            else:
                session.within_memory(layout, score)
    return torch.cat(parts)[torch.tensor(order).argsort()]
