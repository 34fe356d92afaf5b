"""`parascope-tl oracle-layers`."""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import tyro

from ._base import Experiment, Results, print_table
from .oracle_eval import describe_evaluation
from .oracle_train import QuestionSettings


@dataclass(frozen=True, kw_only=True)
class OracleLayers(Experiment, QuestionSettings):
    """Compare oracles that read one, three, six and all layers, trained and not. Run it again to resume."""

    embedder: tyro.conf.Suppress[str] = ""
    chat: tyro.conf.Suppress[bool] = True
    temperature: tyro.conf.Suppress[float] = 0.0
    layers: tuple[int, ...] = (1, 3, 6)
    """How many layers each oracle reads."""
    all_layers: bool = True
    """Also read every layer."""
    training: bool = True
    """Train oracles. Without that, the comparison takes minutes."""
    untrained: bool = True
    """Test the untrained oracle on each set of layers."""
    injection: Literal["own-layer", "released"] = "own-layer"
    """That of the trained oracles. The largest in --layers is also trained in the released format."""
    resamples: tuple[int, ...] = (1, 3)
    """The values of Ns. Those after the first are tried with the largest in --layers."""
    orders: bool = True
    """Also compare the released format's layer-major with position-major slots."""
    best_layer: bool = True
    """Also read the one layer at which a linear probe does best."""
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
    paraphrases: int = 3
    """How many wordings each yes/no question gets, up to three."""
    probe_texts: int | None = None
    """The most training texts of each linear probe. By default as many as an oracle sees of a task."""

    name = "oracle-layers"
    may_change = (
        "layers",
        "all_layers",
        "training",
        "untrained",
        "injection",
        "paraphrases",
        "probe_texts",
        "resamples",
        "orders",
        "best_layer",
        "test_texts",
        "held_out_texts",
        "ablated_texts",
        "device",
    )
    quick_defaults: ClassVar = {
        "layers": (1, 3),
        "resamples": (1,),
        "all_layers": False,
        "untrained": False,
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
        from ..oracle.evaluation import readable
        from ..oracle.questions import Drill, training_questions
        from ..oracle.sources import BUILTIN
        from ..oracle.training import Lora
        from ..viz import plots
        from ..viz.report import Report

        sizes = self.test_texts, self.held_out_texts, self.ablated_texts, self.paraphrases, self.probe_texts
        budget, drill = Budget(self.examples, *sizes), Drill(1, self.window, self.offsets, self.naming)
        data = replace(self, tasks=self.tasks or (BUILTIN,)).read_data()
        scope, also = self.load_scope(self.model), []
        variants = standard_variants(
            self.layers,
            self.resamples,
            self.orders,
            self.best_layer,
            all_layers=scope.n_layers if self.all_layers else None,
            injection=self.injection,
            trained=self.training,
            untrained=self.untrained,
        )
        if data.passages or data.instructions:
            for_their_tests = [replace(task, held_out=True) for task in data.tasks]
            texts = (for_their_tests, data.passages, data.instructions)
            also = training_questions(scope.codec, *texts, drill=drill, seed=self.seed)
        study = compare_layers(
            scope,
            data.tasks,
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
        print_table(readable(study.evaluation.by_group))
        print_table(study.reliance)
        report = Report(f"Oracles that read one or several layers of {self.model}")
        report.section(
            "The oracles",
            "Ns is how often each question's positions are drawn. The 1L oracle trains on three layers, one at a "
            "time, and is tested on the middle one. The two orders of slots are tested on a text's last two tokens, "
            "since on one they are the same. A shuffled row is that oracle on another text's activations.",
        )
        report.table(study.variants)
        describe_evaluation(report, study.evaluation)
        report.section(
            "Which layers does an answer depend on?",
            f"One layer of {variants[0].name} gets another text's vector. Below, the deeper a layer's blue, the "
            "further the right answer's probability then falls.",
        )
        table = study.reliance.assign(panel="One layer swapped at a time")
        plot = plots.curves(table, "layer", "task", "panel", "layer", "fall in the right answer's probability")
        report.figure("reliance", plot, "Zero means that the answer does not depend on that layer.")
        for task in table.task.unique():
            report.text(task)
            report.view(study.show(task))
        return Results(report, study.evaluation.by_task, study.evaluation.answers, scope)
