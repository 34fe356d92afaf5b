"""`parascope-tl cheat-sweep`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from .. import defaults
from ..errors import require_positive
from ._base import Experiment, Results
from ._decoding import Decoding

if TYPE_CHECKING:
    from ..analysis.cheat_curve import CheatCurve
    from ..scope import Scope
    from ..viz.report import Report


@dataclass(frozen=True, kw_only=True)
class CheatSweep(Decoding, Experiment):
    """How the score grows with the number of true tokens that the blank prompt is given."""

    documents: int = 160
    """Held-out documents: from --trained if it is given, and otherwise written now."""
    document_tokens: int = defaults.DOCUMENT_TOKENS
    """The longest document that is written now, in tokens."""
    cheats: tuple[int, ...] = defaults.CHEAT_CURVE
    """The values of k, the number of true tokens that the blank prompt is given."""
    max_tokens: int = 128
    """The longest continuation, in tokens."""

    name = "cheat-sweep"
    quick_defaults: ClassVar = {
        "documents": 3,
        "document_tokens": 64,
        "cheats": (1, 5, 20),
        "max_tokens": 12,
    }

    def check(self) -> None:
        super().check()
        require_positive(documents=self.documents, cheats=min(self.cheats, default=0))

    def run(self) -> Results:
        from ..analysis.cheat_curve import cheat_sweep
        from ..analysis.comparison import held_out_rows
        from ..data.writing_prompts import builtin_prompts
        from ..decoders.base import Decoder
        from ..decoders.baselines import AutoDecoded
        from ..decoders.guided import LogitsOnly
        from ..decoders.trained import Trained

        sampling, trained = self.sampling_settings(), Trained(self.trained) if self.trained else None
        scope, decoder, embedder = self.load_decoding()
        decoders: list[Decoder] = [decoder] if isinstance(decoder, LogitsOnly) else [decoder, LogitsOnly(scope)]
        if trained:
            decoders.append(AutoDecoded(trained.autoencoder(scope)))
            acts = held_out_rows(scope, trained.corpus, decoders, self.documents)
        else:
            chat = self.uses_template(scope)
            prompts = list(builtin_prompts(self.documents, self.seed, chat=chat))
            writing: dict[str, Any] = sampling | {"max_tokens": self.document_tokens}
            sites = [site for method in decoders for site in method.sites]
            acts = scope.write_and_capture(prompts, sites, chat=chat, **writing)[1]
        curve = cheat_sweep(scope, acts, self.cheats, decoders=decoders, embedder=embedder, **sampling)
        print(curve)
        return Results(self._report(scope, curve), curve.scores, curve.samples, scope)

    def _report(self, scope: Scope, curve: CheatCurve) -> Report:
        from ..scoring.table import MIN_TOKENS
        from ..viz.report import Report
        from ._results import scores_by_method

        report = Report(f"How many true tokens is a decoder of {scope.identity.name} worth?")
        report.section(
            "The cheat-k curve",
            f"For paragraphs of at least {MIN_TOKENS} tokens, a blank prompt gets the first k, and the model writes "
            "on. Where k passes a paragraph's length, the whole of it is shown. The level lines are methods that see "
            "none of it, except auto-decoded. The k at which a method meets the curve is its lookahead.",
        )
        report.figure("cheat", curve.plot(), "Bands are 95% intervals that resample documents.")
        report.table(scores_by_method(curve.scores))
        return report
