"""How well an oracle answers held-out questions, beside shuffled activations, a probe and the text itself."""

import random
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import count, cycle
from typing import Literal, Self, get_args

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
from .answers import candidate_scores, without_bias
from .asking import Oracle
from .injection import Query, request_tokens
from .questions import PARAPHRASES, Question, TargetVectors, at_the_end, other_label
from .tasks import YES_NO, Item, Task, asks_label, text_key, wording

AnswerFormat = Literal["candidates", "yes/no"]
FORMATS: tuple[AnswerFormat, ...] = get_args(AnswerFormat)
ORACLE, SHUFFLED, PROBE, READING = "oracle", "shuffled activations", "linear probe", "model reads the text"
TRAINED, HELD_OUT, FOR_TRAINING = "trained on", "held out", "training tasks"
_FOLDS = 5


@dataclass(frozen=True, repr=False)
class Evaluation:
    """Every answer of an oracle and its controls. It prints as a table of accuracy and AUROC.

    Args:
        answers: A row for each method, format, task, text and paraphrase. `p_yes` is the probability given to the
            label that was asked about, `is_yes` whether that is the text's, and `is_right` whether the answer was.
        left_out: How many test texts were left out because the oracle had been trained on them.
    """

    answers: pd.DataFrame
    left_out: int = 0

    @property
    def by_task(self) -> pd.DataFrame:
        """Accuracy and AUROC, with intervals that resample texts."""
        return _scores(self.answers, ["group", "format", "task", "method"])

    @property
    def by_group(self) -> pd.DataFrame:
        """Pooled over the tasks that were trained on, and over those that were held out."""
        return _scores(self.answers, ["group", "format", "method"])

    def plot(self, by: Literal["task", "group"] = "task", *, ax: plots.Ax = None) -> plots.Figure:
        """Accuracy, with a panel for each format.

        Args:
            by: Whether each task gets a row, or each group of tasks.
            ax: Axes to draw on, one for each format. By default a new figure is made.
        """
        table = self.by_task if by == "task" else self.by_group
        if by == "task":
            table = table.assign(task=table.task + np.where(table.group == HELD_OUT, " (held out)", ""))
        chance = table.drop_duplicates(["format", by]).assign(method="chance", low=np.nan, high=np.nan)
        table = table.rename(columns={"accuracy": "mean", "accuracy_low": "low", "accuracy_high": "high"})
        table = pd.concat([table, chance.assign(mean=chance.chance)])
        return plots.dots(table, by, "method", "format", "accuracy, with its 95% interval", ax=ax)

    def __repr__(self) -> str:
        return readable(self.by_task).to_string(index=False)

    def _repr_html_(self) -> str:
        return readable(self.by_task).to_html(index=False, classes="tex2jax_ignore mathjax_ignore")


def evaluate(
    oracle: Oracle,
    tasks: Sequence[Task],
    *,
    texts: int = 250,
    formats: Sequence[AnswerFormat] = FORMATS,
    paraphrases: int = PARAPHRASES,
    probe_texts: int = 1000,
    baselines: bool = True,
    seed: int = 0,
) -> Evaluation:
    """Test an oracle on the last token of each test text.

    Args:
        oracle: Trained or not.
        tasks: From `load_tasks`.
        texts: The most test texts of each task.
        formats: "candidates" has it choose among a task's labels, and "yes/no" asks about one label.
        paraphrases: How many wordings each yes/no question gets, up to three.
        probe_texts: The most training texts of each task's linear probe.
        baselines: Also run the probe, and the model reading the text.
        seed: Seeds the choice of texts and of the labels that are asked about.
    """
    if not (tasks := [task for task in tasks if task.test]):
        raise ParascopeError("No task has test rows. Give some rows the split `test`.")
    target, seen = oracle.target, set(oracle.config.record.get("texts", ()))
    eval_sets = [
        EvalSet.of(target.codec, task, texts, formats=formats, paraphrases=paraphrases, seen=seen, seed=seed)
        for task in tasks
    ]
    tables = []
    for eval_set in require_questions(eval_sets):
        vectors = TargetVectors(target, oracle.layers)
        found = [oracle_answers(oracle, eval_set, vectors)]
        if baselines:
            found += [probe_answers(vectors, oracle.layers, eval_set, probe_texts, seed)]
            found += [reading_answers(target, eval_set)]
        tables.append(pd.concat(found).assign(group=_group(oracle, eval_set.task)))
    return Evaluation(pd.concat(tables, ignore_index=True), sum(eval_set.left_out for eval_set in eval_sets))


