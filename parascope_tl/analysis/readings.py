"""What the explorer can read from a document's tokens, each beside the Python that gives the same result."""

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from itertools import count
from typing import Any, Literal, NamedTuple, Self

import einops

from ..decoders.base import Decoder
from ..decoders.continuation import Continuation, FirstTokenOnly
from ..decoders.guided import GuidedContinuation, LogitsOnly
from ..errors import ParascopeError
from ..hooks.activations import Activations, Row
from ..hooks.hook_points import layer_of
from ..hooks.interventions import Patch
from ..oracle.asking import Oracle
from ..scope import Scope
from ..text.boundaries import SENTENCE, BoundaryRule
from ..text.codec import Prompt, as_messages
from ..text.documents import Document
from ..text.sampling import SamplingOptions

LayerRange = tuple[int, int] | None
"""The first and the last layer, or None for all."""
Span = tuple[int, int]
"""The first and the last token."""
OnText = Callable[[str], None]
"""Gets the text so far after each generated token. It stops the work by raising."""

_WHOLE_ANSWER = BoundaryRule("answer", r"(?!)")
_NUMBERS = count()


@dataclass(frozen=True)
class Reader:
    """One way to read tokens. The page sends its fields as a list, in this order.

    Args:
        kind: A "patch" without a `source` is the unpatched continuation.
        name: The decoder's name, or the question.
        layers: The layers that are read or patched.
        candidates: The question's candidate answers.
        source: The number of the second document, and the token there that a patch comes from.
    """

    kind: Literal["keywords", "decoder", "question", "patch"]
    name: str = ""
    layers: LayerRange = None
    candidates: tuple[str, ...] = ()
    source: tuple[int, int] | None = None

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> Self:
        values: list[Any] = [tuple(field) if isinstance(field, list) else field for field in fields]
        return cls(*values)

    @property
    def label(self) -> str:
        return self.name or self.kind


class _BuiltIn(NamedTuple):
    make: Any
    is_control: bool
    note: str


_BUILT_IN = {
    entry.make.name: entry
    for entry in (
        _BuiltIn(GuidedContinuation, False, "From its keywords and states"),
        _BuiltIn(LogitsOnly, True, "Guided, from next-token odds alone"),
        _BuiltIn(Continuation, False, "From its states alone"),
        _BuiltIn(FirstTokenOnly, True, "Next-token odds pick the first token"),
    )
}


@dataclass(frozen=True)
class _Followed(BoundaryRule):
    """A stopping rule sees every token of any decoder, and unlike a hook it keeps the engine on its fast route."""

    on_text: OnText

    def is_complete(self, text: str) -> bool:
        self.on_text(self.first_unit(text))
        return super().is_complete(text)


