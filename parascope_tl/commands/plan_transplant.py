"""`parascope-tl plan-transplant` and experiments/plan_transplant.py."""

from ..analysis.transplant import plan_transplant
from ..viz.report import Report, with_intervals
from .choosing import choose_pairs, load_decoding, uses_chat
from .common import sampling_of
from .options import PlanTransplant
from .run_folder import experiment


def run(options: PlanTransplant) -> None:
    pairs, sampling = choose_pairs(options), sampling_of(options)
    with experiment(options) as output:
        scope, decoder, embedder = load_decoding(options)
        result = plan_transplant(
            scope,
            pairs,
            decoder=decoder,
            embedder=embedder,
            ranges=options.ranges,
            reference_tokens=options.reference_tokens,
            chat=uses_chat(options),
            **sampling,
        )
        print(result)
        report, effects = Report(f"Transplanting a plan within {scope.identity.name}"), result.effects
        report.section(
            "Does the paragraph follow the transplant?",
            "Two prompts share a first paragraph and ask for different second ones. At the token before the second, "
            "the recipient gets the donor's activations in a range of layers, and writes on in its own context. "
            "Random vectors of the same norm show what damage alone does. The donor's own context is the most that "
            "a transplant could do.",
        )
        report.figure("transplant", result.plot(), "Change from what the recipient writes when it is left alone.")
        report.table(effects.assign(change=with_intervals(effects))[["reference", "layers", "condition", "change"]])
        report.section(
            "Samples", f"The recipient is asked for {pairs[0].topic_a}, and the donor for {pairs[0].topic_b}."
        )
        first = result.samples.query("pair == 0 and side == 0").drop_duplicates(["layers", "condition"])
        report.table(first[["layers", "condition", "text"]])
        output.finish(scope, report, effects, result.samples)
