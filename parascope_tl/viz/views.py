"""Showing a model's text safely: as circuitsvis views, offline and escaped, or in a terminal."""

import base64
import gzip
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
_LIBRARY = "window.parascopeCircuitsVis"


@dataclass(frozen=True)
class View:
    """A circuitsvis component. It displays in Jupyter, and a report can hold any number of them.

    Args:
        component: The component's name in circuitsvis.
        props: Its properties.
        legend: HTML to put above it.
    """

    component: str
    props: dict[str, Any]
    legend: str = ""

    def fragment(self) -> str:
        """HTML for a page that already has `bundle()`."""
        name = f"view-{uuid.uuid4().hex}"
        render = f'library.render("{name}", library.{self.component}, {script_json(self.props)})'
        return (
            f'{self.legend}<div id="{name}" class="tex2jax_ignore mathjax_ignore"></div>'
            f"<script>{_LIBRARY}.then(library => {render})</script>"
        )

    def _repr_html_(self) -> str:
        # Each output carries the bundle. Were it in one output only, rerunning or clearing that cell would blank the
        # other views when the notebook is next opened, and some front ends give each output a frame of its own.
        return bundle() + self.fragment()


def script_json(value: Any) -> str:
    """JSON that no text within it can break out of a script element with."""
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")


@cache
def bundle() -> str:
    """circuitsvis, compressed. A page unpacks and runs it once, however many copies it has."""
    code = files("circuitsvis").joinpath("dist/cdn/iife.js").read_text(encoding="utf-8")
    code = re.sub(r"//# sourceMappingURL=.*", "", code) + "\nreturn CircuitsVis"
    packed = base64.b64encode(gzip.compress(code.encode(), mtime=0)).decode()
    stream = f'new Response(Uint8Array.from(atob("{packed}"), byte => byte.charCodeAt(0))).body'
    text = f'new Response({stream}.pipeThrough(new DecompressionStream("gzip"))).text()'
    return f"<script>{_LIBRARY} ??= {text}.then(code => new Function(code)())</script>"


def token_view(
    pieces: Sequence[str],
    scores: Sequence[float] | None = None,
    marked: Collection[int] = (),
    *,
    limit: float | None = None,
    label: str = "score",
) -> View:
    """Show tokens coloured by score: blue for positive, red for negative, under a legend.

    Args:
        pieces: The text of each token.
        scores: One for each token. Without them, the marked tokens are coloured.
        marked: The indices of the tokens that get a bar after them.
        limit: The score that gets the full colour. Fix it to compare views; cosines take 1. By default it is the
            largest score in size.
        label: What the scores are, for the legend.
    """
    values = [float(index in marked) for index in range(len(pieces))] if scores is None else list(map(float, scores))
    if len(values) != len(pieces) or not all(map(math.isfinite, values)):
        raise ParascopeError(
            f"Give one finite score per token: there are {len(pieces)} tokens and {len(values)} scores."
        )
    limit = (max(map(abs, values), default=0) or 1.0) if limit is None else limit
    tokens = [_as_html(piece, BOUNDARY_MARK * (index in marked)) for index, piece in enumerate(pieces)]
    props = {"tokens": tokens, "values": values, "minValue": -limit, "maxValue": limit}
    return View("ColoredTokens", props, "" if scores is None else _legend(label, limit))


def sample_view(
    samples: Sequence[Sequence[Sequence[tuple[str, float]]]],
    outer: tuple[str, Sequence[str]],
    inner: tuple[str, Sequence[str]],
    *,
    limit: float = 1.0,
    label: str = "score",
) -> View:
    """Show groups of texts, each text coloured by its score, with two menus that choose the group.

    Args:
        samples: `samples[outer][inner]` is a group: a list of texts, each with its score.
        outer: The first menu's name and labels.
        inner: The second menu's name and labels.
        limit: The score that gets the full colour, in every group.
        label: What the scores are, for the legend.
    """
    # The component scales each group to its own extremes, so each ends with a row that holds the scale's ends.
    scale = [(f"(scale: {-limit:g}", -limit), (" to", 0.0), (f" {limit:g})", limit)]
    rows = [
        [[*([(word, score) for word in _words(text)] for text, score in group), scale] for group in groups]
        for groups in samples
    ]
    words, scores = (
        [[[[cell[side] for cell in row] for row in group] for group in groups] for groups in rows] for side in (0, 1)
    )
    menus = {
        "zerothDimensionName": outer[0],
        "zerothDimensionLabels": list(outer[1]),
        "firstDimensionName": inner[0],
        "firstDimensionLabels": list(inner[1]),
    }
    return View("TopkSamples", {"tokens": words, "activations": scores, **menus}, _legend(label, limit))


def _words(text: str) -> list[str]:
    return [_as_html(word) for word in re.findall(r"\s*\S+", text)] or ["(empty)"]


def _as_html(piece: str, mark: str = "") -> str:
    """circuitsvis puts a token into the page as HTML, and breaks the line after it once per newline."""
    return html.escape(piece, quote=False).replace("\n", "↵") + mark + "\n" * piece.count("\n")


def _legend(label: str, limit: float) -> str:
    if not 0 < limit < math.inf:
        raise ParascopeError(f"limit must be a positive number, not {limit}.")
    # circuitsvis mixes its colours in Lab space too.
    bar = (
        "width: 12em; height: 0.9em; border: 1px solid #ccc; background: linear-gradient(90deg in lab, red, #fff, blue)"
    )
    return (
        '<div class="tex2jax_ignore mathjax_ignore" style="display: flex; align-items: center; gap: 0.5em; '
        f'font-size: 13px; margin: 0.5em 0"><span>{html.escape(label)}:</span>'
        f'<span>{-limit:.3g}</span><span style="{bar}"></span><span>{limit:.3g}</span></div>'
    )


def without_escapes(text: str) -> str:
    """Control characters could move the cursor or retitle the window."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)
