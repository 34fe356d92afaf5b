"""How well an oracle answers held-out questions, beside shuffled activations, a probe and the text itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import einops
import numpy as np
import pandas as pd

from ..errors import ParascopeError
from ..scoring.statistics import auroc_interval, mean_interval
from ..viz import plots
from ..viz.report import with_intervals
from .asking import Oracle
from .baselines import probe_answers, reading_answers
from .eval_sets import FORMATS, AnswerFormat, EvalSet, require_questions
from .injection import Query
from .questions import PARAPHRASES, TargetVectors
from .tasks import YES_NO, Task

ORACLE, SHUFFLED = "oracle", "shuffled activations"
TRAINED, HELD_OUT, FOR_TRAINING = "trained on", "held out", "training tasks"


@dataclass(frozen=True, repr=False)
class Evaluation:
    """Every answer of an oracle and its controls. It prints as a table of accuracy and AUROC.

    Args:
        answers: A row for each method, format, task, text and paraphrase. `p_yes` is the probability given to the
            label that was asked about, `is_yes` whether that is the text's, and `is_right` whether the answer was.
        left_out: How many test texts were left out because the oracle had been trained on them.
    """

    answers: pd.DataFrame
    left_out: int = 0

    @property
    def by_task(self) -> pd.DataFrame:
        """Accuracy and AUROC, with intervals that resample texts."""
        return _scores(self.answers, ["group", "format", "task", "method"])

    @property
    def by_group(self) -> pd.DataFrame:
        """Pooled over the tasks that were trained on, and over those that were held out."""
        return _scores(self.answers, ["group", "format", "method"])

    def plot(self, by: Literal["task", "group"] = "task", *, ax: plots.Ax = None) -> plots.Figure:
        """Accuracy, with a panel for each format.

        Args:
            by: Whether each task gets a row, or each group of tasks.
            ax: Axes to draw on, one for each format. By default a new figure is made.
        """
        table = self.by_task if by == "task" else self.by_group
        if by == "task":
            table = table.assign(task=table.task + np.where(table.group == HELD_OUT, " (held out)", ""))
        chance = table.drop_duplicates(["format", by]).assign(method="chance", low=np.nan, high=np.nan)
        table = table.rename(columns={"accuracy": "mean", "accuracy_low": "low", "accuracy_high": "high"})
        table = pd.concat([table, chance.assign(mean=chance.chance)])
        return plots.dots(table, by, "method", "format", "accuracy, with its 95% interval", ax=ax)

    def __repr__(self) -> str:
        return readable(self.by_task).to_string(index=False)

    def _repr_html_(self) -> str:
        return readable(self.by_task).to_html(index=False, classes="tex2jax_ignore mathjax_ignore")


def evaluate(
    oracle: Oracle,
    tasks: Sequence[Task],
    *,
    texts: int = 250,
    formats: Sequence[AnswerFormat] = FORMATS,
    paraphrases: int = PARAPHRASES,
    probe_texts: int = 1000,
    baselines: bool = True,
    seed: int = 0,
) -> Evaluation:
    """Test an oracle on the last token of each test text.

    Args:
        oracle: Trained or not.
        tasks: From `load_tasks`.
        texts: The most test texts of each task.
        formats: "candidates" has it choose among a task's labels, and "yes/no" asks about one label.
        paraphrases: How many wordings each yes/no question gets, up to three.
        probe_texts: The most training texts of each task's linear probe.
        baselines: Also run the probe, and the model reading the text.
        seed: Seeds the choice of texts and of the labels that are asked about.
    """
    if not (tasks := [task for task in tasks if task.test]):
        raise ParascopeError("No task has test rows. Give some rows the split `test`.")
    target, seen = oracle.target, set(oracle.config.record.get("texts", ()))
    eval_sets = [
        EvalSet.of(target.codec, task, texts, formats=formats, paraphrases=paraphrases, seen=seen, seed=seed)
        for task in tasks
    ]
    tables = []
    for eval_set in require_questions(eval_sets):
        vectors = TargetVectors(target, oracle.layers)
        found = [oracle_answers(oracle, eval_set, vectors)]
        if baselines:
            found += [probe_answers(vectors, oracle.layers, eval_set, probe_texts, seed)]
            found += [reading_answers(target, eval_set)]
        tables.append(pd.concat(found).assign(group=_group(oracle, eval_set.task)))
    return Evaluation(pd.concat(tables, ignore_index=True), sum(eval_set.left_out for eval_set in eval_sets))


def _group(oracle: Oracle, task: Task) -> str:
    if oracle.config.is_untrained:
        return HELD_OUT if task.held_out else FOR_TRAINING
    # Another's checkpoint does not say what it was trained on, so there the task does.
    record = oracle.config.record
    return TRAINED if (task.name in record["examples"] if record else not task.held_out) else HELD_OUT


def oracle_answers(oracle: Oracle, eval_set: EvalSet, vectors: TargetVectors, shuffled: bool = True) -> pd.DataFrame:
    """Its answers and, as the control, each text's first question asked of the next text's activations."""
    vectors.fill(entry.questions[0] for entry in eval_set.entries)
    held, tables = [vectors.of(entry.questions[0], oracle.layers) for entry in eval_set.entries], []
    if "candidates" in eval_set.formats:
        queries = [Query(states, oracle.layers, str(eval_set.task.open_question)) for states in held]
        probabilities = oracle.score(queries, eval_set.task.labels).numpy()
        tables += [eval_set.candidates_table(ORACLE, probabilities)]
        tables += [eval_set.candidates_table(SHUFFLED, np.roll(probabilities, -1, axis=0))] * shuffled
    if "yes/no" in eval_set.formats:
        asked, control = eval_set.questions(), eval_set.questions(1) if shuffled else []
        donors = [*asked, *(((index + 1) % len(held), question) for index, question in control)]
        order = np.argsort([donor for donor, _ in donors], kind="stable")  # so that a donor's questions share a pass
        instruction = oracle.config.yes_no_instruction
        queries = [Query(held[donor], oracle.layers, instruction + question.text) for donor, question in donors]
        p_yes = oracle.score([queries[place] for place in order], YES_NO)[:, 0].numpy()[order.argsort()]
        tables += [eval_set.yes_no_table(ORACLE, asked, p_yes[: len(asked)])]
        tables += [eval_set.yes_no_table(SHUFFLED, control, p_yes[len(asked) :])] if shuffled else []
    return pd.concat(tables)


def layer_reliance(oracle: Oracle, eval_set: EvalSet, vectors: TargetVectors) -> pd.DataFrame:
    """For each text and layer, how far the right yes/no answer's probability falls when that layer has the next
    text's vectors. An empty slot would be something that the oracle has never seen."""
    asked, layers = eval_set.questions(1), oracle.layers
    vectors.fill(question for _, question in asked)
    held, queries = [vectors.of(question, layers) for _, question in asked], []
    for index, question in asked:
        for swapped in (None, *range(len(layers))):
            states = held[index].clone()
            if swapped is not None:
                states[swapped] = held[(index + 1) % len(held)][swapped]
            queries.append(Query(states, layers, oracle.config.yes_no_instruction + question.text))
    p_yes = einops.rearrange(oracle.score(queries, YES_NO)[:, 0], "(text swap) -> text swap", text=len(asked)).numpy()
    right = np.where([[entry.is_yes] for entry in eval_set.entries], p_yes, 1 - p_yes)
    drops = pd.DataFrame(right[:, :1] - right[:, 1:], columns=list(layers)).rename_axis("entry").reset_index()
    return drops.melt("entry", var_name="layer", value_name="drop").assign(task=eval_set.task.name)


