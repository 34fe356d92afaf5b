"""Every option, declared once. These dataclasses give the command line, the scripts and config.json."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import tyro

from .. import defaults


@dataclass(frozen=True, kw_only=True)
class Command:
    module: ClassVar[str]
    """The module in this package whose `run` carries the command out."""


@dataclass(frozen=True, kw_only=True)
class Computing(Command):
    device: str | None = None
    """cpu, cuda, cuda:1 or mps. By default the fastest present."""


@dataclass(frozen=True, kw_only=True)
class Seeded(Computing):
    seed: int = 0
    """Seeds every random draw."""


@dataclass(frozen=True, kw_only=True)
class Loading(Computing):
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """By default bfloat16 where the hardware has it, and float32 elsewhere."""
    trust_remote_code: bool = False
    """Run code that comes with a model."""


@dataclass(frozen=True, kw_only=True)
class Studying(Loading, Seeded):
    model: str = defaults.MODEL
    """The model to study: a Hugging Face name or a folder."""
    chat: bool = True
    """Send prompts through the chat template. Switch it off for a base model."""
    temperature: float = 0.3
    """Of all sampling."""


@dataclass(frozen=True, kw_only=True)
class Embedding(Computing):
    embedder: str = defaults.EMBEDDER
    """The sentence-transformers model that scores by cosine."""


@dataclass(frozen=True, kw_only=True)
class Experiment(Studying, Embedding):
    out: Path | None = None
    """The output folder. By default one under runs/ that is named after the settings."""
    quick: bool = False
    """Default to the 135M model and a small job. Flags that you give still hold."""

    quick_defaults: ClassVar[dict[str, Any]]
    may_change: ClassVar[tuple[str, ...]] = ()
    """Options that a second run into the same folder may set differently."""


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
class Chatting(Loading):
    server: str | None = None
    """The URL of an OpenAI-compatible server for the writer or judge. Without it, they run here."""
    key_variable: str | None = None
    """The name of the environment variable that holds the server's key."""
    concurrency: int = 8
    """The most requests to the server at one time."""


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
    document_tokens: int = 512
    """The longest document that the model writes."""
    boundary: Literal["paragraph", "sentence"] = "paragraph"
    """The unit to decode."""
    sites: tuple[str, ...] = ()
    """Hook points or patterns to store. By default attention and MLP outputs of the last 3/7 of the layers."""
    keep_stream: bool = False
    """Also store the whole residual stream."""
    test: float = 0.08
    """The share of documents held out for the results."""
    validation: float = 0.04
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
class DecodeSettings(Command):
    test_documents: int = 160
    """The most held-out documents to decode."""
    samples: int = 1
    """Decodings of each paragraph by each method."""
    max_tokens: int = 128
    """The longest decoding."""
    cheats: tuple[int, ...] = (1, 5, 10)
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
class ParagraphDecoding(Experiment, CorpusSettings, AutoencoderSettings, ProbeSettings, DecodeSettings, ScoreSettings):
    """Run every stage from prompts to the paper's results table. Run it again to resume."""

    autoencoder: str | None = None
    """A trained autoencoder's folder, or `sonar` (non-commercial weights). By default one is trained."""

    module = "paragraph_decoding"
    may_change = ("bleurt", "bleurt_model", "judge", "server", "key_variable", "concurrency", "device")
    quick_defaults: ClassVar = {
        "model": defaults.SMALL_MODEL,
        "documents": 14,
        "document_tokens": 96,
        "test": 0.3,
        "validation": 0.2,
        "test_documents": 3,
        "autoencoder_tokens": 12,
        "max_tokens": 12,
        "cheats": (5,),
    }


COMMANDS: dict[str, type[Command]] = {
    "demo": Demo,
    "layer-scrub": LayerScrub,
    "paragraph-decoding": ParagraphDecoding,
    "prompts": Prompts,
    "corpus": MakeCorpus,
    "autoencoder": TrainAutoencoder,
    "probe": FitProbe,
    "decode": Decode,
    "score": Score,
    "report": MakeReport,
}