def _group(oracle: Oracle, task: Task) -> str:
    if oracle.config.is_untrained:
        return HELD_OUT if task.held_out else FOR_TRAINING
    # Another's checkpoint does not say what it was trained on, so there the task does.
    record = oracle.config.record
    return TRAINED if (task.name in record["examples"] if record else not task.held_out) else HELD_OUT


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


def oracle_answers(oracle: Oracle, eval_set: EvalSet, vectors: TargetVectors, shuffled: bool = True) -> pd.DataFrame:
    """Its answers and, as the control, each text's first question asked of the next text's activations."""
    vectors.fill(entry.questions[0] for entry in eval_set.entries)
    held, tables = [vectors.of(entry.questions[0], oracle.layers) for entry in eval_set.entries], []
    if "candidates" in eval_set.formats:
        queries = [Query(states, oracle.layers, str(eval_set.task.open_question)) for states in held]
        probabilities = oracle.score(queries, eval_set.task.labels).numpy()
        tables += [eval_set.candidates_table(ORACLE, probabilities)]
        tables += [eval_set.candidates_table(SHUFFLED, np.roll(probabilities, -1, axis=0))] * shuffled
    if "yes/no" in eval_set.formats:
        asked, control = eval_set.questions(), eval_set.questions(1) if shuffled else []
        donors = [*asked, *(((index + 1) % len(held), question) for index, question in control)]
        order = np.argsort([donor for donor, _ in donors], kind="stable")  # so that a donor's questions share a pass
        instruction = oracle.config.yes_no_instruction
        queries = [Query(held[donor], oracle.layers, instruction + question.text) for donor, question in donors]
        p_yes = oracle.score([queries[place] for place in order], YES_NO)[:, 0].numpy()[order.argsort()]
        tables += [eval_set.yes_no_table(ORACLE, asked, p_yes[: len(asked)])]
        tables += [eval_set.yes_no_table(SHUFFLED, control, p_yes[len(asked) :])] if shuffled else []
    return pd.concat(tables)


def reading_answers(scope: Scope, eval_set: EvalSet) -> pd.DataFrame:
    """The model with no adapter, asked just as the untrained oracle is, but with the text in place of the slot."""

    def prompt(text: str, question: str) -> list[int]:
        return request_tokens(scope.codec, f"Text: {quoted(text)}", question)

    texts, tables = [entry.item.text for entry in eval_set.entries], []
    if "candidates" in eval_set.formats:
        question = str(eval_set.task.open_question)
        prompts, opening = (
            [prompt(text, question) for text in texts + wording()["references"]],
            Oracle.untrained(scope).opening(question),
        )
        scores = candidate_scores(scope, prompts, eval_set.task.labels, opening=opening, any_case=True)
        probabilities = without_bias(scores[: len(texts)], scores[len(texts) :])
        tables.append(eval_set.candidates_table(READING, probabilities.numpy()))
    if "yes/no" in eval_set.formats:
        asked, instruction = eval_set.questions(), wording()["yes_no_instruction"]
        prompts = [prompt(texts[index], instruction + asking.text) for index, asking in asked]
        p_yes = candidate_scores(scope, prompts, YES_NO, any_case=True).softmax(dim=1)[:, 0]
        tables.append(eval_set.yes_no_table(READING, asked, p_yes.numpy()))
    return pd.concat(tables)


def probe_answers(
    vectors: TargetVectors, layers: Sequence[int], eval_set: EvalSet, texts: int, seed: int = 0
) -> pd.DataFrame:
    """A ridge classifier for the task's labels, fitted on up to `texts` training rows.

    A task with none is cross-validated on its test texts. The probe never sees a question's argument.
    """
    task, tested = eval_set.task, [entry.item for entry in eval_set.entries]
    features, tables = _features(vectors, layers, tested), []
    if items := probe_rows(task, texts, seed):
        scores = _label_scores(_features(vectors, layers, items), [item.label for item in items], features, task.labels)
    else:
        scores = _cross_validated(features, [item.label for item in tested], task.labels, seed)
    if "candidates" in eval_set.formats:
        tables.append(eval_set.candidates_table(PROBE, scipy.special.softmax(scores, axis=1)))
    if "yes/no" in eval_set.formats:
        margins = [_margin(task, entry, row) for entry, row in zip(eval_set.entries, scores, strict=True)]
        tables.append(eval_set.yes_no_table(PROBE, eval_set.questions(1), scipy.special.expit(margins)))
    return pd.concat(tables)


