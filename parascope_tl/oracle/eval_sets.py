"""The questions on which an oracle and its controls are tested."""

import random
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import count, cycle
from typing import Literal, Self, get_args

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ..errors import ParascopeError, require_positive
from ..text.codec import Codec
from .questions import PARAPHRASES, Question, at_the_end, other_label
from .tasks import YES_NO, Item, Task, text_key

AnswerFormat = Literal["candidates", "yes/no"]
FORMATS: tuple[AnswerFormat, ...] = get_args(AnswerFormat)


@dataclass(frozen=True)
class Entry:
    """One test text, asked about one label in several paraphrases."""

    item: Item
    asked: str
    questions: list[Question]
    is_yes: bool


@dataclass(frozen=True)
class EvalSet:
    """The questions about one task on which an oracle and its controls are tested."""

    task: Task
    entries: list[Entry]
    formats: tuple[AnswerFormat, ...]
    left_out: int

    @classmethod
    def of(
        cls,
        codec: Codec,
        task: Task,
        texts: int = 250,
        *,
        formats: Sequence[AnswerFormat] = FORMATS,
        paraphrases: int = PARAPHRASES,
        window: int = 1,
        seen: Collection[str] = (),
        seed: int = 0,
    ) -> Self:
        """Up to `texts` test texts, read at their last `window` tokens. Each label is asked about rightly and wrongly
        in turn, so that the question alone gives nothing away. `seen` holds the keys of texts to leave out."""
        require_positive(texts=texts, window=window, paraphrases=paraphrases)
        if not formats or not set(formats) <= set(FORMATS):
            raise ParascopeError(f"formats must list 'candidates', 'yes/no' or both, not {formats!r:.60}.")
        rng, labels = random.Random(f"{seed} exam {task.name}"), task.labels
        unseen = [item for item in task.test if text_key(item.text) not in seen]
        items = _evened(rng.sample(unseen, len(unseen)))[:texts]
        if len(items) < 2:
            raise ParascopeError(f"The task {task.name!r} needs two or more unseen test texts, with different labels.")
        turns, entries = {label: cycle([True, False]) for label in labels}, []
        # A wrong label is as common as it is a right one.
        labels = common if len(set(common := [item.label for item in items])) > 1 else labels
        for item in items:
            asked = item.label if next(turns[item.label]) else other_label(labels, item.label, rng)
            templates = task.templates(item)[: min(paraphrases, PARAPHRASES)]
            worded = [task.question(template, item, asked) for template in templates]
            questions = [at_the_end(codec, item.text, window, text, task.name) for text, _ in worded]
            entries.append(Entry(item, asked, questions, worded[0][1]))
        possible = FORMATS if task.open_question else ("yes/no",)
        return cls(
            task,
            entries,
            tuple(name for name in FORMATS if name in formats and name in possible),
            len(task.test) - len(unseen),
        )

    def questions(self, paraphrases: int = PARAPHRASES) -> list[tuple[int, Question]]:
        """The yes/no questions, each with the index of its entry."""
        return [(index, asked) for index, entry in enumerate(self.entries) for asked in entry.questions[:paraphrases]]

    def yes_no_table(self, method: str, asked: Sequence[tuple[int, Question]], p_yes: ArrayLike) -> pd.DataFrame:
        """A row for each of `asked`."""
        table = self._table(method, "yes/no", [(index, question.text) for index, question in asked], p_yes)
        said_yes = table.p_yes > 0.5
        return table.assign(answer=np.where(said_yes, *YES_NO), is_right=said_yes == table.is_yes, chance=0.5)

    def candidates_table(self, method: str, probabilities: np.ndarray) -> pd.DataFrame:
        """A row for each entry, from the probability of each of the task's labels."""
        labels, asked = self.task.labels, [(index, self.task.open_question) for index in range(len(self.entries))]
        p_asked = [row[labels.index(entry.asked)] for row, entry in zip(probabilities, self.entries, strict=True)]
        answers = np.array(labels)[probabilities.argmax(axis=1)]
        is_right = answers == np.array([entry.item.label for entry in self.entries])
        table = self._table(method, "candidates", asked, p_asked)
        return table.assign(answer=answers, is_right=is_right, chance=1 / len(labels))

    def _table(self, method: str, name: AnswerFormat, asked: Sequence[tuple], p_yes: ArrayLike) -> pd.DataFrame:
        rows = [(index, self.entries[index].item.text, text, self.entries[index].is_yes) for index, text in asked]
        table = pd.DataFrame(rows, columns=["entry", "text", "question", "is_yes"])
        paraphrase = table.groupby("entry").cumcount()
        return table.assign(paraphrase=paraphrase, p_yes=p_yes, task=self.task.name, method=method, format=name)


def require_questions(eval_sets: Sequence[EvalSet]) -> list[EvalSet]:
    """Those that can be asked in one of their formats."""
    if not (usable := [eval_set for eval_set in eval_sets if eval_set.formats]):
        raise ParascopeError("No task has labels that can be candidates: words, with no argument. Use 'yes/no'.")
    return usable


def _evened(items: Sequence[Item]) -> list[Item]:
    """No label has more than the second commonest, since a question about a dominant one would answer itself."""
    most = sorted([0, 0, *Counter(item.label for item in items).values()])[-2]
    places = defaultdict[str, count](count)
    return [item for item in items if next(places[item.label]) < most]
