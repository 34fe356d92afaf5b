"""`parascope-tl temporal`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from ._base import Results
from ._decoding import Decoding, OnPairs

if TYPE_CHECKING:
    from ..analysis.temporal import Temporal as Scan
    from ..scope import Scope
    from ..viz.report import Report


_SHOWN = 4


@dataclass(frozen=True, kw_only=True)
class Temporal(Decoding, OnPairs):
    """Decode at each token around a boundary, to find when the next paragraph's topic appears."""

    reach: int = 10
    """How many tokens to visit before and after the boundary."""
    step: int = 1
    """Visit every n-th token."""
    samples: int = 64
    """Decodings at each token."""
    replace: bool = False
    """Put a blank line in place of each token before it is read."""

    name = "temporal"
    quick_defaults: ClassVar = {
        "pair_count": 2,
        "reach": 4,
        "samples": 2,
        "max_tokens": 12,
        "reference_tokens": 24,
    }

    def run(self) -> Results:
        from ..analysis.temporal import temporal_scan

        pairs, sampling = self.choose_pairs(), self.sampling_settings()
        scope, decoder, embedder = self.load_decoding()
        scan = temporal_scan(
            scope,
            pairs,
            decoder=decoder,
            embedder=embedder,
            reach=self.reach,
            step=self.step,
            replace_token=self.replace,
            reference_tokens=self.reference_tokens,
            chat=self.uses_chat(),
            **sampling,
        )
        print(scan)
        return Results(self._report(scope, scan, len(pairs)), scan.curve, scan.samples, scope)

    def _report(self, scope: Scope, scan: Scan, n_pairs: int) -> Report:
        from ..viz.report import Report, with_intervals

        report = Report(f"When does {scope.identity.name} hold the next topic?")
        report.section(
            "Decoding at each token around the boundary",
            "Each document has a paragraph on one topic and then one on another, as its prompt asks. The activations "
            "at each token are decoded, and the text is compared with both paragraphs. Another document's second "
            "paragraph is the control. "
            + "Here a blank line took each token's place before it was read. " * self.replace
            + f"The embedder cut short {int(scan.samples.truncated.sum())} of {len(scan.samples)} rows.",
        )
        report.figure("temporal", scan.plot(), "Bands are 95% intervals: over pairs, or for one pair over samples.")
        report.table(scan.phases.assign(cosine=with_intervals(scan.phases))[["reference", "phase", "cosine"]])
        report.section(
            "The documents", "Blue tokens decode nearer the second paragraph, and red ones nearer the first."
        )
        for pair in range(min(_SHOWN, n_pairs)):
            report.view(scan.show(pair))
        return report
