"""Classification tasks: labelled texts, and the yes/no questions that can be asked about them."""

import random
import re
import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib.resources import files
from pathlib import Path
from typing import Any, Self

from ..errors import ParascopeError
from ..files.cache import digest
from ..files.cells import as_name, one_of
from ..files.tables import read_table

_ANSWERS = {"yes": True, "true": True, "1": True, "no": False, "false": False, "0": False}
_TEST_SHARE = 0.1


@cache
def wording() -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("wording.toml").read_text(encoding="utf-8"))


def text_key(text: str) -> str:
    """The same for texts that differ only in case or spacing."""
    return digest(" ".join(text.casefold().split()))[:12]


def is_test_text(text: str) -> bool:
    """For data that comes with no split."""
    return int(text_key(text), 16) / 16**12 < _TEST_SHARE


@dataclass(frozen=True)
class Item:
    text: str
    label: str
    argument: str = ""
    """What the question is about, such as a hypothesis."""
    question: str = ""
    """Its own wording, in place of the task's."""


@dataclass(frozen=True)
class Task:
    name: str
    train: list[Item]
    test: list[Item]
    held_out: bool = False
    """Never trained on."""

    @classmethod
    def of(cls, name: str, rows: Iterable[dict[str, str]]) -> Self:
        """From rows with `text` and `label`, and perhaps `split`, `argument` and `question`."""
        splits: dict[str, list[Item]] = {"train": [], "test": []}
        for row in rows:
            label = " ".join(as_name(row["label"]).casefold().split())
            split = row.get("split") or ("test" if is_test_text(row["text"]) else "train")
            splits[split].append(Item(row["text"], label, row.get("argument", ""), row.get("question", "")))
        task = cls(name, **splits)  # type: ignore[arg-type]
        labels = task.labels
        if len(labels) < 2:
            raise ParascopeError(f"The task {name!r} has only the labels {labels}. It needs at least two.")
        for item in task.train + task.test:
            template = task.templates(item)[0]
            if "{argument}" in template and not item.argument:
                raise ParascopeError(f"In the task {name!r}, {item.text!r:.60} needs an `argument` to ask about.")
            if not asks_label(template) and item.label not in _ANSWERS:
                raise ParascopeError(
                    f"In the task {name!r}, the label {item.label!r} does not answer {template!r}. Use yes and no, "
                    "or give a `question` column with {label} in it."
                )
        return task

    @cached_property
    def labels(self) -> list[str]:
        return sorted({item.label for item in self.train + self.test})

    def training_rows(self, rng: random.Random) -> list[Item]:
        return rng.sample(self.train, len(self.train))

    def rng(self, seed: int) -> random.Random:
        return random.Random(f"{seed} {self.name}")

    def templates(self, item: Item) -> Sequence[str]:
        """The paraphrases of the question about an item."""
        if item.question:
            return [item.question]
        kind = "answered" if set(self.labels) <= {"yes", "no"} else "labelled"
        generic = wording()["generic"][f"{kind} with argument" if item.argument else kind]
        return wording()["questions"].get(self.name.casefold(), generic)

    def question(self, template: str, item: Item, asked: str) -> tuple[str, bool]:
        """The question whether the label is `asked`, and its answer."""
        return self.fill(template, item, asked), asked == item.label if asks_label(template) else _ANSWERS.get(
            item.label, False
        )

    def fill(self, template: str, item: Item, label: str) -> str:
        words = {"label": label, "Label": label.title(), "argument": item.argument, "task": self.name.replace("_", " ")}
        return re.sub(r"\{(label|Label|argument|task)\}", lambda match: words[match[1]], template)


def asks_label(template: str) -> bool:
    return "{label}" in template.lower()


def read_task(path: str | Path) -> Task:
    """The task is named after the file."""
    rows = read_table(path, ["text", "label"], ["argument", "question"], converters={"split": one_of("train", "test")})
    return Task.of(Path(path).stem.casefold(), rows)


def keys_of_test_texts(tasks: Iterable[Task]) -> set[str]:
    return {text_key(item.text) for task in tasks for item in task.test}


def without_leaks(tasks: Sequence[Task]) -> list[Task]:
    """Leave out of every task's training rows the texts that any task tests on."""
    tested = keys_of_test_texts(tasks)
    return [replace(task, train=[own for own in task.train if text_key(own.text) not in tested]) for task in tasks]
