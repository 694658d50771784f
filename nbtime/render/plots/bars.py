"""Lying bars, the first on top, each with its whole name before it and a label at its end."""

import itertools
from collections.abc import Sequence

from matplotlib.axes import Axes

from nbtime.render.plots import ticks
from nbtime.render.plots.chart import Frame
from nbtime.render.plots.lettering import PLAIN, Lettering, extent

MAX_BARS = 12
#: Names wrap at this share of the width.
NAME_SHARE = 0.42
#: In lines of text: a bar's thickness, and the room between rows by choice and at the least.
THICKNESS, GAP, LEAST_GAP = 0.95, 0.55, 0.05
_LABEL_PAD_POINTS = 3


def lay_out(
    ax: Axes,
    names: Sequence[str],
    ends: Sequence[float],
    labels: Sequence[str],
    above: float = 0.0,
) -> tuple[list[float], Frame]:
    """Gives each bar's place on y, whose unit is a line of text. `above` keeps lines free."""
    naming, lettering, room = ticks.lettering_of(ax.yaxis), Lettering.inside(ax), extent(ax)[0]
    wrapped = [naming.wrap(name, NAME_SHARE * room) for name in names]
    labels = [lettering.wrap(label, 0.3 * room) for label in labels]
    lines = [max(a.count("\n"), b.count("\n")) + 1 for a, b in zip(wrapped, labels, strict=True)]
    heights = [count + above for count in lines]
    bottoms = list(itertools.accumulate(height + GAP for height in heights))
    rows = [bottom - (count + GAP) / 2 for bottom, count in zip(bottoms, lines, strict=True)]
    total = max(bottoms, default=1.0)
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

    tallest = max(heights, default=1)
    squeeze = 1.0 if above else (tallest + LEAST_GAP) / (tallest + GAP)
    height = (total + GAP) * naming.line
    return rows, Frame(height=height, least_height=squeeze * height, fit=fit)


def of_all(shown: int, count: int) -> str:
    """For an axis title, where bars are left out."""
    return f" (largest {shown} of {count:,})" if shown < count else ""
