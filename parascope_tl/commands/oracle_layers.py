"""`parascope-tl oracle-layers` and experiments/oracle_layers.py."""

from dataclasses import replace

from ..analysis.oracle_layers import Budget, compare_layers, standard_variants
from ..oracle.questions import Drill, training_questions
from ..oracle.sources import BUILTIN
from ..oracle.training import Lora
from ..viz import plots
from ..viz.report import Report
from .common import load_scope, print_table
from .options import OracleLayers
from .oracle_eval import describe_evaluation
from .oracle_train import read_material
from .run_folder import experiment


def run(options: OracleLayers) -> None:
    variants = standard_variants(options.layers, options.resamples, options.orders, options.best_layer)
    budget = Budget(options.examples, options.test_texts, options.held_out_texts, options.ablated_texts)
    drill = Drill(1, options.window, options.offsets, options.naming)
    material = read_material(replace(options, tasks=options.tasks or (BUILTIN,)))
    with experiment(options) as output:
        scope, also = load_scope(options, options.model), []
        if material.passages or material.instructions:
            for_their_tests = [replace(task, held_out=True) for task in material.tasks]
            texts = (for_their_tests, material.passages, material.instructions)
            also = training_questions(scope.codec, *texts, drill=drill, seed=options.seed)
        study = compare_layers(
            scope,
            material.tasks,
            output.folder,
            variants,
            budget=budget,
            drill=drill,
            also=also,
            lora=Lora(options.rank, options.dropout),
            rate=options.rate,
            batch_size=options.batch_size,
            seed=options.seed,
        )
        print(study)
        print_table(study.reliance)
        report = Report(f"Oracles that read one or several layers of {options.model}")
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
        output.finish(scope, report, study.evaluation.by_task, study.evaluation.answers)
