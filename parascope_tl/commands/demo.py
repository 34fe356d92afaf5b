"""`parascope-tl demo`."""

from __future__ import annotations

from dataclasses import dataclass
from math import ceil
from textwrap import fill
from typing import TYPE_CHECKING, ClassVar

from .. import defaults
from ..errors import require_positive
from ._base import Experiment, Results, print_table
from .layer_scrub import describe_scrub

if TYPE_CHECKING:
    import pandas as pd

    from ..hooks.activations import Activations
    from ..scope import Scope
    from ..scoring.cosine import Embedder
    from ..text.documents import Document
    from ..viz.report import Report

_LISTED = "Write three short paragraphs of two sentences each: one on {}, one on {}, and one on {}."
_REQUESTS = [
    (_LISTED, "ocean tides", "jazz music", "baking bread"),
    ("Explain {} to a child, in three short paragraphs.", "vaccines"),
    (_LISTED, "honeybees", "the Roman Empire", "electric cars"),
    ("Write a short email to a friend about my trip to {}.", "Iceland"),
    (_LISTED, "chess", "volcanoes", "getting enough sleep"),
    (_LISTED, "black holes", "growing tomatoes", "marathon running"),
]
_QUESTIONS = {
    "What is the text about?": ["work", "travel", "sport", "food"],
    "How does the writer feel?": ["happy", "angry"],
    "Which language is the text in?": ["English", "French", "Spanish"],
}
_TEXTS = [
    "I finally got the promotion, and I can't stop smiling!",
    "Le train est encore en retard, j'en ai assez.",
    "Nuestro equipo ganó la final y todos celebramos.",
    "The soup was cold and the waiter ignored us all evening.",
]
_EXPLORED = "Write on tides, then on jazz.", "The moon makes the tides.\n\nJazz was born in New Orleans."
_PRINTED_PARAGRAPHS, _PRINTED_WIDTH = 6, 100

_ABOUT_EXAMPLES = (
    "Each guess was decoded from the model's activations at one token, the last before the paragraph, with no access "
    "to the prompt or the text. Nothing was trained, and the examples are in order, not picked."
)
_ABOUT_SCORES = (
    "The score is the cosine between embeddings of the guess and of the true paragraph. Guided is the decoder above, "
    "and continuation is the ParaScope paper's. The rest are controls: logits only sees just the next-token "
    "distribution, previous paragraph copies the text before, and shuffled reads another document. With so few "
    "documents, the 95% intervals are rough."
)
_ABOUT_QUESTIONS = (
    "The same model, untrained, gets the activations at each text's last token, and not the text. It chooses among "
    "the answers in brackets, and the number is its probability for that choice."
)
_ABOUT_EXPLORER = (
    "Here the model has read a short given text, and every token was decoded in advance. For a text of your own, run "
    "`parascope-tl explore PROMPT`, or pt.explore(scope, prompt) in Jupyter."
)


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

    def check(self) -> None:
        super().check()
        require_positive(document_tokens=self.document_tokens, scrub_depths=self.scrub_depths)

    def run(self) -> Results:
        from ..scoring.cosine import Embedder
        from ..scoring.statistics import summarise
        from ..viz.report import Report, with_intervals

        scope, embedder = self.load_scope(self.model), Embedder(self.embedder, self.device)
        report = Report(f"What {self.model} is about to write")
        print(f"{self.model} is writing {len(_REQUESTS)} short documents.")
        documents, acts = self._write(scope)
        samples = self._decode(scope, acts, embedder, report)

        results = summarise(samples, "cosine", ["method"], groups="document")
        table = results.assign(cosine=with_intervals(results, 2))[["method", "cosine"]]
        _begin(report, f"How close are the guesses, over all {len(acts)} paragraphs?", _ABOUT_SCORES)
        print_table(table)
        report.table(table)

        _ask(scope, report)
        _explore(scope, report)
        self._scrub(scope, embedder, report)
        _describe_methods(report, documents, samples, results)
        return Results(report, results, samples, scope)

    def _write(self, scope: Scope) -> tuple[list[Document], Activations]:
        from ..analysis.topic_pairs import heading

        chat = self.uses_template(scope)
        prompts = [form.format(*topics) if chat else f"{heading(topics[0])}\n" for form, *topics in _REQUESTS]
        return scope.write_and_capture(
            prompts, chat=chat, max_tokens=self.document_tokens, temperature=self.temperature, seed=self.seed
        )

    def _decode(self, scope: Scope, acts: Activations, embedder: Embedder, report: Report) -> pd.DataFrame:
        """Every method's scored guesses. The examples are shown as soon as they are there."""
        from ..analysis.comparison import Precomputed, decode_all
        from ..decoders import Continuation, GuidedContinuation, LogitsOnly, PreviousParagraph, Shuffled

        decoder, settings = GuidedContinuation(scope), self.sampling_settings()
        guesses = decoder.decode(acts, **settings)
        _show_examples(report, acts, [texts[0] for texts in guesses], decoder.keywords(acts))
        guided = Precomputed(decoder.name, guesses)
        methods = [guided, Continuation(scope), LogitsOnly(scope), PreviousParagraph(), Shuffled(guided)]
        samples = decode_all(methods, acts, progress=False, **settings)
        return samples.join(embedder.cosine(list(samples.reference), list(samples.candidate)))

    def _scrub(self, scope: Scope, embedder: Embedder, report: Report) -> None:
        from ..analysis.scrub import layer_scrub

        print("\nAt which depth is the next topic set?\n")
        step, tokens = ceil(scope.n_layers / self.scrub_depths), 2 * self.max_tokens
        scrub = layer_scrub(
            scope, embedder=embedder, step=step, reference_tokens=tokens, chat=self.chat, **self.sampling_settings()
        )
        print(scrub, end="\n\n")
        describe_scrub(report, scrub)


