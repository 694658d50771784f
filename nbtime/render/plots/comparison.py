"""The plot of a comparison."""

import dataclasses

from matplotlib.axes import Axes

from nbtime import units
from nbtime.render.plots import bars, chart, ticks
from nbtime.render.plots.chart import Frame
from nbtime.render.plots.curves import Curve, Curves, Panel
from nbtime.render.views.blocks import OTHER, VERDICT_COLOURS, Selection
from nbtime.results import grid
from nbtime.results.comparison import Comparison, change_name
from nbtime.results.sweep import Sweep
from nbtime.results.tree import ModuleTree

_RATIO_TITLE = "time after, over time before"


def ratio_curves(comparison: Comparison, after: Sweep, selection: Selection) -> Curves:
    """Two sweeps with too many points for a bar each: a panel for each slice."""
    x, ratios = after.x or "", {}
    for row in comparison.rows:
        point = frozenset((name, row.key.get(name)) for name in after.axes)
        ratios[row.key.get("variant") if after.variants[1:] else after.variants[0], point] = (
            row.ratio
        )
    panels = []
    for where in grid.slices(after, selection.where):
        curves = [Curve(number) for number in range(len(after.variants))]
        for curve, variant in zip(curves, after.variants, strict=True):
            for value in after.axes[x]:
                if ratio := ratios.get((variant, grid.key(where | {x: value}))):
                    curve.bands[value] = (ratio,) * 3
        panels.append(Panel(grid.describe(where), where, curves))
    return Curves(
        x=x,
        values=after.axes[x],
        y_title=_RATIO_TITLE,
        spell=units.ratio,
        series=after.variants if len(after.variants) > 1 else [""],
        panels=panels,
        log=selection.log,
        level=(1.0, "no change"),
    )


def draw_comparison(
    ax: Axes, comparison: Comparison, selection: Selection, most: int = bars.MAX_BARS
) -> Frame:
    after, changes, seconds = comparison.after, comparison.rows, ticks.seconds(selection.unit)
    is_tree = isinstance(after, ModuleTree)
    if not is_tree and len(changes) > most:
        changes = sorted(changes, key=lambda c: -max(c.ratio or 1, 1 / (c.ratio or 1)))
    changes = changes[:most]

    def spell(value: float) -> str:
        if not is_tree:
            return units.ratio(value)
        return ("+" if value > 0 else "−" if value else "") + seconds(abs(value))

    values = [change.self_change_s if is_tree else change.ratio for change in changes]
    ends = [value or 0.0 for value in values]
    labels = [
        ("" if value is None else f"{spell(value)} ")
        + change.verdict
        + (", new type" if change.before_type else "")
        for value, change in zip(values, changes, strict=True)
    ]
    reach = ends if is_tree else [max(end, 1) for end in ends]
    rows, frame = bars.lay_out(ax, list(map(change_name, changes)), reach, labels)
    colours = [VERDICT_COLOURS.get(change.verdict, OTHER) for change in changes]
    ax.barh(rows, ends, bars.THICKNESS, color=colours)
    ax.axvline(0 if is_tree else 1, color=chart.ink(ax), linewidth=0.8, zorder=0.9)
    ticks.with_units(ax.xaxis, spell)
    title = "change in self time" if is_tree else _RATIO_TITLE
    return dataclasses.replace(frame, x_title=title + bars.of_all(len(rows), len(comparison.rows)))
