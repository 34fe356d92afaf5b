"""Tables of scored decodings: reading them, also after a spreadsheet has saved them, and reporting on them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from ..analysis.results import long_enough, method_scores, paired_differences, tokens_shown
from ..decoders.continuation import Continuation
from ..decoders.controls import ContextOnly, PreviousParagraph
from ..decoders.guided import LogitsOnly
from ..decoders.oracle import LOGITS_ORACLE_NAME
from ..errors import ParascopeError
from ..files.tables import Record, as_it_is, as_name, as_number, read_table
from ..scoring.judge import score_shares
from ..scoring.rubrics import PARAGRAPH_RUBRIC, Rubric
from ..scoring.table import MIN_TOKENS, require_one_truth
from ..viz import plots
from ..viz.report import Report, with_intervals

_EXAMPLES = 6
_COMPARISONS = [
    ("cosine", Continuation.name, "Which methods beat Continuation on cosine?"),
    ("cosine", LogitsOnly.name, "Which methods beat the next-token distribution on cosine?"),
    ("specific", LogitsOnly.name, "Which methods are more specific than the next-token distribution?"),
    ("cosine", LOGITS_ORACLE_NAME, "Which methods beat an oracle trained on that distribution, on cosine?"),
    ("specific", LOGITS_ORACLE_NAME, "Which methods are more specific than that oracle?"),
    ("specific", ContextOnly.name, "Which methods are more specific than the context probe?"),
    ("specific", PreviousParagraph.name, "Which methods are more specific than the previous paragraph?"),
]
PLACE = ["document", "paragraph", "tokens"]
"""The columns from `decode` that specificity needs."""
_VERDICTS = [f"judge_{dimension.name}" for dimension in PARAGRAPH_RUBRIC]
_SCORES = ["cosine", "bleurt", "specific", "chance", *_VERDICTS]
_OTHERS = ["model", "encoder", "cut", "cosine_truncated", "bleurt_truncated", "judge_failed"]


def read_candidates(path: Path, numbers: Sequence[str] = ()) -> list[Record]:
    converters = dict.fromkeys([*PLACE, *_SCORES, *_OTHERS], as_it_is) | dict.fromkeys(numbers, as_number)
    return list(read_table(path, ["reference", "candidate"], ["method"], ["candidate"], converters))


def read_scored(path: Path) -> pd.DataFrame:
    converters = dict.fromkeys(_OTHERS, as_it_is) | dict.fromkeys([*PLACE, *_SCORES], as_number) | {"method": _method}
    required = ["method", "reference", "candidate", *PLACE, "cosine"]
    table = pd.DataFrame(read_table(path, required, may_be_blank=["candidate"], converters=converters))
    if "judge_failed" in table and (missing := [name for name in _VERDICTS if name not in table]):
        raise ParascopeError(f"{path} has judge_failed but no {missing[0]}. Keep all the judge's columns, or none.")
    require_one_truth(table)
    return table.astype({name: float for name in _SCORES if name in table})


def _method(cell: Any) -> str:
    """The methods that a report compares others with are known in any letter case."""
    name = as_name(cell)
    plain = " ".join(name.casefold().split())
    is_known = plain in (Continuation.name, ContextOnly.name, PreviousParagraph.name) or tokens_shown(plain) is not None
    return plain if is_known else name


def describe_results(report: Report, scored: pd.DataFrame) -> pd.DataFrame:
    """Add the results to the report, print the main table, and give every figure as a table."""
    subsets = {"filtered": long_enough(scored), "unfiltered": scored}
    titles = {"filtered": f"Paragraphs of at least {MIN_TOKENS} tokens", "unfiltered": "All paragraphs"}
    main = "filtered" if len(subsets["filtered"]) else "unfiltered"
    kinds = dict(list(subsets[main].groupby("prompts"))) if "prompts" in scored else {}
    if len(kinds) > 1:
        subsets |= kinds
        titles |= {kind: f"{titles[main]}, after {kind} prompts" for kind in kinds}
    results = {name: method_scores(rows) for name, rows in subsets.items() if len(rows)}
    report.text(
        "Each method guesses held-out paragraphs before they are written. Cosine mostly measures the topic, so "
        "the controls matter. Specificity is how often a guess is nearer its own paragraph than every later one "
        "of its document. Lookahead is how many true tokens the blank prompt needs to reach the same cosine. "
        "Logits only and keywords see nothing but the next-token distribution, so only a lead over them is evidence "
        "of a plan in the hidden layers. A listed prompt names each paragraph's topic, and an ordinary one does not. "
        "Brackets hold 95% intervals that resample documents."
    )
    for name, scores in results.items():
        _describe_scores(report, name, titles[name], subsets[name], scores)
    print(scores_by_method(results[main]).to_string(index=False))
    _describe_comparisons(report, titles[main], subsets[main])
    if "judge_failed" in scored:
        describe_judge(report, subsets[main])
    _describe_examples(report, subsets[main])
    return pd.concat(results, names=["rows"]).reset_index("rows")


def _count_true(flags: pd.Series) -> int:
    return int((flags.astype(str).str.casefold() == "true").sum())  # a CSV file has them as text


def scores_by_method(scores: pd.DataFrame) -> pd.DataFrame:
    parts = {score: part.set_index("method") for score, part in scores.groupby("score", sort=False)}
    table = parts["cosine"][["n"]].assign(
        **{score: with_intervals(part, 1 if score == "lookahead" else 3) for score, part in parts.items()}
    )
    table["lookahead"] = (
        table["lookahead"].str.replace(r"^inf.*", "past the curve", regex=True).str.replace("inf", "beyond")
    )
    return table.drop(columns="chance", errors="ignore").rename(columns={"specific": "specificity"}).reset_index()


def _describe_scores(report: Report, name: str, title: str, rows: pd.DataFrame, scores: pd.DataFrame) -> None:
    paragraphs = rows.drop_duplicates(["document", "paragraph"])
    notes = [f"{len(paragraphs)} paragraphs from {rows.document.nunique()} documents."]
    if "chance" in rows and paragraphs.chance.count():
        notes += [
            f"{paragraphs.chance.count()} have a later one, and chance specificity is {paragraphs.chance.mean():.3f}."
        ]
    if "cut" in rows:
        notes += [f"{_count_true(paragraphs.cut)} were cut short by the documents' token limit."]
    if "cosine_truncated" in rows:
        notes += [f"The embedder cut short {_count_true(rows.cosine_truncated)} of {len(rows)} comparisons."]
    report.section(title, " ".join(notes))
    report.table(scores_by_method(scores))
    shown = [score for score in ("cosine", "bleurt") if score in rows]
    plot = plots.violins(rows, "method", shown, [scores[scores.score == score] for score in shown])
    report.figure(f"violins-{name}", plot, f"{title}: the spread of each method's scores.")


def _describe_comparisons(report: Report, title: str, rows: pd.DataFrame) -> None:
    for score, control, question in _COMPARISONS:
        if score not in rows or not _can_compare(rows, score, control):
            continue
        differences = paired_differences(rows, score, control)
        table = differences.assign(difference=with_intervals(differences))[["method", "difference", "verdict"]]
        for kind, part in rows.groupby("prompts") if "prompts" in rows and rows.prompts.nunique() > 1 else ():
            if _can_compare(part, score, control):
                apart = with_intervals(paired_differences(part, score, control).set_index("method"))
                table[f"after {kind} prompts"] = table.method.map(apart)
        report.section(question, f"{title}. The method's score minus that of {control}, paragraph by paragraph.")
        report.table(table)


def _can_compare(rows: pd.DataFrame, score: str, control: str) -> bool:
    methods = set(rows.method[rows[score].notna()])
    return control in methods and len(methods) > 1


def describe_judge(report: Report, rows: pd.DataFrame, rubric: Rubric = PARAGRAPH_RUBRIC) -> None:
    shares = score_shares(rows, rubric)
    report.section(
        "The judge's rubric",
        f"The judge gave no usable reply for {_count_true(rows.judge_failed)} of {len(rows)} rows. Those, and "
        "verdicts that a dimension does not apply, are counted apart and are in no score.",
    )
    report.figure("rubric", plots.cumulative_bars(shares), "The share of verdicts at each level or above.")
    for column, text in [("mean", "Mean scores:"), ("not_applicable", "Verdicts that the dimension does not apply:")]:
        report.text(text)
        report.table(
            shares.groupby(["method", "dimension"], sort=False)[column].first().unstack(sort=False).reset_index()
        )


def _describe_examples(report: Report, rows: pd.DataFrame) -> None:
    report.section("Examples", "Paragraphs drawn at random, each with every method's first guess.")
    guesses = rows.drop_duplicates(["document", "paragraph", "method"])
    paragraphs = guesses.drop_duplicates(["document", "paragraph"])
    for truth in paragraphs.sample(min(_EXAMPLES, len(paragraphs)), random_state=0).itertuples():
        shown = guesses[(guesses.document == truth.document) & (guesses.paragraph == truth.paragraph)]
        table = shown[["method", "cosine", "candidate"]].rename(columns={"candidate": "guess"})
        first = pd.DataFrame([{"method": "TRUE PARAGRAPH", "cosine": float("nan"), "guess": truth.reference}])
        report.table(pd.concat([first, table]))
