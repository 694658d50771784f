"""The plot of the line table: the costliest lines, each under its code."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.patches import Patch

from nbtime import units
from nbtime.render.plots import chart
from nbtime.render.views import passages
from nbtime.results.lines import LineTable, SourceLine

MAX_LINES = 10
#: Shorter bars than this share of the longest could not be seen.
MIN_SHARE = 0.002
_BAR_HEIGHT, _CODE_CHARACTERS_PER_INCH = 0.3, 12


def _shown(table: LineTable) -> list[SourceLine]:
    ranked = passages.by_self_time(table.rows)[:MAX_LINES]
    return [row for row in ranked if row.self_s >= MIN_SHARE * ranked[0].self_s]


def height_inches(table: LineTable) -> float:
    return 1.0 + 0.36 * max(len(_shown(table)), 2)


def draw_lines(ax: Axes, table: LineTable) -> None:
    if not (rows := _shown(table)):
        return chart.nothing(ax, "no line of yours ran")
    palette, ends = list(chart.colours()) * 2, [row.self_s for row in rows]
    forward = [row.forward_self_s for row in rows]
    backward = [row.backward_self_s or 0.0 for row in rows]
    ax.barh(range(len(rows)), forward, _BAR_HEIGHT, color=palette[0])
    ax.barh(range(len(rows)), backward, _BAR_HEIGHT, forward, color=palette[1])
    places = [chart.short(passages.place(row), 24) for row in rows]
    chart.bars(ax, places, ends, [units.seconds(end) for end in ends])
    ax.set_ylim(len(rows) - 0.55, -0.75)
    ax.grid(False)
    room = int(ax.get_window_extent().width / ax.figure.dpi * _CODE_CHARACTERS_PER_INCH)
    style: dict[str, Any] = {"family": "monospace", "fontsize": "small", "color": chart.ink(ax)}
    for number, row in enumerate(rows):
        code = passages.cut(units.printable(row.code), max(room, 12))
        above = 0, number - _BAR_HEIGHT / 2
        text = ax.annotate(code, above, (4, 4), textcoords="offset points", **style, **chart.PLAIN)
        text.set_in_layout(False)
    ax.set_xlabel("self time" + (" on the device" if table.device_times else ""))
    chart.unit_ticks(ax.xaxis, units.seconds)
    if any(backward):
        phases = zip(palette, ("forward", "backward"), strict=False)
        chart.legend(ax, [(Patch(color=colour), phase) for colour, phase in phases])
