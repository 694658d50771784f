"""The plots of a module tree."""

from matplotlib.axes import Axes
from matplotlib.patches import Patch, Rectangle

from nbtime import units
from nbtime.analysis import folding
from nbtime.analysis.folding import Branch
from nbtime.render.plots import chart
from nbtime.render.plots.chart import PLAIN
from nbtime.render.views.blocks import OTHER
from nbtime.results.tree import ModuleTree

MAX_LEVELS = 8
#: Narrower boxes would be thinner than their own outline.
MIN_BOX_SHARE = 0.003
#: Trees with more rows than this have their like siblings added together.
ICICLE_ROWS = 30


def _phase_legend(ax: Axes, tree: ModuleTree) -> None:
    if any(row.backward_s for row in tree.rows):
        phases = zip(chart.colours(), ("forward", "backward"), strict=False)
        chart.legend(ax, [(Patch(color=colour), phase) for colour, phase in phases])


def draw_icicle(ax: Axes, tree: ModuleTree) -> None:
    total, palette = tree.total_s, list(chart.colours()) * 2
    if not total:
        return chart.nothing(ax, "nothing recorded")
    characters = ax.get_window_extent().width / ax.figure.dpi * 13
    deepest = 0

    def box(branch: Branch, left: float, level: int) -> None:
        nonlocal deepest
        row, width, deepest = branch.row, branch.time, max(deepest, level)
        is_module = row.kind in ("module", "shared")
        inner = width - min(0.003 * total, width / 3)
        forward = inner * (row.forward_s or 0.0) / width if is_module else inner
        colour = palette[0] if is_module else OTHER
        ax.add_patch(Rectangle((left, level), inner, 0.92, color=colour, alpha=0.2, linewidth=0))
        for start, part, shade in (
            (left, forward, colour),
            (left + forward, inner - forward, palette[1]),
        ):
            ax.add_patch(Rectangle((start, level + 0.78), part, 0.14, color=shade, linewidth=0))
        room = int(characters * width / total) - 1
        name = chart.short(branch.name, 200)
        fits = [text for text in (f"{name}  {units.seconds(width)}", name) if len(text) <= room]
        if fits or room >= 6:
            label = fits[0] if fits else chart.short(name, room)
            style = {"ha": "center", "va": "center", "fontsize": "small", "color": chart.ink(ax)}
            ax.text(left + inner / 2, level + 0.41, label, **style, **PLAIN)
        boxes(branch.children, left, level + 1)

    def boxes(branches: list[Branch], left: float, level: int) -> None:
        for branch in branches:
            if branch.row.kind != "method":  # Its time overlaps that of the modules it calls.
                if branch.time >= MIN_BOX_SHARE * total and level < MAX_LEVELS:
                    box(branch, left, level)
                left += branch.time

    boxes(folding.fold(tree, ICICLE_ROWS, list_members=False), 0.0, 0)
    ax.set(xlim=(0, total), ylim=(deepest + 1, 0), yticks=[])
    ax.set_xlabel("total time" if tree.accumulated else "time per run")
    ax.grid(False)
    ax.spines["left"].set_visible(False)
    chart.unit_ticks(ax.xaxis, units.seconds)
    _phase_legend(ax, tree)


def draw_top(ax: Axes, tree: ModuleTree) -> None:
    rows, palette = folding.by_self_time(tree)[: chart.MAX_BARS], list(chart.colours()) * 2
    ends = [row.self_s or 0.0 for row in rows]
    for number, (row, end) in enumerate(zip(rows, ends, strict=True)):
        backward = (row.backward_self_s or 0.0) if row.path is not None else 0.0
        ax.barh(number, end - backward, 0.65, color=OTHER if row.path is None else palette[0])
        ax.barh(number, backward, 0.65, end - backward, color=palette[1])
    chart.bars(ax, [row.name for row in rows], ends, [units.seconds(end) for end in ends])
    ax.set_xlabel("self time")
    chart.unit_ticks(ax.xaxis, units.seconds)
    _phase_legend(ax, tree)
