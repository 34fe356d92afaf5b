"""One layer's state patched into a blank prompt, for many layers: the job of nnterp's `patchscope_generate`.

nnterp is not a dependency. Its release 1.3 needs `pip install nnterp 'nnsight<0.8'`.
"""

from functools import partial

from harness import OURS, Bench, Job, main
from nnterp import StandardizedTransformer
from nnterp.interventions import TargetPrompt, patchscope_generate
from transformers import AutoTokenizer

import parascope_tl as pt
from parascope_tl.data.writing_prompts import builtin_prompts
from parascope_tl.decoders.base import blank_prompt

_LAYERS = 8


def measure(bench: Bench) -> None:
    scope, options, blank = bench.scope, bench.options, blank_prompt(bench.scope)
    sites = scope.sites("hook_resid_post", layers=slice(_LAYERS))
    texts = list(builtin_prompts(max(1, options.rows // _LAYERS), options.seed))
    left_padding = AutoTokenizer.from_pretrained(scope.tokenizer.name_or_path, padding_side="left")
    peer = StandardizedTransformer(bench.plain, tokenizer=left_padding)
    target = TargetPrompt(scope.tokenizer.decode(blank), -1)

    def ours(tokens: int) -> None:
        acts, rows = scope.capture(texts, sites, at=-1, progress=False), range(len(sites) * len(texts))
        patches = [
            pt.Patch(site, [[-1] * (row // len(texts) == n) for row in rows], acts[site].repeat(len(sites), 1, 1))
            for n, site in enumerate(sites)
        ]
        greedy = {"temperature": 0.0, "ignore_eos": True, "progress": False}
        scope.generate([blank] * len(rows), hooks=patches, max_tokens=tokens, **greedy)  # type: ignore[arg-type]

    def contenders(tokens: int) -> dict[str, Job]:
        theirs = partial(patchscope_generate, peer, texts, target, tokens, range(_LAYERS), max_batch_size=options.rows)
        return {OURS: partial(ours, tokens), "nnterp": theirs}

    bench.compare(f"patchscope, {len(texts) * _LAYERS} rows", contenders(options.equal_tokens[0]), contenders(2))


if __name__ == "__main__":
    main(measure)
