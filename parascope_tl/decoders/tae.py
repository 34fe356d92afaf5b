"""Decoders that use a probe: TAE ParaScope, and the reranking of another decoder's samples."""

from typing import Unpack

import einops
import torch

from ..errors import require_positive
from ..hooks.activations import Activations
from ..probes.encoders import Encoder
from ..probes.probe import Probe
from .autoencoder import Autoencoder
from .base import Decoder, DecodingOptions, per_row


class TAE(Decoder):
    """The paper's TAE ParaScope: a probe predicts the paragraph's embedding, and a text autoencoder writes it out.

    Args:
        probe: From `fit_probe`.
        autoencoder: The one whose encoder the probe was fitted for.
    """

    name = "TAE"

    def __init__(self, probe: Probe, autoencoder: Autoencoder) -> None:
        probe.require_encoder(autoencoder.encoder)
        self.probe, self.autoencoder, self.sites = probe, autoencoder, probe.sites

    def guess(self, acts: Activations, **settings: Unpack[DecodingOptions]) -> list[list[str]]:
        return self.autoencoder.decode(self.probe.predict(acts), **settings)


class Reranked(Decoder):
    """Of several samples from another decoder, the one that is nearest to a probe's prediction.

    Args:
        decoder: Writes the samples.
        probe: From `fit_probe`.
        encoder: The one that the probe was fitted for.
        candidates: How many samples each guess is chosen from.
    """

    def __init__(self, decoder: Decoder, probe: Probe, encoder: Encoder, candidates: int = 4) -> None:
        require_positive(candidates=candidates)
        probe.require_encoder(encoder)
        self.decoder, self.probe, self.encoder, self.candidates = decoder, probe, encoder, candidates
        self.name, self.sees_truth = f"{decoder.name}, reranked", decoder.sees_truth
        self.sites = list(dict.fromkeys([*decoder.sites, *probe.sites]))

    def guess(self, acts: Activations, **settings: Unpack[DecodingOptions]) -> list[list[str]]:
        predicted = einops.rearrange(self.probe.predict(acts), "row width -> row 1 width")
        settings["samples"] = settings.get("samples", 1) * self.candidates
        texts = [text for row in self.decoder.decode(acts, **settings) for text in row]
        vectors = einops.rearrange(
            self.encoder.embed(texts).vectors, "(row text) width -> row text width", row=len(acts)
        )
        nearness = torch.cosine_similarity(vectors, predicted, dim=-1)
        best = einops.rearrange(nearness, "row (sample n) -> (row sample) n", n=self.candidates).argmax(dim=1)
        return per_row([texts[group * self.candidates + place] for group, place in enumerate(best.tolist())], len(acts))
