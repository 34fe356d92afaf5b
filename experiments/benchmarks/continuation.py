"""Continuation ParaScope against TransformerLens's and transformers' own generation, on the same transplants."""

from functools import partial
from typing import Any

import peers
import torch
from harness import Bench, Job, main

import parascope_tl as pt
from parascope_tl.analysis.scrub import hybrids


def measure(bench: Bench) -> None:
    options = bench.options
    for rows in (*options.few_rows, options.rows):
        for samples in options.samples if rows == options.rows else (1,):
            name = f"{rows} rows" + f" of {samples} samples" * (samples > 1)
            donors = partial(boundaries, bench, rows // samples)
            for tokens in options.equal_tokens:
                _compare(bench, f"{tokens} equal tokens, {name}", donors, samples, tokens)
            if rows == options.rows:
                _compare(bench, f"whole job, {name}", donors, samples)
    # What these two experiments generate. Their scoring would be the same work for everyone.
    _compare(bench, "layer scrub", partial(_hybrids, bench), max(1, options.rows // 16))
    _compare(bench, "temporal scan", partial(_around_a_boundary, bench), max(1, options.rows // 5))


def boundaries(bench: Bench, count: int) -> pt.Activations:
    """Different tokens, so that the rows share no work."""
    documents, acts = bench.written
    if count > len(acts):
        acts = pt.Activations.concatenate([acts, *(bench.scope.capture(documents, at=-back) for back in (3, 6))])
    return acts[[row % len(acts) for row in range(count)]]


def _hybrids(bench: Bench) -> pt.Activations:
    depths = torch.linspace(0, bench.scope.n_layers + 1, 8).long().tolist()
    return hybrids(bench.written[1][[0, -1]], [(side, 1 - side, depth) for side in (0, 1) for depth in depths])


def _around_a_boundary(bench: Bench) -> pt.Activations:
    document = max(bench.written[0], key=lambda written: len(written.paragraphs))
    middle = document.paragraphs[min(1, len(document.paragraphs) - 1)].boundary
    return bench.scope.capture([document.tokens[: middle + 1 + offset] for offset in range(-10, 11, 5)], at=-1)


def _compare(bench: Bench, job: str, make_donors: Job, samples: int, equal_tokens: int | None = None) -> None:
    """Without `equal_tokens`, a row may end with its paragraph."""
    if not bench.wants(job):
        return
    donors, whole = make_donors(), equal_tokens is None
    repeated = donors[[row for row in range(len(donors)) for _ in range(samples)]]
    prompts = [pt.Continuation(bench.scope).prompt] * len(repeated)
    ids, hooked = torch.tensor(prompts, device=bench.device), None if whole else peers.hooked_transformer(bench)
    settings: dict[str, Any] = {"samples": samples, "progress": False}
    settings |= {} if whole else {"stop": None, "ignore_eos": True}

    def contenders(tokens: int) -> dict[str, Job]:
        lenses = {"bridge": bench.scope.model} | ({"HookedTransformer": hooked} if hooked else {})
        compiled = partial(peers.transformers_generate, bench, prompts, tokens, None, repeated, compiled=True)
        return {
            **bench.ours(lambda scope: pt.Continuation(scope).decode(donors, max_tokens=tokens, **settings)),
            **{name: partial(peers.lens_generate, lens, ids, repeated, tokens, whole) for name, lens in lenses.items()},
            **peers.in_each_batch_size(bench, prompts, tokens, "paragraph" if whole else None, repeated),
            **({"compiled": compiled} if bench.options.compiled and not whole else {}),
        }

    tokens = equal_tokens or bench.options.max_tokens
    floor = None if whole or samples > 1 else bench.floor(len(donors) * (tokens + len(prompts[0]) - 1), tokens)
    bench.compare(job, contenders(tokens), contenders(4), floor)


if __name__ == "__main__":
    main(measure)
