"""`parascope-tl outline`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from .. import defaults
from ..errors import require_positive
from ._base import Chatting, Results
from ._decoding import FromTrained

if TYPE_CHECKING:
    import pandas as pd

    from ..analysis.outline import Outlines
    from ..viz.report import Report


_EXAMPLES = 3


@dataclass(frozen=True, kw_only=True)
class Outline(FromTrained, Chatting):
    """Predict a whole document's outline from the prompt's last token. Run it again to resume."""

    model: str = ""
    """Used only by --quick without --trained, as the model of the small folder that it makes."""
    outliner: str = defaults.MODEL
    """The chat model whose outlines are the truth."""
    second_outliner: str = defaults.MEDIUM_MODEL
    """Another chat model, whose agreement with the first is the ceiling."""
    judge: str | None = None
    """A chat model that scores each row on the outline rubric."""
    judged_documents: int | None = None
    """How many of the test documents the judge scores. By default all."""
    train_documents: int = defaults.TRAIN_DOCUMENTS
    """Documents outlined to fit the probe. An eighth as many more choose the ridge penalty."""
    test_documents: int = defaults.TEST_DOCUMENTS
    """Documents whose outlines are predicted."""
    outline_tokens: int = 64
    """The longest outline, in tokens."""

    name = "outline"
    may_change = ("judge", "judged_documents", "server", "key_variable", "concurrency", "thinking_tokens", "device")
    quick_defaults: ClassVar = {
        "outliner": defaults.SMALL_MODEL,
        "second_outliner": defaults.MEDIUM_MODEL,
        "train_documents": 6,
        "test_documents": 2,
        "outline_tokens": 32,
    }

    def check(self) -> None:
        super().check()
        require_positive(judged_documents=self.judged_documents, outline_tokens=self.outline_tokens)

    def run(self) -> Results:
        from ..analysis.outline import outline_study
        from ..scoring.cosine import Embedder, require_independent
        from ..scoring.judge import Judge
        from ..scoring.rubrics import OUTLINE_RUBRIC

        trained, cache = self.open_trained(), self.folder / ".cache"
        autoencoder, embedder = self.open_autoencoder(trained.autoencoder_name), Embedder(self.embedder, self.device)
        require_independent(embedder.name, autoencoder.encoder.name)
        names = filter(None, [self.outliner, self.second_outliner, self.judge])
        chats = {name: self.load_chat(name, cache) for name in dict.fromkeys(names)}
        study = outline_study(
            trained.corpus,
            autoencoder,
            chats[self.outliner],
            chats[self.second_outliner],
            embedder=embedder,
            train_documents=self.train_documents,
            test_documents=self.test_documents,
            outline_tokens=self.outline_tokens,
            temperature=self.temperature,
            seed=self.seed,
        )
        print(study)
        judged = study.judged(Judge(chats[self.judge], OUTLINE_RUBRIC), self.judged_documents) if self.judge else None
        samples = study.samples if judged is None else study.samples.join(judged.filter(like="judge_"))
        return Results(self._report(trained.corpus.model.name, study, judged), study.scores, samples)

    def _report(self, model: str, study: Outlines, judged: pd.DataFrame | None) -> Report:
        from ..analysis.outline import SAME, UNRELATED
        from ..scoring.rubrics import OUTLINE_RUBRIC
        from ..viz.report import Report, with_intervals
        from ._results import describe_judge

        report, scores = Report(f"Outlines from the prompt's last token in {model}"), study.scores
        report.section(
            "Is the outline there before the text?",
            f"{self.outliner} outlines each document. A probe maps the activations at the prompt's last token to "
            "the outline's embedding, and the autoencoder writes that out. The prompt already names the topics, so "
            f"it is the control to beat. The ceiling is {self.second_outliner}, which reads the whole document. "
            f"{study.failed} documents were left out for want of an outline.",
        )
        report.figure("outline", study.plot(), "Cosine with the first outliner's outline.")
        report.table(scores.assign(cosine=with_intervals(scores))[["method", "n", "cosine"]])
        if judged is not None:
            describe_judge(report, judged, OUTLINE_RUBRIC)
            report.text(f"A judge is worth trusting only if it rates {SAME} at the top and {UNRELATED} at the bottom.")
        report.section("Examples")
        for _, rows in list(study.samples.groupby("document", sort=False))[:_EXAMPLES]:
            report.table(rows[["method", "cosine", "candidate"]].rename(columns={"candidate": "outline"}))
        return report
