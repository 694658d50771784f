"""The plots of a module tree: the icicle, the costliest rows, and the steps."""

import dataclasses

import numpy
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle
from matplotlib.transforms import Bbox
from numpy.typing import NDArray

from nbtime import units
from nbtime.analysis import folding
from nbtime.analysis.folding import Branch
from nbtime.render.plots import bars, chart
from nbtime.render.plots.chart import PlotArea
from nbtime.render.plots.layout import labels, ticks
from nbtime.render.plots.layout.lettering import Lettering
from nbtime.render.views import steps as step_views
from nbtime.render.views.blocks import BACKWARD, DATA, FORWARD, OPTIMIZER, OTHER, Selection
from nbtime.results.columns import STEP_PARTS
from nbtime.results.tree import ModuleTree

MAX_LEVELS = 8
#: Narrower boxes would be thinner than their own outline.
MIN_BOX_SHARE = 0.003
#: Trees with more rows than this have their like siblings added together.
ICICLE_ROWS = 30
#: A level's height in lines of text, by choice and at the least.
LEVEL_LINES, LEAST_LEVEL_LINES = 2.4, 1.25
#: Of a level's height: the box, and the strip at its foot that divides forward from backward.
_BOX, _STRIP = 0.94, 0.24
_NO_MODULE = "not a module"
#: For `STEP_PARTS`, as in the timeline.
_STEP_COLOURS = (FORWARD, BACKWARD, OPTIMIZER, DATA, OTHER)
STEPS_HEIGHT_LINES = 6.5
#: Beyond this many steps, a bar is the slowest of several.
MAX_STEP_BARS = 300
#: Up to this many bars have gaps between them.
SEPARATE_BARS = 80
_Numbers = NDArray[numpy.float64]


def _axis_title(tree: ModuleTree) -> str:
    if not tree.accumulated:
        return "time per run"
    return "total time" if tree.timed_runs is None else "estimated total time"


def _entries(ax: Axes, tree: ModuleTree, other: str | None) -> list[chart.Entry]:
    """The legend's entries. `other` names what is drawn besides modules."""
    entries = chart.phase_entries(ax) if any(row.backward_s for row in tree.rows) else []
    return entries + [(Patch(**chart.not_a_module(ax)), other)] if other else entries


def draw_icicle(ax: Axes, tree: ModuleTree, selection: Selection) -> PlotArea:
    total, fmt, lettering = tree.total_s, ticks.seconds(selection.unit), Lettering.inside(ax)
    if not total:
        return chart.nothing(ax, "nothing recorded")
    deepest = 0
    grey: set[str] = set()

    def box(branch: Branch, left: float, level: int) -> None:
        nonlocal deepest
        row, width, deepest = branch.row, branch.time, max(deepest, level)
        is_module = row.kind in ("module", "shared")
        if not is_module:
            grey.add(row.name)
        inner = width - min(0.003 * total, width / 3)
        forward = inner * (row.forward_s or 0.0) / width if is_module else inner
        style = chart.phase(ax, "forward") if is_module else chart.not_a_module(ax)
        foot = level + _BOX - _STRIP
        ax.add_patch(Rectangle((left, level), inner, _BOX, alpha=0.2, **style))
        ax.add_patch(Rectangle((left, foot), forward, _STRIP, **style))
        backward = chart.phase(ax, "backward")
        ax.add_patch(Rectangle((left + forward, foot), inner - forward, _STRIP, **backward))
        name, room = (
            units.printable(branch.name),
            Bbox.from_bounds(left, level, inner, _BOX - _STRIP),
        )
        choices = [f"{name}  {fmt(width)}", name]
        ax.add_artist(labels.Boxed(ax, room, choices, lettering, ha="center"))
        boxes(branch.children, left, level + 1)

    def boxes(branches: list[Branch], left: float, level: int) -> None:
        for branch in branches:
            if branch.row.kind != "method":  # Its time overlaps that of the modules it calls.
                if branch.time >= MIN_BOX_SHARE * total and level < MAX_LEVELS:
                    box(branch, left, level)
                left += branch.time

    boxes(folding.fold(tree, ICICLE_ROWS, list_members=False), 0.0, 0)
    ax.set(xlim=(0, total), ylim=(deepest + 1, 0), yticks=[])
    ax.grid(False)
    ax.spines["left"].set_visible(False)
    ticks.with_units(ax.xaxis, fmt)
    lines = (deepest + 1) * lettering.line
    return PlotArea(
        _axis_title(tree),
        entries=_entries(ax, tree, _NO_MODULE if len(grey) > 1 else next(iter(grey), None)),
        height=LEVEL_LINES * lines,
        least_height=LEAST_LEVEL_LINES * lines,
    )


