"""`parascope-tl layer-scrub` and experiments/layer_scrub.py."""

import pandas as pd

from ..analysis.scrub import Scrub, layer_scrub
from ..analysis.topic_pairs import TopicPair, read_pairs
from ..decoders.continuation import Continuation
from ..errors import require_positive
from ..scoring.cosine import Embedder
from ..viz.report import Report
from .common import load_scope
from .options import LayerScrub
from .run_folder import experiment


def run(options: LayerScrub) -> None:
    require_positive(samples=options.samples, max_tokens=options.max_tokens, slots=options.slots, step=options.step)
    pairs = [TopicPair(*topics) for topics in options.pair] + (read_pairs(options.pairs) if options.pairs else [])
    with experiment(options) as output:
        scope = load_scope(options, options.model)
        scrub = layer_scrub(
            scope,
            pairs or [TopicPair()],
            decoder=Continuation(scope, mode=options.mode, slots=options.slots),
            embedder=Embedder(options.embedder, options.device),
            step=options.step,
            reference_tokens=options.reference_tokens,
            chat=options.chat,
            samples=options.samples,
            max_tokens=options.max_tokens,
            temperature=options.temperature,
            seed=options.seed,
        )
        print(scrub)
        report = Report(f"Layer scrub of {options.model}")
        describe_scrub(report, scrub)
        output.finish(scope, report, scrub.curve.merge(scrub.switches), scrub.samples)


def describe_scrub(report: Report, scrub: Scrub) -> None:
    report.section(
        "At which depth is the next topic set?",
        "Two prompts share their first paragraph and ask for different second ones. At the token before the "
        "second paragraph, a hybrid takes the depths below K from one and the rest from the other. It goes "
        "into a blank prompt, and the model writes on. The two ends of each curve are the unmixed donors.",
    )
    report.figure("scrub", scrub.plot(), "Cosine of the decoded text with each prompt's true second paragraph.")
    report.table(scrub.switches)
    report.text(
        "The switch is the K from which the lower donor's topic wins. A dash means that the unmixed donors "
        "could not both be told apart, so there is no switch to find. "
        f"The embedder cut short {int(scrub.samples.truncated.sum())} of {len(scrub.samples)} comparisons."
    )
    report.section("Samples by depth", "Blue text is nearer topic A's paragraph, and red is nearer topic B's.")
    report.view(scrub.show())
    report.section("The scrubbed documents")
    report.table(pd.DataFrame({"prompt": own.prompt, "text": own.text} for own in scrub.documents))
