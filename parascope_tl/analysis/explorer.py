"""`explore`: click a token and read it, in a notebook or on a saved page."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Unpack

import pandas as pd
from tqdm.auto import tqdm

from ..decoders.base import Decoder
from ..errors import ParascopeError
from ..files.atomic import write_text
from ..files.outputs import check_file
from ..hardware import bar_options
from ..hooks.hook_points import Layers
from ..oracle.asking import Oracle
from ..scope import Scope
from ..text.codec import Prompt
from ..text.documents import Document
from ..text.sampling import Sampling, SamplingOptions, shows_sampling
from ..viz.explorer import ExplorerView, ExplorerWidget, holds_explorer
from ..viz.report import Report
from .readings import LayerRange, Methods, Reader, Readings, Span, describe_error

Questions = Sequence[str] | Mapping[str, Sequence[str]]
Message = dict[str, Any]

_DOCUMENT_TOKENS = 256
_DECODED_TOKENS = 24
# Tokens in a batch, on a CPU and on an accelerator. A click may have to wait for a live batch, so those are small.
_LIVE_BATCH, _SAVING_BATCH = (8, 128), (128, 1024)


@shows_sampling(max_tokens=_DOCUMENT_TOKENS)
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
        return scope.write([given], **_within_context(scope, given, {"chat": chat, **writing}))[0]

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
    def _worker(self) -> "Worker":
        return Worker(self._session, self._widget.send)

    def _repr_mimebundle_(self, **options: Any) -> Any:
        data, metadata = self._widget._repr_mimebundle_(**options) or ({}, {})
        return data | {"text/plain": repr(self)}, metadata

    def __repr__(self) -> str:
        return f"Explorer({self.document})"


class Session:
    """The documents that are shown, with their readings."""

    readings: Readings
    second: Readings | None

    def __init__(
        self, methods: Methods, writing: dict[str, Any], questions: dict[str, tuple[str, ...]], layers: LayerRange
    ) -> None:
        self.methods, self.scope, self.questions = methods, methods.scope, questions
        self._writing, self._layers, self._identity = writing, layers, methods.scope.identity
        self.on_change: Callable[[Message], None] = lambda page: None

    def show(self, document: Document | Readings, second: Document | Readings | None) -> None:
        """A Document starts with no readings."""
        self.readings = self._with_readings(document)
        self.second = self._with_readings(second) if second else None
        if self.second:
            self.readings.sources[self.second.number] = self.second
        self.on_change(self.page())

    def page(self) -> Message:
        return {
            "model": Path(self._identity.name).name,
            "layerCount": self.scope.n_layers,
            "layers": self._layers,
            "unit": self.scope.boundary.name,
            "decoders": self.methods.cards,
            "oracle": {"narrows": not self.methods.given_oracle, "isTrained": self.methods.has_trained_oracle},
            "questions": list(self.questions.items()),
            "document": self.readings.description,
            "second": self.second and self.second.description,
        }

    def forget_if_the_model_changed(self) -> None:
        if (identity := self.scope.identity) != self._identity:
            self._identity = identity
            self.methods.forget()
            self.show(self.readings.document, self.second and self.second.document)

    def write(self, messages: list[Message], is_second: bool, on_text: Callable[[str], None]) -> None:
        """Answer a prompt from the page. Until that has ended, the old document stays."""
        prompt = messages[0]["content"] if [message["role"] for message in messages] == ["user"] else messages
        settings = _within_context(self.scope, prompt, self._writing | {"chat": self.readings.chat, "progress": False})
        *_, (document, _) = self.scope.stream(prompt, [], on_text=on_text, **settings)
        self.show(*((self.readings, document) if is_second else (document, self.second)))

    def read_every_token(self, more_questions: dict[str, tuple[str, ...]]) -> None:
        """Keywords, decoders and questions. A reader may refuse some tokens, but not all of them."""
        self.forget_if_the_model_changed()
        readings, size = self.readings, _SAVING_BATCH[self.scope.device.type != "cpu"]
        readings.forget_errors()
        questions = self.questions | more_questions
        spans, readers = _spans(0, len(readings.document.tokens) - 1, is_each=True), self._readers(questions)
        with tqdm(total=len(readers) * len(spans), desc="reading every token", **bar_options(True)) as bar:
            for reader in readers:
                while batch := readings.next_batch(reader, spans, size):
                    _read_what_can_be(readings, reader, batch)
                    bar.update(len(batch))
                if all("error" in readings.known[reader][span] for span in spans):
                    raise ParascopeError(f"{reader.label}: {readings.known[reader][0, 0]['error']}")
        self.questions = questions

    def _readers(self, questions: dict[str, tuple[str, ...]]) -> list[Reader]:
        """The questions come first, since a mistake is likeliest there."""
        layers = None if self.methods.given_oracle else self._layers
        asked = [Reader("question", question, layers, candidates) for question, candidates in questions.items()]
        cards: Any = self.methods.cards
        decoders = [Reader("decoder", card["name"], self._layers if card["narrows"] else None) for card in cards]
        return [*asked, Reader("keywords"), *decoders]

    def _with_readings(self, given: Document | Readings) -> Readings:
        return given if isinstance(given, Readings) else Readings(self.methods, given, self._writing["thinking"])


class _Cancelled(BaseException):
    """Not an Exception, so that no decoder on the way swallows it."""


class Worker:
    """Does what a live page wants, in a thread of its own, so that the kernel stays free to hear of a cancel.

    The page always sends the whole list of what it wants, most urgent first. Work that is no longer first stops at
    its next token, by an exception that takes the call's hooks off the model as it unwinds.
    """

    def __init__(self, session: Session, send: Callable[[Message], None]) -> None:
        self._session, self._send, self._lock = session, send, threading.Lock()
        self._size = _LIVE_BATCH[session.scope.device.type != "cpu"]
        self._wanted: list[tuple[Reader, list[Span]]] = []
        self._wanted_of: Readings | None = None
        self._to_write: Message | None = None
        self._status: str | None = None
        self._is_running = False

    def receive(self, message: Message) -> None:
        readings = self._session.readings
        if message["type"] == "hello":
            for known in readings.messages():
                self._send(known)
        elif message["type"] == "cancel":
            self.cancel()
        with self._lock:
            if message["type"] == "write":
                self._to_write = message
            elif message["type"] == "want" and message["document"] == readings.number:
                readings.forget_errors()
                self._wanted = [(Reader.from_json(reader), _spans(*where)) for reader, *where in message["wanted"]]
                self._wanted_of = readings
            if self._is_running:
                self._set_status("Stopping" if message["type"] == "cancel" else self._status)
            else:
                self._is_running = True
                self._set_status("Waiting for the model")
                threading.Thread(target=self._work, name="parascope-tl explorer", daemon=True).start()

    def cancel(self) -> None:
        with self._lock:
            self._wanted, self._wanted_of, self._to_write = [], None, None

    def _work(self) -> None:
        is_fresh = False
        while True:
            try:
                if not is_fresh:
                    self._session.forget_if_the_model_changed()
                if not (job := self._next_job()):
                    return
                with suppress(_Cancelled):
                    job()
                is_fresh = False
            except Exception as error:
                self.cancel()
                self._send({"type": "error", "text": describe_error(error)})
                is_fresh = True

    def _next_job(self) -> Callable[[], Any] | None:
        with self._lock:
            status, job = self._choose()
            self._is_running = job is not None
            self._set_status(status)
            return job

    def _choose(self) -> tuple[str | None, Callable[[], Any] | None]:
        readings, methods = self._session.readings, self._session.methods
        if self._to_write:
            return "Writing", partial(self._write, self._to_write)
        if readings is not self._wanted_of:
            return None, None
        if not readings.is_captured:
            return f"Capturing {len(readings.document.tokens):,} tokens", readings.capture
        if not methods.is_ready:
            return "Measuring the model's typical states (once)", methods.prepare
        if urgent := self._most_urgent(readings):
            return f"Reading: {urgent[0].label}", partial(self._read, readings, *urgent)
        return None, None

    def _most_urgent(self, readings: Readings) -> tuple[Reader, list[Span], list[Span]] | None:
        """The first reader that has work left, with its next batch and all its spans."""
        for reader, spans in self._wanted:
            if batch := readings.next_batch(reader, spans, self._size):
                return reader, batch, spans
        return None

    def _write(self, request: Message) -> None:
        def on_text(text: str) -> None:
            if self._to_write is not request:
                raise _Cancelled
            self._send({"type": "writing", "text": text})

        self._session.write(request["messages"], request["isSecond"], on_text)
        with self._lock:
            self._to_write = None if self._to_write is request else self._to_write

    def _read(self, readings: Readings, reader: Reader, batch: list[Span], spans: list[Span]) -> None:
        shown = ""

        def on_text(text: str) -> None:
            nonlocal shown
            if self._to_write or self._most_urgent(readings) != (reader, batch, spans):
                raise _Cancelled
            if len(batch) == 1 and text.startswith(shown):  # of a decoder's several drafts, the first is followed
                shown = text
                self._send(readings.message(reader, {batch[0]: {"partial": text}}))

        try:
            readings.read(reader, batch, on_text)
        except Exception as error:
            readings.fail(reader, spans, error)
            batch = spans
        known = readings.known[reader]
        self._send(readings.message(reader, {span: known[span] for span in batch if span in known}))

    def _set_status(self, status: str | None) -> None:
        self._status = status
        self._send({"type": "status", "text": status})


def _spans(first: int, last: int, is_each: bool) -> list[Span]:
    return [(index, index) for index in range(first, last + 1)] if is_each else [(first, last)]


def _read_what_can_be(readings: Readings, reader: Reader, batch: list[Span]) -> None:
    """A baseline that needs a true paragraph refuses the last token, for one. Halving finds such tokens."""
    try:
        readings.read(reader, batch)
    except ParascopeError as error:
        if len(batch) == 1:
            return readings.fail(reader, batch, error)
        for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]):
            _read_what_can_be(readings, reader, half)


def _as_cells(reader: Reader, reading: Message) -> list[Message]:
    if "error" in reading:
        return [reading]
    if reader.candidates:
        pairs = zip(reader.candidates, reading["value"], strict=True)
        return [{"candidate": candidate, "probability": probability} for candidate, probability in pairs]
    return [{"reading": ", ".join(reading["value"]) if reader.kind == "keywords" else reading["value"]}]


def _within_context(scope: Scope, prompt: Prompt, settings: dict[str, Any]) -> Any:
    left = scope.context_length - len(scope.prompt_tokens(prompt, settings["chat"], settings["thinking"]))
    return {"max_tokens": max(1, min(_DOCUMENT_TOKENS, left))} | settings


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
