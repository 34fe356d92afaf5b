"""The yes/no questions on which an oracle and its controls are tested."""

import random
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import count, cycle
from typing import Self

import pandas as pd
from numpy.typing import ArrayLike

from ..errors import ParascopeError, require_positive
from ..text.codec import Codec
from .questions import PARAPHRASES, Question, as_user_turn, other_label, window_before
from .tasks import Item, Task, text_key


@dataclass(frozen=True)
class Entry:
    """One test text, asked about one label in several paraphrases."""

    item: Item
    asked: str
    questions: list[Question]
    is_yes: bool


@dataclass(frozen=True)
class Exam:
    task: Task
    entries: list[Entry]
    left_out: int
    """How many test texts had been trained on."""

    @classmethod
    def of(
        cls, codec: Codec, task: Task, texts: int = 250, *, window: int = 1, seen: Collection[str] = (), seed: int = 0
    ) -> Self:
        """Up to `texts` test texts, read at their last `window` tokens. Each label is asked about rightly and wrongly
        in turn, so that the question alone gives nothing away. `seen` holds the keys of texts to leave out."""
        require_positive(texts=texts, window=window)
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
            worded = [task.question(template, item, asked) for template in task.templates(item)[:PARAPHRASES]]
            questions = [at_the_end(codec, task, item, window, text) for text, _ in worded]
            entries.append(Entry(item, asked, questions, worded[0][1]))
        return cls(task, entries, len(task.test) - len(unseen))

    def questions(self, paraphrases: int = PARAPHRASES) -> list[tuple[int, Question]]:
        """Each with the index of its entry."""
        return [(index, own) for index, entry in enumerate(self.entries) for own in entry.questions[:paraphrases]]

    def marked(self, method: str, asked: Sequence[tuple[int, Question]], p_yes: ArrayLike) -> pd.DataFrame:
        """A row for each of `asked`."""
        rows = [(index, self.entries[index].item.text, own.text, self.entries[index].is_yes) for index, own in asked]
        table = pd.DataFrame(rows, columns=["entry", "text", "question", "is_yes"])
        paraphrase = table.groupby("entry").cumcount()
        return table.assign(paraphrase=paraphrase, p_yes=p_yes, task=self.task.name, method=method)


def _evened(items: Sequence[Item]) -> list[Item]:
    """No label has more than the second commonest, since a question about a dominant one would answer itself."""
    most = sorted([0, 0, *Counter(item.label for item in items).values()])[-2]
    places = defaultdict[str, count](count)
    return [item for item in items if next(places[item.label]) < most]


def at_the_end(codec: Codec, task: Task, item: Item, window: int = 1, question: str = "") -> Question:
    """A question on the text's own last tokens, before those that close the turn."""
    target = as_user_turn(codec, item.text)
    return Question(task.name, target, window_before(len(target) - len(codec.user_ending), window), question, ())
