"""The plot of an allocation log."""

import numpy
from matplotlib.axes import Axes

from nbtime import units
from nbtime.render.plots import chart
from nbtime.results.allocations import AllocationLog, events

MAX_STEPS = 1500


def draw_allocations(ax: Axes, log: AllocationLog) -> None:
    if not log.storages:
        return chart.nothing(ax, "no tensor was allocated")
    steps = [(0.0, 0)]
    for number, created in events(log):
        storage = log.storages[number]
        when = storage.created_s if created else storage.destroyed_s or 0.0
        steps.append((when, storage.nbytes if created else -storage.nbytes))
    times, changes = numpy.array(steps).T
    alive = changes.cumsum()
    if len(steps) > MAX_STEPS:  # Keep each stretch's highest level, so that no peak is lost.
        starts = numpy.linspace(0, len(steps) - 1, MAX_STEPS).astype(int)
        times, alive = times[starts], numpy.maximum.reduceat(alive, starts)
    times, alive = numpy.append(times, times[-1] * 1.03), numpy.append(alive, alive[-1])
    colour, accent = (list(chart.colours()) * 2)[:2]
    ax.fill_between(times, alive, step="post", color=colour, alpha=0.25, linewidth=0)
    ax.step(times, alive, where="post", color=colour, linewidth=1.2)
    (peak,) = ax.plot(log.peak_s, log.peak_bytes, "o", color=accent)
    ax.set(xlabel="time while logging", ylabel="alive", ylim=(0, 1.08 * log.peak_bytes or 1))
    ax.set_xlim(left=0)
    chart.unit_ticks(ax.xaxis, units.seconds)
    chart.unit_ticks(ax.yaxis, units.size, is_binary=True)
    chart.legend(ax, [(peak, f"peak {units.size(log.peak_bytes)}")])
