"""`parascope-tl autoencoder`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from .. import defaults
from ._base import FromCorpus, Loading, Seeded

if TYPE_CHECKING:
    from ..data.corpus import Corpus
    from ..decoders.lora_autoencoder import LoraAutoencoder
    from ._output import Outputs


@dataclass(frozen=True, kw_only=True)
class AutoencoderSettings(Loading, Seeded):
    encoder: str = defaults.ENCODER
    """The built-in autoencoder's sentence-transformers model. It must not be the scoring embedder."""
    autoencoder_model: str = defaults.SMALL_MODEL
    """The language model that learns to write embeddings out."""
    autoencoder_tokens: int = 32
    """How many tokens of a paragraph the autoencoder learns to write."""
    autoencoder_epochs: int = 1
    """Passes over the autoencoder's training paragraphs."""
    autoencoder_paragraphs: int = 100_000
    """The most paragraphs that the autoencoder trains on."""

    def make_autoencoder(self, corpus: Corpus, folder: Path) -> LoraAutoencoder:
        """Train the autoencoder in `folder`, or resume it there."""
        from ..decoders.lora_autoencoder import TRAINING, AutoencoderConfig, train_autoencoder
        from ..oracle.trainer import final_loss
        from ..scoring.cosine import Embedder

        autoencoder = train_autoencoder(
            corpus,
            folder,
            self.load_scope(self.autoencoder_model),
            Embedder(self.encoder, self.device),
            design=AutoencoderConfig(tokens=self.autoencoder_tokens),
            training=replace(TRAINING, epochs=self.autoencoder_epochs, seed=self.seed),
            paragraphs=self.autoencoder_paragraphs,
        )
        record = autoencoder.record
        print(f"Autoencoder: {folder}, {record['rows']} paragraphs, final loss {final_loss(record):.3f}")
        return autoencoder


@dataclass(frozen=True, kw_only=True)
class TrainAutoencoder(AutoencoderSettings, FromCorpus):
    """Train the built-in text autoencoder on a corpus. Run it again to resume."""

    out: Path
    """The autoencoder's folder."""

    name = "autoencoder"

    def outputs(self) -> Outputs:
        from ..decoders.lora_autoencoder import LAYOUT

        return {self.out: LAYOUT}

    def run(self) -> None:
        from ..data.corpus import Corpus

        self.make_autoencoder(Corpus(self.corpus), self.out)
