"""One HTML page that needs no other file and no connection."""

import base64
from typing import TYPE_CHECKING, Any

import pandas as pd
from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure

from .plots import png
from .views import View, bundle

if TYPE_CHECKING:
    from .explorer import ExplorerView

_TEMPLATES = Environment(loader=PackageLoader("parascope_tl", "viz"), autoescape=True)


class Report:
    """One HTML page, built by adding parts in reading order. Everything given as text is shown as text.

    Args:
        title: The page's heading.
    """

    def __init__(self, title: str) -> None:
        self.title = title
        self.figures: dict[str, bytes] = {}
        """Each figure's PNG, by name."""
        self._parts: list[tuple[str, Any]] = []

    def section(self, heading: str, text: str = "") -> None:
        """Start a section.

        Args:
            heading: Its heading.
            text: Its first paragraph.
        """
        self._parts.append(("heading", heading))
        self.text(text)

    def text(self, text: str) -> None:
        """Add a paragraph.

        Args:
            text: Plain text.
        """
        self._parts.append(("text", text))

    def table(self, table: pd.DataFrame) -> None:
        """Add a table.

        Args:
            table: Its columns are shown, and not its index.
        """
        rows = [[format_cell(cell) for cell in row] for row in table.itertuples(index=False)]
        self._parts.append(("table", {"header": list(table.columns), "rows": rows}))

    def figure(self, name: str, plot: Figure, caption: str) -> None:
        """Add a figure.

        Args:
            name: Its key in `figures`, and the name of its PNG file in an experiment's folder.
            plot: Any matplotlib figure.
            caption: The text below it.
        """
        self.figures[name] = png(plot)
        self._parts.append(("figure", {"png": base64.b64encode(self.figures[name]).decode(), "caption": caption}))

    def view(self, view: "View | ExplorerView") -> None:
        """Add an interactive view.

        Args:
            view: What a `show` method or `Explorer.view` returns.
        """
        self._parts.append(("view" if isinstance(view, View) else "explorer", view.fragment()))

    def html(self) -> str:
        """The whole page, which needs no other file and no connection."""
        kinds = {kind for kind, _ in self._parts}
        return _TEMPLATES.get_template("report.html").render(
            title=self.title,
            parts=self._parts,
            scripts=bundle() if "view" in kinds else "",
            themes="light" if kinds & {"view", "figure"} else "light dark",  # those are drawn on white
        )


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
