"""Token views through circuitsvis, offline, with all text escaped."""

import html
import json
import math
import re
import uuid
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

from ..errors import ParascopeError

BOUNDARY_MARK = "▌"


@dataclass(frozen=True)
class View:
    """A circuitsvis component. It displays in Jupyter, and a report can hold any number of them."""

    component: str
    props: dict[str, Any]

    def fragment(self) -> str:
        """HTML for a page that already has `bundle()`."""
        name = f"view-{uuid.uuid4().hex}"
        props = json.dumps(self.props).replace("<", "\\u003c")
        return (
            f'<div id="{name}" class="tex2jax_ignore mathjax_ignore"></div>'
            f'<script>CircuitsVis.render("{name}", CircuitsVis.{self.component}, {props})</script>'
        )

    def _repr_html_(self) -> str:
        # Each output carries the bundle, because notebook front ends may isolate outputs or clear one.
        return bundle() + self.fragment()


@cache
def bundle() -> str:
    script = files("circuitsvis").joinpath("dist/cdn/iife.js").read_text(encoding="utf-8")
    script = re.sub(r"//# sourceMappingURL=.*", "", script).replace("</script", "<\\/script")
    return f"<script>{script}\nwindow.CircuitsVis = CircuitsVis;</script>"


def token_view(pieces: Sequence[str], scores: Sequence[float] | None = None, marked: Collection[int] = ()) -> View:
    """Tokens coloured by score, blue for positive and red for negative, with a mark after the `marked` ones."""
    values = [float(index in marked) for index in range(len(pieces))] if scores is None else list(map(float, scores))
    if len(values) != len(pieces) or not all(map(math.isfinite, values)):
        raise ParascopeError(
            f"Give one finite score per token: there are {len(pieces)} tokens and {len(values)} scores."
        )
    tokens = [_as_html(piece, BOUNDARY_MARK * (index in marked)) for index, piece in enumerate(pieces)]
    return View("ColoredTokens", {"tokens": tokens, "values": values, **_scale(values)})


def sample_view(
    samples: Sequence[Sequence[Sequence[tuple[str, float]]]],
    outer: tuple[str, Sequence[str]],
    inner: tuple[str, Sequence[str]],
) -> View:
    """Texts coloured by score and chosen by two menus, each a name and its labels: `samples[outer][inner]`."""
    words = [[[_words(text) for text, _ in group] for group in groups] for groups in samples]
    scores = [[[[score] * len(_words(text)) for text, score in group] for group in groups] for groups in samples]
    menus = {
        "zerothDimensionName": outer[0],
        "zerothDimensionLabels": list(outer[1]),
        "firstDimensionName": inner[0],
        "firstDimensionLabels": list(inner[1]),
    }
    return View("TopkSamples", {"tokens": words, "activations": scores, **menus})


def _words(text: str) -> list[str]:
    return [_as_html(word) for word in re.findall(r"\s*\S+", text)] or ["(empty)"]


def _as_html(piece: str, mark: str = "") -> str:
    """circuitsvis puts a token into the page as HTML, and breaks the line after it once per newline."""
    return html.escape(piece, quote=False).replace("\n", "↵") + mark + "\n" * piece.count("\n")


def _scale(values: Sequence[float]) -> dict[str, float]:
    largest = max(map(abs, values), default=0) or 1.0
    return {"minValue": -largest, "maxValue": largest}
