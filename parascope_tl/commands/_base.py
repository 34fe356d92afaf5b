"""What a command is, and the options that many commands share."""

from __future__ import annotations

import json
import os
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import MISSING, Field, dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import tyro

from .. import defaults
from ..errors import ParascopeError, require_positive

if TYPE_CHECKING:
    import pandas as pd

    from ..data.chat import ChatModel
    from ..decoders.autoencoder import Autoencoder
    from ..scope import Scope
    from ..text.boundaries import BoundaryRule
    from ..text.codec import Prompt
    from ..viz.report import Report
    from ._output import Outputs, RunFolder

_ARTEFACTS = ("config.json", "*.safetensors")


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

    def check(self) -> None:
        """Refuse bad options before anything is loaded or written. An override calls `super().check()` too."""
        for field in fields(self):
            for value in _items(getattr(self, field.name)):
                if fault := _fault_of(field, value):
                    raise ParascopeError(f"--{field.name.replace('_', '-')} must be {fault}, not {value!r:.60}.")

    def outputs(self) -> Outputs:
        """Each path that the command writes, with its kind. By default --out, if there is one, is a JSON Lines file."""
        out = getattr(self, "out", None)
        return {out: "table", cache_beside(out): "folder"} if out else {}

    def inputs(self, without: Collection[str] = ()) -> list[Path]:
        """Every file or folder that an option other than --out names.

        Args:
            without: Further options to leave out.
        """
        names = [field.name for field in fields(self) if "Literal" not in str(field.type)]
        items = [item for name in names if name not in ("out", *without) for item in _items(getattr(self, name))]
        return [Path(item) for item in items if isinstance(item, str | Path) and os.path.exists(item)]

    def execute(self) -> None:
        """Check the options and the output paths, and then run, as the command line does."""
        from ._output import check_outputs

        self.check()
        check_outputs(self.outputs(), self.inputs())
        self._run_and_save()

    def _run_and_save(self) -> None:
        self.run()


@dataclass(frozen=True, kw_only=True)
class Computing(Command):
    device: str | None = None
    """cpu, cuda, cuda:1 or mps. By default a CUDA GPU if there is one. Apple's MPS must be asked for."""


@dataclass(frozen=True, kw_only=True)
class Seeded(Computing):
    seed: int = 0
    """Seeds every random draw."""


@dataclass(frozen=True, kw_only=True)
class Loading(Computing):
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """By default bfloat16 if the model is stored in it and the hardware has it, and otherwise float32."""
    device_map: str | None = None
    """Split the model over devices, such as `auto`."""
    trust_remote_code: bool = False
    """Run code that comes with a model."""
    date: str = defaults.DATE
    """What a chat template prints as today's date. It is fixed so that a run can be repeated on another day."""
    fast: bool = True
    """With --no-fast the model runs as it is, with nothing shared, patched or copied. Use it to check a result."""
    max_speed: bool = False
    """Generate under CUDA graphs or, on a CPU in bfloat16, from a second, repacked copy of the weights."""

    def load_scope(self, model: str, boundary: str | BoundaryRule = "paragraph") -> Scope:
        """Load a model with the command's device, type and other loading options.

        Args:
            model: A Hugging Face name or a folder.
            boundary: The rule that cuts texts into paragraphs.
        """
        from ..scope import Scope

        chosen = {name: getattr(self, name) for name in ("device", "dtype", "device_map", "trust_remote_code")}
        return Scope.load(
            model,
            boundary=boundary,
            date=self.date,
            fast="max" if self.fast and self.max_speed else self.fast,
            **chosen,
        )

    def open_autoencoder(self, name: str, scope: Scope | None = None) -> Autoencoder:
        """Load an autoencoder with the command's loading options.

        Args:
            name: Its folder, or `sonar`.
            scope: A loaded model, whose weights the autoencoder shares if it writes with that model.
        """
        from ..decoders.trained import load_autoencoder

        options = {name: getattr(self, name) for name in ("dtype", "trust_remote_code", "fast")}
        return load_autoencoder(name, scope, self.device, **options)


@dataclass(frozen=True, kw_only=True)
class Studying(Loading, Seeded):
    model: str = defaults.MODEL
    """The model to study: a Hugging Face name or a folder."""
    chat: bool = True
    """Send prompts through the chat template, if the model has one. Without it they are continued as plain text."""
    temperature: float = 0.3
    """The temperature of all sampling. At 0 the likeliest token is always taken."""

    def check(self) -> None:
        super().check()
        self.sampling_settings()

    def uses_template(self, scope: Scope) -> bool:
        """Whether prompts go through a chat template. A base model has none.

        Args:
            scope: The model.
        """
        return self.chat and scope.has_chat_template

    def sampling_settings(self) -> dict[str, Any]:
        """Those of --samples, --max-tokens, --temperature and --seed that the command has, as keywords."""
        from ..text.sampling import Sampling

        names = ("samples", "max_tokens", "temperature", "seed")
        settings = {name: getattr(self, name) for name in names if hasattr(self, name)}
        Sampling.of(**settings)
        return settings


@dataclass(frozen=True, kw_only=True)
class Conversing(Command):
    system: str = ""
    """A system prompt to put before each prompt."""
    prefill: str = ""
    """The start of each reply."""
    thinking: bool = False
    """Let a thinking model reason before it answers."""

    def check(self) -> None:
        super().check()
        if (self.system or self.prefill or self.thinking) and not getattr(self, "chat", True):
            raise ParascopeError("--system, --prefill and --thinking need the chat template. Drop --no-chat.")

    def as_conversation(self, prompt: Prompt) -> Prompt:
        """The prompt with --system and --prefill.

        Args:
            prompt: A text or a conversation.
        """
        from ..data.prompts import conversation

        return conversation(prompt, self.system, self.prefill)


