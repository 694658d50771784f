"""The plot of the line table: the costliest lines, each under its code."""

import dataclasses

from matplotlib.axes import Axes

from nbtime import units
from nbtime.render.plots import bars, chart
from nbtime.render.plots.chart import PlotArea
from nbtime.render.plots.layout import ticks
from nbtime.render.plots.layout.lettering import Lettering, extent
from nbtime.render.views import lines as line_views
from nbtime.render.views.blocks import Selection
from nbtime.results.lines import LineTable, SourceLine

MAX_LINES = 10
#: Shorter bars than this share of the longest could not be seen.
MIN_SHARE = 0.002
_BAR_HEIGHT, _INDENT_POINTS = 1.0, 3


def _shown(table: LineTable, most: int) -> list[SourceLine]:
    ranked = line_views.by_self_time(table.rows)[: min(most, MAX_LINES)]
    return [row for row in ranked if row.self_s >= MIN_SHARE * ranked[0].self_s]


def draw_lines(ax: Axes, table: LineTable, selection: Selection, most: int = MAX_LINES) -> PlotArea:
    if not (lines := _shown(table, most)):
        return chart.nothing(ax, "no line of yours ran")
    ends, fmt = [line.self_s for line in lines], ticks.seconds(selection.unit)
    places = [line_views.place(line) for line in lines]
    rows, frame = bars.lay_out(ax, places, ends, list(map(fmt, ends)), above=1.0)
    forward = [line.forward_self_s for line in lines]
    backward = [line.backward_self_s or 0.0 for line in lines]
    ax.barh(rows, forward, _BAR_HEIGHT, **chart.phase(ax, "forward"))
    ax.barh(rows, backward, _BAR_HEIGHT, forward, **chart.phase(ax, "backward"))
    ax.grid(False)
    lettering = Lettering.inside(ax, "monospace")
    style = {"textcoords": "offset points", "va": "bottom", "in_layout": False, **lettering.style}
    texts = [ax.annotate("", (0, row - 0.72), (_INDENT_POINTS, 0), **style) for row in rows]

    def fit(ax: Axes) -> float:
        room = int((extent(ax)[0] - _INDENT_POINTS) / lettering.width("m"))
        for text, line in zip(texts, lines, strict=True):
            text.set_text(units.cut(units.printable(line.code), max(room, 4)))
        return frame.fit(ax)

    ticks.with_units(ax.xaxis, fmt)
    title = "self time" + (" on the device" if table.device_times else "")
    title += bars.of_all(len(lines), sum(line.self_s > 0 for line in table.rows))
    entries = chart.phase_entries(ax, forward="all but backward") if any(backward) else []
    return dataclasses.replace(frame, x_title=title, entries=entries, fit=fit)
