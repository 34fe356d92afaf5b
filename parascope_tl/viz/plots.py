"""Figures from tables."""

import io
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import ScaledTranslation

from ..errors import ParascopeError

Ax = Axes | Sequence[Axes] | np.ndarray | None
"""Where to draw: matplotlib axes, one for each panel, or None for a new figure."""

# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]

_LEGEND_POINTS = 8
_MOST_TICKS = 32
_GUIDE: dict[str, Any] = {"color": "grey", "linestyle": "--", "linewidth": 1}
_LITERAL: Any = {"text.parse_math": False}  # a dollar sign in a label starts no formula


class Plot(Figure):
    """A figure that displays in Jupyter without pyplot."""

    def png(self) -> bytes:
        """The figure as a PNG file's bytes."""
        return png(self)

    _repr_png_ = png


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130, bbox_inches="tight")
    return buffer.getvalue()


@rc_context(_LITERAL)
def curves(
    table: pd.DataFrame,
    x: str,
    line: str,
    panel: str,
    x_label: str,
    y_label: str,
    *,
    level: tuple[float, str] | None = None,
    ax: Ax = None,
) -> Figure:
    """Draw means as lines, with their intervals as bands.

    Args:
        table: Has the columns `mean`, `low` and `high`. If it has `best` and `n`, the best of n is a dotted line.
            If it has `mark`, `mark_low`, `mark_high` and `mark_label`, each line gets that place on the x axis marked.
        x: The column along the x axis.
        line: The column whose values each get a line.
        panel: The column whose values each get a panel.
        x_label: The label of the x axis.
        y_label: The label of the y axis.
        level: A height to mark, and its name.
        ax: Axes to draw on, one for each panel. By default a new figure is made.
    """
    figure, grid = _panels(ax, table[panel].nunique(), height=3.8, sharey=True)
    every = list(table[line].unique())
    for axes, (title, part) in zip(grid, table.groupby(panel, sort=False), strict=True):
        names = every if len(every) <= len(COLOURS) else list(part[line].unique())
        for name, curve in part.groupby(line, sort=False):
            _curve(axes, curve, x, str(name), _style(names.index(name)))
        if "best" in part:
            axes.plot([], [], ":", color="grey", label=f"best of {part['n'].max()}")
        if level:
            axes.axhline(level[0], label=level[1], **_GUIDE)
        axes.set_title(textwrap.fill(str(title), 60), fontsize=10)
        axes.set(xlabel=x_label, ylabel=f"{y_label}\n(mean, 95% interval)")
        axes.locator_params(axis="x", integer=bool((table[x] % 1 == 0).all()))
    _legends(grid, figure if ax is None else None)
    return figure


def _curve(axes: Axes, curve: pd.DataFrame, x: str, name: str, style: dict[str, Any]) -> None:
    colour, first = style["color"], curve.iloc[0]
    is_marked = pd.notna(first.get("mark"))
    axes.plot(curve[x], curve["mean"], label=f"{name} ({first['mark_label']})" if is_marked else name, **style)
    axes.fill_between(curve[x], curve["low"], curve["high"], color=colour, alpha=0.2, linewidth=0)
    if "best" in curve:
        axes.plot(curve[x], curve["best"], ":", color=colour)
    if is_marked:
        axes.axvline(first["mark"], **_GUIDE | {"color": colour})
        axes.axvspan(first["mark_low"], first["mark_high"], color=colour, alpha=0.08, linewidth=0)


