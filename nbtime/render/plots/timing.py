"""The histogram of a timing."""

import numpy
from matplotlib.axes import Axes

from nbtime import units
from nbtime.render.plots import chart
from nbtime.render.plots.chart import PlotArea
from nbtime.render.plots.layout import ticks
from nbtime.render.plots.layout.lettering import Lettering
from nbtime.render.views.blocks import Selection
from nbtime.render.views.timing import histogram_range
from nbtime.results.timing import Timing

HEIGHT_LINES = 10


def draw_timing(ax: Axes, timing: Timing, selection: Selection) -> PlotArea:
    low, high = histogram_range(timing)
    shown = numpy.minimum(timing.samples, high)
    edges = numpy.linspace(low, high, 31) if high > low else [low * 0.99, low * 1.01 or 1e-9]
    ax.hist(shown, list(edges), color=chart.colour(0), rwidth=0.9)
    line = ax.axvline(timing.median, color=chart.ink(ax), linewidth=1.2)
    beyond = sum(sample > high for sample in timing.samples)
    suiting = next((name for name, size in units.TIME_UNITS.items() if low >= size), "ns")
    ticks.with_units(ax.xaxis, ticks.seconds(selection.unit or suiting, digits=6))
    ticks.with_units(ax.yaxis, units.count, is_whole=True)
    return PlotArea(
        "time per call" + (f" (the last bar holds {beyond:,} slower)" if beyond else ""),
        "samples",
        [(line, f"median {ticks.seconds(selection.unit)(timing.median)}")],
        HEIGHT_LINES * Lettering.inside(ax).line,
    )
