"""Options of the stages that lead from prompts to the results table."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro

from ... import defaults
from .base import Chatting, Command, Embedding, Loading, Seeded, Studying


@dataclass(frozen=True, kw_only=True)
class PromptSettings(Chatting, Seeded):
    documents: int | None = None
    """How many prompts or texts to take. By default all of a file, and otherwise 2,400."""
    prompts: Path | None = None
    """Your prompts: a table with a `prompt` column, or one a line. By default the built-in ones."""
    writer: str | None = None
    """A chat model that writes a prompt for each passage."""
    passages: Path | None = None
    """The writer's passages: a table with a `text` column."""
    dataset: str = defaults.PASSAGES
    """The hub dataset that the writer streams when no passages are given."""


@dataclass(frozen=True, kw_only=True)
class CorpusSettings(PromptSettings, Studying):
    texts: Path | None = None
    """Capture from texts that you have: a table with `text` and, if there is one, `prompt`."""
    document_tokens: int = defaults.DOCUMENT_TOKENS
    """The longest document that the model writes."""
    boundary: Literal["paragraph", "sentence"] = "paragraph"
    """The unit to decode."""
    sites: tuple[str, ...] = ()
    """Hook points or patterns to store. By default attention and MLP outputs of the last 3/7 of the layers."""
    keep_stream: bool = False
    """Also store the whole residual stream."""
    test: float = defaults.TEST_SHARE
    """The share of documents held out for the results."""
    validation: float = defaults.VALIDATION_SHARE
    """The share of documents on which the ridge penalty is chosen."""
    shard_size: int = 256
    """Documents in a shard, which is the most that a stopped run loses."""


@dataclass(frozen=True, kw_only=True)
class AutoencoderSettings(Loading, Seeded):
    encoder: str = defaults.ENCODER
    """The built-in autoencoder's sentence-transformers model. It must not be the scoring embedder."""
    autoencoder_model: str = defaults.SMALL_MODEL
    """The language model that learns to write embeddings out."""
    autoencoder_tokens: int = 32
    """How much of a paragraph it learns to write."""
    autoencoder_epochs: int = 1
    """Passes over its training paragraphs."""
    autoencoder_paragraphs: int = 100_000
    """The most paragraphs that it trains on."""


@dataclass(frozen=True, kw_only=True)
class ProbeSettings(Seeded):
    solver: Literal["ridge", "adam", "mlp"] = "ridge"
    """Ridge with a validated penalty, or the paper's Adam recipe for a linear map or an MLP."""


@dataclass(frozen=True, kw_only=True)
class ParagraphOracleSettings(Seeded):
    oracle_depths: tuple[int, ...] = defaults.ORACLE_DEPTHS
    """The layers that Oracle ParaScope reads, in percent of the depth."""
    oracle_tokens: int = 32
    """How much of a paragraph it learns to write."""
    oracle_epochs: int = 1
    """Passes over its training paragraphs."""
    oracle_paragraphs: int = 100_000
    """The most paragraphs that it trains on."""


@dataclass(frozen=True, kw_only=True)
class DecodeSettings(Command):
    test_documents: int = defaults.TEST_DOCUMENTS
    """The most held-out documents to decode."""
    samples: int = 1
    """Decodings of each paragraph by each method."""
    max_tokens: int = 128
    """The longest decoding."""
    cheats: tuple[int, ...] = defaults.CHEATS
    """The k of each cheat-k baseline."""


@dataclass(frozen=True, kw_only=True)
class ScoreSettings(Chatting, Embedding):
    bleurt: bool = False
    """Also score by BLEURT."""
    bleurt_model: str = defaults.BLEURT
    """The BLEURT checkpoint."""
    judge: str | None = None
    """A chat model that scores each row on the paper's rubric."""


@dataclass(frozen=True, kw_only=True)
class FromCorpus(Command):
    corpus: tyro.conf.Positional[Path]
    """The corpus folder."""


@dataclass(frozen=True, kw_only=True)
class Prompts(PromptSettings):
    """Make writing prompts."""

    out: Path
    """The JSON Lines file to write."""

    module = "prompts"


@dataclass(frozen=True, kw_only=True)
class MakeCorpus(CorpusSettings):
    """Write documents and store the activations at their boundaries. Run it again to resume."""

    out: Path
    """The corpus folder."""

    module = "corpus"


@dataclass(frozen=True, kw_only=True)
class TrainAutoencoder(AutoencoderSettings, FromCorpus):
    """Train the built-in text autoencoder on a corpus. Run it again to resume."""

    out: Path
    """The autoencoder's folder."""

    module = "autoencoder"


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

    module = "probe"


@dataclass(frozen=True, kw_only=True)
class Decode(DecodeSettings, Loading, Seeded, FromCorpus):
    """Guess a corpus's held-out paragraphs with every decoder, baseline and control."""

    probe: Path
    """The probe on activations."""
    context_probe: Path
    """The probe fitted with --context-only."""
    autoencoder: str
    """The built-in autoencoder's folder, or `sonar`."""
    out: Path
    """The JSON Lines file to write."""
    oracle: Path | None = None
    """The folder of an Oracle ParaScope, which then joins the methods."""
    model: str | None = None
    """Where the corpus's model is, if it has moved."""

    module = "decode"


@dataclass(frozen=True, kw_only=True)
class Score(ScoreSettings):
    """Score any table that has `reference` and `candidate` columns."""

    table: tyro.conf.Positional[Path]
    """A CSV, TSV, JSON Lines or Parquet file."""
    out: Path
    """The JSON Lines file to write: each row as it was, with its scores."""

    module = "score"


@dataclass(frozen=True, kw_only=True)
class MakeReport(Command):
    """Make the results table and the report from scored decodings."""

    table: tyro.conf.Positional[Path]
    """The output of `decode`, after `score`."""
    out: Path
    """The folder for report.html, results.csv and the figures."""

    module = "report"


@dataclass(frozen=True, kw_only=True)
class TrainParagraphOracle(ParagraphOracleSettings, Loading, FromCorpus):
    """Train Oracle ParaScope on a corpus. Run it again to resume."""

    out: Path
    """The oracle's folder."""
    probe: Path | None = None
    """A probe whose reading the oracle also gets, which helps it a great deal."""
    autoencoder: str | None = None
    """The autoencoder that the probe was fitted for: a folder, or `sonar`."""
    model: str | None = None
    """Where the corpus's model is, if it has moved."""

    module = "paragraph_oracle"


@dataclass(frozen=True, kw_only=True)
class TrainAll(CorpusSettings, AutoencoderSettings, ProbeSettings, ParagraphOracleSettings):
    """From a model's name to a corpus, an autoencoder, probes and both oracles. Run it again to resume."""

    out: Path
    """The folder, which other commands take as --trained."""
    question_texts: int = 400
    """Built-in texts for each task of the oracle that answers questions."""

    module = "train_all"
