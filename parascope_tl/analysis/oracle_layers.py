"""Oracles that read one, three, six and all layers, untrained and trained at one budget."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from ..errors import ParascopeError, require_positive
from ..files.cache import Cache
from ..oracle.asking import Oracle
from ..oracle.baselines import PROBE, best_single_layer, probe_answers, probe_rows, reading_answers
from ..oracle.config import InjectionName, Order, standard_layers
from ..oracle.eval_sets import EvalSet
from ..oracle.evaluation import HELD_OUT, ORACLE, SHUFFLED, TRAINED, Evaluation, layer_reliance, oracle_answers
from ..oracle.questions import PARAPHRASES, Drill, Question, TargetVectors, at_the_end, training_questions
from ..oracle.tasks import Task
from ..oracle.trainer import Training, final_loss
from ..oracle.training import Lora, default_lr, fits_in_memory, train_oracle
from ..scope import Scope
from ..scoring.statistics import summarise
from ..viz.views import View, token_view

Tables = Iterator[pd.DataFrame]


@dataclass(frozen=True)
class Variant:
    """One oracle of a comparison.

    Args:
        layers: How many it reads. None is the one layer at which a linear probe does best on the training rows.
        resamples: Ns, which is how often each training question's positions are drawn.
        order: Set where the released format's two orders of slots are compared. They differ only on several
            positions, so the oracle is then tested on two.
        injection: "own-layer" or "released". One with an `order` is always released.
        trained: False is `Oracle.untrained`.
    """

    layers: int | None
    resamples: int = 1
    order: Order | None = None
    injection: InjectionName = "own-layer"
    trained: bool = True

    def __post_init__(self) -> None:
        if self.order:
            object.__setattr__(self, "injection", "released")

    @property
    def name(self) -> str:
        """Its label in tables."""
        layers = f"{self.layers}L" if self.layers else "best single layer"
        if not self.trained:
            return f"{layers}, untrained"
        details = [f"{self.order}-major"] if self.order else [f"Ns {self.resamples}"] * bool(self.layers)
        return ", ".join([layers, *details, *["released"] * (self.injection == "released")])

    @property
    def folder(self) -> str:
        """The subfolder that it is trained in."""
        name = self.name.removesuffix(", released") if self.injection == "released" else f"own-layer {self.name}"
        return name.replace(",", "").replace(" ", "-")

    @property
    def window(self) -> int:
        """How many tokens it is tested on."""
        return 2 if self.order else 1


@dataclass(frozen=True)
class Budget:
    """The sizes of a comparison.

    Args:
        examples: Classification examples for each oracle, so a larger Ns sees fewer texts. None takes every text,
            as the write-up does.
        test_texts: Of each task that is trained on.
        held_out_texts: Of each other task.
        ablated_texts: Of each trained task, to find which layers its answers depend on.
        paraphrases: How many wordings each yes/no question gets.
        probe_texts: The most training texts of each linear probe. By default as many as an oracle sees of a task.
    """

    examples: int | None = 7200
    test_texts: int = 250
    held_out_texts: int = 250
    ablated_texts: int = 64
    paraphrases: int = PARAPHRASES
    probe_texts: int | None = None

    def __post_init__(self) -> None:
        require_positive(**vars(self))


@dataclass(frozen=True, repr=False)
class LayerStudy:
    """What `compare_layers` found.

    Args:
        evaluation: The answers of every oracle and control.
        variants: Each oracle's layers, examples and final loss.
        drops: For the first oracle, each text's fall in the right answer's probability when one layer is swapped.
    """

    evaluation: Evaluation
    variants: pd.DataFrame
    drops: pd.DataFrame

    @property
    def reliance(self) -> pd.DataFrame:
        """The mean of `drops` for each task and layer, with its interval."""
        return summarise(self.drops, "drop", ["task", "layer"])

    def show(self, task: str) -> View:
        """The first oracle's layers, each coloured by how much a task's answers depend on it.

        Args:
            task: The name of a task that was trained on.
        """
        table = self.reliance[self.reliance.task == task]
        pieces = [f" Layer {layer} " for layer in table.layer]
        return token_view(pieces, list(table["mean"]), limit=0.5, label="fall in the right answer's probability")

    def __repr__(self) -> str:
        return repr(self.evaluation)


def standard_variants(
    layers: Sequence[int] = (1, 3, 6),
    resamples: Sequence[int] = (1, 3),
    orders: bool = True,
    best_layer: bool = True,
    *,
    all_layers: int | None = None,
    injection: InjectionName = "own-layer",
    trained: bool = True,
    untrained: bool = True,
) -> list[Variant]:
    """The write-up's comparisons.

    Args:
        layers: How many layers each oracle reads.
        resamples: The values of Ns. The first is tried with every count, and the others with the largest in `layers`.
        orders: Also compare the released format's two orders of slots.
        best_layer: Also try the one layer at which a linear probe does best.
        all_layers: The model's depth, to try every layer too.
        injection: That of the trained oracles. Beside own-layer ones, the largest is also trained as released.
        trained: Train an oracle for each comparison.
        untrained: Try each count with no training.
    """
    require_positive(layers=min(layers, default=0), resamples=min(resamples, default=0))
    counts = [*sorted(layers, reverse=True), *[None] * best_layer]
    every = [all_layers] if all_layers else []
    variants = [Variant(count, resamples[0], injection=injection) for count in counts + every]
    variants += [Variant(max(layers), ns, injection=injection) for ns in resamples]
    variants += [Variant(max(layers), resamples[0], injection="released")]
    variants += [Variant(count, trained=False) for count in every + counts] * untrained
    if orders and (several := min((count for count in layers if count > 1), default=None)):
        variants += [Variant(several, order="layer"), Variant(several, order="position")]
    if not (variants := [variant for variant in variants if trained or not variant.trained]):
        raise ParascopeError("There is nothing to compare. Keep the trained oracles, the untrained ones or both.")
    return list(dict.fromkeys(variants))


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
    """Train and test several oracles on the same texts, beside their controls.

    Args:
        scope: The model.
        tasks: From `load_tasks`. At least one must not be held out.
        folder: Where the oracles and their answers are kept, so that a stopped run resumes.
        variants: The oracles. By default `standard_variants`.
        budget: How many examples and test texts they get.
        drill: How a classification text becomes questions.
        also: Further questions that each oracle trains on.
        lora: The adapters' size.
        rate: The learning rate. By default as in `train_oracle`.
        batch_size: Examples in a step.
        seed: Seeds the training and the choice of texts.
    """
    variants = variants or standard_variants(all_layers=scope.n_layers)
    study = _Study(scope, tasks, budget or Budget(), Path(folder), seed, _layers_read(variants, scope.n_layers))
    questions = {one: [*study.questions(one, drill or Drill(window=4)), *also] for one in variants if one.trained}
    shared = study.shared([question for asked in questions.values() for question in asked])
    described, answers, layer_sets = [], list[pd.DataFrame](), []
    for variant in variants:
        layers = variant.layers or [best_single_layer(study.vectors, study.trained, study.probe_texts, seed)]
        if variant.trained:
            # One learning rate for all of a format, or a larger Ns could be trained at another.
            lr = rate or default_lr(min(map(len, questions.values())), variant.injection)
            oracle = train_oracle(
                scope,
                questions[variant],
                Path(folder) / variant.folder,
                injection=variant.injection,
                layers=layers,
                order=variant.order or "layer",
                lora=lora,
                training=Training(batch_size=batch_size, rate=lr, seed=seed),
                vectors=shared,
            )
        else:
            oracle = Oracle.untrained(scope, layers=_tested_layers(layers, scope.n_layers))
        # The first trained oracle and the first untrained one get the shuffled control.
        is_first = variant == next(other for other in variants if other.trained == variant.trained)
        answers += study.answers(variant, oracle, with_control=is_first)
        described.append({"oracle": variant.name} | _describe(oracle))
        layer_sets.append(oracle.layers)
        if variant == variants[0]:
            drops = study.drops(oracle)
    return LayerStudy(study.evaluation([*answers, *study.baselines(layer_sets)]), pd.DataFrame(described), drops)


def _layers_read(variants: Sequence[Variant], n_layers: int) -> set[int]:
    combinations = (layers for variant in variants for layers in standard_layers(n_layers, variant.layers or 1))
    return {layer for layers in combinations for layer in layers}


def _tested_layers(layers: int | Sequence[int], n_layers: int) -> Sequence[int]:
    combinations = standard_layers(n_layers, layers) if isinstance(layers, int) else [layers]
    return combinations[len(combinations) // 2]


class _Study:
    """The training questions and test sets that one budget allows. Answers are kept on disk."""

    def __init__(
        self, scope: Scope, tasks: Sequence[Task], budget: Budget, folder: Path, seed: int, layers: set[int]
    ) -> None:
        self._scope, self._tasks, self._budget, self._seed = scope, tasks, budget, seed
        self._cache, self.vectors = Cache(folder / ".cache"), TargetVectors(scope, layers)
        self.trained = [task for task in tasks if task.train and not task.held_out]
        if not any(task.test for task in self.trained):
            raise ParascopeError("Give a task that is not held out, and has both training and test rows.")
        self.probe_texts = budget.probe_texts or min(1000, self._texts(resamples=1))
        # Made now, so that one that cannot be is refused before any training.
        self._eval_sets = [self._eval_set(task) for task in tasks if task.test]

    def questions(self, variant: Variant, drill: Drill) -> list[Question]:
        drill = replace(drill, resamples=variant.resamples, window=max(drill.window, variant.window))
        texts, varied = self._texts(variant.resamples), variant.injection == "own-layer"
        return training_questions(
            self._scope.codec, self._tasks, texts=texts, drill=drill, varied=varied, seed=self._seed
        )

    def shared(self, questions: Sequence[Question]) -> TargetVectors | None:
        """The vectors, filled for every oracle and probe by one run of the target, if they fit."""
        if not fits_in_memory(questions, self.vectors):
            return None
        probed = [item for task in self.trained for item in probe_rows(task, self.probe_texts, self._seed)]
        self.vectors.fill([*questions, *(at_the_end(self._scope.codec, item.text) for item in probed)])
        return self.vectors

    def answers(self, variant: Variant, oracle: Oracle, with_control: bool) -> Tables:
        names = {ORACLE: variant.name, SHUFFLED: f"{variant.name}, shuffled"}
        for eval_set in self._trained_sets(variant.window) if variant.order else self._eval_sets:
            # Each is judged by what it is for: a trained oracle by yes/no answers, an untrained one by candidates.
            eval_set = replace(eval_set, formats=("yes/no",) if variant.trained else eval_set.formats[:1])
            ask = partial(oracle_answers, oracle, eval_set, self.vectors, with_control)
            table = self._cache.table([oracle, eval_set, with_control], ask)
            yield table.assign(method=table.method.map(names))

    def baselines(self, layer_sets: Sequence[tuple[int, ...]]) -> Tables:
        for eval_set in self._eval_sets:
            for layers in dict.fromkeys(layer_sets):
                probe = partial(probe_answers, self.vectors, layers, eval_set, self.probe_texts, self._seed)
                table = self._cache.table([self._scope, eval_set, layers, self.probe_texts, self._seed], probe)
                yield table.assign(method=f"{PROBE}, {len(layers)}L" if layers[1:] else f"{PROBE}, layer {layers[0]}")
            yield self._cache.table([self._scope, eval_set, "reading"], partial(reading_answers, self._scope, eval_set))

    def drops(self, oracle: Oracle) -> pd.DataFrame:
        return pd.concat(
            self._cache.table([oracle, eval_set, "drops"], partial(layer_reliance, oracle, eval_set, self.vectors))
            for eval_set in self._trained_sets(texts=self._budget.ablated_texts)
        )

    def evaluation(self, answers: Sequence[pd.DataFrame]) -> Evaluation:
        table = pd.concat(answers, ignore_index=True)
        was_trained = table.task.isin([task.name for task in self.trained])
        return Evaluation(table.assign(group=was_trained.map({True: TRAINED, False: HELD_OUT})))

    def _trained_sets(self, window: int = 1, texts: int | None = None) -> list[EvalSet]:
        return [self._eval_set(task, window, texts) for task in self.trained if task.test]

    def _eval_set(self, task: Task, window: int = 1, texts: int | None = None) -> EvalSet:
        texts = texts or (self._budget.test_texts if task in self.trained else self._budget.held_out_texts)
        paraphrases = self._budget.paraphrases
        return EvalSet.of(self._scope.codec, task, texts, paraphrases=paraphrases, window=window, seed=self._seed)

    def _texts(self, resamples: int) -> int:
        examples = self._budget.examples
        return max(1, examples // (PARAPHRASES * resamples * len(self.trained))) if examples else 6000


def _describe(oracle: Oracle) -> dict[str, Any]:
    record = oracle.config.record
    return {
        "tested on layers": " ".join(map(str, oracle.layers)),
        "examples": sum(record["examples"].values()),
        "texts": len(record.get("texts", ())),
        "final loss": final_loss(record) if oracle.adapter else None,
    }
