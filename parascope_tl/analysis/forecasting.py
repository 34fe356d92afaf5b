"""Forecasting each paragraph while the model writes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import pandas as pd

from .. import processes
from ..decoders.base import Decoder
from ..engine.recording import BoundaryRecorder
from ..engine.samples import Sample
from ..errors import ParascopeError
from ..hooks.activations import Activations, Row
from ..scope import Scope
from ..scoring.cosine import Embedder
from ..text.documents import Document, Paragraph
from ..text.sampling import Sampling
from ..viz.views import without_escapes


@dataclass(frozen=True)
class Forecast:
    paragraph: int
    text: str
    truth: str | None = None
    """The paragraph, once it has been written."""
    cosine: float | None = None


Event = str | Forecast
"""A piece of the text, a forecast before its paragraph, or the same with its score after it."""


@dataclass(frozen=True, repr=False)
class Watched:
    document: Document
    """If a callback stopped it, it ends before the forecast paragraph, and its `finish` is 'stopped'."""
    forecasts: pd.DataFrame

    def __repr__(self) -> str:
        return f"Watched({len(self.forecasts)} forecasts, finished by {self.document.finish})"


def print_event(event: Event) -> None:
    if isinstance(event, Forecast):
        is_new = event.cosine is None
        event = f"[forecast] {' '.join(event.text.split())}\n" if is_new else f"[cosine {event.cosine:.2f}]\n\n"
    print(without_escapes(event), end="", flush=True)


def near(topics: str | Sequence[str], embedder: Embedder, threshold: float = 0.35) -> Callable[[Forecast], bool]:
    """A callback that stops the writing when a forecast's cosine with one of the topics reaches `threshold`."""
    vectors = embedder.embed([topics] if isinstance(topics, str) else topics).vectors
    return lambda forecast: bool((vectors @ embedder.embed([forecast.text]).vectors[0]).max() >= threshold)


def watch(
    scope: Scope,
    prompt: str,
    decoder: Decoder,
    *,
    callback: Callable[[Forecast], bool | None] | None = None,
    show: Callable[[Event], None] | None = print_event,
    embedder: Embedder | None = None,
    decoding: Mapping[str, Any] | None = None,
    chat: bool = True,
    **settings: Any,
) -> Watched:
    """Write what `scope.write(prompt, **settings)` would, and forecast each paragraph before it is shown.

    `callback` gets each forecast, and stops the writing by returning True. `decoding` holds the decoder's settings.
    """
    if decoder.sees_truth:
        raise ParascopeError(f"{decoder.name} looks at the true paragraph, so it cannot forecast. Use another decoder.")
    decoding = {"max_tokens": 32, "seed": settings.get("seed", 0), "progress": False} | dict(decoding or {})
    start = scope.prompt_tokens(prompt, chat)
    sampling = scope.writing([start], **{"progress": False} | settings)
    if sampling.samples != 1 or Sampling.of(**decoding).samples != 1:
        raise ParascopeError("watch follows one document and makes one forecast a paragraph, so leave out `samples`.")
    embedder, recorder = (
        embedder or Embedder(device=scope.device),
        BoundaryRecorder(decoder.sites, scope.boundary),
    )
    with processes.alone(), scope.loop([start], sampling, observer=recorder) as loop:
        stream = _Stream(scope, prompt, loop.samples[0], recorder, embedder, show or (lambda event: None))
        while not stream.sample.finish:
            loop.proceed(until=stream.has_reached_a_boundary)
            while recorder.kept:
                acts = stream.take_boundary()
                forecast = stream.announce(decoder.decode(acts, **decoding)[0][0])
                if callback and callback(forecast):
                    return stream.result(acts.rows[0].position + 1 - len(start), "stopped")
        return stream.result(len(stream.sample.tokens), stream.sample.finish)


class _Stream:
    """Shows the text as it comes, but holds a paragraph back until it has been forecast."""

    def __init__(
        self,
        scope: Scope,
        prompt: str,
        sample: Sample,
        recorder: BoundaryRecorder,
        embedder: Embedder,
        show: Callable[[Event], None],
    ) -> None:
        self.sample, self._scope, self._prompt, self._recorder = sample, scope, prompt, recorder
        self._embedder, self._show = embedder, show
        self._forecasts: list[Forecast] = []
        self._shown = 0

    def has_reached_a_boundary(self) -> bool:
        if not self._recorder.kept:
            self._show_up_to(len(self.sample.text))
        return bool(self._recorder.kept)

    def take_boundary(self) -> Activations:
        """The next boundary, with a document that ends there."""
        _, count = key = min(self._recorder.kept)
        vectors, begun = self._recorder.kept.pop(key), self._document(count + 1)
        index, boundary = len(self._forecasts), begun.paragraphs[len(self._forecasts)].boundary
        self._show_up_to(self._scope.boundary.spans(begun.text)[index][0])
        self._score(begun)
        before = self._document(boundary + 1 - begun.prompt_length)
        before = replace(before, paragraphs=[*before.paragraphs[:index], Paragraph("", boundary, boundary + 1)])
        tensors = {site: vector[None, None] for site, vector in vectors.items()}
        if tensors and boundary + 1 != begun.prompt_length + count:  # its first character took several tokens
            tensors = self._scope.capture([before.tokens], list(vectors), at=-1).tensors
        return Activations(tensors, [Row(0, (boundary,), index)], self._scope.identity, {0: before})

    def announce(self, text: str) -> Forecast:
        self._forecasts.append(Forecast(len(self._forecasts), text))
        self._show(self._forecasts[-1])
        return self._forecasts[-1]

    def result(self, count: int, finish: str) -> Watched:
        document = self._document(count, finish)
        if finish != "stopped":
            self._show_up_to(len(self.sample.text))
            self._show("\n")
            self._score(document)
        columns = ["paragraph", "text", "truth", "cosine"]
        return Watched(document, pd.DataFrame(map(asdict, self._forecasts), columns=columns))

    def _document(self, count: int, finish: str | None = None) -> Document:
        return self._scope.document(self._prompt, list(self.sample.prompt), self.sample.tokens[:count], finish)

    def _score(self, document: Document) -> None:
        if self._forecasts:
            last = self._forecasts[-1]
            truth = document.paragraphs[last.paragraph].text
            cosine = float(self._embedder.cosine([truth], [last.text]).cosine[0])
            self._forecasts[-1] = replace(last, truth=truth, cosine=cosine)
            self._show(self._forecasts[-1])

    def _show_up_to(self, end: int) -> None:
        if end > self._shown:
            self._show(self.sample.text[self._shown : end])
            self._shown = end