def best_single_layer(vectors: TargetVectors, tasks: Sequence[Task], texts: int, seed: int = 0) -> int:
    """Of the layers held, the one whose probes cross-validate best on the tasks' training rows.

    The model's last layer does not count, since own-layer injection cannot read it.
    """

    def accuracy(layer: int, task: Task) -> float:
        items = probe_rows(task, texts, seed)
        labels = [item.label for item in items]
        scores = _cross_validated(_features(vectors, [layer], items), labels, task.labels, seed)
        return float(np.mean(np.array(task.labels)[scores.argmax(axis=1)] == np.array(labels)))

    layers = [layer for layer in vectors.layers if layer < vectors.target.n_layers - 1]
    return max(layers, key=lambda layer: sum(accuracy(layer, task) for task in tasks))


def probe_rows(task: Task, texts: int, seed: int) -> list[Item]:
    """The rows that an oracle with this seed trains on first."""
    return task.training_rows(task.rng(seed))[:texts]


def layer_reliance(oracle: Oracle, eval_set: EvalSet, vectors: TargetVectors) -> pd.DataFrame:
    """For each text and layer, how far the right yes/no answer's probability falls when that layer has the next
    text's vectors. An empty slot would be something that the oracle has never seen."""
    asked, layers = eval_set.questions(1), oracle.layers
    vectors.fill(question for _, question in asked)
    held, queries = [vectors.of(question, layers) for _, question in asked], []
    for index, question in asked:
        for swapped in (None, *range(len(layers))):
            states = held[index].clone()
            if swapped is not None:
                states[swapped] = held[(index + 1) % len(held)][swapped]
            queries.append(Query(states, layers, oracle.config.yes_no_instruction + question.text))
    p_yes = einops.rearrange(oracle.score(queries, YES_NO)[:, 0], "(text swap) -> text swap", text=len(asked)).numpy()
    right = np.where([[entry.is_yes] for entry in eval_set.entries], p_yes, 1 - p_yes)
    drops = pd.DataFrame(right[:, :1] - right[:, 1:], columns=list(layers)).rename_axis("entry").reset_index()
    return drops.melt("entry", var_name="layer", value_name="drop").assign(task=eval_set.task.name)


def readable(scores: pd.DataFrame) -> pd.DataFrame:
    """`by_task` or `by_group`, with each interval in one cell."""

    def cells(name: str) -> pd.Series:
        columns = {name: "mean", f"{name}_low": "low", f"{name}_high": "high"}
        return with_intervals(scores.rename(columns=columns), 2)

    spread = [
        f"{row.worst_paraphrase:.2f} to {row.best_paraphrase:.2f}" if row.worst_paraphrase < row.best_paraphrase else ""  # type: ignore[operator]
        for row in scores.itertuples()
    ]
    keys = scores.loc[:, :"texts"].assign(chance=scores.chance.map("{:.2f}".format))  # type: ignore[misc]
    return keys.assign(accuracy=cells("accuracy"), AUROC=cells("auroc"), paraphrases=spread)


def _scores(answers: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    rows = []
    for key, part in answers.groupby(by, sort=False):
        texts = part.groupby(["task", "entry"]).ngroup()
        row = dict(zip(by, key, strict=True)) | {"texts": texts.nunique(), "chance": part.chance.mean()}
        found = {
            "accuracy": mean_interval(part.is_right, texts),
            "auroc": auroc_interval(part.is_yes, part.p_yes, texts),
        }
        for name, interval in found.items():
            row |= dict(zip((name, f"{name}_low", f"{name}_high"), interval, strict=True))
        by_paraphrase = part.groupby("paraphrase").is_right.mean()
        rows.append(row | {"worst_paraphrase": by_paraphrase.min(), "best_paraphrase": by_paraphrase.max()})
    return pd.DataFrame(rows).sort_values(
        ["format", "group"], ascending=[True, False], kind="stable", ignore_index=True
    )


def _margin(task: Task, entry: Entry, scores: np.ndarray) -> float:
    """How far the probe's best label that means yes is above its best that means no."""
    template = task.templates(entry.item)[0]
    says_yes = np.array(
        [
            label == entry.asked if asks_label(template) else task.question(template, Item("", label), "")[1]
            for label in task.labels
        ]
    )
    return scores[says_yes].max(initial=-1) - scores[~says_yes].max(initial=-1)


def _features(vectors: TargetVectors, layers: Sequence[int], items: Sequence[Item]) -> np.ndarray:
    ends = [at_the_end(vectors.target.codec, item.text) for item in items]
    vectors.fill(ends)
    return einops.rearrange([vectors.of(end, layers) for end in ends], "row layer 1 d -> row (layer d)").float().numpy()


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
