"""A causal test: does a boundary's residual stream decide the next paragraph, against the real context?"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Unpack

import numpy as np
import pandas as pd
import torch

from ..decoders.base import Decoder, write_paragraphs
from ..errors import ParascopeError, require_positive
from ..hooks.activations import Activations
from ..hooks.hook_points import require_layer
from ..hooks.interventions import AttentionBias, Hook, Patch
from ..scope import Scope
from ..scoring.cosine import Embedder
from ..scoring.statistics import summarise
from ..text.sampling import Sampling, SamplingOptions, shows_sampling
from ..viz import plots
from .topic_pairs import TopicPair, as_pairs, builtin_pairs, write_pairs

DONOR, RANDOM, UNTOUCHED, CEILING = "donor's activations", "random, same norm", "untouched", "donor's own context"
HIDDEN = "hidden from attention"
FREE, KEPT, NEUTRAL = "free", "recipient's first tokens", "a neutral word"
BOUNDARY, NEIGHBOUR = "boundary", "token before"

_NEUTRAL_WORD = "The"
_DESIGN = ["opening", "layers", "token", "condition"]


@dataclass(frozen=True, repr=False)
class Transplant:
    """What `plan_transplant` found.

    Args:
        pairs: The topics.
        samples: Each paragraph that was written, with its cosine with the `recipient`'s and the `donor`'s true one.
            `opening` says how it began: freely, or with given tokens, which are not scored. `token` says whether the
            boundary was treated, or the token before it, or none.
    """

    pairs: list[TopicPair]
    samples: pd.DataFrame

    @property
    def effects(self) -> pd.DataFrame:
        """Each cosine's change from the untouched context's, under the same opening.

        Intervals resample pairs, or samples if there is one.
        """
        scores, keys = self._scores(), ["pair", "side", "reference", "opening"]
        before = scores[scores.condition == UNTOUCHED].groupby(keys).value.mean().rename("before")
        scores = scores[scores.condition != UNTOUCHED].join(before, on=keys).eval("change = value - before")
        return self._summarise(scores, ["reference", *_DESIGN])

    @property
    def boundary_effects(self) -> pd.DataFrame:
        """With the opening given, how much more a cosine changes when the boundary is treated than its neighbour.

        This is the evidence for a plan that later tokens read from the boundary.
        """
        scores, keys = self._scores(), ["pair", "side", "reference", "opening", "condition"]
        beside = scores[scores.token == NEIGHBOUR].groupby(keys).value.mean().rename("beside")
        scores = scores[scores.token == BOUNDARY].join(beside, on=keys, how="inner").eval("change = value - beside")
        return self._summarise(scores, ["reference", "opening", "condition"])

    def plot(self, ax: plots.Ax = None) -> plots.Figure:
        """Plot the changes in cosine with the donor's paragraph and with the recipient's.

        Args:
            ax: Two axes to draw on. By default a new figure is made.
        """
        table = self.effects
        table["panel"] = "Cosine with the " + table.reference + "'s paragraph"
        given = "given: " + table.opening + (table.token == NEIGHBOUR).map({True: ",\nat the token before", False: ""})
        table["row"] = ("free opening,\n" + table.layers).where(table.opening == FREE, given)
        table = table.sort_values("opening", key=lambda opening: opening != FREE, kind="stable")
        return plots.dots(table, "row", "condition", "panel", "change, with its 95% interval", (0, UNTOUCHED), ax=ax)

    def _scores(self) -> pd.DataFrame:
        return self.samples.melt(["pair", "side", *_DESIGN], ["donor", "recipient"], "reference")

    def _summarise(self, scores: pd.DataFrame, by: list[str]) -> pd.DataFrame:
        return summarise(scores, "change", by, "pair" if len(self.pairs) > 1 else None)

    def __repr__(self) -> str:
        tables = (self.effects, self.boundary_effects)
        parts = (table.to_string(index=False, float_format="{:.3f}".format) for table in tables)
        return "\n\nThe boundary minus the token before it:\n".join(parts)


@shows_sampling(samples=8, max_tokens=32)
def plan_transplant(
    scope: Scope,
    pairs: Sequence[TopicPair | tuple[str, str]] | None = None,
    *,
    decoder: Decoder | None = None,
    embedder: Embedder | None = None,
    ranges: int = 4,
    kept_tokens: int = 1,
    reference_tokens: int = 48,
    chat: bool | None = None,
    **settings: Unpack[SamplingOptions],
) -> Transplant:
    """Give each document of a pair the other's activations at the boundary, and let the model write on.

    The final state fixes the first token, so a free paragraph can follow the donor with no plan. The test is therefore
    repeated with the opening given, where only what later tokens read from the boundary can matter. There the boundary
    is also hidden from attention, and both are done to the token before it as a control.

    Args:
        scope: The model.
        pairs: Each is two topics, or a `TopicPair`. By default there are 20.
        decoder: If given, the sites that it reads are moved, in place of the residual stream.
        embedder: What scores the texts.
        ranges: How many ranges the layers are cut into. Each is moved by itself, and then all together.
        kept_tokens: How many of the recipient's own first tokens are given as an opening.
        reference_tokens: The longest true paragraph.
        chat: False gives a chat model the plain documents that a base model gets.
        **settings: The sampling settings.
    """
    settings = {"samples": 8, "max_tokens": 32, **settings}
    seed, topics = Sampling.of(**settings).seed, builtin_pairs() if pairs is None else as_pairs(pairs)
    require_positive(kept_tokens=kept_tokens)
    sites = list(decoder.sites) if decoder else scope.sites()
    layers = sorted(set(map(require_layer, sites)))
    if not 1 <= ranges <= len(layers):
        raise ParascopeError(f"There are {len(layers)} layers to move, which cannot make {ranges} ranges.")
    embedder = embedder or Embedder(device=scope.device)
    documents, places = write_pairs(scope, topics, embedder, reference_tokens, chat)
    truths = [document.paragraphs[place] for document, place in zip(documents, places, strict=True)]
    acts = scope.capture(documents, sites, at=[[truth.boundary - 1, truth.boundary] for truth in truths])

    plan = _plan(len(documents), layers, ranges)
    contexts = [document.tokens[: truth.boundary + 1] for document, truth in zip(documents, truths, strict=True)]
    openings: dict[str, list[list[int]]] = {
        FREE: [[]] * len(documents),
        KEPT: [document.paragraph_tokens(at)[:kept_tokens] for document, at in zip(documents, places, strict=True)],
        NEUTRAL: [scope.codec.encode_after(context, _NEUTRAL_WORD) for context in contexts],
    }
    prompts = [contexts[row.n ^ (row.condition == CEILING)] + openings[row.opening][row.n] for row in plan.itertuples()]
    plan["position"] = [truths[row.n].boundary - (row.token == NEIGHBOUR) for row in plan.itertuples()]
    samples = plan.assign(text=write_paragraphs(scope, prompts, _edits(acts, plan, seed), **settings)).explode("text")

    references = {"recipient": [truths[n].text for n in samples.n], "donor": [truths[n ^ 1].text for n in samples.n]}
    names = samples.span.map(lambda span: f"layers {span[0]} to {span[-1]}" if span else "no transplant")
    table = samples.assign(pair=samples.n // 2, side=samples.n % 2, layers=names).reset_index(drop=True)
    table = table[["pair", "side", *_DESIGN, "text"]]
    return Transplant(topics, table.join(embedder.cosines(references, list(table.text))))


def _plan(n_documents: int, layers: list[int], ranges: int) -> pd.DataFrame:
    """A row for each document and treatment. `span` holds the layers that are moved."""
    spans = list(dict.fromkeys(tuple(part.tolist()) for part in [*np.array_split(layers, ranges), np.array(layers)]))
    treatments: list[tuple] = [(o, kind, "none", ()) for o in (FREE, KEPT, NEUTRAL) for kind in (UNTOUCHED, CEILING)]
    treatments += [(FREE, kind, BOUNDARY, span) for span in spans for kind in (DONOR, RANDOM)]
    treatments += [
        (opening, kind, token, span)
        for opening in (KEPT, NEUTRAL)
        for token in (BOUNDARY, NEIGHBOUR)
        for kind, span in ((DONOR, tuple(layers)), (HIDDEN, ()))
    ]
    rows = [(n, *treatment) for n in range(n_documents) for treatment in treatments]
    return pd.DataFrame(rows, columns=["n", "opening", "condition", "token", "span"])


def _edits(acts: Activations, plan: pd.DataFrame, seed: int) -> list[Hook]:
    generator, is_random = torch.Generator().manual_seed(seed), torch.tensor(list(plan.condition == RANDOM))
    rows = list(plan.itertuples())
    edits: list[Hook] = [AttentionBias([[row.position] * (row.condition == HIDDEN) for row in rows], -torch.inf)]
    for site in acts.sites:
        values = acts[site][list(plan.n ^ 1), [int(row.token != NEIGHBOUR) for row in rows]].float()
        noise = torch.nn.functional.normalize(torch.randn(values[is_random].shape, generator=generator), dim=-1)
        values[is_random] = noise * values[is_random].norm(dim=-1, keepdim=True)
        edits.append(Patch(site, at=[[row.position] * (require_layer(site) in row.span) for row in rows], value=values))
    return edits
