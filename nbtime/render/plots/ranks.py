"""The plot of a gathered result: each rank's work, and its waiting on top of that."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from nbtime.render.plots import chart
from nbtime.render.plots.chart import Plot, PlotArea
from nbtime.render.plots.layout import ticks
from nbtime.render.plots.layout.lettering import Lettering
from nbtime.render.views.blocks import OTHER, VERDICT_COLOURS, Selection
from nbtime.results import ranks
from nbtime.results.sweep import Sweep
from nbtime.results.tree_sweep import TreeSweep, worst_first
from nbtime.stats.stragglers import Times

#: Up to this many bars have gaps between them.
SEPARATE_BARS = 64
HEIGHT_LINES = 8


@dataclass
class _Bars:
    variant: str
    ranks: list[int]
    #: Each layer's name and heights, from the bottom.
    layers: dict[str, Times]


def _bars(sweep: Sweep | TreeSweep) -> list[_Bars]:
    axis = sweep.rank_axis or ""
    if isinstance(sweep, TreeSweep):
        return [
            _Bars(
                forest.cells[0].variant,
                [int(cell.point[axis]) for cell in forest.cells],
                {"own work": forest.whole(forest.work), "waiting": forest.whole(forest.waiting)},
            )
            for forest in sweep.forests
        ]
    found = []
    for cells in ranks.peers(sweep, sweep.cells):
        medians = {int(c.point[axis]): c.summary.median for c in cells if c.summary}
        layers = {"median": numpy.array(list(medians.values()))}
        found.append(_Bars(cells[0].variant, list(medians), layers))
    return found


def _draw_bars(ax: Axes, bars: _Bars, styles: Sequence[dict[str, Any]]) -> Times:
    """Draws stacked bars, and returns the heights of the stacks."""
    below = numpy.zeros(len(bars.ranks))
    for heights, style in zip(bars.layers.values(), styles, strict=False):
        if len(bars.ranks) <= SEPARATE_BARS:
            ax.bar(bars.ranks, heights, 0.7, below, **style)
        else:
            edges = numpy.append(bars.ranks, bars.ranks[-1] + 1) - 0.5
            ax.stairs(below + heights, edges, baseline=below, fill=True, **style)
        below = below + heights
    return below


def rank_plot(sweep: Sweep | TreeSweep, selection: Selection) -> Plot:
    panels = _bars(sweep)
    if not panels:
        return Plot(lambda axes: chart.nothing(axes[0], "no rank has a measurement"))
    slow = worst_first(sweep)
    marked = {(f.variant, f.between[0]) for f in slow if selection.findings}

    def draw(axes: Sequence[Axes]) -> PlotArea:
        styles = [chart.filled(axes[0], chart.colour(0), 0), chart.filled(axes[0], OTHER, 1)]
        mark = Line2D([], [], marker="v", linestyle="", color=VERDICT_COLOURS["slower"])
        top, entries = 0.0, dict[str, chart.Entry]()
        for ax, bars in zip(axes, panels, strict=False):
            stacks = dict(zip(bars.ranks, _draw_bars(ax, bars, styles), strict=True))
            top = max([top, *stacks.values()])
            for (name, heights), style in zip(bars.layers.items(), styles, strict=False):
                if heights.any() and len(bars.layers) > 1:
                    entries[name] = Patch(**style), name
            if late := [rank for rank in bars.ranks if (bars.variant, rank) in marked]:
                at_top = ax.get_xaxis_transform()
                ax.plot(late, [0.96] * len(late), "v", color=mark.get_color(), transform=at_top)
                entries["straggler"] = mark, "straggler"
        every = [int(rank) for rank in sweep.axes[sweep.rank_axis or ""]]
        margin = max(0.6, 0.01 * len(every))
        for ax in axes:
            ax.set(xlim=(min(every) - margin, max(every) + margin), ylim=(0, 1.12 * top or 1.0))
            ax.xaxis.grid(False)
            ticks.with_units(ax.xaxis, lambda rank: f"{rank:,.0f}", is_whole=True)
            ticks.with_units(ax.yaxis, ticks.seconds(selection.unit))
        trees = [tree for f in getattr(sweep, "forests", ()) for tree in f.trees[:1]]
        each = "run" if trees and not trees[0].accumulated else "call"
        height = HEIGHT_LINES * Lettering.inside(axes[0]).line
        return PlotArea("rank", f"time per {each}", list(entries.values()), height)

    is_named = len(panels) > 1 or len(selection.all_variants) > 1
    return Plot(draw, [bars.variant if is_named else "" for bars in panels])
