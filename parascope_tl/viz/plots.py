"""Figures from tables."""

import io
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]


class Plot(Figure):
    """A figure that displays in Jupyter without pyplot, and never reads a label as mathematics."""

    def png(self) -> bytes:
        for text in self.findobj(Text):
            text.set_parse_math(False)
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=130, bbox_inches="tight")
        return buffer.getvalue()

    _repr_png_ = png


def panels(count: int, columns: int = 2, height: float = 3.5, **sharing: bool) -> tuple[Plot, list[Axes]]:
    columns = min(columns, count)
    rows = -(-count // columns)
    figure = Plot(figsize=(max(7.0, 5.2 * columns), height * rows + 0.4), layout="constrained")
    grid = list(figure.subplots(rows, columns, squeeze=False, **sharing).flat)  # type: ignore[call-overload]
    for axes in grid:
        axes.spines[["top", "right"]].set_visible(False)
    for unused in grid[count:]:
        unused.remove()
    return figure, grid[:count]


def curves(table: pd.DataFrame, x: str, line: str, panel: str, x_label: str, y_label: str) -> Plot:
    """`mean` with its `low` to `high` band against `x`; also `best` and a line at `mark` if there are such."""
    figure, grid = panels(table[panel].nunique(), sharey=True)
    for axes, (title, part) in zip(grid, table.groupby(panel, sort=False), strict=True):
        for colour, (label, curve) in zip(COLOURS, part.groupby(line, sort=False), strict=False):
            axes.plot(curve[x], curve["mean"], color=colour, marker=".", label=f"{label}: mean, 95% interval")
            axes.fill_between(curve[x], curve["low"], curve["high"], color=colour, alpha=0.2, linewidth=0)
            if "best" in curve:
                axes.plot(curve[x], curve["best"], ":", color=colour, label=f"best of {curve['n'].max()}")
        if "mark" in part and part["mark"].notna().any():
            mark = part["mark"].max()
            axes.axvline(mark, color="grey", linestyle="--", linewidth=1, label=f"switch at {mark:g}")
        axes.set_title(textwrap.fill(str(title), 60), fontsize=10)
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.locator_params(axis="x", integer=True)
        columns = 1 if len(grid) > 1 and part[line].nunique() > 2 else 2
        axes.legend(fontsize=7.5, frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.22), ncols=columns)
    return figure


def dots(
    table: pd.DataFrame, row: str, series: str, panel: str, x_label: str, mark: tuple[float, str] | None = None
) -> Plot:
    """`mean` with its `low` to `high` bar, for each `series` within each `row`. `mark` is a level and its name."""
    names = list(table[series].unique())
    most = table.groupby(panel)[row].nunique().max()
    figure, grid = panels(table[panel].nunique(), height=1.9 + most * (0.2 + 0.13 * len(names)), sharex=True)
    for axes, (title, part) in zip(grid, table.groupby(panel, sort=False), strict=True):
        rows = list(part[row].unique())
        for number, name in enumerate(names):
            own = part[part[series] == name]
            places = [rows.index(value) + 0.8 * ((number + 0.5) / len(names) - 0.5) for value in own[row]]
            errors = np.abs(own[["low", "high"]].T.to_numpy(float) - own["mean"].to_numpy(float))
            style: dict[str, Any] = {
                "color": COLOURS[number % len(COLOURS)],
                "marker": "osD"[number // len(COLOURS) % 3],
            }
            axes.errorbar(own["mean"], places, xerr=errors, linestyle="", markersize=4, label=str(name), **style)
        if mark:
            axes.axvline(mark[0], color="grey", linestyle="--", linewidth=1, label=mark[1])
        for between in range(1, len(rows)):
            axes.axhline(between - 0.5, color="lightgrey", linewidth=0.5)
        axes.set_yticks(range(len(rows)), map(str, rows))
        axes.set(title=str(title), xlabel=x_label, ylim=(len(rows) - 0.5, -0.5))
    figure.legend(*grid[0].get_legend_handles_labels(), fontsize=8, frameon=False, loc="outside lower center", ncols=4)
    return figure


def violins(
    table: pd.DataFrame, by: str, scores: Sequence[str], summaries: Sequence[pd.DataFrame], truth: str = "paragraph"
) -> Plot:
    """The spread of each score for each value of `by`, with the mean and interval from its summary."""
    names = list(table[by].unique())
    figure, grid = panels(len(scores), height=0.8 + 0.38 * len(names), sharey=True)
    for axes, score, summary in zip(grid, scores, summaries, strict=True):
        spreads = [table.loc[table[by] == name, score].dropna() for name in names]
        axes.violinplot(spreads, range(len(names)), orientation="horizontal", widths=0.9, showextrema=False)
        means = summary.set_index(by).loc[names]
        errors = np.abs(means[["low", "high"]].T.to_numpy() - means["mean"].to_numpy())
        axes.errorbar(means["mean"], range(len(names)), xerr=errors, fmt="k.", capsize=3)
        axes.set_xlabel(f"{score} with the true {truth} (dot: mean, 95% interval)")
        axes.set_yticks(range(len(names)), names)
        axes.grid(axis="x", alpha=0.3)
    grid[0].invert_yaxis()
    return figure


def cumulative_bars(shares: pd.DataFrame) -> Plot:
    """For each `dimension` and `method`, the `share` of verdicts at or above each `level`."""
    height = 1.2 + 0.25 * shares.method.nunique()
    figure, grid = panels(shares.dimension.nunique(), columns=3, height=height, sharey=True)
    for axes, (dimension, part) in zip(grid, shares.groupby("dimension", sort=False), strict=True):
        for level, bars in part.groupby("level"):
            colour = colormaps["Blues"](0.15 + 0.8 * level / part.level.max())
            axes.barh(bars.method, bars.share.fillna(0), color=colour, label=f"≥ {level}")
        axes.set(title=dimension, xlim=(0, 1), xlabel="share of applicable verdicts")
        axes.legend(fontsize=7.5, frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    grid[0].invert_yaxis()
    return figure
