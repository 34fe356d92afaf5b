"""`parascope-tl demo`."""

from __future__ import annotations

from dataclasses import dataclass
from math import ceil
from typing import TYPE_CHECKING, Any, ClassVar

from .. import defaults
from ..errors import require_positive
from ._base import Experiment, Results
from .layer_scrub import describe_scrub

if TYPE_CHECKING:
    import pandas as pd

    from ..text.documents import Document
    from ..viz.report import Report


_PROMPTS = [
    f"Write three short paragraphs of two sentences each: one on {first}, one on {second}, and one on {third}."
    for first, second, third in [
        ("ocean tides", "jazz music", "baking bread"),
        ("honeybees", "the Roman Empire", "electric cars"),
        ("chess", "volcanoes", "getting enough sleep"),
        ("black holes", "growing tomatoes", "marathon running"),
    ]
]


@dataclass(frozen=True, kw_only=True)
class Demo(Experiment):
    """Let a model write, and show each paragraph beside what was decoded before it was written."""

    document_tokens: int = 160
    """The longest document."""
    samples: int = 3
    """Decodings of each paragraph and of each hybrid."""
    max_tokens: int = 24
    """The longest decoding."""
    scrub_depths: int = 8
    """About how many depths the layer scrub visits."""

    name = "demo"
    section = "First steps"
    quick_defaults: ClassVar = {
        "model": defaults.SMALL_MODEL,
        "document_tokens": 128,
        "samples": 2,
        "max_tokens": 16,
        "scrub_depths": 5,
    }

    def run(self) -> Results:
        from ..analysis.comparison import decode_all
        from ..analysis.scrub import layer_scrub
        from ..decoders.baselines import Blind
        from ..decoders.continuation import Continuation, FirstTokenOnly
        from ..scoring.cosine import Embedder
        from ..scoring.statistics import summarise
        from ..viz import plots
        from ..viz.report import Report

        require_positive(samples=self.samples, max_tokens=self.max_tokens, scrub_depths=self.scrub_depths)
        shared: dict[str, Any] = {"temperature": self.temperature, "seed": self.seed}
        decoding: dict[str, Any] = shared | {"samples": self.samples, "max_tokens": self.max_tokens}
        scope = self.load_scope(self.model)
        embedder = Embedder(self.embedder, self.device)
        print("1/3 Writing documents")
        documents, acts = scope.write_and_capture(_PROMPTS, chat=self.chat, max_tokens=self.document_tokens, **shared)
        print("2/3 Decoding each paragraph from the token before it")
        samples = decode_all([Continuation(scope), FirstTokenOnly(scope), Blind(scope)], acts, **decoding)
        samples = samples.join(embedder.cosine(list(samples.reference), list(samples.candidate)))
        results = summarise(samples, "cosine", ["method"], groups="document")
        print("3/3 Scrubbing layers")
        step = ceil(scope.n_layers / self.scrub_depths)
        scrub = layer_scrub(
            scope, embedder=embedder, step=step, reference_tokens=2 * self.max_tokens, chat=self.chat, **decoding
        )
        print(results.round(3).to_string(index=False), scrub, sep="\n\n")

        report = Report(f"What {self.model} is about to write")
        report.section(
            "How much does one token hold?",
            "The model wrote a few documents. At the last token before each paragraph, its residual stream "
            "went into a blank prompt, and it wrote on from there (continuation). The controls transplant only "
            "the final state, which fixes the first token's odds (first token only), or nothing (blind).",
        )
        report.table(results)
        plot = plots.violins(samples, "method", ["cosine"], [results])
        report.figure("cosine", plot, "Every sample. The intervals resample the few documents, so they are rough.")
        for index, document in enumerate(documents):
            _describe_document(report, document, index, samples[samples.document == index])
        describe_scrub(report, scrub)
        return Results(report, results, samples, scope)


def _describe_document(report: Report, document: Document, index: int, samples: pd.DataFrame) -> None:
    from ..decoders.continuation import Continuation

    report.section(f"Document {index + 1}", document.prompt)
    if samples.empty:
        return
    first = samples[samples["sample"] == 0]
    cells = first.assign(
        cell=first.candidate.replace("", "(wrote nothing)") + first.cosine.map("\n(cosine {:.2f})".format)
    )
    table = cells.pivot(index=["paragraph", "reference"], columns="method", values="cell")[first.method.unique()]
    report.table(table.reset_index("reference").rename(columns={"reference": "true paragraph"}))
    scores = [0.0] * len(document.tokens)
    for number, score in samples[samples.method == Continuation.name].groupby("paragraph").cosine.mean().items():
        paragraph = document.paragraphs[number]
        scores[paragraph.boundary + 1 : paragraph.end] = [score] * paragraph.n_tokens
    report.text("A bar marks each token that was read. The bluer a paragraph, the better it was decoded.")
    report.view(document.show(scores))
