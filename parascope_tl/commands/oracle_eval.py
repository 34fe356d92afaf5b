"""`parascope-tl oracle eval`."""

from ..oracle.evaluation import Evaluation, evaluate, readable
from ..oracle.sources import BUILTIN, load_tasks
from ..viz.report import Report
from .options import OracleEval
from .oracle_ask import load_oracle
from .run_folder import experiment


def run(options: OracleEval) -> None:
    tasks = load_tasks(options.tasks or BUILTIN, options.held_out)
    with experiment(options) as output:
        oracle = load_oracle(options)
        sizes = {"texts": options.texts, "probe_texts": options.probe_texts, "seed": options.seed}
        evaluation = evaluate(oracle, tasks, baselines=options.baselines, **sizes)
        print(evaluation)
        report = Report(f"The oracle {options.oracle} on yes/no questions")
        describe_evaluation(report, evaluation)
        output.finish(oracle.target, report, evaluation.by_task, evaluation.answers)


def describe_evaluation(report: Report, evaluation: Evaluation) -> None:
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