@rc_context(_LITERAL)
def dots(
    table: pd.DataFrame,
    row: str,
    series: str,
    panel: str,
    x_label: str,
    mark: tuple[float, str] | None = None,
    *,
    ax: Ax = None,
) -> Figure:
    """Draw means as dots, with their intervals as bars.

    Args:
        table: Has the columns `mean`, `low` and `high`.
        row: The column whose values each get a row.
        series: The column whose values each get a colour within a row.
        panel: The column whose values each get a panel.
        x_label: The label of the x axis.
        mark: A value to mark, and its name.
        ax: Axes to draw on, one for each panel. By default a new figure is made.
    """
    names = list(table[series].unique())
    height = 1.9 + table.groupby(panel)[row].nunique().max() * (0.2 + 0.13 * len(names))
    figure, grid = _panels(ax, table[panel].nunique(), height=height, sharex=True)
    for axes, (title, part) in zip(grid, table.groupby(panel, sort=False), strict=True):
        rows = list(part[row].unique())
        for number, name in enumerate(names):
            means = part[part[series] == name]
            places = [rows.index(value) + 0.8 * ((number + 0.5) / len(names) - 0.5) for value in means[row]]
            axes.errorbar(means["mean"], places, xerr=_errors(means), linestyle="", label=str(name), **_style(number))
        if mark:
            axes.axvline(mark[0], label=mark[1], **_GUIDE)
        for between in range(1, len(rows)):
            axes.axhline(between - 0.5, color="lightgrey", linewidth=0.5)
        axes.set_yticks(range(len(rows)), map(str, rows), parse_math=False)
        axes.set_title(textwrap.fill(str(title), 60), fontsize=10)
        axes.set(xlabel=x_label, ylim=(len(rows) - 0.5, -0.5))
    _legends(grid, figure if ax is None else None)
    return figure


@rc_context(_LITERAL)
def violins(
    table: pd.DataFrame,
    by: str,
    scores: Sequence[str],
    summaries: Sequence[pd.DataFrame],
    truth: str = "paragraph",
    *,
    ax: Ax = None,
) -> Figure:
    """Draw the spread of each score, with its mean and interval.

    Args:
        table: A row for each sample.
        by: The column whose values each get a violin.
        scores: The columns of scores, which each get a panel.
        summaries: For each score, what `summarise` gives for it.
        truth: What the samples were compared with, for the label.
        ax: Axes to draw on, one for each score. By default a new figure is made.
    """
    names = list(table[by].unique())
    figure, grid = _panels(ax, len(scores), height=0.8 + 0.38 * len(names), sharey=True)
    for axes, score, summary in zip(grid, scores, summaries, strict=True):
        spreads = [table.loc[table[by] == name, score].dropna() for name in names]
        axes.violinplot(spreads, range(len(names)), orientation="horizontal", widths=0.9, showextrema=False)
        means = summary.set_index(by).loc[names]
        axes.errorbar(means["mean"], range(len(names)), xerr=_errors(means), fmt="k.", capsize=3)
        axes.set_xlabel(f"{score} with the true {truth}\n(dot: mean, 95% interval)")
        axes.set_yticks(range(len(names)), names, parse_math=False)
        axes.grid(axis="x", alpha=0.3)
        axes.yaxis.set_inverted(True)
    return figure