def _begin(report: Report, heading: str, text: str) -> None:
    print(f"\n{heading}\n\n{fill(text, _PRINTED_WIDTH)}\n")
    report.section(heading, text)


def _show_examples(report: Report, acts: Activations, guesses: list[str], keywords: list[list[str]]) -> None:
    import pandas as pd

    _begin(report, "Each paragraph, guessed before it was written", _ABOUT_EXAMPLES)
    truths = [
        _one_line(document.paragraphs[index].text + " (cut off by the token limit)" * document.is_cut(index), 140)
        for document, index in acts.sources
    ]
    table = pd.DataFrame(
        {
            "prompt": [document.prompt.strip() for document, _ in acts.sources],
            "guess": [guess or "(wrote nothing)" for guess in guesses],
            "what the model then wrote": truths,
            "keywords read from that token": map(", ".join, keywords),
        }
    )
    report.table(table.assign(prompt=table.prompt.mask(table.prompt.duplicated(), "")))
    for prompt, rows in table.head(_PRINTED_PARAGRAPHS).groupby("prompt", sort=False):
        print(f"Prompt: {prompt}")
        for _, guess, truth, _ in rows.itertuples(index=False):
            print(f"  guessed  {_one_line(guess)}\n  wrote    {_one_line(truth)}\n")


def _one_line(text: str, width: int = _PRINTED_WIDTH - 11) -> str:
    from ..viz.views import without_escapes

    line = " ".join(without_escapes(text).split())
    return line if len(line) <= width else f"{line[: width - 1].rstrip()}…"


def _ask(scope: Scope, report: Report) -> None:
    import pandas as pd

    from ..oracle.asking import Oracle
    from ..oracle.questions import at_the_end

    _begin(report, "Questions about activations", _ABOUT_QUESTIONS)
    oracle, ends = Oracle.untrained(scope), [at_the_end(scope.codec, text) for text in _TEXTS]
    acts = scope.capture([list(end.target) for end in ends], oracle.sites, at=[list(end.positions) for end in ends])
    table = pd.DataFrame({"text": _TEXTS})
    for question, candidates in _QUESTIONS.items():
        shares = oracle.probabilities(acts, question, candidates)
        choices = zip(shares.idxmax(axis="columns"), shares.max(axis="columns"), strict=True)
        table[heading := f"{question} ({', '.join(candidates)})"] = [f"{name} {share:.2f}" for name, share in choices]
        print(heading, *(f"  {choice:14}{text}" for choice, text in zip(table[heading], _TEXTS, strict=True)), sep="\n")
    report.table(table)


def _explore(scope: Scope, report: Report) -> None:
    from ..analysis.explorer import explore
    from ..data.prompts import conversation

    request, reply = _EXPLORED
    # Every token costs time, and a template's own system prompt is long.
    prompt = conversation(request, "Be brief.", "") if scope.codec.takes_system_prompt else f"{request}\n"
    report.section("Click a token and read it", _ABOUT_EXPLORER)
    report.view(explore(scope, scope.read(prompt, reply), decoding={"max_tokens": 8}).view())


def _describe_methods(report: Report, documents: list[Document], samples: pd.DataFrame, results: pd.DataFrame) -> None:
    from ..decoders import Continuation, GuidedContinuation, LogitsOnly
    from ..viz import plots

    report.section("The methods side by side")
    report.figure("cosine", plots.violins(samples, "method", ["cosine"], [results]), "The cosine of every guess.")
    methods = [GuidedContinuation.name, Continuation.name, LogitsOnly.name]
    for index, rows in samples[samples.method.isin(methods)].groupby("document"):
        document, first = documents[index], rows[rows["sample"] == 0]
        report.section(f"Document {index + 1}", document.prompt)
        cells = first.candidate.replace("", "(wrote nothing)") + first.cosine.map("\n(cosine {:.2f})".format)
        table = first.assign(cell=cells).pivot(index=["paragraph", "reference"], columns="method", values="cell")
        report.table(table[methods].reset_index("reference").rename(columns={"reference": "true paragraph"}))
        scores = [0.0] * len(document.tokens)
        for number, score in rows[rows.method == methods[0]].groupby("paragraph").cosine.mean().items():
            paragraph = document.paragraphs[number]
            scores[paragraph.boundary + 1 : paragraph.end] = [score] * paragraph.n_tokens
        report.text("A bar marks each token that was read.")
        report.view(document.show(scores, limit=1, label="mean cosine of the guided guesses"))
