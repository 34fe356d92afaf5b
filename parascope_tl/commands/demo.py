"""`parascope-tl demo`."""

from math import ceil
from typing import Any

import pandas as pd

from ..analysis.comparison import decode_all
from ..analysis.scrub import layer_scrub
from ..decoders.baselines import Blind
from ..decoders.continuation import Continuation, FirstTokenOnly
from ..errors import require_positive
from ..scoring.cosine import Embedder
from ..scoring.statistics import summarise
from ..text.documents import Document
from ..viz import plots
from ..viz.report import Report
from .common import load_scope
from .layer_scrub import describe_scrub
from .options import Demo
from .run_folder import experiment

_PROMPTS = [
    f"Write three short paragraphs of two sentences each: one on {first}, one on {second}, and one on {third}."
    for first, second, third in [
        ("ocean tides", "jazz music", "baking bread"),
        ("honeybees", "the Roman Empire", "electric cars"),
        ("chess", "volcanoes", "getting enough sleep"),
        ("black holes", "growing tomatoes", "marathon running"),
    ]
]


def run(options: Demo) -> None:
    require_positive(samples=options.samples, max_tokens=options.max_tokens, scrub_depths=options.scrub_depths)
    shared: dict[str, Any] = {"temperature": options.temperature, "seed": options.seed}
    decoding: dict[str, Any] = shared | {"samples": options.samples, "max_tokens": options.max_tokens}
    with experiment(options) as output:
        scope = load_scope(options, options.model)
        embedder = Embedder(options.embedder, options.device)
        print("1/3 Writing documents")
        documents, acts = scope.write_and_capture(
            _PROMPTS, chat=options.chat, max_tokens=options.document_tokens, **shared
        )
        print("2/3 Decoding each paragraph from the token before it")
        samples = decode_all([Continuation(scope), FirstTokenOnly(scope), Blind(scope)], acts, **decoding)
        samples = samples.join(embedder.cosine(list(samples.reference), list(samples.candidate)))
        results = summarise(samples, "cosine", ["method"], groups="document")
        print("3/3 Scrubbing layers")
        step = ceil(scope.n_layers / options.scrub_depths)
        scrub = layer_scrub(
            scope, embedder=embedder, step=step, reference_tokens=2 * options.max_tokens, chat=options.chat, **decoding
        )
        print(results.round(3).to_string(index=False), scrub, sep="\n\n")

        report = Report(f"What {options.model} is about to write")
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
        output.finish(scope, report, results, samples)


def _describe_document(report: Report, document: Document, index: int, samples: pd.DataFrame) -> None:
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
