"""The plot of a tree's steps."""

import numpy
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from numpy.typing import NDArray

from nbtime.render.plots import chart
from nbtime.render.plots.chart import PlotArea
from nbtime.render.plots.layout import ticks
from nbtime.render.plots.layout.lettering import Lettering
from nbtime.render.views import steps as views
from nbtime.render.views.blocks import OTHER, Selection
from nbtime.results.steps import PARTS
from nbtime.results.tree import ModuleTree

HEIGHT_LINES = 6.5
#: Beyond this many steps, a bar is the slowest of several.
MAX_BARS = 300
#: Up to this many bars have gaps between them.
SEPARATE_BARS = 80
_Numbers = NDArray[numpy.float64]


def _bars(tree: ModuleTree) -> tuple[_Numbers, _Numbers, int]:
    """The edges of the bars, each one's parts, and the steps that a bar stands for."""
    first, last = (int(tree.steps[end]["index"] or 0) for end in (0, -1))
    width = max(1, -(-(last - first + 1) // MAX_BARS))
    count = max(last - first, 0) // width + 1
    parts = numpy.zeros((count, len(PARTS)))
    for step in sorted(tree.steps, key=lambda step: step["total_s"] or 0.0):
        position = min(max((int(step["index"] or 0) - first) // width, 0), count - 1)
        parts[position] = [step[part] or 0.0 for part in PARTS]
    return first - 0.5 + width * numpy.arange(count + 1.0), parts, width


def _label_cut_bar(
    ax: Axes, edges: _Numbers, totals: _Numbers, top: float, spell: ticks.Spell
) -> None:
    tallest = int(totals.argmax())
    if totals[tallest] > top:
        is_left = tallest < len(totals) / 2
        ax.annotate(
            f"↑ {spell(totals[tallest])}",
            (edges[tallest + is_left], top),
            (3 if is_left else -3, -1),
            textcoords="offset points",
            ha="left" if is_left else "right",
            va="top",
            **Lettering.inside(ax).style,
        )


def draw_steps(ax: Axes, tree: ModuleTree, selection: Selection) -> PlotArea:
    if not tree.steps:
        return chart.nothing(ax, "the run has no more than one step")
    edges, parts, width = _bars(tree)
    styles = [*(chart.filled(ax, chart.colour(i), i) for i in range(4)), chart.filled(ax, OTHER, 4)]
    spell = ticks.seconds(selection.unit)
    names = [part.removesuffix("_s") for part in PARTS]
    if views.are_tokens(tree):
        names[-1] = "sampling and other"
    elif tree.accumulated:
        names[-1] = "between calls"
    entries: list[chart.Entry] = []
    below = numpy.zeros(len(parts))
    for name, style, heights in zip(names, styles, parts.T, strict=True):
        if heights.any():
            if len(parts) <= SEPARATE_BARS:
                ax.bar(edges[:-1] + 0.5, heights, 0.85, below, **style)
            else:
                ax.stairs(below + heights, edges, baseline=below, fill=True, **style)
            entries.append((Patch(**style), name))
            below = below + heights
    levels = views.percentiles(views.later_totals(tree))
    for (name, seconds), dashes in zip(levels.items(), chart.DASHES, strict=False):
        ax.axhline(seconds, color=chart.ink(ax), linewidth=0.8, linestyle=dashes)
        entries.append((Line2D([], [], color=chart.ink(ax), linewidth=0.8, linestyle=dashes), name))
    # A slow first step would flatten all the others.
    top = min(1.08 * below.max(), 2 * max(levels.values(), default=0.0)) or 1.0
    ax.set(xlim=(edges[0], edges[-1]), ylim=(0, top))
    _label_cut_bar(ax, edges, below, top, spell)
    noun = "token" if views.are_tokens(tree) else "step"
    ax.xaxis.grid(False)
    ticks.with_units(ax.xaxis, lambda index: f"{index:,.0f}", is_whole=True)
    ticks.with_units(ax.yaxis, spell)
    title = noun + (f" (each bar is the slowest of {width:,})" if width > 1 else "")
    return PlotArea(title, entries=entries, height=HEIGHT_LINES * Lettering.inside(ax).line)