class Methods:
    """A model with its decoders and oracles. The built-in ones are made on first use, for each range of layers."""

    def __init__(
        self,
        scope: Scope,
        decoders: Sequence[Decoder],
        controls: Sequence[Decoder],
        oracle: Oracle | None,
        decoding: SamplingOptions,
    ) -> None:
        self.scope, self.given_oracle, self.decoding = scope, oracle, decoding
        self.cards = [
            {"name": name, "note": entry.note, "isControl": entry.is_control, "narrows": not entry.is_control}
            for name, entry in _BUILT_IN.items()
        ]
        self._given: dict[str, tuple[Decoder, str]] = {}
        for argument, given in (("decoders", decoders), ("controls", controls)):
            for index, decoder in enumerate(given):
                self._add(decoder, f"{argument}[{index}]", is_control=argument == "controls")
        more = [site for reader in (*decoders, *controls) for site in reader.sites]
        self.sites = scope.sites([*scope.sites(), *more])
        self._made: dict[tuple[str, LayerRange], Any] = {}

    @property
    def has_trained_oracle(self) -> bool:
        return bool(self.given_oracle and self.given_oracle.adapter)

    @property
    def is_ready(self) -> bool:
        return all((name, None) in self._made for name in _BUILT_IN)

    def prepare(self) -> None:
        """Make the built-in decoders. For the keywords, that runs the model over some built-in text."""
        for name in _BUILT_IN:
            self.decoder(name)

    def forget(self) -> None:
        self._made = {}

    def decoder(self, name: str, layers: LayerRange = None) -> Decoder:
        return self._given[name][0] if name in self._given else self._once(name, _BUILT_IN[name].make, layers)

    def oracle(self, layers: LayerRange) -> Oracle:
        return self.given_oracle or self._once("oracle", Oracle.untrained, layers)

    def decoder_python(self, name: str, layers: LayerRange = None) -> str:
        if name in self._given:
            return f"decoder = {self._given[name][1]}  # as given to pt.explore"
        return f"decoder = pt.{_BUILT_IN[name].make.__name__}(scope{_keywords(_narrowed(layers))})"

    def oracle_python(self, layers: LayerRange) -> str:
        if self.given_oracle:
            return "# `oracle` is the one given to pt.explore"
        return f"oracle = pt.Oracle.untrained(scope{_keywords(_narrowed(layers))})"

    def _once(self, name: str, make: Callable[..., Any], layers: LayerRange) -> Any:
        if (name, layers) not in self._made:
            self._made[name, layers] = make(self.scope, **_narrowed(layers))
        return self._made[name, layers]

    def _add(self, decoder: Decoder, python: str, is_control: bool) -> None:
        if not isinstance(decoder, Decoder):
            raise ParascopeError(f"{python} is {decoder!r:.60}. Pass a Decoder, such as pt.Blind(scope).")
        name = decoder.name if decoder.name not in (*_BUILT_IN, *self._given) else f"{decoder.name} ({python})"
        layers = sorted({layer for layer in map(layer_of, decoder.sites) if layer is not None})
        note = f"Reads layers {layers[0]}–{layers[-1]}" if layers else "Reads no layer"
        note += ", and sees the true text" * decoder.sees_truth
        self._given[name] = decoder, python
        self.cards.append({"name": name, "note": note, "isControl": is_control, "narrows": False})