@dataclass(frozen=True, kw_only=True)
class OnPart(Command):
    part: Literal["reasoning", "answer"] | None = None
    """Take only the paragraphs of a thinking model's reasoning, or only those of its answer. By default both."""


@dataclass(frozen=True, kw_only=True)
class Embedding(Computing):
    embedder: str = defaults.EMBEDDER
    """The sentence-transformers model that scores by cosine."""


@dataclass(frozen=True, kw_only=True)
class Chatting(Loading):
    server: str | None = None
    """The URL of an OpenAI-compatible server for the chat models. Without it, they run on this machine."""
    key_variable: str | None = None
    """The name of the environment variable that holds the server's key."""
    concurrency: int = 8
    """The most requests to the server at one time."""
    thinking_tokens: int = defaults.THINKING_TOKENS
    """How many further tokens a chat model gets if it thinks before it answers."""

    def check(self) -> None:
        from ..data.chat import require_safe_server

        super().check()
        require_safe_server(self.server, self.key_variable)
        require_positive(concurrency=self.concurrency)

    def load_chat(self, model: str, cache: Path) -> ChatModel:
        """The chat model of this name, on --server or else loaded here. Its replies are kept in `cache`."""
        from ..data.chat import LocalChat, ServerChat

        if self.server is None:
            return LocalChat(self.load_scope(model), cache, thinking_tokens=self.thinking_tokens)
        return ServerChat(
            self.server,
            model,
            key_variable=self.key_variable,
            concurrency=self.concurrency,
            cache=cache,
            thinking_tokens=self.thinking_tokens,
        )


@dataclass(frozen=True, kw_only=True)
class FromCorpus(Command):
    corpus: tyro.conf.Positional[Path]
    """The corpus folder."""


@dataclass(frozen=True, kw_only=True)
class Reporting(Loading):
    """A command whose `Results` are saved in a run folder, beside the options that gave them."""

    out: Path | None = None
    """The output folder. By default one under runs/ that is named after the settings."""

    may_change: ClassVar[tuple[str, ...]] = ()
    """Options that a second run into the same folder may set differently."""

    @abstractmethod
    def run(self) -> Results:
        """Do the work. Import heavy libraries in here, and write any further file under `self.folder`."""

    @property
    def folder(self) -> Path:
        """The run folder."""
        from ..files.hashing import digest

        fixed = {name: getattr(self, name) for name in self._fixed_defaults()}
        return self.out or Path("runs") / f"{re.sub('[- ]', '_', self.name)}-{digest(fixed)[:6]}"

    def outputs(self) -> Outputs:
        from ._output import LAYOUT

        return {self.folder: LAYOUT, self.folder / ".cache": "folder"}

    def load_scope(self, model: str, boundary: str | BoundaryRule = "paragraph") -> Scope:
        scope = super().load_scope(model, boundary)
        self._run_folder.record_model(model, scope)
        return scope

    def _run_and_save(self) -> None:
        with self._run_folder.held():
            results = self.run()
            self._run_folder.save(results.report, results.table, results.samples, results.scope)

    def _fixed_defaults(self) -> dict[str, Any]:
        free = ("out", "device_map", "max_speed", *self.may_change)
        fixed = [field for field in fields(self) if field.name not in free]
        return _as_json({f.name: f.default if f.default_factory is MISSING else f.default_factory() for f in fixed})

    @cached_property
    def _run_folder(self) -> RunFolder:
        from ._output import RunFolder

        options = _as_json({field.name: getattr(self, field.name) for field in fields(self) if field.name != "out"})
        # Models and the toolkit's own folders are known by their identities, not by their files.
        tables = [path for path in self.inputs(self.may_change) if not any(map(any, map(path.glob, _ARTEFACTS)))]
        return RunFolder(self.folder, self.name, options, self._fixed_defaults(), tables)


@dataclass(frozen=True, kw_only=True)
class Experiment(Reporting, Studying, Embedding):
    """The base of an experiment: the model, the embedder, --out and --quick. Its `run` returns `Results`."""

    quick: bool = False
    """Default to the 135M model and a small job. Flags that you give still hold."""

    section = "Experiments"
    quick_defaults: ClassVar[dict[str, Any]] = {"model": defaults.SMALL_MODEL}


def print_table(table: pd.DataFrame) -> None:
    """Print a table with three decimals, and without any control characters that its texts hold."""
    from ..viz.views import without_escapes

    print(without_escapes(table.to_string(index=False, float_format="{:.3f}".format)))


def cache_beside(output: Path) -> Path:
    """Where a command whose output is one file keeps its finished work."""
    return output.parent / ".cache"


def _items(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _fault_of(field: Field[Any], value: Any) -> str | None:
    """What a value that no command can use should have been."""
    if field.name in ("seed", "temperature") and not value >= 0:
        return "0 or more"
    if isinstance(value, int | float) and field.name != "seed" and not abs(value) <= sys.maxsize:
        return "a finite number of ordinary size"
    if value == "" and isinstance(field.default, str) and field.default:
        return "filled in"  # as a shell variable that is not set would leave it
    # Python keeps the bytes of an argument that is not UTF-8 as lone surrogates, which no tokenizer takes.
    return (
        "valid UTF-8 text" if re.search("[\ud800-\udfff]", json.dumps(value, default=str, ensure_ascii=False)) else None
    )


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))
