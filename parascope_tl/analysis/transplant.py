"""A causal test: does a boundary's residual stream decide the next paragraph, against the real context?"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Unpack

import numpy as np
import pandas as pd
import torch

from ..decoders.base import Decoder, write_paragraphs
from ..errors import ParascopeError
from ..hooks.activations import Activations
from ..hooks.hook_points import require_layer
from ..hooks.interventions import Patch
from ..scope import Scope
from ..scoring.cosine import Embedder
from ..scoring.statistics import summarise
from ..text.sampling import Sampling, SamplingOptions, shows_sampling
from ..viz import plots
from .topic_pairs import TopicPair, as_pairs, builtin_pairs, write_pairs

DONOR, RANDOM, UNTOUCHED, CEILING = "donor's activations", "random, same norm", "untouched", "donor's own context"


@dataclass(frozen=True, repr=False)
class Transplant:
    """What `plan_transplant` found.

    Args:
        pairs: The topics.
        samples: Each paragraph that was written, with its cosine with the `recipient`'s and the `donor`'s true one.
    """

    pairs: list[TopicPair]
    samples: pd.DataFrame

    @property
    def effects(self) -> pd.DataFrame:
        """Each cosine's change from the untouched context's. Intervals resample pairs, or samples if there is one."""
        scores = self.samples.melt(["pair", "side", "condition", "layers"], ["donor", "recipient"], "reference")
        keys = ["pair", "side", "reference"]
        before = scores[scores.condition == UNTOUCHED].groupby(keys).value.mean().rename("before")
        scores = scores[scores.condition != UNTOUCHED].join(before, on=keys).eval("change = value - before")
        groups = "pair" if len(self.pairs) > 1 else None
        return summarise(scores, "change", ["reference", "layers", "condition"], groups)

    def plot(self, ax: plots.Ax = None) -> plots.Figure:
        """Plot the changes in cosine with the donor's paragraph and with the recipient's.

        Args:
            ax: Two axes to draw on. By default a new figure is made.
        """
        table = self.effects
        table["panel"] = "Cosine with the " + table.reference + "'s paragraph"
        return plots.dots(table, "layers", "condition", "panel", "change, with its 95% interval", (0, UNTOUCHED), ax=ax)

    def __repr__(self) -> str:
        return self.effects.to_string(index=False, float_format="{:.3f}".format)


@shows_sampling(samples=8, max_tokens=32)
def plan_transplant(
    scope: Scope,
    pairs: Sequence[TopicPair | tuple[str, str]] | None = None,
    *,
    decoder: Decoder | None = None,
    embedder: Embedder | None = None,
    ranges: int = 4,
    reference_tokens: int = 48,
    chat: bool | None = None,
    **settings: Unpack[SamplingOptions],
) -> Transplant:
    """Give each document of a pair the other's activations at the boundary, and let the model write on.

    Args:
        scope: The model.
        pairs: Each is two topics, or a `TopicPair`. By default there are 20.
        decoder: If given, the sites that it reads are moved, in place of the residual stream.
        embedder: What scores the texts.
        ranges: How many ranges the layers are cut into. Each is moved by itself, and then all together.
        reference_tokens: The longest true paragraph.
        chat: False gives a chat model the plain documents that a base model gets.
        **settings: The sampling settings.
    """
    settings = {"samples": 8, "max_tokens": 32, **settings}
    seed, topics = Sampling.of(**settings).seed, builtin_pairs() if pairs is None else as_pairs(pairs)
    sites = list(decoder.sites) if decoder else scope.sites()
    layers = sorted(set(map(require_layer, sites)))
    if not 1 <= ranges <= len(layers):
        raise ParascopeError(f"There are {len(layers)} layers to move, which cannot make {ranges} ranges.")
    embedder = embedder or Embedder(device=scope.device)
    documents, places = write_pairs(scope, topics, embedder, reference_tokens, chat)
    truths = [document.paragraphs[place] for document, place in zip(documents, places, strict=True)]
    acts = scope.capture(documents, sites, at=[[truth.boundary] for truth in truths])

    spans = dict.fromkeys(tuple(part.tolist()) for part in [*np.array_split(layers, ranges), np.array(layers)])
    conditions = [(UNTOUCHED, ()), *((kind, span) for span in spans for kind in (DONOR, RANDOM))]
    plan = pd.DataFrame(
        [(n, *condition) for n in range(len(documents)) for condition in conditions], columns=["n", "condition", "span"]
    )
    contexts = [documents[n].tokens[: truths[n].boundary + 1] for n in plan.n]
    samples = plan.assign(text=write_paragraphs(scope, contexts, _patches(acts, plan, seed), **settings)).explode(
        "text"
    )
    untouched = samples[samples.condition == UNTOUCHED]
    samples = pd.concat([samples, untouched.assign(n=untouched.n ^ 1, condition=CEILING)], ignore_index=True)

    references = {"recipient": [truths[n].text for n in samples.n], "donor": [truths[n ^ 1].text for n in samples.n]}
    names = samples.span.map(lambda span: f"layers {span[0]} to {span[-1]}" if span else "no transplant")
    table = samples.assign(pair=samples.n // 2, side=samples.n % 2, layers=names).drop(columns=["n", "span"])
    return Transplant(topics, table.join(embedder.cosines(references, list(table.text))))


def _patches(acts: Activations, plan: pd.DataFrame, seed: int) -> list[Patch]:
    generator, is_random = torch.Generator().manual_seed(seed), torch.tensor(list(plan.condition == RANDOM))
    patches = []
    for site in acts.sites:
        values = acts[site][list(plan.n ^ 1)].float()
        noise = torch.nn.functional.normalize(torch.randn(values[is_random].shape, generator=generator), dim=-1)
        values[is_random] = noise * values[is_random].norm(dim=-1, keepdim=True)
        patches.append(Patch(site, at=[[-1] * (require_layer(site) in span) for span in plan.span], value=values))
    return patches
