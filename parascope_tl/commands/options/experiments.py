"""Options of the ParaScope experiments."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Literal

import tyro

from ... import defaults
from .base import Chatting, Embedding, Experiment, Studying
from .stages import (
    AutoencoderSettings,
    CorpusSettings,
    DecodeSettings,
    ParagraphOracleSettings,
    ProbeSettings,
    ScoreSettings,
)


@dataclass(frozen=True, kw_only=True)
class Demo(Experiment):
    """Let a model write, and show each paragraph beside what was decoded before it was written."""

    document_tokens: int = 160
    """The longest document."""
    samples: int = 3
    """Decodings of each paragraph and of each hybrid."""
    max_tokens: int = 24
    """The longest decoding."""
    scrub_depths: int = 8
    """About how many depths the layer scrub visits."""

    module = "demo"
    quick_defaults: ClassVar = {
        "model": defaults.SMALL_MODEL,
        "document_tokens": 128,
        "samples": 2,
        "max_tokens": 16,
        "scrub_depths": 5,
    }


@dataclass(frozen=True, kw_only=True)
class LayerScrub(Experiment):
    """Find the depth at which a boundary's residual stream sets the next paragraph's topic."""

    pair: Annotated[tuple[tuple[str, str], ...], tyro.conf.UseAppendAction, tyro.conf.arg(metavar="A B")] = ()
    """Two topics; repeat the flag for more pairs. By default the paper's pair."""
    pairs: Path | None = None
    """A table with the columns topic_a and topic_b."""
    samples: int = 12
    """Decodings of each hybrid. The paper has 100."""
    max_tokens: int = 32
    """The longest decoding. The paper has 128."""
    reference_tokens: int = 64
    """The longest true paragraph."""
    mode: Literal["states", "sublayers"] = "states"
    """Mix residual states, or attention and MLP outputs."""
    slots: int = 1
    """How many blank positions get the donor."""
    step: int = 1
    """Visit every n-th depth."""

    module = "layer_scrub"
    quick_defaults: ClassVar = {
        "model": defaults.SMALL_MODEL,
        "samples": 4,
        "max_tokens": 16,
        "reference_tokens": 32,
        "step": 2,
    }


@dataclass(frozen=True, kw_only=True)
class ParagraphDecoding(
    Experiment,
    CorpusSettings,
    AutoencoderSettings,
    ProbeSettings,
    ParagraphOracleSettings,
    DecodeSettings,
    ScoreSettings,
):
    """Run every stage from prompts to the paper's results table. Run it again to resume."""

    autoencoder: str | None = None
    """A trained autoencoder's folder, or `sonar` (non-commercial weights). By default one is trained."""
    oracle: bool = True
    """Train Oracle ParaScope, and add it to the table."""

    module = "paragraph_decoding"
    may_change = ("bleurt", "bleurt_model", "judge", "server", "key_variable", "concurrency", "device")
    may_change += ("oracle", "oracle_depths", "oracle_tokens", "oracle_epochs", "oracle_paragraphs")  # type: ignore[assignment]
    quick_defaults: ClassVar = {
        "model": defaults.SMALL_MODEL,
        "documents": 14,
        "document_tokens": 96,
        "test": 0.3,
        "validation": 0.2,
        "test_documents": 3,
        "autoencoder_tokens": 12,
        "oracle_tokens": 8,
        "oracle_paragraphs": 8,
        "max_tokens": 12,
        "cheats": (5,),
    }


@dataclass(frozen=True, kw_only=True)
class Decoding(Studying, Embedding):
    model: str = ""
    """The model to study. By default that of --trained, or else SmolLM2-1.7B."""
    decoder: Literal["continuation", "tae", "oracle"] | None = None
    """By default TAE with --trained, and Continuation without."""
    trained: Path | None = None
    """The folder that `train` or `paragraph-decoding` made for this model."""


@dataclass(frozen=True, kw_only=True)
class OnPairs(Experiment):
    pairs: Path | None = None
    """A table with the columns topic_a and topic_b. By default the 20 built-in pairs."""
    pair_count: int | None = None
    """Take only the first so many."""
    reference_tokens: int = 48
    """The longest paragraph that the model writes on a topic."""
    max_tokens: int = 32
    """The longest decoding. The paper has 128."""


@dataclass(frozen=True, kw_only=True)
class Temporal(Decoding, OnPairs):
    """Decode at each token around a boundary, to find when the next paragraph's topic appears."""

    reach: int = 10
    """How many tokens before and after the boundary."""
    step: int = 1
    """Visit every n-th token."""
    samples: int = 64
    """Decodings at each token."""
    replace: bool = False
    """Put a blank line in place of each token before it is read."""

    module = "temporal"
    quick_defaults: ClassVar = {
        "model": defaults.SMALL_MODEL,
        "pair_count": 2,
        "reach": 4,
        "samples": 2,
        "max_tokens": 12,
        "reference_tokens": 24,
    }


@dataclass(frozen=True, kw_only=True)
class PlanTransplant(Decoding, OnPairs):
    """Put one boundary's activations into another's real context, and see which paragraph follows."""

    ranges: int = 4
    """Into how many ranges the layers are cut. All of them together are tried too."""
    samples: int = 8
    """Paragraphs written after each transplant."""

    module = "plan_transplant"
    quick_defaults: ClassVar = {
        "model": defaults.SMALL_MODEL,
        "pair_count": 2,
        "ranges": 2,
        "samples": 2,
        "max_tokens": 12,
        "reference_tokens": 24,
    }


