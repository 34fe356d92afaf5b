"""Work on whole documents: writing with capture, regenerating from long contexts, and capture alone."""

from functools import partial

import peers
from harness import OURS, Bench, Job, main

from parascope_tl.data.writing_prompts import builtin_prompts
from parascope_tl.decoders.baselines import Regenerated

_LAYERS = 12


def measure(bench: Bench) -> None:
    scope, options = bench.scope, bench.options
    sites = scope.sites(["hook_attn_out", "hook_mlp_out"], layers=slice(-_LAYERS, None))
    # A CPU is saturated by one text, so there padding only costs.
    sizes = (1, 4) if bench.device.type == "cpu" else (16, 64)
    if bench.wants("corpus with capture"):
        prompts, tokens = list(builtin_prompts(options.rows // 2, options.seed + 2)), 2 * options.max_tokens

        def write_then_capture() -> None:
            starts = [scope.prompt_tokens(prompt) for prompt in prompts]
            replies = peers.transformers_generate(bench, starts, tokens, "eos").tolist()
            texts = [start + [token for token in reply if token] for start, reply in zip(starts, replies, strict=True)]
            peers.transformers_capture(bench, texts, _LAYERS, sizes[0])

        ours = partial(scope.write_and_capture, prompts, sites, max_tokens=tokens, progress=False)
        bench.compare(
            f"corpus with capture, {len(prompts)} documents", {OURS: ours, "transformers": write_then_capture}
        )
    if bench.wants("regenerated"):
        acts = bench.written[1]
        contexts = [source.tokens[: row.position + 1] for (source, _), row in zip(acts.sources, acts.rows, strict=True)]
        regenerate: dict[str, Job] = {
            OURS: partial(Regenerated(scope).decode, acts, max_tokens=options.max_tokens, progress=False),
            **peers.in_each_batch_size(bench, sorted(contexts, key=len), options.max_tokens, "paragraph"),
        }
        bench.compare(f"regenerated, {len(acts)} rows", regenerate)
    if bench.wants("capture alone"):
        # Replies alone, so that no two texts share a start.
        replies = [document.tokens[document.prompt_length :] for document in bench.written[0]]
        texts = [(reply * 4)[: max(1, len(reply) * (1 + n % 8) // 4)] for n, reply in enumerate(replies)]
        texts = [[n + 10, *text] for n, text in enumerate(texts)]
        capture: dict[str, Job] = {OURS: partial(scope.capture, texts, sites, at=-1, progress=False)}
        for size in sizes:
            capture[f"bridge, batches of {size}"] = partial(peers.lens_capture, bench, texts, sites, size)
            capture[f"transformers, batches of {size}"] = partial(
                peers.transformers_capture, bench, texts, _LAYERS, size
            )
        count, unembedding = sum(map(len, texts)), bench.plain.get_output_embeddings().weight.numel()
        bench.compare(f"capture alone, {count} tokens", capture, floor=bench.floor(count, 1, without=unembedding))


if __name__ == "__main__":
    main(measure)
