"""How well an oracle answers held-out yes/no questions, beside its controls."""

import random
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import count, cycle
from typing import Self

import einops
import numpy as np
import pandas as pd
import scipy.special
from numpy.typing import ArrayLike
from sklearn.linear_model import RidgeClassifierCV
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from ..data.chat import quoted
from ..errors import ParascopeError, require_positive
from ..scope import Scope
from ..scoring.statistics import auroc_interval, mean_interval
from ..text.codec import Codec
from ..viz import plots
from ..viz.report import with_intervals
from .asking import YES_NO, Oracle, candidate_probabilities
from .injection import Query
from .questions import PARAPHRASES, Question, TargetVectors, as_user_turn, other_label, window_before
from .tasks import Item, Task, asks_label, text_key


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


ORACLE, SHUFFLED = "oracle", "shuffled activations"
TRAINED, HELD_OUT = "trained on", "held out"


@dataclass(frozen=True, repr=False)
class Evaluation:
    answers: pd.DataFrame
    """A row for each method, task, text and paraphrase, with `is_yes` and `p_yes`."""
    left_out: int = 0
    """How many test texts were left out because the oracle had been trained on them."""

    @property
    def by_task(self) -> pd.DataFrame:
        return _scores(self.answers, ["group", "task", "method"])

    @property
    def by_group(self) -> pd.DataFrame:
        """Pooled over the tasks that were trained on, and over those that were held out."""
        return _scores(self.answers, ["group", "method"])

    def plot(self, by: str = "task") -> plots.Figure:
        table = self.by_task if by == "task" else self.by_group.assign(task="all tasks")
        table = table.rename(columns={"accuracy": "mean", "accuracy_low": "low", "accuracy_high": "high"})
        return plots.dots(table, "task", "method", "group", "accuracy, with its 95% interval", mark=(0.5, "chance"))

    def __repr__(self) -> str:
        return readable(self.by_task).to_string(index=False)

    def _repr_html_(self) -> str:
        return readable(self.by_task).to_html(index=False, classes="tex2jax_ignore mathjax_ignore")


def evaluate(
    oracle: Oracle,
    tasks: Sequence[Task],
    *,
    texts: int = 250,
    probe_texts: int = 1000,
    baselines: bool = True,
    seed: int = 0,
) -> Evaluation:
    """On the last token of up to `texts` test texts of each task, in three paraphrases."""
    if not (tasks := [task for task in tasks if task.test]):
        raise ParascopeError("No task has test rows. Give some rows the split `test`.")
    record, target = oracle.config.record, oracle.target
    exams = [Exam.of(target.codec, own, texts, seen=set(record.get("texts", ())), seed=seed) for own in tasks]
    tables = []
    for exam in exams:
        vectors = TargetVectors(target, oracle.layers)
        own = [oracle_answers(oracle, exam, vectors)]
        if baselines:
            own += [probe_answers(vectors, oracle.layers, exam, probe_texts, seed), reading_answers(target, exam)]
        # Another's checkpoint does not say what it was trained on, so there the task does.
        was_trained = exam.task.name in record["examples"] if record else not exam.task.held_out
        tables.append(pd.concat(own).assign(group=TRAINED if was_trained else HELD_OUT))
    return Evaluation(pd.concat(tables, ignore_index=True), sum(exam.left_out for exam in exams))


def oracle_answers(oracle: Oracle, exam: Exam, vectors: TargetVectors, shuffled: bool = True) -> pd.DataFrame:
    """The exam's questions and, as the control, each text's first question asked of the next text's activations."""
    asked, control = exam.questions(), exam.questions(1) if shuffled else []
    vectors.fill(own for _, own in asked)
    held = [vectors.of(entry.questions[0], oracle.layers) for entry in exam.entries]
    donors = [*((index, own) for index, own in asked), *(((index + 1) % len(held), own) for index, own in control)]
    order = np.argsort([donor for donor, _ in donors], kind="stable")  # so that a donor's questions share a pass
    instruction = oracle.config.yes_no_instruction
    queries = [Query(held[donor], oracle.layers, instruction + own.text, donor) for donor, own in donors]
    p_yes = oracle.score([queries[place] for place in order], YES_NO)[:, 0].numpy()[order.argsort()]
    tables = [exam.marked(ORACLE, asked, p_yes[: len(asked)])]
    return pd.concat([*tables, exam.marked(SHUFFLED, control, p_yes[len(asked) :])] if shuffled else tables)


def readable(scores: pd.DataFrame) -> pd.DataFrame:
    """`by_task` or `by_group`, with each interval in one cell."""

    def cells(name: str) -> pd.Series:
        return with_intervals(
            scores[[name, f"{name}_low", f"{name}_high"]].set_axis(["mean", "low", "high"], axis=1), 2
        )

    spread = [f"{row.worst_paraphrase:.2f} to {row.best_paraphrase:.2f}" for row in scores.itertuples()]
    keys = scores.loc[:, :"texts"]  # type: ignore[misc]
    return keys.assign(accuracy=cells("accuracy"), AUROC=cells("auroc"), paraphrases=spread)