def draw_top(
    ax: Axes, tree: ModuleTree, selection: Selection, most: int = bars.MAX_BARS
) -> PlotArea:
    every, fmt = folding.own_times(tree, tree.depth), ticks.seconds(selection.unit)
    shown = every[:most]
    ends = [seconds for _, seconds, _ in shown]
    places, frame = bars.lay_out(ax, [row.name for row, *_ in shown], ends, list(map(fmt, ends)))
    for place, (row, end, backward) in zip(places, shown, strict=True):
        if row.path is None:
            ax.barh(place, end, bars.THICKNESS, **chart.not_a_module(ax))
        else:
            ax.barh(place, end - backward, bars.THICKNESS, **chart.phase(ax, "forward"))
            ax.barh(place, backward, bars.THICKNESS, end - backward, **chart.phase(ax, "backward"))
    ticks.with_units(ax.xaxis, fmt)
    title = chart.self_time(tree.depth) + bars.of_all(len(shown), len(every))
    has_others = any(row.path is None for row, *_ in shown)
    entries = _entries(ax, tree, _NO_MODULE if has_others else None)
    return dataclasses.replace(frame, x_title=title, entries=entries)


def _step_bars(tree: ModuleTree) -> tuple[_Numbers, _Numbers, int]:
    """The edges of the bars, each one's parts, and the steps that a bar stands for."""
    first, last = (int(tree.steps[end]["index"] or 0) for end in (0, -1))
    width = max(1, -(-(last - first + 1) // MAX_STEP_BARS))
    count = max(last - first, 0) // width + 1
    parts = numpy.zeros((count, len(STEP_PARTS)))
    for step in sorted(tree.steps, key=lambda step: step["total_s"] or 0.0):
        position = min(max((int(step["index"] or 0) - first) // width, 0), count - 1)
        parts[position] = [step[part] or 0.0 for part in STEP_PARTS]
    return first - 0.5 + width * numpy.arange(count + 1.0), parts, width


def _label_cut_bar(
    ax: Axes, edges: _Numbers, totals: _Numbers, top: float, fmt: ticks.Formatter
) -> None:
    tallest = int(totals.argmax())
    if totals[tallest] > top:
        is_left = tallest < len(totals) / 2
        ax.annotate(
            f"↑ {fmt(totals[tallest])}",
            (edges[tallest + is_left], top),
            (3 if is_left else -3, -1),
            textcoords="offset points",
            ha="left" if is_left else "right",
            va="top",
            **Lettering.inside(ax).style,
        )


def draw_steps(ax: Axes, tree: ModuleTree, selection: Selection) -> PlotArea:
    if not tree.steps:
        return chart.nothing(ax, "the code ran fewer than two steps")
    edges, parts, width = _step_bars(tree)
    styles = [chart.filled(ax, colour, i) for i, colour in enumerate(_STEP_COLOURS)]
    fmt = ticks.seconds(selection.unit)
    names = [part.title for part in STEP_PARTS.values()]
    if step_views.are_tokens(tree):
        names[-1] = "choosing the token, and other"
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
    levels = step_views.percentiles(step_views.later_totals(tree))
    for (name, seconds), dashes in zip(levels.items(), chart.DASHES, strict=False):
        ax.axhline(seconds, color=chart.ink(ax), linewidth=0.8, linestyle=dashes)
        entries.append((Line2D([], [], color=chart.ink(ax), linewidth=0.8, linestyle=dashes), name))
    # A slow first step would flatten all the others.
    top = min(1.08 * below.max(), 2 * max(levels.values(), default=0.0)) or 1.0
    ax.set(xlim=(edges[0], edges[-1]), ylim=(0, top))
    _label_cut_bar(ax, edges, below, top, fmt)
    noun = "token" if step_views.are_tokens(tree) else "step"
    ax.xaxis.grid(False)
    ticks.with_units(ax.xaxis, lambda index: f"{index:,.0f}", is_whole=True)
    ticks.with_units(ax.yaxis, fmt)
    title = noun + (f" (each bar is the slowest of {width:,})" if width > 1 else "")
    return PlotArea(title, entries=entries, height=STEPS_HEIGHT_LINES * Lettering.inside(ax).line)
