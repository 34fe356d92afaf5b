"""Oracles that read one, three and six layers, compared at one training budget."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pandas as pd

from ..errors import ParascopeError, require_positive
from ..files.cache import Cache
from ..lens.scope import Scope
from ..oracle.asking import Oracle
from ..oracle.baselines import best_single_layer, probe_answers, probe_rows, reading_answers
from ..oracle.config import Order, standard_layers
from ..oracle.evaluation import HELD_OUT, ORACLE, TRAINED, Evaluation, layer_reliance, oracle_answers
from ..oracle.exam import Exam, at_the_end
from ..oracle.questions import PARAPHRASES, Drill, Question, training_questions
from ..oracle.tasks import Task
from ..oracle.trainer import Training
from ..oracle.training import Lora, fits_in_memory, train_oracle, usual_rate
from ..oracle.vectors import TargetVectors
from ..scoring.statistics import summarise
from ..viz.views import View, token_view

_ORDER_WINDOW = 2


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
    variants, budget, cache = variants or standard_variants(), budget or Budget(), Cache(Path(folder) / ".cache")
    trained = [task for task in tasks if task.train and not task.held_out]
    if not any(task.test for task in trained):
        raise ParascopeError("Give a task that is not held out, and has both training and test rows.")
    lessons = {
        own: [*_lessons(scope, tasks, len(trained), own, budget, drill or Drill(window=4), seed), *also]
        for own in variants
    }
    counts = {own.layers or 1 for own in variants}
    vectors = TargetVectors(
        scope, (n for count in counts for own in standard_layers(scope.n_layers, count) for n in own)
    )
    probe_texts = min(1000, _texts(len(trained), 1, budget))
    every = [question for own in lessons.values() for question in own]
    shared = vectors if fits_in_memory(every, vectors) else None
    if shared:
        probed = [at_the_end(scope.codec, own, item) for own in trained for item in probe_rows(own, probe_texts, seed)]
        vectors.fill([*every, *probed])

    def exam(task: Task, window: int = 1, most: int | None = None) -> Exam:
        texts = most or (budget.test_texts if task in trained else budget.held_out_texts)
        return Exam.of(scope.codec, task, texts, window=window, seed=seed)

    tested = [task for task in tasks if task.test]
    for task in tested:
        exam(task)  # refuse one that cannot be set before any training
    # One rate for all, or a larger Ns could be trained at another.
    oracles, answers, rate = {}, [], rate or usual_rate(min(map(len, lessons.values())))
    for variant in variants:
        layers = variant.layers or [best_single_layer(vectors, trained, probe_texts, seed)]
        training = Training(batch_size=batch_size, rate=rate, seed=seed)
        own_folder = Path(folder) / variant.name.replace(",", "").replace(" ", "-")
        options = {"order": variant.order or "layer", "lora": lora, "training": training, "vectors": shared}
        oracle = train_oracle(scope, lessons[variant], own_folder, layers=layers, **options)  # type: ignore[arg-type]
        is_main = variant == variants[0]
        for task in [own for own in tested if own in trained or not variant.order]:
            own = exam(task, _ORDER_WINDOW if variant.order else 1)
            table = cache.table([oracle.config, own, is_main], partial(oracle_answers, oracle, own, vectors, is_main))
            answers.append(table.assign(method=table.method.replace({ORACLE: variant.name})))
        oracles[variant.name] = _describe(oracle)
        if is_main:
            main = oracle
    for task in tested:
        key = [scope.identity, own := exam(task), main.layers, probe_texts]
        answers.append(
            cache.table([*key, "probe"], partial(probe_answers, vectors, main.layers, own, probe_texts, seed))
        )
        answers.append(cache.table([*key, "reading"], partial(reading_answers, scope, own)))
    ablated = [exam(task, most=budget.ablated_texts) for task in trained if task.test]
    drops = [cache.table([main.config, own, "drops"], partial(layer_reliance, main, own, vectors)) for own in ablated]
    table = pd.concat(answers, ignore_index=True)
    table["group"] = table.task.isin([task.name for task in trained]).map({True: TRAINED, False: HELD_OUT})
    prompt = scope.codec.pieces(main.prompter.tokens(main.layers, 1, "(the question)"))
    described = pd.DataFrame.from_dict(oracles, orient="index").rename_axis("oracle").reset_index()
    return LayerStudy(Evaluation(table), described, pd.concat(drops), prompt, main.prompter.slots(main.layers, 1))


def _texts(tasks: int, resamples: int, budget: Budget) -> int:
    return max(1, budget.examples // (PARAPHRASES * resamples * tasks)) if budget.examples else 6000


def _lessons(
    scope: Scope, tasks: Sequence[Task], trained: int, variant: Variant, budget: Budget, drill: Drill, seed: int
) -> list[Question]:
    drill = replace(drill, resamples=variant.resamples, window=max(drill.window, _ORDER_WINDOW * bool(variant.order)))
    return training_questions(
        scope.codec, tasks, texts=_texts(trained, variant.resamples, budget), drill=drill, seed=seed
    )


def _describe(oracle: Oracle) -> dict[str, object]:
    record = oracle.config.record
    return {
        "tested on layers": " ".join(map(str, oracle.layers)),
        "examples": sum(record["examples"].values()),
        "texts": len(record["texts"]),
        "final loss": float(pd.Series(record["losses"][-30:]).mean()),
    }
