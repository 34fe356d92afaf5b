"""Layer scrubbing: decode hybrids of two boundaries, to find the depth that sets the next topic."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from ..decoders.base import Decoder
from ..decoders.continuation import Continuation
from ..errors import ParascopeError
from ..hooks.activations import Activations
from ..hooks.hook_points import require_layer
from ..scope import Scope
from ..scoring.cosine import Embedder
from ..scoring.statistics import mean_interval, summarise
from ..text.documents import Document
from ..text.sampling import Sampling
from ..viz import plots
from ..viz.views import View, sample_view
from .topic_pairs import TopicPair, as_pairs, write_pairs

# A direction is named by the donor that gives the depths below K.
_DIRECTIONS = {"A below": (0, 1), "B below": (1, 0)}
_SCORES = ("cosine_a", "cosine_b")


def depth_of(site: str) -> int:
    """The embedding has depth 0, and the state after layer L has depth L + 1. A site inside layer L has L."""
    return require_layer(site) + site.endswith("hook_resid_post")


def hybrids(acts: Activations, recipes: Sequence[tuple[int, int, int]]) -> Activations:
    """For each (lower row, upper row, K): the lower row's sites below depth K, and the upper row's others."""
    lower, upper, depth = torch.tensor(recipes).T
    tensors = {site: acts[site][torch.where(depth_of(site) < depth, lower, upper)] for site in acts.sites}
    return replace(acts.select([])[upper], tensors=tensors)


@dataclass(frozen=True, repr=False)
class Scrub:
    pairs: list[TopicPair]
    documents: list[Document]
    """A and B of each pair in turn."""
    samples: pd.DataFrame
    """Each decoded text, with its cosine to both true paragraphs."""

    @property
    def curve(self) -> pd.DataFrame:
        """Mean, interval and best of N for each pair, direction, depth and true paragraph."""
        keys = ["pair", "direction", "depth", "reference"]
        scores = self.samples.rename(columns={"cosine_a": "A", "cosine_b": "B"})
        scores = scores.melt(keys[:3], ["A", "B"], "reference", "cosine")
        best = scores.groupby(keys, as_index=False).agg(best=("cosine", "max"))
        curve = summarise(scores, "cosine", keys).merge(best).sort_values(keys, ignore_index=True)
        topics = [(pair.topic_a, pair.topic_b) for pair in self.pairs]
        return curve.assign(topic=[topics[row.pair][row.reference == "B"] for row in curve.itertuples()])

    @property
    def switches(self) -> pd.DataFrame:
        """The K from which the lower donor's topic wins; missing unless both pure runs favour their own."""
        rows = [
            (pair, direction, self.pairs[pair].topic_a, self.pairs[pair].topic_b, _switch(part, direction))
            for (pair, direction), part in self.samples.groupby(["pair", "direction"])
        ]
        table = pd.DataFrame(rows, columns=["pair", "direction", "topic_a", "topic_b", "switch"])
        return table.astype({"switch": "Int64"})

    def plot(self) -> plots.Figure:
        curve = self.curve.merge(self.switches).astype({"switch": float}).rename(columns={"switch": "mark"})
        curve["panel"] = [self._describe(row.pair, row.direction) for row in curve.itertuples()]
        return plots.curves(curve, "depth", "topic", "panel", "depth K", "cosine with the true paragraph")

    def show(self) -> View:
        """The samples by depth: blue where nearer A's paragraph, red where nearer B's."""
        scored = self.samples.assign(lean=self.samples.cosine_a - self.samples.cosine_b)
        runs = dict(list(scored.sort_values("lean", ascending=False).groupby(["pair", "direction"])))
        samples = [
            [list(zip(own.text, own.lean, strict=True)) for _, own in run.groupby("depth")] for run in runs.values()
        ]
        depths = [str(depth) for depth in sorted(scored.depth.unique())]
        return sample_view(samples, ("Hybrid", [self._describe(*key) for key in runs]), ("Depth K", depths))

    def _describe(self, pair: int, direction: str) -> str:
        topics = (self.pairs[pair].topic_a, self.pairs[pair].topic_b)
        lower, upper = (topics[side] for side in _DIRECTIONS[direction])
        return f"{lower} below K, {upper} from K up"

    def __repr__(self) -> str:
        return self.switches.to_string(index=False)

    def _repr_html_(self) -> str:
        return self.switches.to_html(index=False, classes="tex2jax_ignore mathjax_ignore")


def _switch(samples: pd.DataFrame, direction: str) -> int | None:
    lean = (samples.cosine_a - samples.cosine_b) * (1 if direction == "A below" else -1)
    by_depth = [own for _, own in lean.groupby(samples.depth)]
    if not mean_interval(by_depth[0]).high < 0 < mean_interval(by_depth[-1]).low:
        return None
    # The cut that leaves the least lean on the wrong side; one noisy depth cannot move it far.
    last_before = int(np.cumsum([own.mean() for own in by_depth]).argmin())
    return int(sorted(samples.depth.unique())[last_before + 1])


def layer_scrub(
    scope: Scope,
    pairs: Sequence[TopicPair | tuple[str, str]] = (TopicPair(),),
    *,
    decoder: Decoder | None = None,
    embedder: Embedder | None = None,
    step: int = 1,
    reference_tokens: int = 64,
    chat: bool = True,
    **settings: Any,
) -> Scrub:
    """Decode every `step`-th hybrid of each pair, both ways round. `settings` go to the decoder."""
    settings = {"samples": 12, "max_tokens": 32} | settings
    Sampling.of(**settings)  # refuse a bad setting before any work
    topics = as_pairs(pairs)
    decoder = decoder or Continuation(scope)
    if not decoder.sites or step < 1:
        raise ParascopeError("A scrub needs a decoder that reads activations, and a step of 1 or more.")
    depths = sorted({depth_of(site) for site in decoder.sites})
    embedder = embedder or Embedder(device=scope.device)
    documents, places = write_pairs(scope, topics, reference_tokens, chat)
    boundaries = [[own.paragraphs[place].boundary] for own, place in zip(documents, places, strict=True)]
    acts = scope.capture(documents, decoder.sites, at=boundaries)

    plan = _plan(len(topics), depths, step)
    recipes = list(dict.fromkeys(plan.recipe))
    decoded = dict(zip(recipes, decoder.decode(hybrids(acts, recipes), **settings), strict=True))
    samples = plan.assign(text=[decoded[recipe] for recipe in plan.recipe]).drop(columns="recipe").explode("text")
    samples.insert(3, "sample", samples.groupby(level=0).cumcount())
    samples = samples.reset_index(drop=True)

    truths = [paragraph.text for paragraph in acts.paragraphs]
    references = {name: [truths[2 * pair + side] for pair in samples.pair] for side, name in enumerate(_SCORES)}
    return Scrub(topics, documents, samples.join(embedder.cosines(references, list(samples.text))))


def _plan(n_pairs: int, depths: Sequence[int], step: int) -> pd.DataFrame:
    """Each hybrid's recipe. The two directions share their pure ends, which are decoded once."""
    end = depths[-1] + 1
    rows = []
    for pair in range(n_pairs):
        for direction, sides in _DIRECTIONS.items():
            lower, upper = (2 * pair + side for side in sides)
            pure = {depths[0]: (upper, upper, 0), end: (lower, lower, 0)}
            rows += [(pair, direction, k, pure.get(k, (lower, upper, k))) for k in (*depths[::step], end)]
    return pd.DataFrame(rows, columns=["pair", "direction", "depth", "recipe"])
