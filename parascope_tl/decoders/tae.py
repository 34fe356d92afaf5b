"""Decoders that use a probe: TAE ParaScope, and the reranking of another decoder's samples."""

from typing import Any

import einops
import torch

from ..errors import require_positive
from ..hooks.activations import Activations
from ..probes.encoders import Encoder
from ..probes.probe import Probe
from .autoencoder import Autoencoder
from .base import Decoder, per_row


class TAE(Decoder):
    """The probe predicts the paragraph's embedding, and the autoencoder writes that out."""

    name = "TAE"

    def __init__(self, probe: Probe, autoencoder: Autoencoder) -> None:
        probe.require_encoder(autoencoder.encoder)
        self.probe, self.autoencoder, self.sites = probe, autoencoder, probe.sites

    def guess(self, acts: Activations, **settings: Any) -> list[list[str]]:
        return self.autoencoder.decode(self.probe.predict(acts), **settings)


class Reranked(Decoder):
    """Of `candidates` samples from another decoder, the one nearest to the probe's prediction."""

    def __init__(self, decoder: Decoder, probe: Probe, encoder: Encoder, candidates: int = 4) -> None:
        require_positive(candidates=candidates)
        probe.require_encoder(encoder)
        self.decoder, self.probe, self.encoder, self.candidates = decoder, probe, encoder, candidates
        self.name, self.sees_truth = f"{decoder.name}, reranked", decoder.sees_truth
        self.sites = list(dict.fromkeys([*decoder.sites, *probe.sites]))

    def guess(self, acts: Activations, *, samples: int = 1, **settings: Any) -> list[list[str]]:
        predicted = einops.rearrange(self.probe.predict(acts), "row width -> row 1 width")
        texts = [
            text for row in self.decoder.decode(acts, samples=samples * self.candidates, **settings) for text in row
        ]
        vectors = einops.rearrange(
            self.encoder.embed(texts).vectors, "(row text) width -> row text width", row=len(acts)
        )
        nearness = torch.cosine_similarity(vectors, predicted, dim=-1)
        best = einops.rearrange(nearness, "row (sample n) -> (row sample) n", n=self.candidates).argmax(dim=1)
        return per_row([texts[group * self.candidates + own] for group, own in enumerate(best.tolist())], len(acts))
