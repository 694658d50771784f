"""The plot of a tuning: the time per call as written, and after each kept change."""

import dataclasses

from matplotlib.axes import Axes

from nbtime import units
from nbtime.render.plots import bars, chart
from nbtime.render.plots.chart import PlotArea
from nbtime.render.plots.layout import ticks
from nbtime.render.views.blocks import NEUTRAL, Selection
from nbtime.results.tuning import Tuning


def draw_tuning(ax: Axes, tuning: Tuning, selection: Selection) -> PlotArea:
    if not (before := tuning.before_s):
        return chart.nothing(ax, "nothing was timed")
    kept = {f"+ {row.title}": row.time_s for row in tuning.applied if row.time_s}
    fmt, ends = ticks.seconds(selection.unit), [before, *kept.values()]
    labels = [fmt(before), *(f"{fmt(end)}, {units.ratio(before / end)} faster" for end in ends[1:])]
    rows, frame = bars.lay_out(ax, ["as written", *kept], ends, labels)
    ax.barh(rows, ends, bars.THICKNESS, color=[NEUTRAL, *[chart.colour(0)] * len(kept)])
    ticks.with_units(ax.xaxis, fmt)
    return dataclasses.replace(frame, x_title="time per call")
