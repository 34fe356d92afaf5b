"""Scoring given answers in a forward pass, which is quicker and more telling than generating one."""

from collections.abc import Callable, Sequence

import einops
import torch
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from ..errors import ParascopeError
from ..hardware import bar_options
from ..hooks.attaching import Hook
from ..scope import Scope

YES_NO = ("Yes", "No")
_CHUNK = 4096


def end_of_turn(scope: Scope) -> int:
    """The token with which the chat template closes the assistant's answer."""
    eos = scope.eos_tokens
    return next((token for token in scope.codec.turn_ending("assistant") if token in eos), scope.tokenizer.eos_token_id)


def candidate_probabilities(
    scope: Scope,
    prompts: Sequence[list[int]],
    candidates: Sequence[str],
    hooks: Callable[[list[int]], Sequence[Hook]] = lambda rows: (),
) -> Float[Tensor, "prompt candidate"]:
    """Normalised over the candidates. `hooks` gives the edits for the prompts with these indices."""
    answers = _answers(scope, candidates)
    owner = torch.arange(len(answers)).repeat_interleave(torch.tensor(list(map(len, answers))))
    totals, step = [], max(1, _CHUNK // len(answers))
    for start in tqdm(range(0, len(prompts), step), desc="scoring answers", **bar_options(True)):
        chunk = range(start, min(start + step, len(prompts)))
        rows = [row for row in chunk for _ in answers]
        found = scope.log_probs([prompts[row] for row in rows], answers * len(chunk), hooks=hooks(rows))
        by_prompt = einops.rearrange(found.cpu(), "(prompt token) -> prompt token", prompt=len(chunk))
        totals.append(torch.zeros(len(chunk), len(answers)).index_add_(1, owner, by_prompt))
    if torch.cat(totals).isnan().any():
        raise ParascopeError("The model's logits hold NaN. If it is in float16, load it in bfloat16 or float32.")
    return torch.cat(totals).softmax(dim=1)


def _answers(scope: Scope, candidates: Sequence[str]) -> list[list[int]]:
    if isinstance(candidates, str) or not all(candidates) or len(set(candidates)) < max(2, len(candidates)):
        raise ParascopeError(f"Give a list of two or more different candidate answers, not {candidates!r:.80}.")
    answers = [scope.codec.encode_literal(text) for text in candidates]
    # One that only starts another counts only if the answer ends there.
    starts_another = [any(other != own == other[: len(own)] for other in answers) for own in answers]
    return [own + [end_of_turn(scope)] * ends for own, ends in zip(answers, starts_another, strict=True)]
