"""The plots of a module tree."""

import dataclasses

from matplotlib.axes import Axes
from matplotlib.patches import Patch, Rectangle
from matplotlib.transforms import Bbox

from nbtime import units
from nbtime.analysis import folding
from nbtime.analysis.folding import Branch
from nbtime.render.plots import bars, chart
from nbtime.render.plots.chart import PlotArea
from nbtime.render.plots.layout import labels, ticks
from nbtime.render.plots.layout.lettering import Lettering
from nbtime.render.views.blocks import Selection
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


def _axis_title(tree: ModuleTree) -> str:
    if not tree.accumulated:
        return "time per run"
    return "total time" if tree.timed_runs is None else "estimated total time"


def _entries(ax: Axes, tree: ModuleTree, other: str | None) -> list[chart.Entry]:
    """`other` names what is drawn besides modules."""
    entries = chart.phase_entries(ax) if any(row.backward_s for row in tree.rows) else []
    return entries + [(Patch(**chart.not_a_module(ax)), other)] if other else entries


def draw_icicle(ax: Axes, tree: ModuleTree, selection: Selection) -> PlotArea:
    total, spell, lettering = tree.total_s, ticks.seconds(selection.unit), Lettering.inside(ax)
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
        choices = [f"{name}  {spell(width)}", name]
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
    ticks.with_units(ax.xaxis, spell)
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
    every, spell = folding.own_times(tree, tree.depth), ticks.seconds(selection.unit)
    shown = every[:most]
    ends = [seconds for _, seconds, _ in shown]
    places, frame = bars.lay_out(ax, [row.name for row, *_ in shown], ends, list(map(spell, ends)))
    for place, (row, end, backward) in zip(places, shown, strict=True):
        if row.path is None:
            ax.barh(place, end, bars.THICKNESS, **chart.not_a_module(ax))
        else:
            ax.barh(place, end - backward, bars.THICKNESS, **chart.phase(ax, "forward"))
            ax.barh(place, backward, bars.THICKNESS, end - backward, **chart.phase(ax, "backward"))
    ticks.with_units(ax.xaxis, spell)
    title = chart.self_time(tree.depth) + bars.of_all(len(shown), len(every))
    has_others = any(row.path is None for row, *_ in shown)
    entries = _entries(ax, tree, _NO_MODULE if has_others else None)
    return dataclasses.replace(frame, x_title=title, entries=entries)