def _scores(answers: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """Intervals resample texts."""
    rows = []
    for key, own in answers.groupby(by, sort=False):
        texts, right = own.groupby(["task", "entry"]).ngroup(), (own.p_yes > 0.5) == own.is_yes
        row = dict(zip(by, key, strict=True)) | {"texts": texts.nunique()}
        found = {"accuracy": mean_interval(right, texts), "auroc": auroc_interval(own.is_yes, own.p_yes, texts)}
        for name, interval in found.items():
            row |= dict(zip((name, f"{name}_low", f"{name}_high"), interval, strict=True))
        by_paraphrase = right.groupby(own.paraphrase).mean()
        rows.append(row | {"worst_paraphrase": by_paraphrase.min(), "best_paraphrase": by_paraphrase.max()})
    return pd.DataFrame(rows).sort_values("group", ascending=False, kind="stable", ignore_index=True)


PROBE, READING = "linear probe", "model reads the text"
_FOLDS = 5


def reading_answers(scope: Scope, exam: Exam) -> pd.DataFrame:
    asked = exam.questions()
    requests = [f"Text: {quoted(exam.entries[n].item.text)}\n\nAnswer Yes or No. {own.text}" for n, own in asked]
    prompts = [scope.codec.encode_chat(request, literal=True) for request in requests]
    return exam.marked(READING, asked, candidate_probabilities(scope, prompts, YES_NO)[:, 0].numpy())


def probe_answers(vectors: TargetVectors, layers: Sequence[int], exam: Exam, texts: int, seed: int = 0) -> pd.DataFrame:
    """A ridge classifier for the task's labels, fitted on up to `texts` training rows.

    A task with none is cross-validated on the exam. The probe never sees a question's argument.
    """
    task, asked = exam.task, exam.questions(1)
    tested = _features(vectors, layers, [at_the_end(vectors.target.codec, task, own.item) for own in exam.entries])
    if items := probe_rows(task, texts, seed):
        known = _features(vectors, layers, [at_the_end(vectors.target.codec, task, item) for item in items])
        scores = _label_scores(known, [item.label for item in items], tested, task.labels)
    else:
        scores = _cross_validated(tested, [entry.item.label for entry in exam.entries], task.labels, seed)
    margins = []
    for entry, own in zip(exam.entries, scores, strict=True):
        template = task.templates(entry.item)[0]
        says_yes = np.array(
            [
                label == entry.asked if asks_label(template) else task.question(template, Item("", label), "")[1]
                for label in task.labels
            ]
        )
        margins.append(own[says_yes].max(initial=-1) - own[~says_yes].max(initial=-1))
    return exam.marked(PROBE, asked, scipy.special.expit(margins))


def best_single_layer(vectors: TargetVectors, tasks: Sequence[Task], texts: int, seed: int = 0) -> int:
    """Of the layers held, the one whose probes cross-validate best on the tasks' training rows."""

    def accuracy(layer: int, task: Task) -> float:
        items = probe_rows(task, texts, seed)
        features = _features(vectors, [layer], [at_the_end(vectors.target.codec, task, item) for item in items])
        labels = [item.label for item in items]
        guesses = np.array(task.labels)[_cross_validated(features, labels, task.labels, seed).argmax(axis=1)]
        return float(np.mean(guesses == np.array(labels)))

    return max(vectors.layers, key=lambda layer: sum(accuracy(layer, task) for task in tasks))


def probe_rows(task: Task, texts: int, seed: int) -> list[Item]:
    """The rows that an oracle with this seed trains on first."""
    return task.training_rows(task.rng(seed))[:texts]


def _features(vectors: TargetVectors, layers: Sequence[int], questions: Sequence[Question]) -> np.ndarray:
    vectors.fill(questions)
    return (
        einops.rearrange([vectors.of(own, layers) for own in questions], "row layer 1 d -> row (layer d)")
        .float()
        .numpy()
    )


def _cross_validated(features: np.ndarray, labels: Sequence[str], every: Sequence[str], seed: int) -> np.ndarray:
    scores = np.zeros((len(labels), len(every)))
    for known, tested in KFold(min(_FOLDS, len(labels)), shuffle=True, random_state=seed).split(features):
        scores[tested] = _label_scores(features[known], [labels[row] for row in known], features[tested], every)
    return scores


def _label_scores(known: np.ndarray, labels: Sequence[str], tested: np.ndarray, every: Sequence[str]) -> np.ndarray:
    """For each tested row and label: near 1 if the label is its own, and near -1 if not."""
    scores = pd.DataFrame(-1.0, index=range(len(tested)), columns=list(every))
    if len(set(labels)) > 1:
        classifier = make_pipeline(StandardScaler(), RidgeClassifierCV(np.logspace(0, 6, 13))).fit(known, labels)
        found = classifier.decision_function(tested)
        scores[list(classifier.classes_)] = np.stack([-found, found], axis=1) if found.ndim == 1 else found
    return scores.to_numpy()


def layer_reliance(oracle: Oracle, exam: Exam, vectors: TargetVectors) -> pd.DataFrame:
    """For each text and layer, how far the right answer's probability falls when that layer's slots get the next
    text's vectors. An empty slot would be something that the oracle has never seen."""
    asked, layers = exam.questions(1), oracle.layers
    vectors.fill(own for _, own in asked)
    held = [vectors.of(own, layers) for _, own in asked]
    queries = []
    for index, question in asked:
        for swapped in (None, *range(len(layers))):
            own = held[index].clone()
            if swapped is not None:
                own[swapped] = held[(index + 1) % len(held)][swapped]
            queries.append(Query(own, layers, oracle.config.yes_no_instruction + question.text, (index, swapped)))
    p_yes = oracle.score(queries, YES_NO)[:, 0].unflatten(0, (len(asked), -1)).numpy()
    right = np.where([[entry.is_yes] for entry in exam.entries], p_yes, 1 - p_yes)
    drops = pd.DataFrame(right[:, :1] - right[:, 1:], columns=list(layers)).rename_axis("entry").reset_index()
    return drops.melt("entry", var_name="layer", value_name="drop").assign(task=exam.task.name)
