"""How well an oracle answers held-out yes/no questions, beside its controls."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ..errors import ParascopeError
from ..scoring.statistics import auroc_interval, mean_interval
from ..viz import plots
from ..viz.report import with_intervals
from .asking import Oracle
from .baselines import probe_answers, reading_answers
from .candidates import YES_NO
from .exam import Exam
from .prompt import Query
from .tasks import Task
from .vectors import TargetVectors

ORACLE, SHUFFLED = "oracle", "shuffled activations"
TRAINED, HELD_OUT = "trained on", "held out"


@dataclass(frozen=True, repr=False)
class Evaluation:
    answers: pd.DataFrame
    """A row for each method, task, text and paraphrase, with `is_yes` and `p_yes`."""
    left_out: int = 0
    """How many test texts were left out because the oracle had been trained on them."""

    @property
    def by_task(self) -> pd.DataFrame:
        return _scores(self.answers, ["group", "task", "method"])

    @property
    def by_group(self) -> pd.DataFrame:
        """Pooled over the tasks that were trained on, and over those that were held out."""
        return _scores(self.answers, ["group", "method"])

    def plot(self, by: str = "task") -> plots.Figure:
        table = self.by_task if by == "task" else self.by_group.assign(task="all tasks")
        table = table.rename(columns={"accuracy": "mean", "accuracy_low": "low", "accuracy_high": "high"})
        return plots.dots(table, "task", "method", "group", "accuracy, with its 95% interval", mark=(0.5, "chance"))

    def __repr__(self) -> str:
        return readable(self.by_task).to_string(index=False)

    def _repr_html_(self) -> str:
        return readable(self.by_task).to_html(index=False, classes="tex2jax_ignore mathjax_ignore")


def evaluate(
    oracle: Oracle,
    tasks: Sequence[Task],
    *,
    texts: int = 250,
    probe_texts: int = 1000,
    baselines: bool = True,
    seed: int = 0,
) -> Evaluation:
    """On the last token of up to `texts` test texts of each task, in three paraphrases."""
    if not (tasks := [task for task in tasks if task.test]):
        raise ParascopeError("No task has test rows. Give some rows the split `test`.")
    record, target = oracle.config.record, oracle.target
    exams = [Exam.of(target.codec, own, texts, seen=set(record.get("texts", ())), seed=seed) for own in tasks]
    tables = []
    for exam in exams:
        vectors = TargetVectors(target, oracle.layers)
        own = [oracle_answers(oracle, exam, vectors)]
        if baselines:
            own += [probe_answers(vectors, oracle.layers, exam, probe_texts, seed), reading_answers(target, exam)]
        # Another's checkpoint does not say what it was trained on, so there the task does.
        was_trained = exam.task.name in record["examples"] if record else not exam.task.held_out
        tables.append(pd.concat(own).assign(group=TRAINED if was_trained else HELD_OUT))
    return Evaluation(pd.concat(tables, ignore_index=True), sum(exam.left_out for exam in exams))


def oracle_answers(oracle: Oracle, exam: Exam, vectors: TargetVectors, shuffled: bool = True) -> pd.DataFrame:
    """The exam's questions and, as the control, each text's first question asked of the next text's activations."""
    asked, control = exam.questions(), exam.questions(1) if shuffled else []
    vectors.fill(own for _, own in asked)
    held = [vectors.of(entry.questions[0], oracle.layers) for entry in exam.entries]
    donors = [*((index, own) for index, own in asked), *(((index + 1) % len(held), own) for index, own in control)]
    order = np.argsort([donor for donor, _ in donors], kind="stable")  # so that a donor's questions share a pass
    instruction = oracle.config.yes_no_instruction
    queries = [Query(held[donor], oracle.layers, instruction + own.text, donor) for donor, own in donors]
    p_yes = oracle.score([queries[place] for place in order], YES_NO)[:, 0].numpy()[order.argsort()]
    tables = [exam.marked(ORACLE, asked, p_yes[: len(asked)])]
    return pd.concat([*tables, exam.marked(SHUFFLED, control, p_yes[len(asked) :])] if shuffled else tables)


def readable(scores: pd.DataFrame) -> pd.DataFrame:
    """`by_task` or `by_group`, with each interval in one cell."""

    def cells(name: str) -> pd.Series:
        return with_intervals(
            scores[[name, f"{name}_low", f"{name}_high"]].set_axis(["mean", "low", "high"], axis=1), 2
        )

    spread = [f"{row.worst_paraphrase:.2f} to {row.best_paraphrase:.2f}" for row in scores.itertuples()]
    keys = scores.loc[:, :"texts"]  # type: ignore[misc]
    return keys.assign(accuracy=cells("accuracy"), AUROC=cells("auroc"), paraphrases=spread)


def _scores(answers: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """Intervals resample texts."""
    rows = []
    for key, own in answers.groupby(by, sort=False):
        texts, right = own.groupby(["task", "entry"]).ngroup(), (own.p_yes > 0.5) == own.is_yes
        row = dict(zip(by, key, strict=True)) | {"texts": texts.nunique()}
        found = {"accuracy": mean_interval(right, texts), "auroc": auroc_interval(own.is_yes, own.p_yes, texts)}
        for name, interval in found.items():
            row |= dict(zip((name, f"{name}_low", f"{name}_high"), interval, strict=True))
        by_paraphrase = right.groupby(own.paraphrase).mean()
        rows.append(row | {"worst_paraphrase": by_paraphrase.min(), "best_paraphrase": by_paraphrase.max()})
    return pd.DataFrame(rows).sort_values("group", ascending=False, kind="stable", ignore_index=True)
