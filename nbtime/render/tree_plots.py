"""Plots of module trees, tree sweeps and comparisons."""

from collections import Counter

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle

from nbtime import units
from nbtime.analysis import folding
from nbtime.analysis.folding import Branch
from nbtime.render import chart
from nbtime.render.blocks import OTHER, VERDICT_COLOURS, Selection
from nbtime.render.chart import PLAIN
from nbtime.render.tree_views import change_name
from nbtime.results import grid
from nbtime.results.base import Value
from nbtime.results.comparison import Comparison
from nbtime.results.tree import ModuleTree
from nbtime.results.tree_sweep import TreeSweep, trees_along

MAX_BARS, MAX_TYPES, MAX_LEVELS = 12, 6, 8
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
        is_module = row.kind == "module"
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
    rows, palette = folding.by_self_time(tree)[:MAX_BARS], list(chart.colours()) * 2
    ends = [row.self_s or 0.0 for row in rows]
    for number, (row, end) in enumerate(zip(rows, ends, strict=True)):
        backward = (row.backward_self_s or 0.0) if row.path is not None else 0.0
        ax.barh(number, end - backward, 0.65, color=OTHER if row.path is None else palette[0])
        ax.barh(number, backward, 0.65, end - backward, color=palette[1])
    chart.bars(ax, [row.name for row in rows], ends, [units.seconds(end) for end in ends])
    ax.set_xlabel("self time")
    chart.unit_ticks(ax.xaxis, units.seconds)
    _phase_legend(ax, tree)


def _type_shares(tree: ModuleTree) -> dict[str, float]:
    total = tree.total_s or 1.0
    return {row.type or row.name: (row.self_s or 0.0) / total for row, _ in folding.by_type(tree)}


def draw_shares(ax: Axes, sweep: TreeSweep, selection: Selection) -> None:
    where = grid.slices(sweep, selection.where)[0]
    lines: dict[str, dict[Value, dict[str, float]]] = {}
    for variant in sweep.variants:
        for point, tree in trees_along(sweep, variant, where):
            line, x = (variant, point[sweep.x]) if sweep.x else ("", variant)
            lines.setdefault(line, {})[x] = _type_shares(tree)
    values: list[Value] = sweep.axes[sweep.x] if sweep.x else [*sweep.variants]
    title = (sweep.x or "variant") + (f"   ({grid.describe(where)})" if where else "")
    chart.size_axis(ax, values, title, selection.log)
    ax.set_ylabel("share of the time (self)")
    largest: Counter[str] = Counter()
    for shares in (shares for line in lines.values() for shares in line.values()):
        largest |= Counter(shares)
    places, palette = chart.positions(values), chart.colours()
    entries: list[chart.Entry] = []
    for number, (kind, _) in enumerate(largest.most_common(MAX_TYPES)):
        for index, points in enumerate(lines.values()):
            xs = sorted(points, key=places.__getitem__)
            (drawn,) = ax.plot(
                [places[x] for x in xs],
                [points[x].get(kind, float("nan")) for x in xs],
                color=palette[number % len(palette)],
                marker=chart.MARKERS[number],
                markersize=4,
                linestyle=chart.DASHES[index % len(chart.DASHES)],
            )
            entries += [] if index else [(drawn, kind)]
    for index, variant in enumerate(lines if len(lines) > 1 else ()):
        dashes = chart.DASHES[index % len(chart.DASHES)]
        entries.append((Line2D([], [], color=chart.ink(ax), linestyle=dashes), variant))
    ax.set_ylim(0, min(1.08 * max(largest.values(), default=1.0), 1.04))
    chart.unit_ticks(ax.yaxis, lambda share: f"{100 * share:.3g}%")
    chart.legend(ax, entries)


def draw_comparison(ax: Axes, comparison: Comparison) -> None:
    is_tree = isinstance(comparison.after, ModuleTree)
    changes = comparison.rows
    if not is_tree and len(changes) > MAX_BARS:
        changes = sorted(changes, key=lambda c: -max(c.ratio or 1, 1 / (c.ratio or 1)))
    changes = changes[:MAX_BARS]
    ends = [(c.self_change_s if is_tree else c.ratio) or 0.0 for c in changes]
    colours = [VERDICT_COLOURS.get(change.verdict, OTHER) for change in changes]
    ax.barh(range(len(changes)), ends, 0.65, color=colours)
    ax.axvline(0 if is_tree else 1, color=chart.ink(ax), linewidth=0.8, zorder=0.9)
    spell = units.change if is_tree else units.ratio
    labels = [f"{spell(end)} {change.verdict}" for end, change in zip(ends, changes, strict=True)]
    chart.bars(
        ax, list(map(change_name, changes)), ends if is_tree else [max(e, 1) for e in ends], labels
    )
    rest = len(comparison.rows) - len(changes)
    title = "change in self time" if is_tree else "time after, over time before"
    ax.set_xlabel(
        title + (f" (largest {len(changes)} of {len(comparison.rows):,})" if rest else "")
    )
    chart.unit_ticks(ax.xaxis, spell)
