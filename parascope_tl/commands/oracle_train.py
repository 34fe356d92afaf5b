"""`parascope-tl oracle train`."""

from dataclasses import dataclass

from ..errors import require_positive
from ..oracle.questions import Drill, training_questions
from ..oracle.sources import BUILTIN, load_instructions, load_passages, load_tasks
from ..oracle.tasks import Task
from ..oracle.trainer import Training, final_loss
from ..oracle.training import Lora, train_oracle, usual_rate
from .common import load_scope
from .options import LessonSettings, OracleTrain


@dataclass(frozen=True)
class Material:
    tasks: list[Task]
    passages: list[str]
    instructions: list[dict[str, str]]


def run(options: OracleTrain) -> None:
    lora, is_builtin = (
        Lora(options.rank, options.dropout),
        not (options.tasks or options.passages or options.instructions),
    )
    material = read_material(options, BUILTIN if is_builtin else None)
    scope = load_scope(options, options.model)
    questions = training_questions(
        scope.codec,
        material.tasks,
        material.passages,
        [] if is_builtin and not scope.codec.takes_system_prompt else material.instructions,
        texts=options.texts,
        drill=Drill(options.resamples, options.window, options.offsets, options.naming),
        seed=options.seed,
    )
    rate = usual_rate(len(questions)) if options.rate is None else options.rate
    oracle = train_oracle(
        scope,
        questions,
        options.out,
        layers=options.layer_indices or options.layers,
        order=options.order,
        placeholder=options.placeholder,
        lora=lora,
        training=Training(options.epochs, options.batch_size, rate, seed=options.seed),
    )
    record = oracle.config.record
    counts = ", ".join(f"{count} of {task}" for task, count in record["examples"].items())
    print(f"{oracle}: {options.out}. Examples: {counts}. Final loss {final_loss(record):.3f}")


def read_material(options: LessonSettings, default: str | None = None) -> Material:
    """All of it is read and checked before any model is loaded."""
    require_positive(passage_count=options.passage_count, instruction_count=options.instruction_count)
    tasks = load_tasks(options.tasks or ([default] if default else []), options.held_out)
    if held_out := [task.name for task in tasks if task.held_out]:
        print(f"Held out: {', '.join(held_out)}")
    passages, instructions = options.passages or default, options.instructions or default
    return Material(
        tasks,
        load_passages(passages, options.passage_count) if passages else [],
        load_instructions(instructions, options.instruction_count) if instructions else [],
    )
