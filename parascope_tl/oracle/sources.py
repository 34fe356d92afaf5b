"""Where an oracle's data comes from: the user's files, hub datasets, or the generated set."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

from ..data.prompts import read_texts, stream_passages, stream_rows
from ..errors import ParascopeError
from ..files.tables import TABLE_SUFFIXES, read_table, tables_in
from .generated import generated_instructions, generated_passages, generated_tasks
from .tasks import Task, read_task, without_leaks, wording

BUILTIN = "builtin"
_HUB_ROWS = 20_000
_INSTRUCTION_COLUMNS = ["system", "prompt", "question", "answer"]


@dataclass(frozen=True)
class _HubTask:
    task: str
    columns: dict[str, str]
    """Our name for a column, and the dataset's."""
    labels: dict[int, str] | None = None
    """Rows with any other label are left out."""
    test_split: str | None = None
    options: dict[str, str] = field(default_factory=dict)


HUB_TASKS = {
    "stanfordnlp/sst2": _HubTask(
        "sentiment", {"text": "sentence", "label": "label"}, {0: "negative", 1: "positive"}, "validation"
    ),
    "stanfordnlp/snli": _HubTask(
        "entailment", {"text": "premise", "argument": "hypothesis", "label": "label"}, {0: "yes", 2: "no"}, "test"
    ),
    # Its main branch has only a loading script, and the hub's own Parquet copy needs no remote code.
    "facebook/md_gender_bias": _HubTask(
        "gender",
        {"text": "text", "label": "gender"},
        {1: "female", 2: "male"},
        "test",
        {"revision": "refs/convert/parquet", "data_dir": "funpedia"},
    ),
    "FrancophonIA/WiLI-2018": _HubTask("language", {"text": "Text", "label": "language"}),
}


def load_tasks(
    sources: str | Path | Sequence[str | Path] = BUILTIN, held_out: Sequence[str] | None = None
) -> list[Task]:
    """From files, folders of them, hub names or 'builtin', with no test text among any training rows.

    The tasks named in `held_out` are never trained on. By default those are the usual held-out ones, unless
    one is given as a file by itself.
    """
    tasks = []
    for source in [sources] if isinstance(sources, str | Path) else sources:
        usual = () if Path(source).is_file() else wording()["held_out"]
        kept_out = usual if held_out is None else [name.casefold() for name in held_out]
        tasks += [replace(task, held_out=task.name in kept_out) for task in _tasks_in(source)]
    names = [task.name for task in tasks]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise ParascopeError(f"Two tasks are called {min(repeated)!r}. Rename a file, or leave one out.")
    if unknown := {name.casefold() for name in held_out or ()} - set(names):
        raise ParascopeError(f"There is no task {min(unknown)!r} to hold out, only {', '.join(names)}.")
    return without_leaks(tasks)


def load_passages(source: str | Path, count: int) -> list[str]:
    """Texts for context prediction."""
    if source == BUILTIN:
        return list(islice(generated_passages(), count))
    texts = stream_passages(str(source)) if _is_hub_name(source) else (text for _, text in read_texts(source))
    return list(islice(texts, count))


def load_instructions(source: str | Path, count: int) -> list[dict[str, str]]:
    """Rows of system-prompt QA: `system`, `prompt`, perhaps `reply`, `question` and `answer`."""
    if source == BUILTIN:
        return list(islice(generated_instructions(), count))
    if _is_hub_name(source):
        return list(islice(stream_rows(str(source), _INSTRUCTION_COLUMNS), count))
    return list(islice(read_table(source, _INSTRUCTION_COLUMNS, ["reply"]), count))


def _is_hub_name(source: str | Path) -> bool:
    path = Path(source)
    is_local = path.exists() or path.is_absolute() or path.suffix.lower() in TABLE_SUFFIXES or path.parent.exists()
    return not is_local and len(path.parts) == 2


def _tasks_in(source: str | Path) -> list[Task]:
    path = Path(source)
    if source == BUILTIN:
        return generated_tasks()
    if path.is_dir():
        if not (paths := tables_in(path)):
            raise ParascopeError(f"{path} holds no task files. Each is a table with `text` and `label` columns.")
        return [read_task(own) for own in paths]
    if str(source) in HUB_TASKS or _is_hub_name(source):
        known = HUB_TASKS.get(str(source), _HubTask(path.name.casefold(), {"text": "text", "label": "label"}))
        return [Task.of(known.task, _hub_rows(str(source), known))]
    return [read_task(path)]


def _hub_rows(name: str, known: _HubTask) -> Iterator[dict[str, Any]]:
    splits = {"train": "train", known.test_split: "test"} if known.test_split else {"train": ""}
    for theirs, ours in splits.items():
        for given in islice(stream_rows(name, list(known.columns.values()), theirs, **known.options), _HUB_ROWS):
            label = given[known.columns["label"]]
            if known.labels is None and isinstance(label, int):
                raise ParascopeError(
                    f"The labels of {name} are numbers. Export it to a file with words in their place."
                )
            if known.labels is None or label in known.labels:
                row = {column: str(given[source]).strip() for column, source in known.columns.items()}
                yield row | {"split": ours} | ({"label": known.labels[label]} if known.labels else {})
