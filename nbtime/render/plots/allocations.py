"""The plot of an allocation log."""

import itertools

import numpy
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from numpy.typing import NDArray

from nbtime import units
from nbtime.render.plots import chart
from nbtime.render.views.blocks import OTHER
from nbtime.results.allocations import ROLES, AllocationLog, changes

MAX_STEPS = 1500
#: From the bottom up, the steady roles first; each with its place in the palette.
_COLOURS = {
    "parameters": 0,
    "buffers": 7,
    "optimizer": 2,
    "inputs": 5,
    "gradients": 1,
    "activations": 3,
}
_PASS_NAMES = {"forward": "forward", "backward": "backward", "optimizer": "step"}
#: The share of the width that a character of a pass's name takes, and the shortest pass drawn.
_CHARACTER, _SHORTEST_PASS = 0.013, 0.003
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
    if len(steps) > MAX_STEPS:  # Keep each stretch's highest level, so that no peak is lost.
        edges = numpy.linspace(0, len(steps), MAX_STEPS).astype(int)
        totals = levels.sum(axis=1)
        highest = [a + int(totals[a:b].argmax()) for a, b in itertools.pairwise(edges)]
        return times[[*edges[:-1], -1]], levels[[*highest, -1]]
    return times, levels


def _mark_passes(ax: Axes, log: AllocationLog, end_s: float) -> None:
    """As brackets along the top, but for a step that holds others in its closure."""
    reached_s = 0.0
    for one in log.passes:
        share = (one.end_s - one.start_s) / end_s
        if share >= _SHORTEST_PASS and one.start_s >= reached_s:
            reached_s, name = one.end_s, _PASS_NAMES[one.phase]
            top, ink = ax.get_xaxis_transform(), chart.ink(ax)
            ends = [one.start_s, one.start_s, one.end_s, one.end_s]
            ax.plot(ends, [0.88, 0.905, 0.905, 0.88], color=ink, linewidth=0.7, transform=top)
            if share >= _CHARACTER * len(name):
                middle = (one.start_s + one.end_s) / 2
                ax.text(middle, 0.925, name, ha="center", size="small", color=ink, transform=top)


def draw_allocations(ax: Axes, log: AllocationLog) -> None:
    if not (log.storages or log.residents):
        return chart.nothing(ax, "no tensor was allocated")
    device = log.devices[0].device if log.devices else log.storages[0].device
    times, levels = _levels(log, device)
    end_s = 1.02 * max([*times[-1:], *(one.end_s for one in log.passes)], default=0.0) or 1e-6
    times, levels = numpy.append(times, end_s), numpy.vstack([levels, levels[-1:]])
    palette = list(chart.colours()) * len(ROLES) * 2
    colours = {role: palette[number] for role, number in _COLOURS.items()} | {"temporaries": OTHER}
    entries: list[chart.Entry] = []
    below = numpy.zeros(len(times))
    for role, colour in colours.items():
        if (heights := levels[:, ROLES.index(role)]).any():
            ax.fill_between(times, below, below + heights, step="post", color=colour, linewidth=0)
            below = below + heights
            if heights.max() >= _VISIBLE * levels.sum(axis=1).max():
                entries.append((Patch(color=colour), role if log.devices else "made by the code"))
    peak = log.devices[0] if log.devices else log
    (dot,) = ax.plot(peak.peak_s, peak.peak_bytes, "o", color=chart.ink(ax), markersize=4)
    title = "alive" if device == "cpu" else f"alive on {chart.short(device)}"
    headroom = 1.22 if log.passes else 1.08
    ax.set(xlabel="time while logging", xlim=(0, end_s), ylim=(0, headroom * peak.peak_bytes or 1))
    ax.set_ylabel(title, **chart.PLAIN)
    _mark_passes(ax, log, end_s)
    chart.unit_ticks(ax.xaxis, units.seconds)
    chart.unit_ticks(ax.yaxis, units.size, is_binary=True)
    chart.legend(ax, [*entries, (dot, f"peak {units.size(peak.peak_bytes)}")], is_one_row=True)
