"""The plot of an operator table."""

import dataclasses

from matplotlib.axes import Axes

from nbtime.render.plots import bars, chart
from nbtime.render.plots.chart import PlotArea
from nbtime.render.plots.layout import ticks
from nbtime.render.views.blocks import Selection
from nbtime.render.views.operators import group_name, operator_name
from nbtime.results.operators import OpTable, totals


def draw_operators(
    ax: Axes, table: OpTable, selection: Selection, most: int = bars.MAX_BARS
) -> PlotArea:
    if not table.rows:
        return chart.nothing(ax, "no operator seen")
    every, spell = (
        table.groups() if table.by else totals(table.rows, operator_name),
        ticks.seconds(selection.unit),
    )
    groups = every[:most]
    names = [group_name(table, group.rows[0]) for group in groups]
    ends = [group.time_s for group in groups]
    rows, frame = bars.lay_out(ax, names, ends, list(map(spell, ends)))
    ax.barh(rows, ends, bars.THICKNESS, color=chart.colour(0))
    ticks.with_units(ax.xaxis, spell)
    title = ("kernel time" if table.kernel_times else "time") + ", all signatures together"
    return dataclasses.replace(frame, x_title=title + bars.of_all(len(groups), len(every)))
