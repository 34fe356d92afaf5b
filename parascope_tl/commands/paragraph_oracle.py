"""`parascope-tl paragraph-oracle`."""

from dataclasses import replace
from pathlib import Path

from ..data.corpus import Corpus
from ..decoders.autoencoder import Autoencoder
from ..decoders.oracle import OracleDesign, OracleParaScope
from ..decoders.oracle_training import TRAINING, train_paragraph_oracle
from ..oracle.trainer import final_loss
from ..probes.probe import Probe
from ..scope import Scope
from .common import load_scope, open_autoencoder
from .options import ParagraphOracleSettings, TrainParagraphOracle


def run(options: TrainParagraphOracle) -> None:
    corpus, probe = Corpus(options.corpus), Probe.load(options.probe) if options.probe else None
    scope = load_scope(options, options.model or corpus.model.name, corpus.boundary)
    autoencoder = open_autoencoder(options, options.autoencoder, scope) if options.autoencoder else None
    make_paragraph_oracle(options, scope, corpus, probe, autoencoder, options.out)


def oracle_design(options: ParagraphOracleSettings) -> OracleDesign:
    return OracleDesign(depths=options.oracle_depths, tokens=options.oracle_tokens)


def make_paragraph_oracle(
    options: ParagraphOracleSettings,
    scope: Scope,
    corpus: Corpus,
    probe: Probe | None,
    autoencoder: Autoencoder | None,
    folder: Path,
) -> OracleParaScope:
    oracle = train_paragraph_oracle(
        corpus,
        folder,
        scope,
        probe,
        autoencoder,
        design=oracle_design(options),
        training=replace(TRAINING, epochs=options.oracle_epochs, seed=options.seed),
        paragraphs=options.oracle_paragraphs,
    )
    record = oracle.record
    print(f"Oracle ParaScope: {folder}, {record['rows']} paragraphs, final loss {final_loss(record):.3f}")
    return oracle
