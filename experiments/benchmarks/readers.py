"""The readers that need no training, against the same methods in plain transformers, written with care."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import peers
import torch
from continuation import boundaries
from harness import OURS, Bench, Job, main
from torch import Tensor
from transformers import DynamicCache

import parascope_tl as pt
from parascope_tl.decoders.base import blank_prompt
from parascope_tl.decoders.guided import SLOT_BIAS, keyword_prompt
from parascope_tl.decoders.keywords import Keywords
from parascope_tl.hooks.positions import left_pad
from parascope_tl.oracle.answers import with_opening

_GUIDANCE, _CUTOFF = 0.7, 3.5
_EVERY_TOKEN_LENGTH = 16
_BATCH = 32
_QUESTIONS = {
    "What is the topic of the text?": ["geography", "health", "politics", "science and technology", "sports", "travel"],
    "How does the writer feel?": ["happy", "angry", "indifferent"],
    "What language is the text in?": ["English", "French", "German", "Turkish"],
}


def measure(bench: Bench) -> None:
    scope, options = bench.scope, bench.options
    if bench.wants("guided"):
        for rows in (*options.few_rows, options.rows):
            acts, tokens = boundaries(bench, rows), options.max_tokens
            decode = partial(pt.GuidedContinuation(scope).decode, acts, max_tokens=tokens, progress=False)
            peer = partial(_guided, bench, Keywords(scope), acts, tokens)
            bench.compare(f"guided, {rows} rows", {OURS: decode, "transformers": peer})
    if bench.wants("every token"):
        _every_token(bench)
    if bench.wants("untrained oracle"):
        acts, oracle = boundaries(bench, options.rows), pt.Oracle.untrained(scope)
        both: dict[str, Job] = {
            OURS: lambda: [oracle.probabilities(acts, *asked) for asked in _QUESTIONS.items()],
            "transformers": lambda: [_candidates(bench, oracle, acts, *asked) for asked in _QUESTIONS.items()],
        }
        bench.compare(f"untrained oracle, {len(_QUESTIONS)} questions of {len(acts)} rows", both)


def _every_token(bench: Bench) -> None:
    scope, tokens = bench.scope, bench.written[0][0].tokens[-bench.options.rows :]
    decoder, keywords = pt.GuidedContinuation(scope), Keywords(scope)
    like = scope.capture([tokens], at="all", progress=False)

    def ours() -> None:
        decoder.decode(
            scope.capture([tokens], at="all", progress=False), max_tokens=_EVERY_TOKEN_LENGTH, progress=False
        )

    @torch.no_grad()
    def theirs() -> None:
        bench.plain.model(torch.tensor([tokens], device=bench.device), output_hidden_states=True)
        _guided(bench, keywords, like, _EVERY_TOKEN_LENGTH)

    bench.compare(f"every token, {len(tokens)}", {OURS: ours, "transformers": theirs})


def _additive(bench: Bench, key_scores: Tensor, queries: int) -> Tensor:
    """A causal mask for the last `queries` tokens, in which each earlier key gains its score."""
    back = torch.arange(key_scores.shape[1] - queries, key_scores.shape[1])[:, None] - torch.arange(key_scores.shape[1])
    scores = torch.where(back > 0, key_scores[:, None], torch.where(back == 0, 0, -torch.inf))
    return scores[:, None].to(bench.device, bench.dtype)


@torch.no_grad()
def _guided(bench: Bench, keywords: Keywords, acts: pt.Activations, tokens: int) -> None:
    """The rows and their contrasts are one batch, until every row has ended. The keywords are ours."""
    scope, (words, kinds) = bench.scope, keywords.read(acts)
    ids, real = left_pad([keyword_prompt(scope, row) for row in words] + [blank_prompt(scope)] * len(acts))
    states = torch.cat([acts.values.float(), keywords.typical.means[kinds]]).unsqueeze(2).unbind(1)
    key_scores, positions = torch.where(real, 0.0, -torch.inf), (real.cumsum(1) - 1).clamp(min=0).to(bench.device)
    key_scores[:, -1] = SLOT_BIAS
    cache, has_ended = DynamicCache(), peers.ParagraphEnd(scope, 0)
    written, ended, ids = ids[: len(acts), :0], torch.zeros(len(acts), dtype=torch.bool), ids.to(bench.device)
    with peers.transplanted(bench, states):
        while written.shape[1] < tokens and not ended.all():
            mask = _additive(bench, key_scores, ids.shape[1])
            logits = bench.plain(ids, mask, positions, past_key_values=cache, logits_to_keep=1).logits
            main, contrast = logits[:, -1].float().chunk(2)
            guided = main.lerp(contrast, -_GUIDANCE).masked_fill(main < main.amax(1, True) - _CUTOFF, -torch.inf)
            drawn = torch.multinomial((guided / peers.TEMPERATURE).softmax(-1), 1)
            written = torch.cat([written, drawn.cpu()], dim=1)
            ended |= has_ended(written, None) | (written[:, -1] == scope.tokenizer.eos_token_id)
            ids, positions = drawn.repeat(2, 1), positions[:, -1:] + 1
            key_scores = torch.nn.functional.pad(key_scores, (0, 1))


def _candidates(bench: Bench, oracle: Any, acts: pt.Activations, question: str, candidates: Sequence[str]) -> Tensor:
    """One pass serves every candidate of one token. A longer one needs a pass of its own."""
    codec, injection = bench.scope.codec, oracle.injection
    prompt = with_opening(codec, injection.tokens(oracle.layers, 1, question), oracle.opening(question))
    spellings = (f" {text}" for word in candidates for text in (word.lower(), word.capitalize()))
    answers = [codec.encode_after(prompt, text) for text in spellings]
    starts = {tuple(answer[:-1]) for answer in answers}
    starts = {start for start in starts if not any(start != other and start == other[: len(start)] for other in starts)}
    (slot,), states, scores = injection.slots(oracle.layers, 1), acts.select(oracle.sites).values, {}
    for start in starts:
        passes = (
            _slot_pass(bench, oracle, [*prompt, *start], slot, part, len(start) + 1) for part in states.split(_BATCH)
        )
        log_probs = torch.cat(list(passes))
        for number, answer in enumerate(answers):
            if tuple(answer[:-1]) == start[: len(answer) - 1]:
                scores[number] = log_probs[:, range(len(answer)), answer].sum(dim=1)
    return torch.stack([scores[number] for number in range(len(answers))], dim=1).cpu()


@torch.no_grad()
def _slot_pass(bench: Bench, oracle: Any, tokens: list[int], slot: int, states: Tensor, kept: int) -> Tensor:
    key_scores = torch.zeros(1, len(tokens))
    key_scores[:, slot] = oracle.config.slot_bias
    ids = torch.tensor([tokens] * len(states), device=bench.device)
    with peers.transplanted(bench, [None, *states.unsqueeze(2).unbind(1)], slot):
        output = bench.plain(ids, _additive(bench, key_scores, len(tokens)), use_cache=False, logits_to_keep=kept)
    return output.logits.float().log_softmax(dim=-1)


if __name__ == "__main__":
    main(measure)
