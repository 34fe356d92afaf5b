"""Options that many commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from ... import defaults


@dataclass(frozen=True, kw_only=True)
class Command:
    module: ClassVar[str]
    """The module in this package whose `run` carries the command out."""
    may_change: ClassVar[tuple[str, ...]] = ()
    """Options that a second run into the same folder may set differently."""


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
    device_map: str | None = None
    """Split the model over devices, such as `auto`."""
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


@dataclass(frozen=True, kw_only=True)
class Chatting(Loading):
    server: str | None = None
    """The URL of an OpenAI-compatible server for the writer or judge. Without it, they run here."""
    key_variable: str | None = None
    """The name of the environment variable that holds the server's key."""
    concurrency: int = 8
    """The most requests to the server at one time."""
