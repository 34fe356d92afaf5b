"""Where an oracle's data comes from: the user's files, hub datasets, or the generated set."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, product
from pathlib import Path
from typing import Any

from ..data.prompts import read_texts, stream_passages, stream_rows
from ..errors import ParascopeError
from ..files.tables import TABLE_SUFFIXES, Columns, MissingColumnError, read_table, renamed, tables_in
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
    sources: str | Path | Sequence[str | Path] = BUILTIN,
    held_out: Sequence[str] | None = None,
    *,
    text_column: str | Sequence[str] = (),
    label_column: str | Sequence[str] = (),
    questions: Mapping[str, str] | None = None,
) -> list[Task]:
    """Load classification tasks, with no test text among any task's training rows.

    Args:
        sources: Files, folders of them, hub datasets or 'builtin'.
        held_out: The names of the tasks that are never trained on. By default those are the usual held-out ones,
            unless one is given as a file by itself.
        text_column: The column that holds the texts, if it is not `text`. Of several names, the first that a file
            has is read.
        label_column: The column that holds the labels, if it is not `label`; likewise.
        questions: For a task's name, the question to ask, such as {"cities": "Is this statement true?"}. It may hold
            `{label}` and `{argument}`. Without `{label}`, the labels are yes and no, or 1 and 0.
    """
    given = {"text": text_column, "label": label_column}
    columns = {column: [names] if isinstance(names, str) else names for column, names in given.items() if names}
    questions = {name.casefold(): question for name, question in (questions or {}).items()}
    tasks = []
    for source in [sources] if isinstance(sources, str | Path) else sources:
        usual = () if Path(source).is_file() else wording()["held_out"]
        kept_out = usual if held_out is None else [name.casefold() for name in held_out]
        try:
            tasks += [replace(task, held_out=task.name in kept_out) for task in _tasks_in(source, columns, questions)]
        except MissingColumnError as error:
            raise ParascopeError(
                f"{error} Or say which they are, with text_column and label_column (--text-column, --label-column)."
            ) from None
    names = [task.name for task in tasks]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise ParascopeError(f"Two tasks are called {min(repeated)!r}. Rename a file, or leave one out.")
    for purpose, named in (("hold out", held_out or ()), ("give a question", questions)):
        if unknown := {name.casefold() for name in named} - set(names):
            raise ParascopeError(f"There is no task {min(unknown)!r} to {purpose}, only {', '.join(names)}.")
    return without_leaks(tasks)


def load_passages(source: str | Path, count: int) -> list[str]:
    """Load texts for context prediction.

    Args:
        source: A table with a `text` column, a hub dataset or 'builtin'.
        count: The most texts to load.
    """
    if source == BUILTIN:
        return list(islice(generated_passages(), count))
    texts = stream_passages(str(source)) if _is_hub_name(source) else (text for _, text in read_texts(source))
    return list(islice(texts, count))


def load_instructions(source: str | Path, count: int) -> list[dict[str, str]]:
    """Load questions about system prompts.

    Args:
        source: A table or hub dataset with `system`, `prompt`, `question`, `answer` and perhaps `reply`, or 'builtin'.
        count: The most rows to load.
    """
    if source == BUILTIN:
        return list(islice(generated_instructions(), count))
    if _is_hub_name(source):
        return list(islice(stream_rows(str(source), _INSTRUCTION_COLUMNS), count))
    return list(islice(read_table(source, _INSTRUCTION_COLUMNS, ["reply"]), count))


def _is_hub_name(source: str | Path) -> bool:
    path = Path(source)
    is_local = path.exists() or path.is_absolute() or path.suffix.lower() in TABLE_SUFFIXES or path.parent.exists()
    return not is_local and len(path.parts) == 2


def _tasks_in(source: str | Path, columns: Columns, questions: Mapping[str, str]) -> list[Task]:
    path = Path(source)
    if source == BUILTIN:
        return [_reworded(task, questions[task.name]) if task.name in questions else task for task in generated_tasks()]
    if not path.is_dir() and (str(source) in HUB_TASKS or _is_hub_name(source)):
        known = HUB_TASKS.get(str(source))
        name = known.task if known else path.name.casefold()
        rows = _known_hub_rows(str(source), known) if known else _hub_rows(str(source), columns)
        return [Task.of(name, rows, questions.get(name, ""))]
    if not (paths := tables_in(path) if path.is_dir() else [path]):
        raise ParascopeError(f"{path} holds no task files. Each is a table with `text` and `label` columns.")
    return [read_task(file, columns, questions.get(file.stem.casefold(), "")) for file in paths]


def _reworded(task: Task, question: str) -> Task:
    splits = {"train": task.train, "test": task.test}
    rows = (vars(item) | {"split": split} for split, items in splits.items() for item in items)
    return Task.of(task.name, rows, question)


def _hub_rows(name: str, columns: Columns) -> Iterator[dict[str, str]]:
    for given in islice(stream_rows(name, []), _HUB_ROWS):
        row = renamed(name, given, {"text": ["text"], "label": ["label"], **columns})
        if row["text"] not in (None, "") and row["label"] not in (None, ""):
            yield {column: str(row[column]).strip() for column in ("text", "label")}


def _known_hub_rows(name: str, known: _HubTask) -> Iterator[dict[str, Any]]:
    splits = {"train": "train", known.test_split: "test"} if known.test_split else {"train": ""}
    for theirs, ours in splits.items():
        for given in islice(stream_rows(name, list(known.columns.values()), theirs, **known.options), _HUB_ROWS):
            label = given[known.columns["label"]]
            if known.labels is None or label in known.labels:
                row = {column: str(given[source]).strip() for column, source in known.columns.items()}
                yield row | {"split": ours} | ({"label": known.labels[label]} if known.labels else {})


_TASKS = ("tense", "sentiment", "gender", "topic", "number", "question")
_TEXTS = 1000


def generated_tasks(seed: int = 0) -> list[Task]:
    sentences = _sentences(random.Random(seed))
    return [
        Task.of(name, ({"text": text, "label": labels[name]} for text, labels in islice(labelled, _TEXTS)))
        for name in _TASKS
        if (labelled := ((text, labels) for text, labels in sentences if labels[name]))
    ]


def generated_passages(seed: int = 0) -> Iterator[str]:
    sentences = (text for text, _ in _sentences(random.Random(f"passages {seed}")))
    return iter(lambda: " ".join(islice(sentences, 4)), "")


def generated_instructions(seed: int = 0) -> Iterator[dict[str, str]]:
    """Rows of system-prompt QA. Each instruction has two parts, and each part is asked about."""
    parts, rng = wording()["generated"], random.Random(seed)
    kinds = list(parts["instructions"].values())
    pairs = [(first, second) for first, second in product(kinds, kinds) if first is not second]
    settings = [
        (pair, values, request)
        for pair in pairs
        for values in product(*(kind["values"] for kind in pair))
        for request in parts["requests"]
    ]
    for pair, values, request in rng.sample(settings, len(settings)):
        system = " ".join(kind["instruction"].format(value) for kind, value in zip(pair, values, strict=True))
        for kind, value in zip(pair, values, strict=True):
            answer = f"{value.capitalize()}."
            yield {"system": system, "prompt": request, "question": rng.choice(kind["questions"]), "answer": answer}


def _sentences(rng: random.Random) -> Iterator[tuple[str, dict[str, str]]]:
    parts, seen = wording()["generated"], set[str]()
    while True:
        who = rng.choice(["female", "male", "plural", "plural"])
        labels = {
            "tense": rng.choice(["past", "present"]),
            "sentiment": rng.choice(["positive", "negative"]),
            "topic": rng.choice(list(parts["topics"])),
            "question": rng.choice(["question", "statement"]),
            "number": "plural" if who == "plural" else "singular",
            "gender": "" if who == "plural" else who,
        }
        subject, (plain, singular, past) = rng.choice(parts[who]), rng.choice(parts["verbs"]).split()
        thing = f"the {rng.choice(parts[labels['sentiment']])} {rng.choice(parts['topics'][labels['topic']])}"
        verb, helper = (past, "Did") if labels["tense"] == "past" else (plain, "Do")
        if (labels["tense"], labels["number"]) == ("present", "singular"):
            verb, helper = singular, "Does"
        rest = f"{thing} {rng.choice(parts['places'])}"
        text = (
            f"{helper} {subject} {plain} {rest}?" if labels["question"] == "question" else f"{subject} {verb} {rest}."
        )
        if text not in seen or len(seen) > 100 * _TEXTS:
            seen.add(text)
            yield text[0].upper() + text[1:], labels
