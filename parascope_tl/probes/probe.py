"""A fitted map from activations to a text encoder's embedding, with its provenance."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import einops
import torch
from jaxtyping import Float
from torch import Tensor, nn

from ..data.corpus import Corpus
from ..errors import ParascopeError
from ..files.formats import Format
from ..hooks.activations import Activations
from ..hooks.identity import ModelIdentity, require_sites
from .encoders import Encoder, require_unchanged

FORMAT = Format("probe", 2)

Rows = Float[Tensor, "row width"]


class Normaliser(nn.Module):
    """Welford's running mean and variance, merged a batch at a time in float64."""

    mean: Float[Tensor, " width"]
    std: Float[Tensor, " width"]

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("std", torch.ones(width))
        self.count = 0
        self._mean = self._squares = torch.zeros(width, dtype=torch.float64)

    def update(self, rows: Rows) -> None:
        batch = rows.cpu().double()
        batch_mean = einops.reduce(batch, "row width -> width", "mean")
        batch_squares = einops.reduce((batch - batch_mean).square_(), "row width -> width", "sum")
        shift, total = batch_mean - self._mean, self.count + len(batch)
        self._squares = self._squares + batch_squares + shift.square() * self.count * len(batch) / total
        self._mean, self.count = self._mean + shift * len(batch) / total, total
        std = (self._squares / total).sqrt()
        self.mean.copy_(self._mean)
        # What varies by no more than rounding is constant, and must not be blown up.
        self.std.copy_(torch.where(std > 1e-6 * self._mean.abs(), std, 1.0))

    def forward(self, rows: Rows) -> Rows:
        return (rows.to(self.mean) - self.mean) / self.std

    def invert(self, rows: Rows) -> Rows:
        return rows * self.std + self.mean


class LinearMap(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight: Float[Tensor, "input output"] = nn.Parameter(torch.zeros(inputs, outputs))
        self.bias: Float[Tensor, " output"] = nn.Parameter(torch.zeros(outputs))

    def forward(self, rows: Float[Tensor, "row input"]) -> Float[Tensor, "row output"]:
        return einops.einsum(rows, self.weight, "row input, input output -> row output") + self.bias

    @torch.no_grad()
    def randomise(self, generator: torch.Generator) -> None:
        """As torch.nn.Linear starts, which the paper's recipe uses."""
        bound = len(self.weight) ** -0.5
        for parameter in self.parameters():
            parameter.copy_(torch.empty(parameter.shape).uniform_(-bound, bound, generator=generator))


def make_network(inputs: int, outputs: int, hidden: int | None) -> nn.Sequential:
    """A linear map or, with `hidden`, an MLP with one layer of that many units."""
    if hidden is None:
        return nn.Sequential(LinearMap(inputs, outputs))
    return nn.Sequential(LinearMap(inputs, hidden), nn.GELU(), LinearMap(hidden, outputs))


@dataclass(frozen=True)
class Origin:
    """What a probe was made from.

    Args:
        model: The model whose activations it reads.
        sites: The hook points that it reads. The context-only probe has none.
        encoder: The name of the encoder whose embeddings it predicts.
        corpus: The digest of the corpus that it was fitted on.
        held_out: That corpus's test share.
        fit: The solver, its settings and what it measured.
        encoder_mark: The start of one fixed text's embedding, which shows whether the encoder has changed.
        seen_texts: A short hash of each text that it was fitted or validated on, between spaces.
    """

    model: ModelIdentity
    sites: list[str]
    encoder: str
    corpus: str
    held_out: float
    fit: dict[str, Any] = field(default_factory=dict)
    encoder_mark: list[float] | None = field(default=None, repr=False)
    seen_texts: str | None = field(default=None, repr=False)


class Probe(nn.Module):
    """A map from z-scored activations to a text encoder's embedding. `fit_probe` makes one.

    Args:
        inputs: The width of all its sites together.
        outputs: The width of the embedding.
        hidden: The width of its hidden layer, or None for a linear map.
        origin: What it was made from.
    """

    def __init__(self, inputs: int, outputs: int, hidden: int | None, origin: Origin) -> None:
        super().__init__()
        self.shape, self.origin = (inputs, outputs, hidden), origin
        self.inputs, self.targets = Normaliser(inputs), Normaliser(outputs)
        self.network = make_network(inputs, outputs, hidden)

    @property
    def sites(self) -> list[str]:
        """The hook points that it reads."""
        return self.origin.sites

    @property
    def cache_key(self) -> Any:
        """All of the probe that a stored result depends on."""
        return [self.sites, self.state_dict()]

    def forward(self, features: Float[Tensor, "row input"]) -> Float[Tensor, "row output"]:
        """The embedding for each row of features.

        Args:
            features: Each row's vectors at `sites`, end to end.
        """
        return self.targets.invert(self.network(self.inputs(features)))

    @torch.no_grad()
    def predict(self, acts: Activations) -> Float[Tensor, "row output"]:
        """The embedding of the paragraph that follows each row.

        Args:
            acts: Activations of the probe's model, at its `sites`.
        """
        if not self.sites:
            raise ParascopeError("This is a context-only probe, which reads no activations. Give it to ContextOnly.")
        self.origin.model.require(acts.model, "The probe")
        require_sites(self.sites, acts.sites, "The probe", "the capture")
        return self(features_of(acts, self.sites)).cpu()

    def require_testable_on(self, corpus: Corpus) -> None:
        """Refuse a corpus of another model, or one whose test documents the probe may have been fitted on.

        Args:
            corpus: The corpus to test on.
        """
        self.origin.model.require(corpus.model, "The probe")
        is_other = corpus.digest != self.origin.corpus
        corpus.require_unseen(self.origin.held_out, "The probe", self.origin.seen_texts if is_other else None)
        if self.origin.seen_texts is None and (is_other or corpus.leaves_out_documents):
            logging.getLogger(__name__).warning(
                "The probe has no record of its training texts, and may have seen test texts of %s. Fit it again.",
                corpus.folder,
            )

    def require_encoder(self, encoder: Encoder) -> None:
        """Refuse any encoder but the one that the probe was fitted for, unchanged.

        Args:
            encoder: The encoder to use it with.
        """
        if (name := encoder.name) != self.origin.encoder:
            raise ParascopeError(
                f"The probe predicts embeddings of {self.origin.encoder}, not of {name}. Fit one for that encoder."
            )
        require_unchanged(encoder, self.origin.encoder_mark, "The probe")

    def save(self, path: str | Path) -> None:
        """Write the probe to one safetensors file.

        Args:
            path: A new file, or a probe to replace.
        """
        FORMAT.save(path, self.state_dict(), {"shape": self.shape, "origin": asdict(self.origin)})

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Open a saved probe.

        Args:
            path: A file that `save` wrote.
        """
        tensors, manifest = FORMAT.load(path)
        inputs, outputs, hidden = manifest["shape"]
        origin = manifest["origin"] | {"model": ModelIdentity(**manifest["origin"]["model"])}
        probe = cls(inputs, outputs, hidden, Origin(**origin))
        probe.load_state_dict(tensors)
        return probe


def features_of(acts: Activations, sites: Sequence[str]) -> Float[Tensor, "row input"]:
    """The sites' vectors end to end, whatever their widths."""
    return einops.pack([acts[site] for site in sites], "row *")[0]
