"""`parascope-tl plan-transplant`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from ._base import Results
from ._decoding import Decoding, OnPairs

if TYPE_CHECKING:
    from ..analysis.topic_pairs import TopicPair
    from ..analysis.transplant import Transplant
    from ..scope import Scope
    from ..viz.report import Report


@dataclass(frozen=True, kw_only=True)
class PlanTransplant(Decoding, OnPairs):
    """Put one boundary's activations into another's real context, and see which paragraph follows."""

    ranges: int = 4
    """Into how many ranges the layers are cut. All of them together are tried too."""
    kept_tokens: int = 1
    """How many of the recipient's first tokens are given, where the opening is held."""
    samples: int = 8
    """Paragraphs written after each transplant."""

    name = "plan-transplant"
    quick_defaults: ClassVar = {
        "pair_count": 2,
        "ranges": 2,
        "samples": 2,
        "max_tokens": 12,
        "reference_tokens": 24,
    }

    def run(self) -> Results:
        from ..analysis.transplant import plan_transplant

        pairs, sampling = self.choose_pairs(), self.sampling_settings()
        scope, decoder, embedder = self.load_decoding()
        result = plan_transplant(
            scope,
            pairs,
            decoder=decoder,
            embedder=embedder,
            ranges=self.ranges,
            kept_tokens=self.kept_tokens,
            reference_tokens=self.reference_tokens,
            chat=self.uses_chat(),
            **sampling,
        )
        print(result)
        return Results(self._report(scope, pairs[0], result), result.effects, result.samples, scope)

    def _report(self, scope: Scope, first_pair: TopicPair, result: Transplant) -> Report:
        from ..viz.report import Report, with_intervals

        report, effects = Report(f"Transplanting a plan within {scope.identity.name}"), result.effects
        report.section(
            "Does the paragraph follow the transplant?",
            "Two prompts share a first paragraph and ask for different second ones. At the token before the second, "
            "the recipient gets the donor's activations in a range of layers, and writes on in its own context. "
            "Random vectors of the same norm show what damage alone does. The donor's own context is the most that "
            "a transplant could do.",
        )
        report.figure("transplant", result.plot(), "Change from what the recipient writes when it is left alone.")
        report.table(effects.loc[:, :"condition"].assign(change=with_intervals(effects)))
        report.section(
            "Is it a plan, or the first token?",
            "The final state fixes the first token, which often names the topic. So the paragraph's opening is also "
            "given: the recipient's own, or a neutral word. If later tokens read a plan from the boundary, then moving "
            "or hiding it must matter more than doing the same to the token before it. These are those differences.",
        )
        beyond = result.boundary_effects
        report.table(beyond.loc[:, :"condition"].assign(difference=with_intervals(beyond)))
        report.section(
            "Samples", f"The recipient is asked for {first_pair.topic_a}, and the donor for {first_pair.topic_b}."
        )
        design = ["opening", "layers", "token", "condition"]
        first = result.samples.query("pair == 0 and side == 0").drop_duplicates(design)
        report.table(first[[*design, "text"]])
        return report
