"""The histogram of a timing."""

import numpy
from matplotlib.axes import Axes

from nbtime import units
from nbtime.render.plots import chart
from nbtime.render.views.timing import histogram_range
from nbtime.results.timing import Timing


def draw_timing(ax: Axes, timing: Timing) -> None:
    low, high = histogram_range(timing)
    shown = numpy.minimum(timing.samples, high)
    edges = numpy.linspace(low, high, 31) if high > low else [low * 0.99, low * 1.01 or 1e-9]
    ax.hist(shown, list(edges), color=chart.colours()[0], rwidth=0.9)
    line = ax.axvline(timing.median, color=chart.ink(ax), linewidth=1.2)
    beyond = sum(sample > high for sample in timing.samples)
    ax.set_xlabel("time per call" + (f" (the last bar holds {beyond:,} slower)" if beyond else ""))
    ax.set_ylabel("samples")
    ax.locator_params(axis="y", integer=True, nbins=5)
    scale, unit = next(
        (p for p in ((1, "s"), (1e-3, "ms"), (1e-6, "µs")) if low >= p[0]), (1e-9, "ns")
    )
    chart.unit_ticks(ax.xaxis, lambda value: f"{value / scale:.6g} {unit}")
    chart.legend(ax, [(line, f"median {units.seconds(timing.median)}")])
