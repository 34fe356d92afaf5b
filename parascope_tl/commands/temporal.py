"""`parascope-tl temporal` and experiments/temporal.py."""

from ..analysis.temporal import temporal_scan
from ..viz.report import Report, with_intervals
from .choosing import choose_pairs, load_decoding, uses_chat
from .common import sampling_of
from .options import Temporal
from .run_folder import experiment

_SHOWN = 4


def run(options: Temporal) -> None:
    pairs, sampling = choose_pairs(options), sampling_of(options)
    with experiment(options) as output:
        scope, decoder, embedder = load_decoding(options)
        scan = temporal_scan(
            scope,
            pairs,
            decoder=decoder,
            embedder=embedder,
            reach=options.reach,
            step=options.step,
            replace_token=options.replace,
            reference_tokens=options.reference_tokens,
            chat=uses_chat(options),
            **sampling,
        )
        print(scan)
        report = Report(f"When does {scope.identity.name} hold the next topic?")
        report.section(
            "Decoding at each token around the boundary",
            "Each document has a paragraph on one topic and then one on another, as its prompt asks. The activations "
            "at each token are decoded, and the text is compared with both paragraphs. Another document's second "
            "paragraph is the control. "
            + "Here a blank line took each token's place before it was read. " * options.replace
            + f"The embedder cut short {int(scan.samples.truncated.sum())} of {len(scan.samples)} rows.",
        )
        report.figure("temporal", scan.plot(), "Bands are 95% intervals: over pairs, or for one pair over samples.")
        report.table(scan.phases.assign(cosine=with_intervals(scan.phases))[["reference", "phase", "cosine"]])
        report.section(
            "The documents", "Blue tokens decode nearer the second paragraph, and red ones nearer the first."
        )
        for pair in range(min(_SHOWN, len(pairs))):
            report.view(scan.show(pair))
        output.finish(scope, report, scan.curve, scan.samples)
