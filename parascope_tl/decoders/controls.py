"""Controls that show how much of a score needs no plan, or no activations at all."""

from collections import defaultdict
from typing import Unpack

import numpy as np
import torch

from ..errors import ParascopeError
from ..hooks.activations import Activations
from ..probes.encoders import context_features
from ..probes.probe import Probe
from .autoencoder import Autoencoder
from .base import Decoder, DecodingOptions


class Shuffled(Decoder):
    """A control: the same decoder on another document's activations.

    Args:
        decoder: The decoder to control for.
    """

    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self.name = decoder, f"{decoder.name}, shuffled"
        self.sites, self.sees_truth = decoder.sites, decoder.sees_truth

    def guess(self, acts: Activations, **settings: Unpack[DecodingOptions]) -> list[list[str]]:
        donors = rows_of_other_documents(acts, settings.get("seed", 0))
        decoded = self.decoder.decode(acts, **settings)
        return [decoded[donor] for donor in donors]


class Unrelated(Decoder):
    """A true paragraph of another document: the level to which shuffled activations should fall."""

    name = "unrelated paragraph"
    sees_truth = True

    def guess(self, acts: Activations, **settings: Unpack[DecodingOptions]) -> list[list[str]]:
        paragraphs, donors = acts.paragraphs, rows_of_other_documents(acts, settings.get("seed", 0))
        return [[paragraphs[donor].text] * settings.get("samples", 1) for donor in donors]


class PreviousParagraph(Decoder):
    """A control that sees only the context: the guess is the paragraph before, or else the prompt or prefill."""

    name = "previous paragraph"

    def guess(self, acts: Activations, **settings: Unpack[DecodingOptions]) -> list[list[str]]:
        texts = [document.texts_before(index)[-1] for document, index in acts.sources]
        return [[text] * settings.get("samples", 1) for text in texts]


class ContextOnly(Decoder):
    """A control that sees only the context: TAE ParaScope on embeddings of the earlier text.

    Args:
        probe: From `fit_probe(..., sites=[])`.
        autoencoder: The one whose encoder the probe was fitted for.
    """

    name = "context probe"

    def __init__(self, probe: Probe, autoencoder: Autoencoder) -> None:
        if probe.sites:
            raise ParascopeError("This probe reads activations. Fit the context-only one with sites=[].")
        probe.require_encoder(autoencoder.encoder)
        self.probe, self.autoencoder = probe, autoencoder

    @torch.no_grad()
    def guess(self, acts: Activations, **settings: Unpack[DecodingOptions]) -> list[list[str]]:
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
    for group, places in enumerate(groups):
        for place in places:
            donors[place] = int(rng.choice(groups[(group + rng.integers(1, len(groups))) % len(groups)]))
    return donors
