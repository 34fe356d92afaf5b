"""The cheat-k curve: what the blank prompt makes of a paragraph's first k tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from ..decoders.base import Decoder
from ..decoders.baselines import Blind, Regenerated, cheat_guesses
from ..decoders.controls import PreviousParagraph
from ..defaults import CHEAT_CURVE
from ..errors import ParascopeError, require_positive
from ..hooks.activations import Activations
from ..scope import Scope
from ..scoring.cosine import Embedder
from ..scoring.planning import MIN_TOKENS
from ..viz import plots
from .comparison import Written, decode_all
from .results import method_scores, tokens_shown


@dataclass(frozen=True, repr=False)
class CheatCurve:
    samples: pd.DataFrame

    @property
    def scores(self) -> pd.DataFrame:
        """Each method's cosine and lookahead. `k` is set for the points of the curve."""
        table = method_scores(self.samples)
        return table.assign(k=table.method.map(tokens_shown))

    def plot(self) -> plots.Figure:
        cosines = self.scores.query("score == 'cosine'")
        curve = cosines.dropna(subset="k").sort_values("k").assign(method="cheat-k")
        levels = [cosines[cosines.k.isna()].assign(k=k) for k in (0, curve.k.max())]
        table = pd.concat([curve, *levels]).assign(panel="The true tokens count as part of the guess")
        figure = plots.curves(table, "k", "method", "panel", "true tokens shown, k", "cosine with the true paragraph")
        figure.axes[0].set_xscale("symlog", linthresh=5)
        figure.axes[0].set_xticks(curve.k, [f"{k:g}" for k in curve.k])
        return figure

    def __repr__(self) -> str:
        return self.scores.query("score == 'cosine'").drop(columns=["score", "k"]).round(3).to_string(index=False)


def cheat_sweep(
    scope: Scope,
    acts: Activations,
    ks: Sequence[int] = CHEAT_CURVE,
    *,
    decoders: Sequence[Decoder] = (),
    embedder: Embedder | None = None,
    min_tokens: int = MIN_TOKENS,
    **settings: Any,
) -> CheatCurve:
    """On the rows whose paragraph has `min_tokens`. `decoders` are placed against the curve."""
    require_positive(k=min(ks, default=0))
    acts, ks = acts[[row for row, own in enumerate(acts.paragraphs) if own.n_tokens >= min_tokens]], sorted(set(ks))
    if not len(acts):
        raise ParascopeError(f"No paragraph has {min_tokens} tokens. Use more or longer documents.")
    guesses = cheat_guesses(scope, acts, ks, **settings)
    cheats = [Written(f"cheat-{k}", texts) for k, texts in zip(ks, guesses, strict=True)]
    table = decode_all([Blind(scope), *cheats, Regenerated(scope), PreviousParagraph(), *decoders], acts, **settings)
    embedder = embedder or Embedder(device=scope.device)
    return CheatCurve(table.join(embedder.cosine(list(table.reference), list(table.candidate))))
