"""The plot of an operator table."""

from matplotlib.axes import Axes

from nbtime import units
from nbtime.render.plots import chart
from nbtime.render.views.operators import group_name, operator_name
from nbtime.results.operators import OpTable, totals


def draw_operators(ax: Axes, table: OpTable) -> None:
    if not table.rows:
        return chart.nothing(ax, "no operator seen")
    groups = (table.groups() if table.by else totals(table.rows, operator_name))[: chart.MAX_BARS]
    names = [group_name(table, group.rows[0]) for group in groups]
    ends = [group.time_s for group in groups]
    ax.barh(range(len(names)), ends, 0.65, color=chart.colours()[0])
    chart.bars(ax, names, ends, [units.seconds(end) for end in ends])
    ax.set_xlabel(("kernel time" if table.kernel_times else "time") + ", all signatures together")
    chart.unit_ticks(ax.xaxis, units.seconds)
