"""The plot of an operator table."""

from collections import Counter

from matplotlib.axes import Axes

from nbtime import units
from nbtime.render.plots import chart
from nbtime.render.views.operators import operator_name
from nbtime.results.operators import OpTable


def draw_operators(ax: Axes, table: OpTable) -> None:
    if not table.rows:
        return chart.nothing(ax, "no operator seen")
    times: Counter[str] = Counter()
    for row in table.rows:
        times.update({operator_name(row): row.time_s})
    names, ends = zip(*times.most_common(chart.MAX_BARS), strict=True)
    ax.barh(range(len(names)), ends, 0.65, color=chart.colours()[0])
    chart.bars(ax, names, ends, [units.seconds(end) for end in ends])
    ax.set_xlabel(("kernel time" if table.kernel_times else "time") + ", all signatures together")
    chart.unit_ticks(ax.xaxis, units.seconds)
