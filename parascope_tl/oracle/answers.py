"""Scoring given answers in a forward pass, which is quicker and more telling than generating one."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache

import einops
import torch
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from ..errors import ParascopeError
from ..hardware import bar_options
from ..hooks.interventions import Hook
from ..scope import Scope
from ..text.boundaries import BoundaryRule
from ..text.codec import Codec
from .tasks import wording

_CHUNK_ROWS = 1024
_CONTEXT_TOKENS = 8
_OPENING_TOKENS = 24
_BLANK_OR_LINE = BoundaryRule("opening", r"(?<=_)|\n")


def end_of_turn(scope: Scope) -> int:
    """The token that closes an answer: the chat template's, or for a base model the end of the line."""
    if not scope.has_chat_template:
        return scope.codec.encode_after(scope.codec.encode_part("Yes"), "\n")[0]
    eos = scope.eos_tokens
    return next((token for token in scope.codec.turn_ending("assistant") if token in eos), scope.tokenizer.eos_token_id)


def is_yes_no(candidates: Sequence[str]) -> bool:
    return {str(candidate).strip().casefold() for candidate in candidates} == {"yes", "no"}


def answer_opening(scope: Scope, question: str) -> str:
    """The model restates the question as a sentence with a blank, after a few examples. This is that sentence's start.

    A candidate is far easier to score as the end of such a sentence than as a whole answer.
    """
    codec, texts = scope.codec, wording()["opening"]
    examples = f"{texts['examples']}Q: {' '.join(question.split())}\nA:"
    prompt = [codec.start, *codec.encode_after([codec.start], examples, literal=True)]
    (reply,) = scope.generate([prompt], temperature=0, max_tokens=_OPENING_TOKENS, stop=_BLANK_OR_LINE, progress=False)
    opening, blank, _ = reply.text.partition("_")
    return opening.strip() if blank and opening.strip() else texts["general"]


def with_opening(codec: Codec, prompt: list[int], opening: str) -> list[int]:
    space = "" if codec.tokenizer.chat_template else " "
    return prompt + codec.encode_after(prompt, space + opening, literal=True) if opening else prompt


def without_bias(
    scores: Float[Tensor, "row candidate"], references: Float[Tensor, "text candidate"]
) -> Float[Tensor, "row candidate"]:
    """Probabilities, once each candidate has lost the score that it gets whatever the text."""
    return (scores - references.mean(dim=0)).softmax(dim=1)


def candidate_scores(
    scope: Scope,
    prompts: Sequence[list[int]],
    candidates: Sequence[str],
    hooks: Callable[[list[int]], Sequence[Hook]] = lambda rows: (),
    *,
    opening: str = "",
    any_case: bool = False,
) -> Float[Tensor, "prompt candidate"]:
    """Each candidate's log-probability after each prompt and the opening.

    `hooks` gives the edits for the prompts with these indices. With `any_case`, a candidate counts whether or not it
    starts with a capital.
    """
    spellings = _spellings(candidates, any_case)
    space = " " if opening or not scope.has_chat_template else ""
    texts = [space + text.lstrip() if space else text for variants in spellings for text in variants]
    prompts = [with_opening(scope.codec, prompt, opening) for prompt in prompts]
    encode = cache(lambda context: _encode_answers(scope, context, texts))
    totals, step = [], max(1, _CHUNK_ROWS // len(texts))
    for start in tqdm(range(0, len(prompts), step), desc="scoring answers", **bar_options(len(prompts) > step)):
        chunk = range(start, min(start + step, len(prompts)))
        rows = [row for row in chunk for _ in texts]
        answers = [answer for row in chunk for answer in encode(tuple(prompts[row][-_CONTEXT_TOKENS:]))]
        by_token = scope.log_probs([prompts[row] for row in rows], answers, hooks=hooks(rows)).cpu()
        totals += [part.sum() for part in by_token.split(list(map(len, answers)))]
    scores = einops.rearrange(torch.stack(totals), "(prompt text) -> prompt text", text=len(texts))
    if scores.isnan().any():
        raise ParascopeError("The model's logits hold NaN. If it is in float16, load it in bfloat16 or float32.")
    return torch.stack([part.logsumexp(dim=1) for part in scores.split(list(map(len, spellings)), dim=1)], dim=1)


def _spellings(candidates: Sequence[str], any_case: bool) -> list[list[str]]:
    are_texts = not isinstance(candidates, str) and all(isinstance(text, str) and text.strip() for text in candidates)
    if not are_texts or len({text.strip() for text in candidates}) < max(2, len(candidates)):
        raise ParascopeError(f"Give a list of two or more different candidate answers, not {candidates!r:.80}.")
    # "Polish" beside "polish" keeps its case.
    alike = Counter(text.casefold() for text in candidates)
    return [
        list(dict.fromkeys([text, text[0].upper() + text[1:], text[0].lower() + text[1:]]))
        if any_case and alike[text.casefold()] == 1
        else [text]
        for text in candidates
    ]


def _encode_answers(scope: Scope, context: Sequence[int], texts: Sequence[str]) -> list[list[int]]:
    answers = [scope.codec.encode_after(context, text, literal=True) for text in texts]
    # One that only starts another counts only if the answer ends there.
    return [
        [*answer, end_of_turn(scope)] if any(other != answer == other[: len(answer)] for other in answers) else answer
        for answer in answers
    ]
