"""Oracles that read one, three and six layers, compared at one training budget."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pandas as pd

from ..errors import ParascopeError, require_positive
from ..files.cache import Cache
from ..oracle.asking import Oracle
from ..oracle.config import Order, standard_layers
from ..oracle.evaluation import (
    HELD_OUT,
    ORACLE,
    TRAINED,
    Evaluation,
    Exam,
    at_the_end,
    best_single_layer,
    layer_reliance,
    oracle_answers,
    probe_answers,
    probe_rows,
    reading_answers,
)
from ..oracle.questions import PARAPHRASES, Drill, Question, TargetVectors, training_questions
from ..oracle.tasks import Task
from ..oracle.trainer import Training, final_loss
from ..oracle.training import Lora, fits_in_memory, train_oracle, usual_rate
from ..scope import Scope
from ..scoring.statistics import summarise
from ..viz.views import View, token_view

Tables = Iterator[pd.DataFrame]


@dataclass(frozen=True)
class Variant:
    layers: int | None
    """How many it reads. None is the one layer at which a linear probe does best on the training rows."""
    resamples: int = 1
    order: Order | None = None
    """Set where orders are compared. They differ only on several positions, so it is then tested on two."""

    @property
    def name(self) -> str:
        if self.order:
            return f"{self.layers}L, {self.order}-major"
        return f"{self.layers}L, Ns {self.resamples}" if self.layers else "best single layer"

    @property
    def folder(self) -> str:
        return self.name.replace(",", "").replace(" ", "-")

    @property
    def window(self) -> int:
        """How many tokens it is tested on."""
        return 2 if self.order else 1


@dataclass(frozen=True)
class Budget:
    examples: int | None = 7200
    """Classification examples for each oracle, so a larger Ns sees fewer texts. None takes every text, as the
    write-up does."""
    test_texts: int = 250
    held_out_texts: int = 250
    ablated_texts: int = 64

    def __post_init__(self) -> None:
        require_positive(**vars(self))


@dataclass(frozen=True, repr=False)
class LayerStudy:
    evaluation: Evaluation
    variants: pd.DataFrame
    """Each oracle's layers, examples and training time."""
    drops: pd.DataFrame
    """What `layer_reliance` found for the oracle with the most layers."""
    prompt: list[str]
    """That oracle's prompt, token by token."""
    slots: list[int]

    @property
    def reliance(self) -> pd.DataFrame:
        return summarise(self.drops, "drop", ["task", "layer"])

    def show(self, task: str) -> View:
        """The prompt, with each slot coloured by how much this task's answers depend on it."""
        drops = dict(zip(self.slots, self.reliance.query("task == @task")["mean"], strict=True))
        return token_view(self.prompt, [drops.get(place, 0.0) for place in range(len(self.prompt))])

    def __repr__(self) -> str:
        return repr(self.evaluation)


def standard_variants(
    layers: Sequence[int] = (1, 3, 6), resamples: Sequence[int] = (1, 3), orders: bool = True, best_layer: bool = True
) -> list[Variant]:
    require_positive(layers=min(layers, default=0), resamples=min(resamples, default=0))
    several = min((count for count in layers if count > 1), default=None)
    ordered = [Variant(several, order="layer"), Variant(several, order="position")] if orders and several else []
    grid = [Variant(count, ns) for ns in resamples for count in sorted(layers, reverse=True)]
    return grid + [Variant(None)] * best_layer + ordered


def compare_layers(
    scope: Scope,
    tasks: Sequence[Task],
    folder: str | Path,
    variants: Sequence[Variant] = (),
    *,
    budget: Budget | None = None,
    drill: Drill | None = None,
    also: Sequence[Question] = (),
    lora: Lora | None = None,
    rate: float | None = None,
    batch_size: int = 16,
    seed: int = 0,
) -> LayerStudy:
    """Train and test each variant in `folder`, where a stopped run resumes. Each also trains on `also`."""
    variants, course = variants or standard_variants(), _Course(scope, tasks, budget or Budget(), Path(folder), seed)
    lessons = {own: [*course.lessons(own, drill or Drill(window=4)), *also] for own in variants}
    vectors = TargetVectors(scope, _layers_read(variants, scope.n_layers))
    shared = course.shared(vectors, [question for own in lessons.values() for question in own])
    # One rate for all, or a larger Ns could be trained at another.
    training = Training(batch_size=batch_size, rate=rate or usual_rate(min(map(len, lessons.values()))), seed=seed)
    train = partial(train_oracle, scope, lora=lora, training=training, vectors=shared)
    described, answers = [], list[pd.DataFrame]()
    for variant in variants:
        layers = variant.layers or [best_single_layer(vectors, course.trained, course.probe_texts, seed)]
        oracle = train(lessons[variant], Path(folder) / variant.folder, layers=layers, order=variant.order or "layer")
        answers += course.answers(variant, oracle, vectors, with_control=variant == variants[0])
        described.append({"oracle": variant.name} | _describe(oracle))
        if variant == variants[0]:
            main = oracle
    evaluation = course.evaluation([*answers, *course.baselines(main.layers, vectors)])
    prompt = scope.codec.pieces(main.prompter.tokens(main.layers, 1, "(the question)"))
    slots = main.prompter.slots(main.layers, 1)
    return LayerStudy(evaluation, pd.DataFrame(described), course.drops(main, vectors), prompt, slots)


