"""`parascope-tl oracle eval`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ._base import Reporting, Results
from .oracle_ask import UsingOracle
from .oracle_train import TaskSettings

if TYPE_CHECKING:
    from ..oracle.evaluation import Evaluation
    from ..viz.report import Report


@dataclass(frozen=True, kw_only=True)
class OracleEval(Reporting, UsingOracle, TaskSettings):
    """Test an oracle on yes/no questions, beside shuffled activations, a probe and the model reading the text."""

    texts: int = 250
    """The most test texts of each task."""
    probe_texts: int = 1000
    """The most training texts of each task's linear probe."""
    baselines: bool = True
    """Also run the probe, and the model reading the text."""

    name = "oracle eval"
    section = "Oracles"

    def run(self) -> Results:
        from ..oracle.evaluation import evaluate
        from ..oracle.sources import BUILTIN, load_tasks
        from ..viz.report import Report

        tasks = load_tasks(self.tasks or BUILTIN, self.held_out)
        oracle = self.load_oracle()
        sizes = {"texts": self.texts, "probe_texts": self.probe_texts, "seed": self.seed}
        evaluation = evaluate(oracle, tasks, baselines=self.baselines, **sizes)
        print(evaluation)
        report = Report(f"The oracle {self.oracle} on yes/no questions")
        describe_evaluation(report, evaluation)
        return Results(report, evaluation.by_task, evaluation.answers, oracle.target)


def describe_evaluation(report: Report, evaluation: Evaluation) -> None:
    from ..oracle.evaluation import readable

    report.section(
        "Over all tasks",
        "An oracle gets the activations at a text's last token and answers yes/no questions in up to three "
        "paraphrases. The shuffled control gets another text's activations, and should be at chance. The linear "
        "probe is fitted on each task's own labels, held-out tasks too, and cannot see a question's argument. "
        "Brackets hold 95% intervals that resample texts. "
        f"{evaluation.left_out} test texts were left out because they had been trained on.",
    )
    report.figure(
        "accuracy", evaluation.plot("group"), "Accuracy on the tasks that were trained on, and on the others."
    )
    report.table(readable(evaluation.by_group))
    report.section("Task by task", "The last column gives the accuracy of the worst and of the best paraphrase.")
    report.figure("accuracy-by-task", evaluation.plot(), "Accuracy on each task.")
    report.table(readable(evaluation.by_task))
