"""Controls that show how much of a score needs no plan, or no activations at all."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch

from ..errors import ParascopeError
from ..hooks.activations import Activations
from ..probes.encoders import context_features
from ..probes.probe import Probe
from .autoencoder import Autoencoder
from .base import Decoder


class Shuffled(Decoder):
    """The same decoder on another document's activations."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self.name = decoder, f"{decoder.name}, shuffled"
        self.sites, self.sees_truth = decoder.sites, decoder.sees_truth

    def guess(self, acts: Activations, **settings: Any) -> list[list[str]]:
        donors = rows_of_other_documents(acts, settings.get("seed", 0))
        decoded = self.decoder.decode(acts, **settings)
        return [decoded[donor] for donor in donors]


class Unrelated(Decoder):
    """A true paragraph of another document: the level to which shuffled activations should fall."""

    name = "unrelated paragraph"
    sees_truth = True

    def guess(self, acts: Activations, *, samples: int = 1, seed: int = 0, **settings: Any) -> list[list[str]]:
        paragraphs = acts.paragraphs
        return [[paragraphs[donor].text] * samples for donor in rows_of_other_documents(acts, seed)]


class PreviousParagraph(Decoder):
    """Context only: the guess is the paragraph before, or the prompt where there is none."""

    name = "previous paragraph"

    def guess(self, acts: Activations, *, samples: int = 1, **settings: Any) -> list[list[str]]:
        return [[own.paragraphs[index - 1].text if index else own.prompt] * samples for own, index in acts.sources]


class ContextOnly(Decoder):
    """Context only: TAE ParaScope with a probe that was fitted on embeddings of the earlier text."""

    name = "context probe"

    def __init__(self, probe: Probe, autoencoder: Autoencoder) -> None:
        if probe.sites:
            raise ParascopeError("This probe reads activations. Fit the context-only one with sites=[].")
        probe.require_encoder(autoencoder.encoder)
        self.probe, self.autoencoder = probe, autoencoder

    @torch.no_grad()
    def guess(self, acts: Activations, **settings: Any) -> list[list[str]]:
        return self.autoencoder.decode(self.probe(context_features(acts, self.autoencoder.encoder)), **settings)


def rows_of_other_documents(acts: Activations, seed: int) -> list[int]:
    """For each row, a random row of another document."""
    by_document = defaultdict(list)
    for place, row in enumerate(acts.rows):
        by_document[row.document].append(place)
    if len(by_document) < 2:
        raise ParascopeError("Shuffling needs rows from at least two documents. Capture more.")
    rng, groups = np.random.default_rng(seed), list(by_document.values())
    donors = [0] * len(acts)
    for own, places in enumerate(groups):
        for place in places:
            donors[place] = int(rng.choice(groups[(own + rng.integers(1, len(groups))) % len(groups)]))
    return donors
