"""`parascope-tl layer-scrub`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

import tyro

from ..errors import require_positive
from ._base import Experiment, Results

if TYPE_CHECKING:
    from ..analysis.scrub import Scrub
    from ..viz.report import Report


@dataclass(frozen=True, kw_only=True)
class LayerScrub(Experiment):
    """Find the depth at which a boundary's residual stream sets the next paragraph's topic."""

    pair: Annotated[tuple[tuple[str, str], ...], tyro.conf.UseAppendAction, tyro.conf.arg(metavar="A B")] = ()
    """Two topics; repeat the flag for more pairs. By default the paper's pair."""
    pairs: Path | None = None
    """A table with the columns topic_a and topic_b."""
    samples: int = 12
    """Decodings of each hybrid. The paper has 100."""
    max_tokens: int = 32
    """The longest decoding, in tokens. The paper has 128."""
    reference_tokens: int = 64
    """The longest true paragraph, in tokens."""
    mode: Literal["states", "sublayers"] = "states"
    """Mix residual states, or attention and MLP outputs."""
    sites: tuple[str, ...] = ()
    """Hook points or patterns to mix, in place of those of --mode, such as hook_mlp_out or attn.hook_z."""
    heads: tuple[int, ...] = ()
    """Transplant only these heads of each layer. The sites need a head axis."""
    slots: int = 1
    """How many blank positions get the donor."""
    step: int = 1
    """Visit every n-th depth."""

    name = "layer-scrub"
    quick_defaults: ClassVar = {
        "samples": 4,
        "max_tokens": 16,
        "reference_tokens": 32,
        "step": 2,
    }

    def check(self) -> None:
        super().check()
        require_positive(slots=self.slots, step=self.step, reference_tokens=self.reference_tokens)

    def run(self) -> Results:
        from ..analysis.scrub import layer_scrub
        from ..analysis.topic_pairs import TopicPair, read_pairs
        from ..decoders.continuation import Continuation
        from ..scoring.cosine import Embedder
        from ..viz.report import Report

        pairs = [TopicPair(*topics) for topics in self.pair] + (read_pairs(self.pairs) if self.pairs else [])
        scope = self.load_scope(self.model)
        scrub = layer_scrub(
            scope,
            pairs or [TopicPair()],
            decoder=Continuation(
                scope, mode=self.mode, sites=self.sites or None, heads=self.heads or None, slots=self.slots
            ),
            embedder=Embedder(self.embedder, self.device),
            step=self.step,
            reference_tokens=self.reference_tokens,
            chat=self.chat,
            **self.sampling_settings(),
        )
        print(scrub)
        report = Report(f"Layer scrub of {self.model}")
        describe_scrub(report, scrub)
        return Results(report, scrub.curve.merge(scrub.switches), scrub.samples, scope)


def describe_scrub(report: Report, scrub: Scrub) -> None:
    """Add a layer scrub's curves, table and samples to a report."""
    import pandas as pd

    report.section(
        "At which depth is the next topic set?",
        "Two documents share their first paragraph and announce different second ones. At the token before the "
        "second paragraph, a hybrid takes the depths below K from one and the rest from the other. It goes "
        "into a blank prompt, and the model writes on. The two ends of each curve are the unmixed donors.",
    )
    report.figure("scrub", scrub.plot(), "Cosine of the decoded text with each document's true second paragraph.")
    report.table(scrub.summary)
    report.text(
        "A topic is lost or gained at the K where one step fits its curve best. A curve may have further steps, so "
        "read the plot too. Brackets hold 95% intervals that resample the decodings. "
        f"The embedder cut short {int(scrub.samples.truncated.sum())} of {len(scrub.samples)} comparisons."
    )
    report.section("Samples by depth", "Blue text is nearer topic A's paragraph, and red is nearer topic B's.")
    report.view(scrub.show())
    report.section("The scrubbed documents")
    report.table(pd.DataFrame({"prompt": document.prompt, "text": document.text} for document in scrub.documents))