@rc_context(_LITERAL)
def cumulative_bars(shares: pd.DataFrame, *, ax: Ax = None) -> Figure:
    """Draw each method's share of a judge's verdicts at or above each level.

    Args:
        shares: What `score_shares` gives.
        ax: Axes to draw on, one for each dimension of the rubric. By default a new figure is made.
    """
    height = 1.2 + 0.25 * shares.method.nunique()
    figure, grid = _panels(ax, shares.dimension.nunique(), columns=3, height=height, sharey=True)
    for axes, (dimension, part) in zip(grid, shares.groupby("dimension", sort=False), strict=True):
        for level, bars in part.groupby("level"):
            colour = colormaps["Blues"](0.15 + 0.8 * level / part.level.max())
            axes.barh(range(len(bars)), bars.share.fillna(0), color=colour, label=f"≥ {level}")
            axes.set_yticks(range(len(bars)), bars.method, parse_math=False)
        axes.set(title=dimension, xlim=(0, 1), xlabel="share of applicable verdicts")
        axes.legend(fontsize=_LEGEND_POINTS, frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
        axes.yaxis.set_inverted(True)
    return figure


@rc_context(_LITERAL)
def heatmap(table: pd.DataFrame, y: str, x: str, value: str, panel: str, label: str, *, ax: Ax = None) -> Figure:
    """Draw a grid of values, blue above zero and red below, on one scale for all panels.

    Args:
        table: A row for each cell.
        y: The column whose values each get a row.
        x: The column whose values each get a column.
        value: The column that gives the colour.
        panel: The column whose values each get a panel.
        label: The label of the colour bar.
        ax: Axes to draw on, one for each panel. By default a new figure is made.
    """
    figure, grid = _panels(ax, table[panel].nunique(), height=max(4.4, 1.4 + 0.16 * table[y].nunique()))
    limit = table[value].abs().max() or 1
    for axes, (title, part) in zip(grid, table.groupby(panel, sort=False), strict=True):
        cells = part.pivot_table(value, y, x).reindex(columns=part[x].unique())
        image = axes.imshow(cells, cmap="RdBu", vmin=-limit, vmax=limit, aspect="auto")
        names, step = list(map(str, cells.columns)), -(-len(cells.columns) // _MOST_TICKS)
        turn = 90 if max(map(len, names)) > 2 else 0
        axes.set_xticks(range(0, len(names), step), names[::step], rotation=turn, parse_math=False)
        axes.set_yticks(range(len(cells)), map(str, cells.index))
        axes.tick_params(labelsize=_LEGEND_POINTS)
        axes.set(title=str(title), xlabel=x, ylabel=y)
        axes.figure.colorbar(image, ax=axes, label=label)
    return figure


def _panels(ax: Ax, count: int, height: float, columns: int = 2, **sharing: bool) -> tuple[Figure, list[Axes]]:
    if ax is not None:
        grid = list(np.array(ax, dtype=object).flat)
        if len(grid) != count:
            raise ParascopeError(f"This plot has {count} panels, and `ax` has {len(grid)}. Pass axes for each.")
        return grid[0].get_figure(root=True), grid
    columns = min(columns, count)
    rows = -(-count // columns)
    figure = Plot(figsize=(max(7.0, 5.2 * columns), height * rows + 0.4), layout="constrained")
    grid = list(figure.subplots(rows, columns, squeeze=False, **sharing).flat)  # type: ignore[call-overload]
    for axes in grid:
        axes.spines[["top", "right"]].set_visible(False)
    for unused in grid[count:]:
        unused.remove()
    return figure, grid[:count]


def _style(number: int) -> dict[str, Any]:
    return {"color": COLOURS[number % len(COLOURS)], "marker": "osD^v"[number // len(COLOURS) % 5], "markersize": 3.5}


def _errors(means: pd.DataFrame) -> np.ndarray:
    return np.abs(means[["low", "high"]].T.to_numpy(float) - means["mean"].to_numpy(float))


def _legends(grid: Sequence[Axes], figure: Figure | None) -> None:
    """Below each panel, or once below a `figure` whose panels all have the same entries."""
    entries = [axes.get_legend_handles_labels() for axes in grid]
    if figure and all(labels == entries[0][1] for _, labels in entries):
        if entries[0][1]:
            figure.legend(loc="outside lower center", **_fitted(*entries[0], figure.get_figwidth()))
        return
    for axes, entry in zip(grid, entries, strict=True):
        inches = axes.figure.dpi_scale_trans
        # A distance in inches clears the axis label, however tall the panel is.
        below = axes.transAxes + ScaledTranslation(0, -0.5, inches)
        fitted = _fitted(*entry, axes.bbox.transformed(inches.inverted()).width)
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, 0), bbox_transform=below, **fitted)


def _fitted(handles: Sequence[Any], labels: Sequence[str], inches: float) -> dict[str, Any]:
    """A legend's settings, with as many columns as fit the width."""
    wrapped = [textwrap.fill(label, 48) for label in labels]
    column = (0.55 * min(48, max(map(len, labels), default=0)) + 4) * _LEGEND_POINTS / 72
    columns = max(1, min(len(labels), int(inches / column)))
    return {"handles": handles, "labels": wrapped, "ncols": columns, "fontsize": _LEGEND_POINTS, "frameon": False}
