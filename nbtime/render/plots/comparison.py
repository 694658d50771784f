"""The plot of a comparison."""

import dataclasses
from typing import NamedTuple

from matplotlib.axes import Axes

from nbtime import units
from nbtime.analysis.folding import change_levels
from nbtime.render.plots import bars, chart
from nbtime.render.plots.chart import PlotArea
from nbtime.render.plots.curves import Curve, Curves, Panel
from nbtime.render.plots.layout import ticks
from nbtime.render.views.blocks import OTHER, VERDICT_COLOURS, Selection
from nbtime.results import grid
from nbtime.results.comparison import Change, Comparison, change_name
from nbtime.results.sweep import Sweep
from nbtime.results.tree import ModuleTree

_RATIO_TITLE = "time after ÷ time before"


def ratio_curves(comparison: Comparison, after: Sweep, selection: Selection) -> Curves:
    """Two sweeps with too many points for a bar each: a panel for each slice."""
    x, changes = after.x or "", {}
    for row in comparison.rows:
        point = frozenset((name, row.key.get(name)) for name in after.axes)
        changes[row.key.get("variant") if after.variants[1:] else after.variants[0], point] = row
    panels, every = [], chart.every_variant(after.variants, selection)
    for where in grid.slices(after, selection.where):
        curves = [Curve(every.index(variant)) for variant in after.variants]
        for curve, variant in zip(curves, after.variants, strict=True):
            for value in after.axes[x]:
                change = changes.get((variant, grid.key(where | {x: value})))
                if change and change.ratio:
                    curve.bands[value] = (change.ratio,) * 3
                    curve.unclear += [value] if change.verdict == "unclear" else []
        panels.append(Panel(grid.describe(where), where, curves))
    return Curves(
        x=x,
        values=after.axes[x],
        y_title=_RATIO_TITLE,
        fmt=units.ratio,
        series=chart.variant_names(after.variants, selection),
        panels=panels,
        log=selection.log,
        level=(1.0, "no change"),
    )


class _Bar(NamedTuple):
    change: Change
    value: float | None
    verdict: str


def _module_bars(comparison: Comparison, depth: int | None) -> list[_Bar]:
    """The change in self time. Modules at `depth` take what is below them."""
    before, after = comparison.before, comparison.after
    assert isinstance(before, ModuleTree) and isinstance(after, ModuleTree)
    parents = {row.parent_key for row in after.rows if row.total_s is not None}
    made = []
    levels = change_levels(before, after, comparison.rows)
    for change, level in zip(comparison.rows, levels, strict=True):
        has_parts = (change.key["model"], change.key["path"]) in parents
        if level == depth:
            total = (change.after_s or 0.0) - (change.before_s or 0.0)
            made.append(_Bar(change, total, change.verdict))
        elif has_parts and change.verdict in ("faster", "slower"):
            made.append(_Bar(change, change.self_change_s, f"(total {change.verdict})"))
        else:
            made.append(_Bar(change, change.self_change_s, change.verdict))
    return made if depth is None else sorted(made, key=lambda bar: -abs(bar.value or 0.0))


def _point_bars(comparison: Comparison, most: int) -> list[_Bar]:
    made = [_Bar(change, change.ratio, change.verdict) for change in comparison.rows]
    if len(made) > most:
        made.sort(key=lambda bar: -max(bar.value or 1, 1 / (bar.value or 1)))
    return made


def draw_comparison(
    ax: Axes, comparison: Comparison, selection: Selection, most: int = bars.MAX_BARS
) -> PlotArea:
    is_tree, seconds = isinstance(comparison.after, ModuleTree), ticks.seconds(selection.unit)
    every = _module_bars(comparison, selection.depth) if is_tree else _point_bars(comparison, most)
    shown = every[:most]

    def fmt(value: float) -> str:
        if not is_tree:
            return units.ratio(value)
        return ("+" if value > 0 else "−" if value else "") + seconds(abs(value))

    ends = [bar.value or 0.0 for bar in shown]
    labels = [
        ("" if bar.value is None else f"{fmt(bar.value)} ")
        + bar.verdict
        + (", new type" if bar.change.before_type else "")
        for bar in shown
    ]
    reach = ends if is_tree else [max(end, 1) for end in ends]
    rows, frame = bars.lay_out(ax, [change_name(bar.change) for bar in shown], reach, labels)
    colours = [VERDICT_COLOURS.get(bar.verdict, OTHER) for bar in shown]
    ax.barh(rows, ends, bars.THICKNESS, color=colours)
    ax.axvline(0 if is_tree else 1, color=chart.ink(ax), linewidth=0.8, zorder=0.9)
    ticks.with_units(ax.xaxis, fmt)
    title = f"change in {chart.self_time(selection.depth)}" if is_tree else _RATIO_TITLE
    return dataclasses.replace(frame, x_title=title + bars.of_all(len(shown), len(every)))
