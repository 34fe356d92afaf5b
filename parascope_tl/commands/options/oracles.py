"""Options of the activation oracles."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

import tyro

from ... import defaults
from .base import Experiment, Loading, Seeded


@dataclass(frozen=True, kw_only=True)
class OracleModel(Loading, Seeded):
    model: str = defaults.MODEL
    """The base model: a Hugging Face name or a folder."""


@dataclass(frozen=True, kw_only=True)
class TaskSettings(Seeded):
    tasks: tuple[str, ...] = ()
    """Classification: files, folders of them, hub datasets or `builtin`. Without any data, all is built in."""
    held_out: tuple[str, ...] | None = None
    """Tasks not to train on. By default topic, language, number, subjectivity, question and name_gender, unless
    one is given as a file by itself."""


@dataclass(frozen=True, kw_only=True)
class LessonSettings(TaskSettings):
    passages: str | None = None
    """Context prediction: a table with a `text` column, a hub dataset or `builtin`."""
    passage_count: int = 200
    """The most passages. Each gives four examples."""
    instructions: str | None = None
    """System-prompt QA: a table with system, prompt, question and answer, a hub dataset or `builtin`."""
    instruction_count: int = 400
    """The most rows of it."""
    window: int = 50
    """The most positions that one question is about."""
    offsets: tuple[int, ...] = (1, 2, 3, 4, 5)
    """How far from the end of a templated text a classification question's positions may end."""
    naming: bool = True
    """Let the third question about a text ask for its label. The write-up has yes/no questions only."""
    rank: int = 64
    """Of the adapter. Its alpha is twice that."""
    dropout: float = 0.05
    """Of the adapter."""
    rate: float | None = None
    """The learning rate. By default 1e-5 from 100,000 examples up, and 5e-4 below."""
    batch_size: int = 16
    """Examples in a step, over all processes."""


@dataclass(frozen=True, kw_only=True)
class OracleTrain(LessonSettings, OracleModel):
    """Train an oracle that answers questions about activations. Run it again to resume."""

    out: Path
    """The oracle's folder."""
    layers: int = 6
    """How many layers it reads, at the write-up's depths."""
    layer_indices: tuple[int, ...] = ()
    """The layers themselves, in place of --layers."""
    order: Literal["layer", "position"] = "layer"
    """Whether the slots go layer by layer, or position by position."""
    texts: int = 6000
    """The most texts of each task. Each gives three questions."""
    resamples: int = 1
    """Ns: how often each question's positions are drawn."""
    epochs: int = 1
    """Passes over the examples."""
    placeholder: str = " ?"
    """The token that marks a slot."""

    module = "oracle_train"


@dataclass(frozen=True, kw_only=True)
class UsingOracle(OracleModel):
    oracle: tyro.conf.Positional[str]
    """The oracle: a folder or a Hugging Face name."""
    model: str = ""
    """The base model. By default the one that the oracle names."""
    target: str | None = None
    """A fine-tune of the base model to read instead."""
    layers: tuple[int, ...] | None = None
    """The layer indices, if the oracle records none or has several sets."""
    base_name: str | None = None
    """The hub name of --model, if that is a folder with another name."""


@dataclass(frozen=True, kw_only=True)
class OracleAsk(UsingOracle):
    """Ask an oracle about a text's activations."""

    text: tuple[str, ...]
    """What the target reads. Give several to ask about each."""
    question: tuple[str, ...]
    """One or more."""
    last: int = 1
    """How many of a text's last tokens the oracle gets."""
    chat: bool = True
    """Read each text as a user's turn."""
    candidates: tuple[str, ...] = ()
    """Give the probability of each of these answers, such as Yes No, and write none."""
    samples: int = 1
    """Above 1, take the questions as paraphrases, and give the commonest answer with its agreement."""
    max_tokens: int = 32
    """The longest answer."""

    module = "oracle_ask"


@dataclass(frozen=True, kw_only=True)
class OracleEval(UsingOracle, TaskSettings):
    """Test an oracle on yes/no questions, beside shuffled activations, a probe and the model reading the text."""

    out: Path
    """The folder for report.html, results.csv and every answer."""
    texts: int = 250
    """The most test texts of each task."""
    probe_texts: int = 1000
    """The most training texts of each task's linear probe."""
    baselines: bool = True
    """Also run the probe, and the model reading the text."""

    module = "oracle_eval"


@dataclass(frozen=True, kw_only=True)
class OracleLayers(Experiment, LessonSettings):
    """Train and compare oracles that read one, three and six layers. Run it again to resume."""

    embedder: tyro.conf.Suppress[str] = ""
    chat: tyro.conf.Suppress[bool] = True
    temperature: tyro.conf.Suppress[float] = 0.0
    layers: tuple[int, ...] = (1, 3, 6)
    """How many layers each oracle reads."""
    resamples: tuple[int, ...] = (1, 3)
    """The values of Ns."""
    orders: bool = True
    """Also compare layer-major with position-major slots."""
    best_layer: bool = True
    """Also train on the one layer at which a linear probe does best."""
    examples: int | None = 7200
    """Classification examples for every oracle. With None, each takes 6,000 texts a task, as in the write-up."""
    window: int = 4
    """The most positions that one question is about. The write-up has 50."""
    test_texts: int = 250
    """Of each task that is trained on."""
    held_out_texts: int = 250
    """Of each other task."""
    ablated_texts: int = 64
    """Of each trained task, to find which layers its answers depend on."""

    module = "oracle_layers"
    may_change = (
        "layers",
        "resamples",
        "orders",
        "best_layer",
        "test_texts",
        "held_out_texts",
        "ablated_texts",
        "device",
    )
    quick_defaults: ClassVar = {
        "model": defaults.SMALL_MODEL,
        "layers": (1, 3),
        "resamples": (1,),
        "orders": False,
        "best_layer": False,
        "examples": 24,
        "window": 1,
        "rank": 8,
        "test_texts": 4,
        "held_out_texts": 4,
        "ablated_texts": 2,
    }
