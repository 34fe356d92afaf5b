"""What else answers an exam: a linear probe on the same vectors, and the base model reading the text."""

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
from .candidates import YES_NO, candidate_probabilities
from .exam import Exam, at_the_end
from .questions import Question
from .tasks import Item, Task, asks_label
from .vectors import TargetVectors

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