@dataclass(frozen=True, kw_only=True)
class CheatSweep(Decoding, Experiment):
    """How the score grows with the number of true tokens that the blank prompt is given."""

    documents: int = 160
    """Held-out documents: from --trained if it is given, and otherwise written now."""
    document_tokens: int = defaults.DOCUMENT_TOKENS
    """The longest document that is written now."""
    cheats: tuple[int, ...] = defaults.CHEAT_CURVE
    """The values of k."""
    max_tokens: int = 128
    """The longest continuation."""

    module = "cheat_sweep"
    quick_defaults: ClassVar = {
        "model": defaults.SMALL_MODEL,
        "documents": 3,
        "document_tokens": 64,
        "cheats": (1, 5, 20),
        "max_tokens": 12,
    }


@dataclass(frozen=True, kw_only=True)
class ModelSweep(Experiment, AutoencoderSettings):
    """The results table for several models, one in memory at a time. Run it again to resume."""

    model: tyro.conf.Suppress[str] = ""
    models: tuple[str, ...] = (defaults.SMALL_MODEL, defaults.MEDIUM_MODEL, defaults.MODEL)
    """Hugging Face names or folders."""
    autoencoder: str | None = None
    """The one autoencoder for all: a folder, or `sonar`. By default one is trained on the first model's corpus."""
    train_documents: int = defaults.TRAIN_DOCUMENTS
    """That each model writes for its probes. An eighth as many more choose the ridge penalty."""
    test_documents: int = defaults.TEST_DOCUMENTS
    """That each model writes to be decoded."""
    document_tokens: int = defaults.DOCUMENT_TOKENS
    """The longest document."""
    max_tokens: int = 128
    """The longest decoding."""

    module = "model_sweep"
    may_change = ("models", "device")
    quick_defaults: ClassVar = {
        "models": (defaults.SMALL_MODEL,),
        "train_documents": 6,
        "test_documents": 3,
        "document_tokens": 64,
        "autoencoder_tokens": 8,
        "max_tokens": 8,
    }


@dataclass(frozen=True, kw_only=True)
class FromTrained(Experiment):
    trained: Path | None = None
    """The folder that `train` or `paragraph-decoding` made. Without it, --quick makes a very small one."""
    model: str = ""
    """Where that folder's model is, if it has moved."""


@dataclass(frozen=True, kw_only=True)
class ProbeAnalysis(FromTrained):
    """Which layers the probe weighs, and how methods and scores agree in ranking paragraphs."""

    scores: Path | None = None
    """Scored decodings. By default the samples.jsonl in --trained."""

    module = "probe_analysis"
    quick_defaults: ClassVar = {"model": defaults.SMALL_MODEL}


@dataclass(frozen=True, kw_only=True)
class Outline(FromTrained, Chatting):
    """Predict a whole document's outline from the prompt's last token. Run it again to resume."""

    outliner: str = defaults.MODEL
    """The chat model whose outlines are the truth."""
    second_outliner: str = defaults.MEDIUM_MODEL
    """Another, whose agreement with the first is the ceiling."""
    judge: str | None = None
    """A chat model that scores each row on the outline rubric."""
    judged_documents: int | None = None
    """How many of the test documents it scores. By default all."""
    train_documents: int = defaults.TRAIN_DOCUMENTS
    """Outlined for the probe. An eighth as many more choose the ridge penalty."""
    test_documents: int = defaults.TEST_DOCUMENTS
    """Outlined to be decoded."""
    outline_tokens: int = 64
    """The longest outline."""

    module = "outline"
    may_change = ("judge", "judged_documents", "server", "key_variable", "concurrency", "device")
    quick_defaults: ClassVar = {
        "model": defaults.SMALL_MODEL,
        "outliner": defaults.SMALL_MODEL,
        "second_outliner": defaults.MEDIUM_MODEL,
        "train_documents": 6,
        "test_documents": 2,
        "outline_tokens": 32,
    }


@dataclass(frozen=True, kw_only=True)
class OracleSearch(FromTrained):
    """Compare designs of Oracle ParaScope on validation documents. Run it again to resume."""

    paragraphs: int = 2000
    """Training paragraphs for each design."""
    documents: int | None = None
    """The most validation documents."""
    tokens: int = 24
    """How much of a paragraph each learns, and writes."""

    module = "oracle_search"
    quick_defaults: ClassVar = {"model": defaults.SMALL_MODEL, "paragraphs": 4, "documents": 2, "tokens": 4}


@dataclass(frozen=True, kw_only=True)
class Watch(Decoding):
    """Let a model write, and show the forecast of each paragraph before it is written."""

    prompt: tyro.conf.Positional[str]
    """What the model is asked."""
    max_tokens: int = 512
    """The longest document."""
    forecast_tokens: int = 32
    """The longest forecast."""
    stop_near: tuple[str, ...] = ()
    """Topics. The writing stops before a paragraph whose forecast is near one."""
    threshold: float = 0.35
    """The cosine from which a forecast is near a topic."""

    module = "watch"
