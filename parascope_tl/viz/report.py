"""One HTML page that needs no other file and no connection."""

import base64
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader

from .plots import Plot
from .views import View, bundle

_TEMPLATES = Environment(loader=PackageLoader("parascope_tl", "viz"), autoescape=True)


@dataclass
class Report:
    """Add parts in reading order. Everything given as text is shown as text."""

    title: str
    figures: dict[str, bytes] = field(default_factory=dict)
    """Each figure's PNG, by name."""
    _parts: list[tuple[str, Any]] = field(default_factory=list)

    def section(self, heading: str, text: str = "") -> None:
        self._parts.append(("heading", heading))
        self.text(text)

    def text(self, text: str) -> None:
        self._parts.append(("text", text))

    def table(self, table: pd.DataFrame) -> None:
        rows = [[format_cell(cell) for cell in row] for row in table.itertuples(index=False)]
        self._parts.append(("table", {"header": list(table.columns), "rows": rows}))

    def figure(self, name: str, plot: Plot, caption: str) -> None:
        self.figures[name] = plot.png()
        self._parts.append(("figure", {"png": base64.b64encode(self.figures[name]).decode(), "caption": caption}))

    def view(self, view: View) -> None:
        self._parts.append(("view", view.fragment()))

    def html(self) -> str:
        scripts = bundle() if any(kind == "view" for kind, _ in self._parts) else ""
        return _TEMPLATES.get_template("report.html").render(title=self.title, parts=self._parts, scripts=scripts)


def format_cell(cell: Any) -> str:
    if cell is None or cell is pd.NA or cell != cell:
        return "–"
    return f"{cell:.3f}" if isinstance(cell, float) else str(cell)


def with_intervals(summary: pd.DataFrame, digits: int = 3) -> pd.Series:
    """Each row's mean, low and high as one text."""

    def text(row: Any) -> str:
        mean, low, high = (f"{row[name]:.{digits}f}" for name in ("mean", "low", "high"))
        return "–" if mean == "nan" else mean if low == "nan" else f"{mean} [{low}, {high}]"

    return summary.apply(text, axis="columns")
