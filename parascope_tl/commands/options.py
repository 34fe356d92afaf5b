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
class UsesModel(Command):
    model: str = defaults.MODEL
    """The model to study: a Hugging Face name or a folder."""
    seed: int = 0
    """Seeds every random draw."""
    device: str | None = None
    """cpu, cuda, cuda:1 or mps. By default the fastest present."""
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """By default bfloat16 where the hardware has it, and float32 elsewhere."""
    chat: bool = True
    """Send prompts through the chat template. Switch it off for a base model."""
    trust_remote_code: bool = False
    """Run code that comes with the model."""


@dataclass(frozen=True, kw_only=True)
class Experiment(UsesModel):
    out: Path | None = None
    """The output folder. By default one under runs/ that is named after the settings."""
    quick: bool = False
    """Default to the 135M model and a small job. Flags that you give still hold."""
    embedder: str = defaults.EMBEDDER
    """The sentence-transformers model that scores by cosine."""
    temperature: float = 0.3
    """Of all sampling."""

    quick_defaults: ClassVar[dict[str, Any]]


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


COMMANDS: dict[str, type[Command]] = {"demo": Demo, "layer-scrub": LayerScrub}
