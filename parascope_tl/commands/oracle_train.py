"""`parascope-tl oracle train`."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from .. import defaults
from ..errors import ParascopeError, require_positive
from ._base import Loading, Seeded

if TYPE_CHECKING:
    from ..oracle.tasks import Task
    from ._output import Outputs


@dataclass(frozen=True)
class TrainingData:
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
    text_column: tuple[str, ...] = ()
    """The column of a task's texts, if it is not `text`. Of several names, the first that a file has is read."""
    label_column: tuple[str, ...] = ()
    """The column of its labels, if it is not `label`."""
    questions: dict[str, str] = field(default_factory=dict)
    """A task's name and the question to ask of it, such as: cities "Is this true?"."""

    def load_tasks(self, default: str | None = None) -> list[Task]:
        """The tasks that --tasks names, or else `default`."""
        from ..oracle.sources import load_tasks

        return load_tasks(
            self.tasks or ([default] if default else []),
            self.held_out,
            text_column=self.text_column,
            label_column=self.label_column,
            questions=self.questions,
        )


@dataclass(frozen=True, kw_only=True)
class QuestionSettings(TaskSettings):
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
    """The learning rate. By default 3e-4. For the released format 5e-4, or 1e-5 from 100,000 examples up."""
    batch_size: int = 16
    """Examples in a step, over all processes."""

    def read_data(self, default: str | None = None) -> TrainingData:
        """All of it is read and checked before any model is loaded."""
        from ..oracle.sources import load_instructions, load_passages

        require_positive(passage_count=self.passage_count, instruction_count=self.instruction_count)
        tasks = self.load_tasks(default)
        if held_out := [task.name for task in tasks if task.held_out]:
            print(f"Held out: {', '.join(held_out)}")
        passages, instructions = self.passages or default, self.instructions or default
        return TrainingData(
            tasks,
            load_passages(passages, self.passage_count) if passages else [],
            load_instructions(instructions, self.instruction_count) if instructions else [],
        )


@dataclass(frozen=True, kw_only=True)
class OracleTrain(QuestionSettings, OracleModel):
    """Train an oracle that answers questions about activations. Run it again to resume."""

    out: Path
    """The oracle's folder."""
    injection: Literal["own-layer", "released"] | None = None
    """How the vectors enter. By default own-layer, or as in the run that --out holds."""
    written: int | None = None
    """Sentences that the model writes and is asked about. By default --texts, up to 400; none if released."""
    layers: int | None = None
    """How many layers it reads, at the write-up's depths. By default all, or six in the released format."""
    layer_indices: tuple[int, ...] = ()
    """The layers themselves, in place of --layers."""
    order: Literal["layer", "position"] = "layer"
    """Whether the released format's slots go layer by layer, or position by position."""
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

        return {self.out: LAYOUT, self.out / ".cache": "folder"}

    def check(self) -> None:
        super().check()
        if (self.written or 0) < 0:
            raise ParascopeError(f"--written must be 0 or more, not {self.written}.")

    def run(self) -> None:
        from ..oracle.questions import Drill, training_questions
        from ..oracle.sources import BUILTIN
        from ..oracle.tasks import held_out_labels
        from ..oracle.trainer import Training, final_loss
        from ..oracle.training import Lora, default_injection, train_oracle
        from ..oracle.written import WRITTEN_SENTENCES, written_questions

        lora, training = (
            Lora(self.rank, self.dropout),
            Training(self.epochs, self.batch_size, self.rate, seed=self.seed),
        )
        drill = Drill(self.resamples, self.window, self.offsets, self.naming)
        injection = self.injection or default_injection(self.out, self.order)
        is_builtin, varied = not (self.tasks or self.passages or self.instructions), injection == "own-layer"
        data, scope = self.read_data(BUILTIN if is_builtin else None), self.load_scope(self.model)
        instructions = [] if is_builtin and not scope.codec.takes_system_prompt else data.instructions
        questions = training_questions(
            scope.codec,
            data.tasks,
            data.passages,
            instructions,
            texts=self.texts,
            drill=drill,
            varied=varied,
            seed=self.seed,
        )
        if sentences := min(WRITTEN_SENTENCES, self.texts) * varied if self.written is None else self.written:
            tested, cache = held_out_labels(data.tasks), self.out / ".cache"
            questions += written_questions(scope, sentences, drill=drill, avoid=tested, seed=self.seed, cache=cache)
        oracle = train_oracle(
            scope,
            questions,
            self.out,
            injection=injection,
            layers=self.layer_indices or self.layers,
            order=self.order,
            placeholder=self.placeholder,
            lora=lora,
            training=training,
        )
        record = oracle.config.record
        counts = ", ".join(f"{count} of {task}" for task, count in record["examples"].items())
        print(f"{oracle}: {self.out}. Examples: {counts}. Final loss {final_loss(record):.3f}")
