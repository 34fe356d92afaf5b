"""The explorer's state, and the thread that serves a live page."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from ..errors import ParascopeError
from ..hardware import bar_options
from ..scope import Scope
from ..text.codec import Prompt
from ..text.documents import Document
from .readings import LayerRange, Methods, Reader, Readings, Span, describe_error

Message = dict[str, Any]

REPLY_TOKENS = 256
# Tokens in a batch, on a CPU and on an accelerator. A click may have to wait for a live batch, so those are small.
_LIVE_BATCH, _SAVING_BATCH = (8, 128), (128, 1024)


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
        settings = within_context(self.scope, prompt, self._writing | {"chat": self.readings.chat, "progress": False})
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


def within_context(scope: Scope, prompt: Prompt, settings: dict[str, Any]) -> Any:
    """The settings for a reply, which by default is as long as the context allows, up to a limit."""
    left = scope.context_length - len(scope.prompt_tokens(prompt, settings["chat"], settings["thinking"]))
    return {"max_tokens": max(1, min(REPLY_TOKENS, left))} | settings
