"""What a command is, and the options that many commands share."""

from __future__ import annotations

import json
import re
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import tyro

from .. import defaults
from ..errors import ParascopeError

if TYPE_CHECKING:
    import pandas as pd

    from ..data.chat import ChatModel
    from ..decoders.autoencoder import Autoencoder
    from ..scope import Scope
    from ..text.boundaries import BoundaryRule
    from ..viz.report import Report


@dataclass(frozen=True)
class Results:
    """What an experiment's `run` returns. It is saved in the output folder.

    Args:
        report: Becomes report.html, and a PNG file for each figure.
        table: Becomes results.csv.
        samples: Becomes samples.jsonl.
        scope: The model that was studied, if there was one. config.json records it.
    """

    report: Report
    table: pd.DataFrame
    samples: pd.DataFrame
    scope: Scope | None = None


@dataclass(frozen=True, kw_only=True)
class Command(ABC):
    """A command. Its fields are its flags, and its docstring is its line in --help."""

    name: ClassVar[str]
    """What the user types. A class that sets it becomes a command."""
    section: ClassVar[str] = "Stages"
    """The heading that --help lists it under."""

    @abstractmethod
    def run(self) -> Results | None:
        """Do the work. Import heavy libraries in here, so that --help need not wait for them."""

    def execute(self) -> None:
        """Run the command as the command line does."""
        self.run()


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

    def load_scope(self, model: str, boundary: str | BoundaryRule = "paragraph") -> Scope:
        from ..scope import Scope

        chosen = {name: getattr(self, name) for name in ("device", "dtype", "device_map", "trust_remote_code")}
        return Scope.load(model, boundary=boundary, **chosen)

    def open_autoencoder(self, name: str, scope: Scope | None = None) -> Autoencoder:
        from ..decoders.trained import load_autoencoder

        return load_autoencoder(name, scope, self.device, dtype=self.dtype, trust_remote_code=self.trust_remote_code)


@dataclass(frozen=True, kw_only=True)
class Studying(Loading, Seeded):
    model: str = defaults.MODEL
    """The model to study: a Hugging Face name or a folder."""
    chat: bool = True
    """Send prompts through the chat template. Switch it off for a base model."""
    temperature: float = 0.3
    """Of all sampling."""

    def sampling_settings(self) -> dict[str, Any]:
        """The command's sampling settings, checked before any model is loaded."""
        from ..text.sampling import Sampling

        names = ("samples", "max_tokens", "temperature", "seed")
        settings = {name: getattr(self, name) for name in names if hasattr(self, name)}
        Sampling.of(**settings)
        return settings


@dataclass(frozen=True, kw_only=True)
class Embedding(Computing):
    embedder: str = defaults.EMBEDDER
    """The sentence-transformers model that scores by cosine."""


@dataclass(frozen=True, kw_only=True)
class Chatting(Loading):
    server: str | None = None
    """The URL of an OpenAI-compatible server for the writer or judge. Without it, they run here."""
    key_variable: str | None = None
    """The name of the environment variable that holds the server's key."""
    concurrency: int = 8
    """The most requests to the server at one time."""

    def load_chat(self, model: str, cache: Path) -> ChatModel:
        from ..data.chat import LocalChat, ServerChat

        if self.server is None:
            return LocalChat(self.load_scope(model), cache)
        return ServerChat(self.server, model, key_variable=self.key_variable, concurrency=self.concurrency, cache=cache)


@dataclass(frozen=True, kw_only=True)
class FromCorpus(Command):
    corpus: tyro.conf.Positional[Path]
    """The corpus folder."""


@dataclass(frozen=True, kw_only=True)
class Reporting(Command):
    """A command whose `Results` are saved in a run folder, beside the options that gave them."""

    out: Path | None = None
    """The output folder. By default one under runs/ that is named after the settings."""

    may_change: ClassVar[tuple[str, ...]] = ()
    """Options that a second run into the same folder may set differently."""

    @abstractmethod
    def run(self) -> Results: ...

    @property
    def settings(self) -> dict[str, Any]:
        """The options, as config.json holds them."""
        return json.loads(
            json.dumps({name: value for name, value in asdict(self).items() if name != "out"}, default=str)
        )

    @property
    def fixed_settings(self) -> dict[str, Any]:
        return {name: value for name, value in self.settings.items() if name not in (*self.may_change, "device_map")}

    @property
    def folder(self) -> Path:
        from ..files.cache import digest

        return self.out or Path("runs") / f"{re.sub('[- ]', '_', self.name)}-{digest(self.fixed_settings)[:6]}"

    def execute(self) -> None:
        from ._output import run_folder

        with run_folder(self.folder, self.settings, self.fixed_settings) as run:
            results = self.run()
            run.finish(results.scope, results.report, results.table, results.samples)


@dataclass(frozen=True, kw_only=True)
class Experiment(Reporting, Studying, Embedding):
    """The base of an experiment: the model, the embedder, --out and --quick. Its `run` returns `Results`."""

    quick: bool = False
    """Default to the 135M model and a small job. Flags that you give still hold."""

    section = "Experiments"
    quick_defaults: ClassVar[dict[str, Any]] = {"model": defaults.SMALL_MODEL}


def print_table(table: pd.DataFrame) -> None:
    from ..viz.terminal import without_escapes

    print(without_escapes(table.to_string(index=False, float_format="{:.3f}".format)))


def cache_beside(output: Path) -> Path:
    return output.parent / ".cache"


def require_json_lines(output: Path) -> None:
    if output.suffix.lower() != ".jsonl" or output.is_dir():
        raise ParascopeError(f"The output is JSON Lines, so name a file that ends in .jsonl, not {output}.")
