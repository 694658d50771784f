"""The plot of a comparison."""

from matplotlib.axes import Axes

from nbtime import units
from nbtime.render.plots import chart
from nbtime.render.views.blocks import OTHER, VERDICT_COLOURS
from nbtime.render.views.comparison import change_name
from nbtime.results.comparison import Comparison
from nbtime.results.tree import ModuleTree


def draw_comparison(ax: Axes, comparison: Comparison) -> None:
    is_tree = isinstance(comparison.after, ModuleTree)
    changes = comparison.rows
    if not is_tree and len(changes) > chart.MAX_BARS:
        changes = sorted(changes, key=lambda c: -max(c.ratio or 1, 1 / (c.ratio or 1)))
    changes = changes[: chart.MAX_BARS]
    ends = [(c.self_change_s if is_tree else c.ratio) or 0.0 for c in changes]
    colours = [VERDICT_COLOURS.get(change.verdict, OTHER) for change in changes]
    ax.barh(range(len(changes)), ends, 0.65, color=colours)
    ax.axvline(0 if is_tree else 1, color=chart.ink(ax), linewidth=0.8, zorder=0.9)
    spell = units.change if is_tree else units.ratio
    labels = [
        f"{spell(end)} {change.verdict}" + (", new type" if change.before_type else "")
        for end, change in zip(ends, changes, strict=True)
    ]
    chart.bars(
        ax, list(map(change_name, changes)), ends if is_tree else [max(e, 1) for e in ends], labels
    )
    rest = len(comparison.rows) - len(changes)
    title = "change in self time" if is_tree else "time after, over time before"
    ax.set_xlabel(
        title + (f" (largest {len(changes)} of {len(comparison.rows):,})" if rest else "")
    )
    chart.unit_ticks(ax.xaxis, spell)
