"""Forecasting each paragraph while the model writes."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, fields, replace
from typing import Unpack

import pandas as pd

from .. import processes
from ..decoders.base import Decoder
from ..defaults import DOCUMENT_TOKENS
from ..errors import ParascopeError
from ..hooks.interventions import Hook
from ..scope import Scope
from ..scoring.cosine import Embedder
from ..text.codec import Prompt
from ..text.documents import Document, Part, cut, require_part
from ..text.sampling import Sampling, SamplingOptions, shows_sampling
from ..viz.views import without_escapes


@dataclass(frozen=True)
class Forecast:
    """A decoder's guess at a paragraph, made before the model wrote it.

    Args:
        paragraph: The paragraph's number.
        text: The guess.
        truth: The paragraph, once it has been written.
        cosine: Between the two, once it has been written.
        part: Whether the paragraph is "reasoning" or "answer".
    """

    paragraph: int
    text: str
    truth: str | None = None
    cosine: float | None = None
    part: Part = "answer"


Event = str | Forecast
"""A piece of the text, a forecast before its paragraph, or the same with its score after it."""


@dataclass(frozen=True, repr=False)
class Watched:
    """What `watch` gives.

    Args:
        document: If a callback stopped it, it ends before the forecast paragraph, and its `finish` is "stopped".
        forecasts: A row for each `Forecast`.
    """

    document: Document
    forecasts: pd.DataFrame

    def __repr__(self) -> str:
        return f"Watched({len(self.forecasts)} forecasts, finished by {self.document.finish})"


def print_event(event: Event) -> None:
    if isinstance(event, Forecast):
        is_new = event.cosine is None
        event = f"[forecast] {' '.join(event.text.split())}\n" if is_new else f"[cosine {event.cosine:.2f}]\n\n"
    print(without_escapes(event), end="", flush=True)


def near(topics: str | Sequence[str], embedder: Embedder, threshold: float = 0.35) -> Callable[[Forecast], bool]:
    """A callback for `watch` that stops the writing when a forecast comes near a topic.

    Args:
        topics: One text or several.
        embedder: What measures the cosine.
        threshold: The cosine with any of the topics at which it stops.
    """
    vectors = embedder.embed([topics] if isinstance(topics, str) else topics).vectors
    return lambda forecast: bool((vectors @ embedder.embed([forecast.text]).vectors[0]).max() >= threshold)


@shows_sampling(max_tokens=DOCUMENT_TOKENS, progress=False)
def watch(
    scope: Scope,
    prompt: Prompt,
    decoder: Decoder,
    *,
    callback: Callable[[Forecast], bool | None] | None = None,
    show: Callable[[Event], None] | None = print_event,
    embedder: Embedder | None = None,
    decoding: SamplingOptions | None = None,
    chat: bool | None = None,
    thinking: bool | None = None,
    part: Part | None = None,
    hooks: Sequence[Hook] = (),
    **settings: Unpack[SamplingOptions],
) -> Watched:
    """Write what `scope.write` would, and forecast each paragraph before it is shown.

    Args:
        scope: The model that writes. Its boundary rule says what a paragraph is.
        prompt: A text or a conversation.
        decoder: What makes the forecasts.
        callback: Gets each forecast, and stops the writing by returning True.
        show: Gets the text as it comes, each forecast, and the forecast again with its score. By default it prints.
        embedder: What scores the forecasts.
        decoding: The decoder's sampling settings. By default it writes up to 32 tokens.
        chat: As in `Scope.write`.
        thinking: As in `Scope.write`.
        part: Forecast only the "reasoning" or only the "answer". By default both.
        hooks: Edits for the writing. The decoder runs without them.
        **settings: The fields of `Sampling`, for the writing.
    """
    if decoder.sees_truth:
        raise ParascopeError(f"{decoder.name} looks at the true paragraph, so it cannot forecast. Use another decoder.")
    require_part(part)
    defaults: SamplingOptions = {"max_tokens": 32, "seed": settings.get("seed", 0), "progress": False}
    decoding = defaults | (decoding or {})
    if settings.get("samples", 1) != 1 or Sampling.of(**decoding).samples != 1:
        raise ParascopeError("watch follows one document and makes one forecast a paragraph, so leave out `samples`.")
    display = _Display(embedder or Embedder(device=scope.device), show or (lambda event: None))
    pauses = scope.stream(
        prompt, decoder.sites, on_text=display.text, chat=chat, thinking=thinking, hooks=hooks, **settings
    )
    with processes.alone(), closing(pauses):  # type: ignore[type-var]
        for document, acts in pauses:
            if acts is None:
                break
            (_, index), boundary = acts.sources[0], acts.rows[0].position
            display.text(document.text[: scope.boundary.spans(document.text)[index][0]])
            display.score(document)
            if part not in (None, document.paragraphs[index].part):
                continue
            # The decoder gets nothing of the paragraph that has begun.
            before, unwritten = (
                cut(document, boundary + 1),
                replace(document.paragraphs[index], text="", end=boundary + 1),
            )
            seen = replace(before, paragraphs=[*document.paragraphs[:index], unwritten])
            forecast = Forecast(
                index, decoder.decode(replace(acts, documents={0: seen}), **decoding)[0][0], part=unwritten.part
            )
            display.announce(forecast)
            if callback and callback(forecast):
                return Watched(replace(before, finish="stopped"), display.table())
    display.text(document.text + "\n")
    display.score(document)
    return Watched(document, display.table())


class _Display:
    """Shows the text as it comes, and the forecasts between its paragraphs."""

    def __init__(self, embedder: Embedder, show: Callable[[Event], None]) -> None:
        self.forecasts: list[Forecast] = []
        self._embedder, self._show, self._shown = embedder, show, 0

    def text(self, so_far: str) -> None:
        if len(so_far) > self._shown:
            self._show(so_far[self._shown :])
            self._shown = len(so_far)

    def announce(self, forecast: Forecast) -> None:
        self.forecasts.append(forecast)
        self._show(forecast)

    def score(self, document: Document) -> None:
        """The latest forecast, whose paragraph is now whole."""
        for last in (forecast for forecast in self.forecasts[-1:] if forecast.truth is None):
            truth = document.paragraphs[last.paragraph].text
            cosine = float(self._embedder.cosine([truth], [last.text]).cosine[0])
            self.forecasts[-1] = replace(last, truth=truth, cosine=cosine)
            self._show(self.forecasts[-1])

    def table(self) -> pd.DataFrame:
        return pd.DataFrame(map(asdict, self.forecasts), columns=[column.name for column in fields(Forecast)])
