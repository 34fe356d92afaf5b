"""`explore`: click a token and read it, in a notebook or on a saved page."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Unpack

import pandas as pd

from ..decoders.base import Decoder
from ..errors import ParascopeError
from ..files.atomic import write_text
from ..files.outputs import check_file
from ..hooks.hook_points import Layers
from ..oracle.asking import Oracle
from ..scope import Scope
from ..text.codec import Prompt
from ..text.documents import Document
from ..text.sampling import Sampling, SamplingOptions, shows_sampling
from ..viz.explorer import ExplorerView, ExplorerWidget, holds_explorer
from ..viz.report import Report
from .explorer_session import REPLY_TOKENS, Message, Session, Worker, within_context
from .readings import LayerRange, Methods, Reader

Questions = Sequence[str] | Mapping[str, Sequence[str]]

_DECODED_TOKENS = 24


@shows_sampling(max_tokens=REPLY_TOKENS)
def explore(
    scope: Scope,
    doc_or_prompt: Document | Prompt,
    *,
    second: Document | Prompt | None = None,
    decoders: Sequence[Decoder] = (),
    controls: Sequence[Decoder] = (),
    oracle: Oracle | None = None,
    questions: Questions = (),
    layers: Layers = None,
    decoding: SamplingOptions | None = None,
    chat: bool | None = None,
    thinking: bool | None = None,
    **settings: Unpack[SamplingOptions],
) -> "Explorer":
    """Show a document's tokens in Jupyter. Click one to see what its activations say is coming, or to ask about them.

    Args:
        scope: The model.
        doc_or_prompt: A Document, or a text or conversation that the model first answers.
        second: A Document or prompt to patch tokens from. One can also be typed into the page.
        decoders: Decoders to show besides Guided Continuation and Continuation.
        controls: Decoders to show among the controls.
        oracle: What answers questions. By default the model is its own untrained oracle.
        questions: Questions that are offered in the page, and that a saved page answers for every token. A dict
            gives each its candidate answers.
        layers: The range of layers that the page starts with. By default all.
        decoding: The decoders' sampling settings. By default they write up to 24 tokens, greedily.
        chat: As in `Scope.write`.
        thinking: As in `Scope.write`.
        **settings: The fields of `Sampling`, for answering prompts.

    Returns:
        An `Explorer`, which shows itself as the last value of a cell.
    """
    defaults: SamplingOptions = {"max_tokens": _DECODED_TOKENS, "temperature": 0.0}
    decoding = defaults | (decoding or {})
    if any(Sampling.of(**options).samples != 1 for options in (settings, decoding)):
        raise ParascopeError("The explorer shows one document and one guess by each decoder, so leave out `samples`.")
    methods = Methods(scope, decoders, controls, oracle, decoding)
    layer_range, asked = _as_range(scope, layers), _with_candidates(questions)
    writing = {"thinking": thinking, **settings}

    def as_document(given: Document | Prompt) -> Document:
        if isinstance(given, Document):
            scope.to_tokens(given)
            return given
        return scope.write([given], **within_context(scope, given, {"chat": chat, **writing}))[0]

    documents = as_document(doc_or_prompt), None if second is None else as_document(second)
    return Explorer(methods, *documents, asked, layer_range, writing)


class Explorer:
    """What `explore` returns. It shows itself in Jupyter, and remembers every reading of its document.

    Args:
        methods: The model, with its decoders and oracle.
        document: The document to show.
        second: The document to patch from, if there is one.
        questions: Each question with its candidate answers.
        layers: The first and last layer that the page starts with, or None for all.
        writing: The keywords of `Scope.write`, for a prompt that is typed into the page.
    """

    def __init__(
        self,
        methods: Methods,
        document: Document,
        second: Document | None,
        questions: dict[str, tuple[str, ...]],
        layers: LayerRange,
        writing: dict[str, Any],
    ) -> None:
        self._session = Session(methods, writing, questions, layers)
        self._session.show(document, second)

    @property
    def document(self) -> Document:
        """The document that is shown now, which changes when the prompt is edited and run again."""
        return self._session.readings.document

    def save(self, path: str | Path, questions: Questions = ()) -> Path:
        """Read every token, and write the explorer as one page that needs no model and no connection.

        Args:
            path: A file that ends in .html, or a folder, which gets report.html. Only a saved explorer is replaced.
            questions: Further questions to answer for every token, as in `explore`.

        Returns:
            The page's path.
        """
        path = Path(path)
        path = path if path.suffix.lower() in (".html", ".htm") else path / "report.html"
        check_file(path, holds_explorer)
        report = Report("What each token holds")
        report.view(self.view(questions))
        write_text(path, report.html())
        return path

    def view(self, questions: Questions = ()) -> ExplorerView:
        """Read every token, and give the saved form of the explorer, for a `Report` or a notebook with no kernel.

        Args:
            questions: Further questions to answer for every token, as in `explore`.
        """
        session = self._session
        session.read_every_token(_with_candidates(questions))
        return ExplorerView(session.page(), session.readings.messages())

    def table(self) -> pd.DataFrame:
        """All that has been read so far.

        Returns:
            A row for each reading, with the positions `first` and `last`, their `text`, the `reader`, its `layers`,
            and its `reading` or `error`. A question has a row for each `candidate`, with its `probability`.
        """
        readings, rows = self._session.readings, []
        for reader, known in list(readings.known.items()):
            for (first, last), reading in sorted(dict(known).items()):
                row = {"first": first, "last": last, "text": "".join(self.document.pieces[first : last + 1])}
                row |= {"reader": reader.label, "layers": "{}-{}".format(*reader.layers) if reader.layers else "all"}
                rows += [row | cells for cells in _as_cells(reader, reading)]
        names = ["first", "last", "text", "reader", "layers", "reading", "candidate", "probability", "error"]
        return pd.DataFrame(rows, columns=names)

    def close(self) -> None:
        """Stop any work, and remove the widget, which otherwise keeps the model and the activations in memory."""
        self._worker.cancel()
        self._widget.close()

    @cached_property
    def _widget(self) -> ExplorerWidget:
        widget = ExplorerWidget(page=self._session.page())
        widget.on_msg(lambda _, message, buffers: self._worker.receive(message))
        self._session.on_change = partial(setattr, widget, "page")
        return widget

    @cached_property
    def _worker(self) -> Worker:
        return Worker(self._session, self._widget.send)

    def _repr_mimebundle_(self, **options: Any) -> Any:
        data, metadata = self._widget._repr_mimebundle_(**options) or ({}, {})
        return data | {"text/plain": repr(self)}, metadata

    def __repr__(self) -> str:
        return f"Explorer({self.document})"


def _as_cells(reader: Reader, reading: Message) -> list[Message]:
    if "error" in reading:
        return [reading]
    if reader.candidates:
        pairs = zip(reader.candidates, reading["value"], strict=True)
        return [{"candidate": candidate, "probability": probability} for candidate, probability in pairs]
    return [{"reading": ", ".join(reading["value"]) if reader.kind == "keywords" else reading["value"]}]


def _as_range(scope: Scope, layers: Layers) -> LayerRange:
    chosen = sorted(set(scope.hook_points.layers(layers)))
    if len(chosen) != chosen[-1] - chosen[0] + 1:
        raise ParascopeError(f"The explorer reads a range of layers with no gaps, such as range(2, 6), not {chosen}.")
    return None if len(chosen) == scope.n_layers else (chosen[0], chosen[-1])


def _with_candidates(questions: Questions) -> dict[str, tuple[str, ...]]:
    given: Any = [questions] if isinstance(questions, str) else questions
    asked = given if isinstance(given, Mapping) else dict.fromkeys(given, ())
    for question, candidates in asked.items():
        is_list = not isinstance(candidates, str) and all(isinstance(text, str) and text.strip() for text in candidates)
        if not (isinstance(question, str) and question.strip() and is_list) or len(set(candidates)) == 1:
            raise ParascopeError(
                f"Give each question as a text, with a list of no candidates or of two or more, not {question!r:.60} "
                f"with {candidates!r:.60}."
            )
    return {question: tuple(dict.fromkeys(candidates)) for question, candidates in asked.items()}
