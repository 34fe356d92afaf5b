"""`parascope-tl oracle eval`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from ._base import Reporting, Results, print_table
from .oracle_ask import UsingOracle
from .oracle_train import TaskSettings

if TYPE_CHECKING:
    from ..oracle.evaluation import Evaluation
    from ..viz.report import Report


@dataclass(frozen=True, kw_only=True)
class OracleEval(Reporting, UsingOracle, TaskSettings):
    """Test an oracle, beside shuffled activations, a probe and the model reading the text."""

    texts: int = 250
    """The most test texts of each task."""
    formats: tuple[Literal["candidates", "yes/no"], ...] = ("candidates", "yes/no")
    """Whether it chooses among a task's labels, is asked about one label, or both."""
    paraphrases: int = 3
    """How many wordings each yes/no question gets, up to three."""
    probe_texts: int = 1000
    """The most training texts of each task's linear probe."""
    baselines: bool = True
    """Also run the probe, and the model reading the text."""

    name = "oracle eval"
    section = "Oracles"

    def run(self) -> Results:
        from ..oracle.evaluation import evaluate, readable
        from ..oracle.sources import BUILTIN
        from ..viz.report import Report

        tasks, oracle = self.load_tasks(BUILTIN), self.load_oracle()
        sizes = {"texts": self.texts, "paraphrases": self.paraphrases, "probe_texts": self.probe_texts}
        evaluation = evaluate(oracle, tasks, formats=self.formats, baselines=self.baselines, seed=self.seed, **sizes)
        print_table(readable(evaluation.by_task))
        print_table(readable(evaluation.by_group))
        report = Report(f"The oracle {self.oracle}" if self.oracle else "The untrained oracle")
        describe_evaluation(report, evaluation)
        return Results(report, evaluation.by_task, evaluation.answers, oracle.target)


def describe_evaluation(report: Report, evaluation: Evaluation) -> None:
    from ..oracle.evaluation import readable

    report.section(
        "Over all tasks",
        "An oracle gets the activations at a text's last token. It chooses among the task's labels as candidates, or "
        "answers yes/no questions about one label in up to three paraphrases. The shuffled control gets another "
        "text's activations, and should be at chance. The linear probe is fitted on each task's own labels, held-out "
        "tasks too, and cannot see a question's argument. "
        "Brackets hold 95% intervals that resample texts. "
        f"{evaluation.left_out} test texts were left out because they had been trained on.",
    )
    report.figure("accuracy", evaluation.plot("group"), "Accuracy on the training tasks, and on the held-out ones.")
    report.table(readable(evaluation.by_group))
    report.section("Task by task", "The last column gives the accuracy of the worst and of the best paraphrase.")
    report.figure("accuracy-by-task", evaluation.plot(), "Accuracy on each task.")
    report.table(readable(evaluation.by_task))
