"""What an oracle is measured against: a linear probe on the same vectors, and the model reading the text."""

from collections.abc import Sequence

import einops
import numpy as np
import pandas as pd
import scipy.special
from sklearn.linear_model import RidgeClassifierCV
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from ..data.chat import quoted
from ..scope import Scope
from .answers import candidate_scores, without_bias
from .asking import Oracle
from .eval_sets import Entry, EvalSet
from .injection import request_tokens
from .questions import TargetVectors, at_the_end
from .tasks import YES_NO, Item, Task, asks_label, wording

PROBE, READING = "linear probe", "model reads the text"
_FOLDS = 5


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
