"""Choosing Oracle ParaScope's design on validation documents, by changing one thing at a time."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from ..data.corpus import Corpus
from ..decoders.autoencoder import Autoencoder
from ..decoders.base import Decoder
from ..decoders.oracle import OracleDesign
from ..decoders.oracle_training import TRAINING, train_paragraph_oracle
from ..decoders.tae import TAE
from ..files.cache import Cache
from ..probes.probe import Probe
from ..scope import Scope
from ..scoring.cosine import Embedder
from ..scoring.table import score_table
from .comparison import decode_all
from .paragraphs import Remembered, held_out_rows

BASE = "base"
CHANGES: dict[str, dict[str, Any]] = {
    BASE: {},
    "no probe": {"probe": None},
    "eight layers": {"depths": (40, 48, 55, 63, 70, 78, 85, 93)},
    "raw states": {"standardise": False},
    "strength 1": {"scale": 1.0},
    "not wary": {"wary": False},
}


def search_designs(
    scope: Scope,
    corpus: Corpus,
    probe: Probe,
    autoencoder: Autoencoder,
    embedder: Embedder,
    folder: str | Path,
    *,
    base: OracleDesign | None = None,
    changes: Mapping[str, dict[str, Any]] = CHANGES,
    paragraphs: int = 640,
    documents: int | None = None,
    **settings: Any,
) -> pd.DataFrame:
    """Train an oracle on `paragraphs` rows for each change, and score it and TAE on the validation documents."""
    decoders: list[Decoder] = [TAE(probe, autoencoder)]
    training = replace(TRAINING, seed=settings.get("seed", 0))
    for name, change in changes.items():
        design = replace(base or OracleDesign(wary=True), **{key: own for key, own in change.items() if key != "probe"})
        helpers = (None, None) if "probe" in change else (probe, autoencoder)
        own_folder = Path(folder) / name.replace(" ", "-")
        oracle = train_paragraph_oracle(
            corpus, own_folder, scope, *helpers, design=design, training=training, paragraphs=paragraphs
        )
        oracle.name = name
        decoders.append(Remembered(oracle, Cache(Path(folder) / ".cache")))
    decoded = decode_all(decoders, held_out_rows(scope, corpus, decoders, documents, "validation"), **settings)
    return decoded.join(score_table(decoded, embedder, specificity=True))
