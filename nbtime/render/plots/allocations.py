"""The plot of an allocation log."""

import itertools

import numpy
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.transforms import Bbox
from numpy.typing import NDArray

from nbtime import units
from nbtime.render.plots import chart
from nbtime.render.plots.chart import PlotArea
from nbtime.render.plots.layout import labels, ticks
from nbtime.render.plots.layout.lettering import Lettering
from nbtime.render.views.blocks import OTHER, Selection
from nbtime.results.allocations import ROLES, AllocationLog, changes

MAX_STEPS = 1500
#: From the bottom up, the steady roles first; each with its colour and its hatch.
_STYLES = {
    "parameters": (0, 3),
    "buffers": (5, 5),
    "optimizer": (2, 4),
    "inputs": (4, 6),
    "gradients": (1, 1),
    "activations": (3, 2),
}
_PASS_NAMES = {"forward": "forward", "backward": "backward", "optimizer": "step"}
#: The shortest pass that is drawn, as a share of the width.
_SHORTEST_PASS = 0.003
HEIGHT_LINES, LEAST_LINES = 12, 6
#: With passes, y goes to the first of these times the peak, and their brackets are at the others.
_TOP, _BRACKET, _BRACKET_ENDS = 1.25, 1.07, 1.04
#: A role with less than this share of the peak cannot be seen, and stays out of the legend.
_VISIBLE = 0.003
_Numbers = NDArray[numpy.float64]


def _levels(log: AllocationLog, device: str) -> tuple[_Numbers, _Numbers]:
    """Times, and the bytes of each role from then on."""
    steps = changes(log, device)
    times, table = numpy.zeros(len(steps)), numpy.zeros((len(steps), len(ROLES)))
    for number, (item, comes) in enumerate(steps):
        times[number] = item.created_s if comes else item.destroyed_s or 0.0
        table[number, ROLES.index(item.role or "temporaries")] = item.nbytes * (1 if comes else -1)
    levels = table.cumsum(axis=0)
    if len(steps) > MAX_STEPS:  # Keep each window's highest level, so that no peak is lost.
        edges = numpy.linspace(0, len(steps), MAX_STEPS).astype(int)
        totals = levels.sum(axis=1)
        highest = [a + int(totals[a:b].argmax()) for a, b in itertools.pairwise(edges)]
        return times[[*edges[:-1], -1]], levels[[*highest, -1]]
    return times, levels


def _mark_passes(ax: Axes, log: AllocationLog, end_s: float, peak: float) -> None:
    """Draws passes as brackets along the top, except a step that holds others in its closure."""
    reached_s = 0.0
    for one in log.passes:
        share = (one.end_s - one.start_s) / end_s
        if share >= _SHORTEST_PASS and one.start_s >= reached_s:
            reached_s, name = one.end_s, _PASS_NAMES[one.phase]
            ends = [one.start_s, one.start_s, one.end_s, one.end_s]
            heights = [peak * h for h in (_BRACKET_ENDS, _BRACKET, _BRACKET, _BRACKET_ENDS)]
            ax.plot(ends, heights, color=chart.ink(ax), linewidth=0.7, linestyle="-", marker="")
            room = Bbox([(one.start_s, _BRACKET * peak), (one.end_s, _TOP * peak)])
            ax.add_artist(labels.Boxed(ax, room, [name], Lettering.inside(ax), ha="center"))


def draw_allocations(ax: Axes, log: AllocationLog, selection: Selection) -> PlotArea:
    if not (log.storages or log.residents):
        return chart.nothing(ax, "no tensor was allocated")
    device = log.devices[0].device if log.devices else log.storages[0].device
    times, levels = _levels(log, device)
    end_s = 1.02 * max([*times[-1:], *(one.end_s for one in log.passes)], default=0.0) or 1e-6
    times, levels = numpy.append(times, end_s), numpy.vstack([levels, levels[-1:]])
    styles = {
        role: chart.filled(ax, chart.colour(number), pattern)
        for role, (number, pattern) in _STYLES.items()
    } | {"temporaries": chart.filled(ax, OTHER, 0)}
    entries: list[chart.Entry] = []
    below = numpy.zeros(len(times))
    for role, style in styles.items():
        if (heights := levels[:, ROLES.index(role)]).any():
            ax.fill_between(times, below, below + heights, step="post", **style)
            below = below + heights
            if heights.max() >= _VISIBLE * levels.sum(axis=1).max():
                entries.append((Patch(**style), role if log.devices else "allocated by the code"))
    peak = log.devices[0] if log.devices else log
    (dot,) = ax.plot(peak.peak_s, peak.peak_bytes, "o", color=chart.ink(ax), markersize=4)
    highest = peak.peak_bytes or 1
    ax.set(xlim=(0, end_s), ylim=(0, (_TOP if log.passes else 1.08) * highest))
    _mark_passes(ax, log, end_s, highest)
    ticks.with_units(ax.xaxis, ticks.seconds(selection.unit))
    ticks.with_units(ax.yaxis, units.size, is_binary=True)
    line = Lettering.inside(ax).line
    return PlotArea(
        "time in the profiled run",
        "memory in use" if device == "cpu" else f"memory in use on {device}",
        [*entries, (dot, f"peak {units.size(peak.peak_bytes)}")],
        HEIGHT_LINES * line,
        LEAST_LINES * line,
    )
