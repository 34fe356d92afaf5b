"""`parascope-tl autoencoder`."""

from dataclasses import replace
from pathlib import Path

from ..data.corpus import Corpus
from ..decoders.lora_autoencoder import TRAINING, Design, LoraAutoencoder, train_autoencoder
from ..decoders.sonar import Sonar
from ..oracle.trainer import final_loss
from ..probes.encoders import Encoder
from ..scoring.cosine import Embedder
from .common import load_scope
from .options import AutoencoderSettings, TrainAutoencoder


def run(options: TrainAutoencoder) -> None:
    make_autoencoder(options, Corpus(options.corpus), options.out)


def make_autoencoder(options: AutoencoderSettings, corpus: Corpus, folder: Path) -> LoraAutoencoder:
    autoencoder = train_autoencoder(
        corpus,
        folder,
        load_scope(options, options.autoencoder_model),
        Embedder(options.encoder, options.device),
        design=Design(tokens=options.autoencoder_tokens),
        training=replace(TRAINING, epochs=options.autoencoder_epochs, seed=options.seed),
        paragraphs=options.autoencoder_paragraphs,
    )
    record = autoencoder.record
    print(f"Autoencoder: {folder}, {record['rows']} paragraphs, final loss {final_loss(record):.3f}")
    return autoencoder


def load_encoder(name: str, device: str | None) -> Encoder:
    return Sonar.load(device).encoder if name.casefold() == "sonar" else Embedder(name, device)
