"""A learned map from a text's embedding to the vectors that a language model is given."""

from collections.abc import Sequence

import einops
import torch
from jaxtyping import Float
from torch import Tensor, nn


class Projection(nn.Module):
    """From a centred embedding to one direction per slot. With no bias, a probe's shrunken guess works as well."""

    centre: Float[Tensor, " width"]

    def __init__(self, width: int, slots: int, d_model: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.weight: Float[Tensor, "width slot d_model"] = nn.Parameter(torch.zeros(width, slots, d_model))

    def forward(self, embeddings: Float[Tensor, "row width"]) -> Float[Tensor, "row slot d_model"]:
        centred = embeddings.to(self.centre) - self.centre
        return einops.einsum(centred, self.weight, "row width, width slot d_model -> row slot d_model")

    @torch.no_grad()
    def start_from_words(
        self, embeddings: Float[Tensor, "row width"], texts: Sequence[list[int]], words: Float[Tensor, "vocab d_model"]
    ) -> None:
        """Start as the map to the mean of a text's rarer word vectors, which the model can already read."""
        ids = torch.tensor([token for text in texts for token in set(text)])
        offsets = torch.tensor([0, *(len(set(text)) for text in texts[:-1])]).cumsum(dim=0)
        rarity = torch.log((len(texts) + 1) / ids.bincount()[ids])
        table = words.cpu().float()
        bags = nn.functional.embedding_bag(
            ids, table - table.mean(dim=0), offsets, mode="sum", per_sample_weights=rarity
        )
        bags = nn.functional.normalize(bags)
        self.centre.copy_(embeddings.mean(dim=0))
        inputs = embeddings - embeddings.mean(dim=0)
        gram = inputs.T @ inputs
        weight = torch.linalg.solve(gram + (0.1 * gram.diag().mean() + 1e-6) * torch.eye(len(gram)), inputs.T @ bags)
        # Only directions matter, so the size just sets how fast the optimiser moves them.
        self.weight.copy_(einops.rearrange(0.05 * weight / weight.std(), "width d_model -> width 1 d_model"))