def _layers_read(variants: Sequence[Variant], n_layers: int) -> set[int]:
    return {layer for variant in variants for own in standard_layers(n_layers, variant.layers or 1) for layer in own}


class _Course:
    """The lessons and exams that one budget allows. Marked exams are kept on disk."""

    def __init__(self, scope: Scope, tasks: Sequence[Task], budget: Budget, folder: Path, seed: int) -> None:
        self._scope, self._tasks, self._budget, self._seed = scope, tasks, budget, seed
        self._cache = Cache(folder / ".cache")
        self.trained = [task for task in tasks if task.train and not task.held_out]
        if not any(task.test for task in self.trained):
            raise ParascopeError("Give a task that is not held out, and has both training and test rows.")
        self.probe_texts = min(1000, self._texts(resamples=1))
        # Set now, so that one that cannot be is refused before any training.
        self._exams = [self._exam(task) for task in tasks if task.test]

    def lessons(self, variant: Variant, drill: Drill) -> list[Question]:
        drill = replace(drill, resamples=variant.resamples, window=max(drill.window, variant.window))
        texts = self._texts(variant.resamples)
        return training_questions(self._scope.codec, self._tasks, texts=texts, drill=drill, seed=self._seed)

    def shared(self, vectors: TargetVectors, questions: Sequence[Question]) -> TargetVectors | None:
        """The vectors, filled for every oracle and probe by one run of the target, if they fit."""
        if not fits_in_memory(questions, vectors):
            return None
        probed = [(task, item) for task in self.trained for item in probe_rows(task, self.probe_texts, self._seed)]
        vectors.fill([*questions, *(at_the_end(self._scope.codec, *own) for own in probed)])
        return vectors

    def answers(self, variant: Variant, oracle: Oracle, vectors: TargetVectors, with_control: bool) -> Tables:
        exams = self._trained_exams(variant.window) if variant.order else self._exams
        for exam in exams:
            ask = partial(oracle_answers, oracle, exam, vectors, with_control)
            table = self._cache.table([oracle.config, exam, with_control], ask)
            yield table.assign(method=table.method.replace({ORACLE: variant.name}))

    def baselines(self, layers: Sequence[int], vectors: TargetVectors) -> Tables:
        for exam in self._exams:
            key = [self._scope, exam, layers, self.probe_texts, self._seed]
            probe = partial(probe_answers, vectors, layers, exam, self.probe_texts, self._seed)
            yield self._cache.table([*key, "probe"], probe)
            yield self._cache.table([*key, "reading"], partial(reading_answers, self._scope, exam))

    def drops(self, oracle: Oracle, vectors: TargetVectors) -> pd.DataFrame:
        return pd.concat(
            self._cache.table([oracle.config, exam, "drops"], partial(layer_reliance, oracle, exam, vectors))
            for exam in self._trained_exams(texts=self._budget.ablated_texts)
        )

    def evaluation(self, answers: Sequence[pd.DataFrame]) -> Evaluation:
        table = pd.concat(answers, ignore_index=True)
        was_trained = table.task.isin([task.name for task in self.trained])
        return Evaluation(table.assign(group=was_trained.map({True: TRAINED, False: HELD_OUT})))

    def _trained_exams(self, window: int = 1, texts: int | None = None) -> list[Exam]:
        return [self._exam(task, window, texts) for task in self.trained if task.test]

    def _exam(self, task: Task, window: int = 1, texts: int | None = None) -> Exam:
        usual = self._budget.test_texts if task in self.trained else self._budget.held_out_texts
        return Exam.of(self._scope.codec, task, texts or usual, window=window, seed=self._seed)

    def _texts(self, resamples: int) -> int:
        examples = self._budget.examples
        return max(1, examples // (PARAPHRASES * resamples * len(self.trained))) if examples else 6000


def _describe(oracle: Oracle) -> dict[str, object]:
    record = oracle.config.record
    return {
        "tested on layers": " ".join(map(str, oracle.layers)),
        "examples": sum(record["examples"].values()),
        "texts": len(record["texts"]),
        "final loss": final_loss(record),
    }
