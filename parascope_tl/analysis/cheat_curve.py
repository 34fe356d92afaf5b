"""The cheat-k curve: what the blank prompt makes of a paragraph's first k tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Unpack

import numpy as np
import pandas as pd

from ..decoders.base import Decoder
from ..decoders.baselines import Blind, Regenerated, cheat_guesses
from ..decoders.controls import PreviousParagraph
from ..defaults import CHEAT_CURVE
from ..errors import ParascopeError, require_positive
from ..hooks.activations import Activations
from ..scope import Scope
from ..scoring.cosine import Embedder
from ..scoring.table import MIN_TOKENS
from ..text.sampling import SamplingOptions, shows_sampling
from ..viz import plots
from .comparison import Precomputed, decode_all
from .results import method_scores, tokens_shown


@dataclass(frozen=True, repr=False)
class CheatCurve:
    """What `cheat_sweep` found.

    Args:
        samples: Each guess, with its method and its cosine with the true paragraph.
    """

    samples: pd.DataFrame

    @property
    def scores(self) -> pd.DataFrame:
        """Each method's cosine and lookahead. `k` is set for the points of the curve."""
        table = method_scores(self.samples)
        return table.assign(k=table.method.map(tokens_shown))

    def plot(self, ax: plots.Ax = None) -> plots.Figure:
        """Plot the curve, with each other method as a level.

        Args:
            ax: Axes to draw on. By default a new figure is made.
        """
        cosines = self.scores.query("score == 'cosine'")
        curve = cosines.dropna(subset="k").sort_values("k").assign(method="cheat-k")
        levels = [cosines[cosines.k.isna()].assign(k=k) for k in (0, curve.k.max())]
        table = pd.concat([curve, *levels]).assign(panel="The true tokens count as part of the guess")
        labels = "true tokens shown, k", "cosine with the true paragraph"
        figure = plots.curves(table, "k", "method", "panel", *labels, ax=ax)
        (axes,) = figure.axes if ax is None else np.array(ax, dtype=object).flat
        axes.set_xscale("symlog", linthresh=5)
        axes.set_xticks(curve.k, [f"{k:g}" for k in curve.k])
        return figure

    def __repr__(self) -> str:
        return self.scores.query("score == 'cosine'").drop(columns=["score", "k"]).round(3).to_string(index=False)


@shows_sampling()
def cheat_sweep(
    scope: Scope,
    acts: Activations,
    ks: Sequence[int] = CHEAT_CURVE,
    *,
    decoders: Sequence[Decoder] = (),
    embedder: Embedder | None = None,
    min_tokens: int = MIN_TOKENS,
    **settings: Unpack[SamplingOptions],
) -> CheatCurve:
    """Show the blank prompt the first k tokens of each paragraph, to learn how many tokens a decoder is worth.

    Args:
        scope: The model.
        acts: Activations at paragraph boundaries.
        ks: The numbers of true tokens to show.
        decoders: Decoders to place against the curve.
        embedder: What scores the texts.
        min_tokens: Shorter paragraphs are left out.
        **settings: The sampling settings.
    """
    require_positive(k=min(ks, default=0))
    acts, ks = acts[[row for row, truth in enumerate(acts.paragraphs) if truth.n_tokens >= min_tokens]], sorted(set(ks))
    if not len(acts):
        raise ParascopeError(f"No paragraph has {min_tokens} tokens. Use more or longer documents.")
    guesses = cheat_guesses(scope, acts, ks, **settings)
    cheats = [Precomputed(f"cheat-{k}", texts) for k, texts in zip(ks, guesses, strict=True)]
    table = decode_all([Blind(scope), *cheats, Regenerated(scope), PreviousParagraph(), *decoders], acts, **settings)
    embedder = embedder or Embedder(device=scope.device)
    return CheatCurve(table.join(embedder.cosine(list(table.reference), list(table.candidate))))
