"""`parascope-tl oracle-layers`."""

from dataclasses import dataclass, replace
from typing import ClassVar

import tyro

from .. import defaults
from ._base import Experiment, Results, print_table
from .oracle_eval import describe_evaluation
from .oracle_train import LessonSettings


@dataclass(frozen=True, kw_only=True)
class OracleLayers(Experiment, LessonSettings):
    """Train and compare oracles that read one, three and six layers. Run it again to resume."""

    embedder: tyro.conf.Suppress[str] = ""
    chat: tyro.conf.Suppress[bool] = True
    temperature: tyro.conf.Suppress[float] = 0.0
    layers: tuple[int, ...] = (1, 3, 6)
    """How many layers each oracle reads."""
    resamples: tuple[int, ...] = (1, 3)
    """The values of Ns."""
    orders: bool = True
    """Also compare layer-major with position-major slots."""
    best_layer: bool = True
    """Also train on the one layer at which a linear probe does best."""
    examples: int | None = 7200
    """Classification examples for every oracle. With None, each takes 6,000 texts a task, as in the write-up."""
    window: int = 4
    """The most positions that one question is about. The write-up has 50."""
    test_texts: int = 250
    """Of each task that is trained on."""
    held_out_texts: int = 250
    """Of each other task."""
    ablated_texts: int = 64
    """Of each trained task, to find which layers its answers depend on."""

    name = "oracle-layers"
    may_change = (
        "layers",
        "resamples",
        "orders",
        "best_layer",
        "test_texts",
        "held_out_texts",
        "ablated_texts",
        "device",
    )
    quick_defaults: ClassVar = {
        "model": defaults.SMALL_MODEL,
        "layers": (1, 3),
        "resamples": (1,),
        "orders": False,
        "best_layer": False,
        "examples": 24,
        "window": 1,
        "rank": 8,
        "test_texts": 4,
        "held_out_texts": 4,
        "ablated_texts": 2,
    }

    def run(self) -> Results:
        from ..analysis.oracle_layers import Budget, compare_layers, standard_variants
        from ..oracle.questions import Drill, training_questions
        from ..oracle.sources import BUILTIN
        from ..oracle.training import Lora
        from ..viz import plots
        from ..viz.report import Report

        variants = standard_variants(self.layers, self.resamples, self.orders, self.best_layer)
        budget = Budget(self.examples, self.test_texts, self.held_out_texts, self.ablated_texts)
        drill = Drill(1, self.window, self.offsets, self.naming)
        material = replace(self, tasks=self.tasks or (BUILTIN,)).read_material()
        scope, also = self.load_scope(self.model), []
        if material.passages or material.instructions:
            for_their_tests = [replace(task, held_out=True) for task in material.tasks]
            texts = (for_their_tests, material.passages, material.instructions)
            also = training_questions(scope.codec, *texts, drill=drill, seed=self.seed)
        study = compare_layers(
            scope,
            material.tasks,
            self.folder,
            variants,
            budget=budget,
            drill=drill,
            also=also,
            lora=Lora(self.rank, self.dropout),
            rate=self.rate,
            batch_size=self.batch_size,
            seed=self.seed,
        )
        print(study)
        print_table(study.reliance)
        report = Report(f"Oracles that read one or several layers of {self.model}")
        report.section(
            "The oracles",
            "Ns is how often each question's positions are drawn. The 1L oracle trains on three layers, one at a "
            "time, and is tested on the middle one. The two orders of slots are tested on a text's last two tokens, "
            f"since on one they are the same. The shuffled control and the probe are those of {variants[0].name}.",
        )
        report.table(study.variants)
        describe_evaluation(report, study.evaluation)
        report.section(
            "Which layers does an answer depend on?",
            f"One layer's slot of {variants[0].name} gets another text's vector. In the prompts below, the deeper a "
            "slot's blue, the further the right answer's probability then falls.",
        )
        table = study.reliance.assign(panel="One layer swapped at a time")
        plot = plots.curves(table, "layer", "task", "panel", "layer", "fall in the right answer's probability")
        report.figure("reliance", plot, "Zero means that the answer does not depend on that layer.")
        for task in table.task.unique():
            report.text(task)
            report.view(study.show(task))
        return Results(report, study.evaluation.by_task, study.evaluation.answers, scope)
