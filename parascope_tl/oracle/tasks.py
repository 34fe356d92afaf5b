"""Classification tasks: labelled texts, and the yes/no questions that can be asked about them."""

import logging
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
from ..files.hashing import digest
from ..files.tables import Columns, as_name, one_of, read_table

YES_NO = ("Yes", "No")
_ANSWERS = {"yes": True, "true": True, "1": True, "no": False, "false": False, "0": False}
_TEST_SHARE = 0.1
_NUMBER = r"[-+]?\d+(\.\d+)?"
_GIVE_A_QUESTION = (
    "To word the question yourself, add a `question` column or pass questions={{{name!r}: ...}} "
    "(--questions {name} ...)."
)
_log = logging.getLogger(__name__)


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
    """One labelled text of a task.

    Args:
        text: What the model reads.
        label: The text's class, or the answer to a yes/no question.
        argument: What the question is about, such as a hypothesis.
        question: This item's wording, in place of the task's.
    """

    text: str
    label: str
    argument: str = ""
    question: str = ""


@dataclass(frozen=True)
class Task:
    """Labelled texts that an oracle is trained or tested on.

    Args:
        name: It chooses the wording of the questions.
        train: The items to train on.
        test: The items to test on.
        held_out: Whether the task is kept out of training.
    """

    name: str
    train: list[Item]
    test: list[Item]
    held_out: bool = False

    @classmethod
    def of(cls, name: str, rows: Iterable[dict[str, str]], question: str = "") -> Self:
        """Make a task from rows.

        Args:
            name: The task's name.
            rows: Each has `text` and `label`, and perhaps `split`, `argument` and `question`.
            question: The wording for the rows that have none. Without `{label}` in it, the labels are yes and no.
        """
        splits: dict[str, list[Item]] = {"train": [], "test": []}
        for row in rows:
            split = row.get("split") or ("test" if is_test_text(row["text"]) else "train")
            item = Item(row["text"], _label(row["label"]), row.get("argument", ""), row.get("question") or question)
            splits[split].append(item)
        task = cls(name, splits["train"], splits["test"])
        task._check()
        return task

    def _check(self) -> None:
        if len(self.labels) < 2:
            raise ParascopeError(f"The task {self.name!r} has only the labels {self.labels}. It needs at least two.")
        items, advice = self.train + self.test, _GIVE_A_QUESTION.format(name=self.name)
        # Counted by rows, so that one stray label, such as a spreadsheet's NaN, does not pass for words.
        are_codes = self._is_yes_no or sum(bool(re.fullmatch(_NUMBER, item.label)) for item in items) > len(items) / 2
        for item in items:
            template = self.templates(item)[0]
            if "{argument}" in template and not item.argument:
                raise ParascopeError(f"In the task {self.name!r}, {item.text!r:.60} needs an `argument` to ask about.")
            if not asks_label(template) and item.label not in _ANSWERS:
                raise ParascopeError(
                    f"In the task {self.name!r}, the label {item.label!r} does not answer {template!r}. Use yes and "
                    "no, or give a `question` with {label} in it."
                )
            if asks_label(template) and are_codes and not item.question:
                raise ParascopeError(
                    f"The labels of the task {self.name!r} are numbers or yes and no, {self.labels!r:.80}, so it "
                    f"would be asked {self.fill(template, item, item.label)!r}. Use words as labels. {advice}"
                )
        if self._is_yes_no and self.name.casefold() not in wording()["questions"] and not items[0].question:
            asked = self.fill(self.templates(items[0])[0], items[0], "")
            _log.warning("The yes/no task %r is asked by its name: %r. %s", self.name, asked, advice)

    @cached_property
    def _is_yes_no(self) -> bool:
        return set(self.labels) <= {"yes", "no", "1", "0"}

    @cached_property
    def labels(self) -> list[str]:
        """The distinct labels, sorted."""
        return sorted({item.label for item in self.train + self.test})

    def training_rows(self, rng: random.Random) -> list[Item]:
        """The training items, shuffled.

        Args:
            rng: Draws the order.
        """
        return rng.sample(self.train, len(self.train))

    def rng(self, seed: int) -> random.Random:
        """A generator whose draws do not depend on which other tasks are loaded.

        Args:
            seed: The run's seed.
        """
        return random.Random(f"{seed} {self.name}")

    def templates(self, item: Item) -> Sequence[str]:
        """The paraphrases of the question about an item.

        Args:
            item: One of the task's items.
        """
        if item.question:
            return [item.question]
        kind = "answered" if self._is_yes_no else "labelled"
        generic = wording()["generic"][f"{kind} with argument" if item.argument else kind]
        return wording()["questions"].get(self.name.casefold(), generic)

    @property
    def open_question(self) -> str | None:
        """The question whose candidate answers are the labels, if those name something that needs no argument."""
        items = self.train + self.test
        if any(item.argument or not asks_label(self.templates(item)[0]) for item in items):
            return None
        if self._is_yes_no or all(re.fullmatch(_NUMBER, label) for label in self.labels):
            return None
        return self.fill(wording()["open"].get(self.name.casefold(), wording()["generic"]["open"]), items[0], "")

    def question(self, template: str, item: Item, asked: str) -> tuple[str, bool]:
        """The question whether the label is `asked`, and its answer.

        Args:
            template: One of `templates(item)`.
            item: The item that is asked about.
            asked: A label.
        """
        is_yes = asked == item.label if asks_label(template) else _ANSWERS.get(item.label, False)
        return self.fill(template, item, asked), is_yes

    def fill(self, template: str, item: Item, label: str) -> str:
        """A template with its words put in.

        Args:
            template: It may hold `{label}`, `{Label}`, `{argument}` and `{task}`.
            item: Gives the argument.
            label: The label to name.
        """
        words = {"label": label, "Label": label.title(), "argument": item.argument, "task": self.name.replace("_", " ")}
        return re.sub(r"\{(label|Label|argument|task)\}", lambda match: words[match[1]], template)


def asks_label(template: str) -> bool:
    return "{label}" in template.lower()


def _label(cell: str) -> str:
    """The same however it was typed: "Positive." is "positive", and a spreadsheet's "1.0" is "1"."""
    label = " ".join(as_name(cell).casefold().split())
    match = re.fullmatch(r"([^.]*\w) ?[.,;!。]+|(-?\d+)[.,]0", label)
    return match[1] or match[2] if match else label


def read_task(path: str | Path, columns: Columns | None = None, question: str = "") -> Task:
    """The task is named after the file."""
    split = {"split": one_of("train", "test")}
    rows = read_table(path, ["text", "label"], ["argument", "question"], converters=split, columns=columns)
    return Task.of(Path(path).stem.casefold(), rows, question)


def held_out_labels(tasks: Sequence[Task]) -> list[str]:
    return [label for task in tasks if task.held_out for label in task.labels]


def keys_of_test_texts(tasks: Iterable[Task]) -> set[str]:
    return {text_key(item.text) for task in tasks for item in task.test}


def without_leaks(tasks: Sequence[Task]) -> list[Task]:
    """Leave out of every task's training rows the texts that any task tests on."""
    tested = keys_of_test_texts(tasks)
    return [replace(task, train=[item for item in task.train if text_key(item.text) not in tested]) for task in tasks]
