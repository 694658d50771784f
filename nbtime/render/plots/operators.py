"""The plots of an operator table: its times as bars, and the roofline."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from nbtime import units
from nbtime.render.plots import bars, chart
from nbtime.render.plots.chart import PlotArea
from nbtime.render.plots.layout import labels, ticks
from nbtime.render.plots.layout.lettering import Lettering
from nbtime.render.views.blocks import Selection
from nbtime.render.views.operators import (
    group_name,
    operator_name,
    place_name,
    signature_of,
    varying_axes,
)
from nbtime.results import grid
from nbtime.results.operators import Operator, OpTable, Total, totals
from nbtime.results.roofline import Ceiling

MAX_POINTS, MAX_LABELS, MAX_ROOFS = 200, 12, 6
#: Up to this many points each get a label. Of more, the slowest of each colour does.
FEW_POINTS = 8
#: The areas of the markers of no time and of the most, in square points.
SMALLEST_AREA, LARGEST_AREA = 10, 80
LEAST_LINES = 7
#: An operator's colour and marker.
_Style = tuple[Any, str]


def draw_operators(
    ax: Axes, table: OpTable, selection: Selection, most: int = bars.MAX_BARS
) -> PlotArea:
    if not table.rows:
        return chart.nothing(ax, "no operator seen")
    every, fmt = (
        table.groups() if table.by else totals(table.rows, operator_name),
        ticks.seconds(selection.unit),
    )
    groups = every[:most]
    names = [group_name(table, group.rows[0]) for group in groups]
    ends = [group.time_s for group in groups]
    rows, frame = bars.lay_out(ax, names, ends, list(map(fmt, ends)))
    ax.barh(rows, ends, bars.THICKNESS, color=chart.colour(0))
    ticks.with_units(ax.xaxis, fmt)
    title = ("kernel time" if table.kernel_times else "time") + ", summed over all input shapes"
    return dataclasses.replace(frame, x_title=title + bars.of_all(len(groups), len(every)))


def _is_drawable(row: Operator) -> bool:
    return bool(row.flops_per_s and row.bytes and not row.flops_partial)


def _spot(total: Total) -> labels.Spot:
    return (total.flops or 0) / (total.bytes or 1), total.flops_per_s or 0.0


def _rates(ceiling: Ceiling | None) -> tuple[float, float] | None:
    if ceiling and ceiling.flops_per_s and ceiling.bytes_per_s:
        return ceiling.flops_per_s, ceiling.bytes_per_s
    return None


def _roof_name(ceiling: Ceiling) -> str:
    work = f"{ceiling.dtype} ({ceiling.precision})" if ceiling.precision else ceiling.dtype
    place = units.plural(ceiling.threads, "thread") if ceiling.threads else ceiling.device
    rates = units.rate(ceiling.flops_per_s, "flops"), units.rate(ceiling.bytes_per_s, "bytes")
    return f"{work}, {place}: {', '.join(rates)}"


def _labels(table: OpTable, points: list[Total], styles: dict[str, _Style]) -> list[labels.Label]:
    axes = varying_axes([point.rows[0] for point in points])
    found: dict[object, labels.Label] = {}
    for point in points:
        row = point.rows[0]
        name = group_name(table, row)
        shapes = ", ".join([units.shape(shape) for shape in row.shapes if len(shape) > 1][:2])
        detail = place_name(row, axes) or shapes
        is_each_named = len(points) <= FEW_POINTS
        text = units.printable(f"{name} {detail}" if is_each_named else name)
        label = labels.Label(text, _spot(point), styles[name][0], briefly=units.printable(name))
        found.setdefault(point if is_each_named else name, label)
    return list(found.values())[:MAX_LABELS]


def draw_roofline(ax: Axes, table: OpTable, selection: Selection) -> PlotArea:
    rows = [row for row in table.rows if grid.within(row.where, selection.where)]
    drawable = filter(_is_drawable, rows)
    points = totals(drawable, lambda r: (signature_of(r), r.ceiling, group_name(table, r)))[
        :MAX_POINTS
    ]
    if not points:
        return chart.nothing(ax, "no operator whose FLOPs and bytes are both known")
    ceilings = dict.fromkeys(point.rows[0].ceiling for point in points)
    roofs = {c: rates for c in ceilings if c and (rates := _rates(c))}
    roofs = dict(list(roofs.items())[:MAX_ROOFS])
    spots = list(map(_spot, points))
    _lay_out(ax, [*spots, *((peak / bandwidth, peak) for peak, bandwidth in roofs.values())])
    lines = [_draw_roof(ax, *rates, number) for number, rates in enumerate(roofs.values())]
    names = dict.fromkeys(group_name(table, point.rows[0]) for point in points)
    styles = {
        name: (chart.colour(i), chart.MARKERS[i % len(chart.MARKERS)])
        for i, name in enumerate(names)
    }
    _draw_points(ax, table, points, list(roofs), styles)
    labels.add(ax, _labels(table, points, styles), spots, lines, may_drop=True)
    markers = chart.MARKERS if len(roofs) > 1 else [""]
    keys = [_key(line, marker) for line, marker in zip(lines, markers, strict=False)]
    share = sum(point.time_s for point in points) / sum(row.time_s for row in rows)
    remarks = [f"the points cover {units.percent(share)} of the operators' time"]
    if not roofs:
        remarks.append("this machine's peak was not measured")
    elif any((point.efficiency or 0.0) > 1 for point in points):
        remarks.append("those above the peak used a cache or skipped work")
    return PlotArea(
        f"FLOPs per byte ({'; '.join(remarks)})",
        entries=list(zip(keys, map(_roof_name, roofs), strict=True)),
        least_height=LEAST_LINES * Lettering.inside(ax).line,
    )


def _lay_out(ax: Axes, spots: Sequence[labels.Spot]) -> None:
    intensities, rates = zip(*spots, strict=True)
    ax.set(xscale="log", yscale="log")
    ax.set_xlim(min(intensities) / 4, max(intensities) * 4)
    ax.set_ylim(min(rates) / 3, max(rates) * 2.5)
    ticks.with_units(ax.xaxis, lambda value: f"{value:g}")
    ticks.with_units(ax.yaxis, lambda value: units.rate(value, "flops"))


def _draw_roof(ax: Axes, peak: float, bandwidth: float, number: int) -> Line2D:
    low, high = ax.get_xlim()
    (roof,) = ax.plot([low, peak / bandwidth, high], [low * bandwidth, peak, peak], marker="")
    dashes = chart.DASHES[number % len(chart.DASHES)]
    roof.set(color=chart.ink(ax), alpha=0.6, linewidth=1.2, linestyle=dashes)
    return roof


def _key(roof: Line2D, marker: str) -> Line2D:
    """A roof in the legend, with the marker of the points that belong under it."""
    key = Line2D([], [], linestyle=roof.get_linestyle(), marker=marker, markersize=5)
    key.set(color=roof.get_color(), alpha=roof.get_alpha(), linewidth=roof.get_linewidth())
    return key


def _draw_points(
    ax: Axes, table: OpTable, points: list[Total], roofs: list[Ceiling], styles: dict[str, _Style]
) -> None:
    """The colour says which operator or group, the area how long, and the shape which roof.

    Under one roof, the shape goes with the colour.
    """
    for point in points:
        row = point.rows[0]
        colour, marker = styles[group_name(table, row)]
        if len(roofs) > 1:
            marker = chart.MARKERS[roofs.index(row.ceiling) if row.ceiling in roofs else len(roofs)]
        area = SMALLEST_AREA + (LARGEST_AREA - SMALLEST_AREA) * point.time_s / points[0].time_s
        ax.scatter(*_spot(point), area, color=colour, marker=marker, alpha=0.8, linewidths=0)
