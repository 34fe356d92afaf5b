"""`parascope-tl probe`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from .. import defaults
from ._base import FromCorpus, Seeded

if TYPE_CHECKING:
    from ..data.corpus import Corpus
    from ..probes.encoders import Encoder
    from ..probes.probe import Probe
    from ._output import Outputs


@dataclass(frozen=True, kw_only=True)
class ProbeSettings(Seeded):
    solver: Literal["ridge", "adam", "mlp"] = "ridge"
    """Ridge with a validated penalty, or the paper's Adam recipe for a linear map or an MLP."""

    def make_probe(self, corpus: Corpus, encoder: Encoder, sites: list[str] | None, path: Path) -> Probe:
        """Fit a probe on `sites`, or with none the context-only control, save it and print how well it fits."""
        from ..probes.fitting import fit_probe, measure_probe

        probe = fit_probe(corpus, encoder, sites=sites, solver=self.solver, device=self.device, seed=self.seed)
        probe.save(path)
        figures = probe.origin.fit | (measure_probe(probe, corpus, encoder) if corpus.settings["test"] else {})
        shown = (
            f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}" for name, value in figures.items()
        )
        print(f"Probe: {path}, {', '.join(shown)}")
        return probe


@dataclass(frozen=True, kw_only=True)
class FitProbe(ProbeSettings, FromCorpus):
    """Fit a probe from a corpus's activations to its paragraphs' embeddings."""

    out: Path
    """The safetensors file to write."""
    encoder: str = defaults.ENCODER
    """The autoencoder's sentence-transformers model, or `sonar`."""
    sites: tuple[str, ...] = ()
    """Names or patterns among the stored sites. By default the attention and MLP outputs, or else all."""
    context_only: bool = False
    """Fit the control, on embeddings of the earlier text."""

    name = "probe"

    def outputs(self) -> Outputs:
        from ..probes.probe import FORMAT

        return {self.out: FORMAT}

    def run(self) -> None:
        from ..data.corpus import Corpus

        corpus = Corpus(self.corpus)
        sites = corpus.take("train", 1).select(self.sites).sites if self.sites else None
        encoder = _load_encoder(self.encoder, self.device)
        self.make_probe(corpus, encoder, [] if self.context_only else sites, self.out)


def _load_encoder(name: str, device: str | None) -> Encoder:
    """A sentence-transformers model, or SONAR's encoder."""
    from ..decoders.sonar import Sonar
    from ..scoring.cosine import Embedder

    return Sonar.load(device).encoder if name.casefold() == "sonar" else Embedder(name, device)
