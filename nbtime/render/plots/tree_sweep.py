"""The plot of a sweep of module trees."""

from collections import Counter

from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from nbtime.analysis import folding
from nbtime.render.plots import chart
from nbtime.render.views.blocks import Selection
from nbtime.results import grid
from nbtime.results.base import Value
from nbtime.results.tree import ModuleTree
from nbtime.results.tree_sweep import TreeSweep, trees_along

MAX_TYPES = 6


def _type_shares(tree: ModuleTree) -> dict[str, float]:
    total = tree.total_s or 1.0
    return {folding.type_name(row): (row.self_s or 0.0) / total for row, _ in folding.by_type(tree)}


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
