"""Layer scrubbing: decode hybrids of two boundaries, to find the depth that sets the next topic."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch

from ..decoders.base import Decoder
from ..decoders.continuation import Continuation
from ..errors import ParascopeError
from ..hooks.activations import Activations
from ..hooks.hook_points import Sites, require_layer
from ..scope import Scope
from ..scoring.cosine import Embedder
from ..scoring.statistics import rise_interval, summarise
from ..text.documents import Document
from ..text.sampling import Sampling, SamplingOptions, shows_sampling
from ..viz import plots
from ..viz.report import with_intervals
from ..viz.views import View, sample_view
from .topic_pairs import TopicPair, as_pairs, write_pairs

# A direction is named by the donor that gives the depths below K.
_DIRECTIONS = {"A below": (0, 1), "B below": (1, 0)}
_SCORES = ("cosine_a", "cosine_b")
_CHANGES = {"lost": "upper topic lost at", "gained": "lower topic gained at"}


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
    """What `layer_scrub` found.

    Args:
        pairs: The topics.
        documents: Documents A and B of each pair in turn.
        samples: Each decoded text, with its cosines with both true paragraphs.
    """

    pairs: list[TopicPair]
    documents: list[Document]
    samples: pd.DataFrame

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

    @cached_property
    def switches(self) -> pd.DataFrame:
        """For each pair and direction, the depths at which the topic changes, each with its 95% interval.

        `lost` is the K from which the cosine with the upper donor's paragraph is low, and `gained` the K from which
        the lower donor's is high. Each is where one step fits its curve best. Where one is missing, `reason` says why.
        """
        return pd.DataFrame(
            {
                "pair": pair,
                "direction": direction,
                "topic_a": self.pairs[pair].topic_a,
                "topic_b": self.pairs[pair].topic_b,
            }
            | _changes(run, direction, *self._topics(pair, direction))
            for (pair, direction), run in self.samples.groupby(["pair", "direction"])
        )

    @property
    def summary(self) -> pd.DataFrame:
        """`switches` as text, for reading."""
        table = self.switches
        topics = [self._topics(row.pair, row.direction) for row in table.itertuples()]
        shown = pd.DataFrame(topics, columns=["below K", "from K up"])
        for name, title in _CHANGES.items():
            shown[title] = with_intervals(
                table[_ends(name)].set_axis(["mean", "low", "high"], axis="columns"), digits=0
            )
        return shown.assign(reason=table.reason) if table.reason.any() else shown

    def plot(self, ax: plots.Ax = None) -> plots.Figure:
        """Plot the cosine with each true paragraph against K.

        Args:
            ax: Axes to draw on, two for each pair. By default a new figure is made.
        """
        curve = self.curve.merge(self.switches)
        is_lower = curve.direction.str[0] == curve.reference
        for mark, gained, lost in zip(_ends("mark"), _ends("gained"), _ends("lost"), strict=True):
            curve[mark] = curve[gained].where(is_lower, curve[lost])
        curve["mark_label"] = is_lower.map({True: "gained at ", False: "lost at "}) + curve.mark.map("{:g}".format)
        curve["panel"] = [self._describe(row.pair, row.direction) for row in curve.itertuples()]
        return plots.curves(curve, "depth", "topic", "panel", "depth K", "cosine with the true paragraph", ax=ax)

    def show(self) -> View:
        """The samples by depth: blue where nearer A's paragraph, red where nearer B's."""
        scored = self.samples.assign(lean=self.samples.cosine_a - self.samples.cosine_b)
        runs = dict(list(scored.sort_values("lean", ascending=False).groupby(["pair", "direction"])))
        samples = [
            [list(zip(hybrid.text, hybrid.lean, strict=True)) for _, hybrid in run.groupby("depth")]
            for run in runs.values()
        ]
        depths = [str(depth) for depth in sorted(scored.depth.unique())]
        menus = ("Hybrid", [self._describe(*key) for key in runs]), ("Depth K", depths)
        return sample_view(samples, *menus, limit=1, label="cosine with A's paragraph minus cosine with B's")

    def _topics(self, pair: int, direction: str) -> tuple[str, str]:
        """The lower donor's and the upper donor's."""
        topics, (lower, upper) = (self.pairs[pair].topic_a, self.pairs[pair].topic_b), _DIRECTIONS[direction]
        return topics[lower], topics[upper]

    def _describe(self, pair: int, direction: str) -> str:
        return "{} below K, {} from K up".format(*self._topics(pair, direction))

    def __repr__(self) -> str:
        reasons = dict.fromkeys(filter(None, self.switches.reason))
        return "\n".join([self.summary.drop(columns="reason", errors="ignore").to_string(index=False), *reasons])

    def _repr_html_(self) -> str:
        return self.summary.to_html(index=False, classes="tex2jax_ignore mathjax_ignore")


def _ends(name: str) -> list[str]:
    return [name, f"{name}_low", f"{name}_high"]


def _changes(run: pd.DataFrame, direction: str, lower_topic: str, upper_topic: str) -> dict[str, Any]:
    lower, upper = (run[_SCORES[side]] for side in _DIRECTIONS[direction])
    lost, gained = rise_interval(-upper, run.depth), rise_interval(lower, run.depth)
    unread = [repr(topic) for topic, change in ((lower_topic, gained), (upper_topic, lost)) if np.isnan(change.mean)]
    if run.groupby("depth").size().min() < 2:
        reason = "One sample of each hybrid gives no interval. Take more samples."
    elif unread:
        reason = (
            f"The decoder does not read {' or '.join(sorted(unread))}: the unmixed donor's text is not measurably "
            "nearer its paragraph than the other donor's is. Try more samples or a larger model."
        )
    else:
        reason = ""
    changes = {"lost": lost, "gained": gained}
    columns = {end: value for name, change in changes.items() for end, value in zip(_ends(name), change, strict=True)}
    return columns | {"reason": reason}


@shows_sampling(samples=12, max_tokens=32)
def layer_scrub(
    scope: Scope,
    pairs: Sequence[TopicPair | tuple[str, str]] = (TopicPair(),),
    *,
    sites: Sites = None,
    heads: int | Sequence[int] | None = None,
    decoder: Decoder | None = None,
    embedder: Embedder | None = None,
    step: int = 1,
    reference_tokens: int = 64,
    chat: bool | None = None,
    **settings: Unpack[SamplingOptions],
) -> Scrub:
    """Find the depth at which a boundary's activations set the next paragraph's topic.

    For each depth K, a hybrid takes the activations below K from one document of a pair and the rest from the
    other. It is decoded, and the text is compared with both true paragraphs. Each pair is run both ways round.

    Args:
        scope: The model.
        pairs: Each is two topics, or a `TopicPair`.
        sites: The hook points to mix and transplant, such as "hook_mlp_out". By default it is the residual stream.
        heads: Transplant only these heads of each layer, at sites with a head axis such as "attn.hook_z".
        decoder: What turns a hybrid into text, in place of `Continuation`. The sites are then those that it reads.
        embedder: What scores the texts.
        step: Visit every n-th depth.
        reference_tokens: The longest true paragraph.
        chat: False gives a chat model the plain documents that a base model gets.
        **settings: The decoder's sampling settings.
    """
    settings = {"samples": 12, "max_tokens": 32, **settings}
    Sampling.of(**settings)  # refuse a bad setting before any work
    topics = as_pairs(pairs)
    if decoder and (sites or heads is not None):
        raise ParascopeError("A decoder has its own sites. Pass `sites` and `heads` to it, or pass no decoder.")
    decoder = decoder or Continuation(scope, sites=sites, heads=heads)
    if not decoder.sites or step < 1:
        raise ParascopeError("A scrub needs a decoder that reads activations, and a step of 1 or more.")
    depths = sorted({depth_of(site) for site in decoder.sites})
    embedder = embedder or Embedder(device=scope.device)
    documents, places = write_pairs(scope, topics, embedder, reference_tokens, chat)
    truths = [document.paragraphs[place] for document, place in zip(documents, places, strict=True)]
    acts = scope.capture(documents, decoder.sites, at=[[truth.boundary] for truth in truths])

    plan = _plan(len(topics), depths, step)
    recipes = list(dict.fromkeys(plan.recipe))
    decoded = dict(zip(recipes, decoder.decode(hybrids(acts, recipes), **settings), strict=True))
    samples = plan.assign(text=[decoded[recipe] for recipe in plan.recipe]).drop(columns="recipe").explode("text")
    samples.insert(3, "sample", samples.groupby(level=0).cumcount())
    samples = samples.reset_index(drop=True)

    references = {name: [truths[2 * pair + side].text for pair in samples.pair] for side, name in enumerate(_SCORES)}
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