def readable(scores: pd.DataFrame) -> pd.DataFrame:
    """`by_task` or `by_group`, with each interval in one cell."""

    def cells(name: str) -> pd.Series:
        columns = {name: "mean", f"{name}_low": "low", f"{name}_high": "high"}
        return with_intervals(scores.rename(columns=columns), 2)

    spread = [
        f"{row.worst_paraphrase:.2f} to {row.best_paraphrase:.2f}" if row.worst_paraphrase < row.best_paraphrase else ""  # type: ignore[operator]
        for row in scores.itertuples()
    ]
    keys = scores.loc[:, :"texts"].assign(chance=scores.chance.map("{:.2f}".format))  # type: ignore[misc]
    return keys.assign(accuracy=cells("accuracy"), AUROC=cells("auroc"), paraphrases=spread)


def _scores(answers: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    rows = []
    for key, part in answers.groupby(by, sort=False):
        texts = part.groupby(["task", "entry"]).ngroup()
        row = dict(zip(by, key, strict=True)) | {"texts": texts.nunique(), "chance": part.chance.mean()}
        found = {
            "accuracy": mean_interval(part.is_right, texts),
            "auroc": auroc_interval(part.is_yes, part.p_yes, texts),
        }
        for name, interval in found.items():
            row |= dict(zip((name, f"{name}_low", f"{name}_high"), interval, strict=True))
        by_paraphrase = part.groupby("paraphrase").is_right.mean()
        rows.append(row | {"worst_paraphrase": by_paraphrase.min(), "best_paraphrase": by_paraphrase.max()})
    return pd.DataFrame(rows).sort_values(
        ["format", "group"], ascending=[True, False], kind="stable", ignore_index=True
    )
