"""Horizontal bars, the first on top, each with its whole name before it and a label at its end."""

import itertools
from collections.abc import Sequence

from matplotlib.axes import Axes

from nbtime.render.plots.chart import PlotArea
from nbtime.render.plots.layout import ticks
from nbtime.render.plots.layout.lettering import PLAIN, Lettering, extent

MAX_BARS = 12
#: Names wrap at this share of the width.
NAME_SHARE = 0.42
#: In the units of y: a bar's thickness, and the gap between two bars with one line each.
THICKNESS, GAP = 0.95, 0.55
_PITCH = THICKNESS + GAP
_LABEL_PAD_POINTS = 3


def lay_out(
    ax: Axes,
    names: Sequence[str],
    ends: Sequence[float],
    labels: Sequence[str],
    above: float = 0.0,
) -> tuple[list[float], PlotArea]:
    """Sets up the axes, and returns each bar's y. `above` keeps so many lines free over each."""
    naming, lettering, room = ticks.lettering_of(ax.yaxis), Lettering.inside(ax), extent(ax)[0]
    wrapped = [naming.wrap(name, NAME_SHARE * room) for name in names]
    labels = [lettering.wrap(label, 0.3 * room) for label in labels]
    lines = [max(a.count("\n"), b.count("\n")) + 1 for a, b in zip(wrapped, labels, strict=True)]
    heights = [(count + above) * _PITCH for count in lines]
    bottoms = list(itertools.accumulate(heights))
    rows = [bottom - count * _PITCH / 2 for bottom, count in zip(bottoms, lines, strict=True)]
    total = max(bottoms, default=_PITCH)
    ax.set_yticks(rows, wrapped, **PLAIN)
    ax.set_ylim(total + GAP / 2, -GAP / 2)
    ax.tick_params(axis="y", length=0)
    ax.yaxis.grid(False)
    for row, end, label in zip(rows, ends, labels, strict=True):
        offset = _LABEL_PAD_POINTS, 0
        style = {"textcoords": "offset points", "va": "center", **lettering.style}
        ax.annotate(label, (max(end, 0), row), offset, **style)

    def fit(ax: Axes) -> float:
        width, lowest = extent(ax)[0], min([0.0, *ends])
        low = lowest - 0.03 * (max([0.0, *ends]) - lowest) if lowest else 0.0
        spans = [
            (max(end, 0) - low)
            / max(1 - (lettering.width(label) + 2 * _LABEL_PAD_POINTS) / width, 0.1)
            for end, label in zip(ends, labels, strict=True)
        ]
        ax.set_xlim(low, low + (max(spans, default=0.0) or 1.0))
        return 0.0

    least = (total + GAP) / _PITCH * naming.line
    height = least + (0.2 if above else GAP) * naming.line * len(rows)
    return rows, PlotArea(height=height, least_height=least, has_end_labels=True, fit=fit)


def of_all(shown: int, count: int) -> str:
    """The suffix of an axis title that says when bars are left out."""
    return f" (largest {shown} of {count:,})" if shown < count else ""