class Readings:
    """A document, and all that has been read from it. A reading is `{"value": ...}` or `{"error": text}`."""

    def __init__(self, methods: Methods, document: Document, thinking: bool | None) -> None:
        self.methods, self.scope, self.document, self._thinking = methods, methods.scope, document, thinking
        self.number = next(_NUMBERS)
        self.known: dict[Reader, dict[Span, dict[str, Any]]] = {}
        self.sources: dict[int, Readings] = {}
        """The second documents that patches come from, by number."""
        self._acts: Activations | None = None

    @property
    def is_captured(self) -> bool:
        return self._acts is not None

    def capture(self) -> Activations:
        """One pass gives every token's activations, so that no click waits for its context."""
        if self._acts is None:
            self._acts = self.scope.capture(self.document, self.methods.sites, at="all", progress=False)
        return self._acts

    def next_batch(self, reader: Reader, spans: Sequence[Span], size: int) -> list[Span]:
        """The first span that has no reading and, if that is a single token, the single tokens straight after it."""
        known, batch = self.known.get(reader, {}), list[Span]()
        for span in (span for span in spans if span not in known):
            if batch and (len(batch) == size or span != (batch[-1][0] + 1,) * 2 or reader.kind == "patch"):
                break
            batch.append(span)
        return batch

    def read(self, reader: Reader, batch: Sequence[Span], on_text: OnText = lambda text: None) -> None:
        """Compute and remember a batch from `next_batch`."""
        first, last = batch[0][0], batch[-1][1]
        settings: Any = {"first_row": first, "progress": False}  # so that a token's draws do not depend on its batch
        if reader.kind == "patch":
            values = self._continue(reader, last, self._decoding(on_text) | settings)
        elif reader.kind == "question":
            acts = self.capture()[first : last + 1]
            values = self._ask(reader, acts if len(batch) == len(acts) else _as_one_row(acts), on_text)
        elif reader.kind == "decoder":
            decoder = self.methods.decoder(reader.name, reader.layers)
            texts = decoder.decode(self.capture()[first : last + 1], **self._decoding(on_text) | settings)
            values = [samples[0] for samples in texts]
        else:
            guided: Any = self.methods.decoder(GuidedContinuation.name)
            values = guided.keywords(self.capture()[first : last + 1])
        self.known.setdefault(reader, {}).update(
            {span: {"value": value} for span, value in zip(batch, values, strict=True)}
        )

    def fail(self, reader: Reader, spans: Sequence[Span], error: Exception) -> None:
        known = self.known.setdefault(reader, {})
        known.update({span: {"error": describe_error(error)} for span in spans if span not in known})

    def forget_errors(self) -> None:
        for known in list(self.known.values()):
            for span in [span for span, reading in list(known.items()) if "error" in reading]:
                del known[span]

    def python(self, reader: Reader) -> str:
        """Lines that print the reading, given `scope`, `doc` and the tokens `first` to `last`."""
        methods, decoding = self.methods, _keywords(self.methods.decoding)
        decoding += ", first_row=last" * (methods.decoding["temperature"] > 0)
        if reader.kind == "keywords":
            lines = ["acts = scope.capture(doc, at=last)", "print(pt.GuidedContinuation(scope).keywords(acts)[0])"]
        elif reader.kind == "decoder":
            lines = [
                methods.decoder_python(reader.name, reader.layers),
                "acts = scope.capture(doc, decoder.sites, at=last)",
                f"print(decoder.decode(acts{decoding})[0][0])",
            ]
        elif reader.kind == "question":
            lines = [methods.oracle_python(reader.layers), *self._question_python(reader)]
        else:
            lines = [
                *self._patch_python(reader),
                f"(sample,) = scope.generate([doc.tokens[: last + 1]], hooks=hooks, stop=scope.boundary{decoding})",
                "print(sample.text)",
            ]
        return "\n".join(lines)

    def message(self, reader: Reader, readings: dict[Span, dict[str, Any]]) -> dict[str, Any]:
        """Readings as the page takes them."""
        rows = [[*span, reading] for span, reading in readings.items()]
        about = {"document": self.number, "reader": astuple(reader), "python": self.python(reader)}
        return {"type": "readings", **about, "rows": rows}

    def messages(self) -> list[dict[str, Any]]:
        return [self.message(reader, dict(known)) for reader, known in list(self.known.items())]

    @cached_property
    def description(self) -> dict[str, Any]:
        """The document as the page takes it."""
        document = self.document
        return {
            "number": self.number,
            "pieces": document.pieces,
            "promptLength": document.prompt_length,
            "isWritten": document.finish is not None,
            "turns": [{"role": turn.role, "start": turn.start, "end": turn.end} for turn in document.turns],
            "paragraphs": [{"boundary": unit.boundary, "end": unit.end} for unit in document.paragraphs],
            "messages": as_messages(self.prompt),
            "python": f"doc = {self.document_python}",
        }

    @cached_property
    def prompt(self) -> Prompt:
        """What the document answers. A last message of the assistant's is a prefill."""
        messages = [{"role": turn.role, "content": turn.text} for turn in self.document.turns]
        for reply in messages[-1:]:
            reply["content"] = reply["content"].removesuffix(self.document.text)
        messages = messages if messages and messages[-1]["content"] else messages[:-1]
        return messages if [message["role"] for message in messages] not in ([], ["user"]) else self.document.prompt

    @property
    def chat(self) -> bool:
        """Whether the prompt went through a template. A stored document may have done so and have no turns."""
        document = self.document
        is_plain = "".join(document.pieces[: document.prompt_length]).endswith(document.prompt)
        return self.scope.has_chat_template and (bool(document.turns) or not is_plain)

    @cached_property
    def document_python(self) -> str:
        """Sampled ids are not always those that their text is cut into. Then they are spelt out."""
        document, options = self.document, dict[str, Any]()
        options |= {"chat": False} if self.scope.has_chat_template and not self.chat else {}
        options |= {} if self._thinking is None else {"thinking": self._thinking}
        text = "".join(document.pieces[document.prompt_length :])
        try:
            if self.scope.read(self.prompt, text, **options).tokens == document.tokens:
                return f"scope.read({self.prompt!r}, {text!r}{_keywords(options)})"
        except ParascopeError:  # a blank reply
            pass
        return f"pt.Document.from_dict({document.to_dict()!r})"

    def _decoding(self, on_text: OnText) -> Any:
        return self.methods.decoding | {"stop": _followed(self.scope.boundary, on_text)}

    def _ask(self, reader: Reader, acts: Activations, on_text: OnText) -> list[Any]:
        oracle = self.methods.oracle(reader.layers)
        if reader.candidates:
            return oracle.probabilities(acts, reader.name, reader.candidates).to_numpy(float).round(4).tolist()
        opening = "" if oracle.adapter else f"{oracle.opening(reader.name)} "
        stop = _followed(_WHOLE_ANSWER if oracle.adapter else SENTENCE, lambda text: on_text(opening + text))
        tokens = self.methods.decoding["max_tokens"]
        answers = oracle.ask(acts, reader.name, max_tokens=tokens, stop=stop, progress=False)
        return [opening + answer for answer in answers]

    def _question_python(self, reader: Reader) -> list[str]:
        lines = ["acts = scope.capture(doc, oracle.sites, at=[list(range(first, last + 1))])"]
        if reader.candidates:
            return [*lines, f"print(oracle.probabilities(acts, {reader.name!r}, {list(reader.candidates)!r}))"]
        opening = "" if self.methods.has_trained_oracle else "oracle.opening(question), "
        answer = f"oracle.ask(acts, question, max_tokens={self.methods.decoding['max_tokens']})[0]"
        return [*lines, f"question = {reader.name!r}", f"print({opening}{answer})"]

    def _continue(self, reader: Reader, last: int, settings: Any) -> list[Any]:
        hooks = []
        if reader.source:
            source = self.sources[reader.source[0]].capture()[reader.source[1]]
            sites = self.scope.sites(**_narrowed(reader.layers))
            hooks = [Patch(site, at=-1, value=source[site]) for site in sites]
        return [self.scope.generate([self.document.tokens[: last + 1]], hooks=hooks, **settings)[0].text]

    def _patch_python(self, reader: Reader) -> list[str]:
        if not reader.source:
            return ["hooks = []"]
        return [
            f"second = {self.sources[reader.source[0]].document_python}",
            f"source = scope.capture(second, at={reader.source[1]}{_keywords(_narrowed(reader.layers))})",
            "hooks = [pt.Patch(site, at=-1, value=source[site]) for site in source.sites]",
        ]


def describe_error(error: Exception) -> str:
    return str(error) if isinstance(error, ParascopeError) else f"{type(error).__name__}: {error}"


def _followed(rule: BoundaryRule, on_text: OnText) -> BoundaryRule:
    return _Followed(rule.name, rule.separator, on_text)


def _narrowed(layers: LayerRange) -> dict[str, Any]:
    return {"layers": range(layers[0], layers[1] + 1)} if layers else {}


def _keywords(options: Any) -> str:
    return "".join(f", {name}={value!r}" for name, value in options.items())


def _as_one_row(acts: Activations) -> Activations:
    tensors = {site: einops.rearrange(acts[site], "token 1 ... -> 1 token ...") for site in acts.sites}
    return replace(acts, tensors=tensors, rows=[Row(0, tuple(row.position for row in acts.rows))])
