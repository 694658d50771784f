"""Marks for points that failed or were skipped, in a strip above the scale."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.transforms import offset_copy

from nbtime.render.plots import chart
from nbtime.render.plots.layout.lettering import Lettering
from nbtime.results.base import Value

_SIGNS = {"failed": "x", "skipped": "|"}
#: In shares of a panel's height: a row of marks, and the strip's padding and greatest height.
_ROW, _PAD, _MOST = 0.075, 0.035, 0.45
#: In em: a mark's size, the least height of a row, and how far a pair's marks are from its middle.
_SIZE_EM, _ROW_EM, _APART_EM = 0.55, 0.6, 0.38


class Mark(NamedTuple):
    x: Value
    row: int
    what: str
    #: None where it holds for every line of its panel.
    series: int | None


def marks(gaps: Mapping[int, Mapping[Value, str]]) -> list[Mark]:
    """One panel's marks, from what each of its series lacks."""
    found = []
    for x in dict.fromkeys(x for own in gaps.values() for x in own):
        here = {series: own[x] for series, own in gaps.items() if x in own}
        if len(here) == len(gaps) and len(kinds := set(here.values())) == 1:
            found.append(Mark(x, 0, kinds.pop(), None))
        else:
            found += [Mark(x, row, here[series], series) for row, series in enumerate(here)]
    return found


def style(ax: Axes, what: str) -> dict[str, Any]:
    size = _SIZE_EM * Lettering.inside(ax).points
    return {"marker": _SIGNS[what], "linestyle": "", "markersize": size, "mew": 1.2}


class Strip:
    """The strip that holds the marks, as tall as the most marks at one place in any panel need."""

    def __init__(self, every: Sequence[Mark]) -> None:
        self._rows = max((mark.row + 1 for mark in every), default=0)
        self.share = min(_PAD + _ROW * self._rows, _MOST) if self._rows else 0.0

    def least_height(self, ax: Axes) -> float:
        """The least height of a panel in which the marks do not overlap."""
        if self._rows < 2:
            return 0.0
        return self._rows * _ROW_EM * Lettering.inside(ax).points / (self.share - _PAD)

    def draw(self, ax: Axes, shown: Sequence[Mark], places: Mapping[Value, float]) -> list[Line2D]:
        if not shown:
            return []
        shade: dict[str, Any] = {"color": "#888888", "alpha": 0.14, "linewidth": 0}
        ax.add_artist(
            Rectangle((0, 1 - self.share), 1, self.share, transform=ax.transAxes, **shade)
        )
        pitch, lines = (self.share - _PAD) / self._rows, []
        for what, series in dict.fromkeys((mark.what, mark.series) for mark in shown):
            alike = [mark for mark in shown if (mark.what, mark.series) == (what, series)]
            xs = [places[mark.x] for mark in alike]
            ys = [1 - _PAD / 2 - pitch * (mark.row + 0.5) for mark in alike]
            sign = style(ax, what)
            if series is None:
                lines += _put(ax, xs, ys, 0, sign | {"color": chart.ink(ax)})
                continue
            sign["color"] = chart.colour(series)
            whose = sign | {"marker": chart.MARKERS[series % len(chart.MARKERS)], "mew": 0}
            lines += _put(ax, xs, ys, -_APART_EM, whose) + _put(ax, xs, ys, _APART_EM, sign)
        return lines


def _put(
    ax: Axes, xs: Sequence[float], ys: Sequence[float], right_em: float, look: dict[str, Any]
) -> list[Line2D]:
    right = right_em * Lettering.inside(ax).points
    moved = offset_copy(ax.get_xaxis_transform(), ax.figure.figure, right, units="points")
    line = Line2D(xs, ys, transform=moved, clip_on=False, **look)
    ax.add_artist(line)
    return [line]
