"""`parascope-tl oracle train`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from .. import defaults
from ..errors import require_positive
from ._base import Loading, Seeded

if TYPE_CHECKING:
    from ..oracle.tasks import Task
    from ._output import Outputs


@dataclass(frozen=True)
class Material:
    tasks: list[Task]
    passages: list[str]
    instructions: list[dict[str, str]]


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

    def read_material(self, default: str | None = None) -> Material:
        """All of it is read and checked before any model is loaded."""
        from ..oracle.sources import load_instructions, load_passages, load_tasks

        require_positive(passage_count=self.passage_count, instruction_count=self.instruction_count)
        tasks = load_tasks(self.tasks or ([default] if default else []), self.held_out)
        if held_out := [task.name for task in tasks if task.held_out]:
            print(f"Held out: {', '.join(held_out)}")
        passages, instructions = self.passages or default, self.instructions or default
        return Material(
            tasks,
            load_passages(passages, self.passage_count) if passages else [],
            load_instructions(instructions, self.instruction_count) if instructions else [],
        )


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

    name = "oracle train"
    section = "Oracles"

    def outputs(self) -> Outputs:
        from ..oracle.config import LAYOUT

        return {self.out: LAYOUT}

    def run(self) -> None:
        from ..oracle.questions import Drill, training_questions
        from ..oracle.sources import BUILTIN
        from ..oracle.trainer import Training, final_loss
        from ..oracle.training import Lora, train_oracle, usual_rate

        lora, is_builtin = (
            Lora(self.rank, self.dropout),
            not (self.tasks or self.passages or self.instructions),
        )
        material = self.read_material(BUILTIN if is_builtin else None)
        scope = self.load_scope(self.model)
        questions = training_questions(
            scope.codec,
            material.tasks,
            material.passages,
            [] if is_builtin and not scope.codec.takes_system_prompt else material.instructions,
            texts=self.texts,
            drill=Drill(self.resamples, self.window, self.offsets, self.naming),
            seed=self.seed,
        )
        rate = usual_rate(len(questions)) if self.rate is None else self.rate
        oracle = train_oracle(
            scope,
            questions,
            self.out,
            layers=self.layer_indices or self.layers,
            order=self.order,
            placeholder=self.placeholder,
            lora=lora,
            training=Training(self.epochs, self.batch_size, rate, seed=self.seed),
        )
        record = oracle.config.record
        counts = ", ".join(f"{count} of {task}" for task, count in record["examples"].items())
        print(f"{oracle}: {self.out}. Examples: {counts}. Final loss {final_loss(record):.3f}")
