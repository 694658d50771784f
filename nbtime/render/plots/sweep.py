"""The plots of timings: one timing's histogram, and a sweep's curves or bars."""

import dataclasses
from dataclasses import dataclass

import numpy
from matplotlib.axes import Axes

from nbtime import units
from nbtime.errors import UsageError
from nbtime.render.plots import bars, chart
from nbtime.render.plots.chart import PlotArea
from nbtime.render.plots.curves import Band, Curve, Curves, Panel
from nbtime.render.plots.layout import ticks
from nbtime.render.plots.layout.lettering import Lettering
from nbtime.render.views.blocks import Selection
from nbtime.render.views.timing import histogram_range
from nbtime.results import grid
from nbtime.results.base import Point
from nbtime.results.columns import TIMING
from nbtime.results.sweep import Sweep, SweepCell, findings_at, ratios_to_first
from nbtime.results.timing import WORK, Timing

#: The findings that can be seen in each kind of plot.
_MARKED = {
    "time": ("slope", "cliff", "crossover"),
    "throughput": ("crossover",),
    "ratio": ("crossover",),
    "memory": ("fit",),
}
_UNCOMPILED = "memory measured without torch.compile"
_REMEDIES = {
    "ratio": " A ratio needs two variants, of which the first is the baseline.",
    "memory": " Measure with --memory (memory=True) for that.",
}
HISTOGRAM_LINES = 10


def _amounts(cell: SweepCell) -> dict[str, float]:
    """The work of one call. A cell from a CSV has only its rates."""
    if cell.reported is None:
        return cell.timing.work if cell.timing else {}
    rates = {work: cell.columns.get(f"{work}_per_s") for work in WORK}
    return {work: r * cell.reported.median for work, r in rates.items() if units.is_number(r)}


def _work(sweep: Sweep) -> str | None:
    given = {work for cell in sweep.cells for work in _amounts(cell)}
    return next((work for work in ("flops", "bytes", "items") if work in given), None)


def kinds(sweep: Sweep) -> list[str]:
    """What this sweep can put on the y axis."""
    found = ["time", "throughput"]
    if len(sweep.variants) > 1:
        found.append("ratio")
    if any((cell.peak_bytes, cell.total_peak_bytes) != (None, None) for cell in sweep.cells):
        found.append("memory")
    return found


@dataclass
class _Quantity:
    title: str
    fmt: ticks.Formatter
    bands: dict[int, Band]


def _quantity(sweep: Sweep, cells: list[SweepCell], selection: Selection) -> _Quantity:
    kind = selection.kind or "time"
    if kind not in kinds(sweep):
        raise UsageError(
            f"This sweep plots {', '.join(kinds(sweep))}; not {kind!r}.{_REMEDIES.get(kind, '')}"
        )
    times = {id(cell): (s.median, *s.band) for cell in cells if (s := cell.summary)}
    if kind == "time":
        return _Quantity("time per call", ticks.seconds(selection.unit), times)
    if kind == "memory":
        has_totals = any(cell.total_peak_bytes is not None for cell in sweep.cells)
        sizes = ((c, c.total_peak_bytes if has_totals else c.peak_bytes) for c in cells)
        peaks = {id(cell): (float(size),) * 3 for cell, size in sizes if size is not None}
        title = TIMING["total_peak_bytes"].title if has_totals else "extra memory at the peak"
        return _Quantity(title, units.size, peaks)
    bands: dict[int, Band] = {}
    if kind == "ratio":
        for cell, ratio in zip(cells, ratios_to_first(sweep, cells), strict=True):
            if ratio and ratio.value:
                bands[id(cell)] = ratio.value, ratio.low or ratio.value, ratio.high or ratio.value
            elif cell.variant == sweep.variants[0] and cell.summary:
                bands[id(cell)] = 1.0, 1.0, 1.0
        title = f"time relative to {chart.short(sweep.variants[0])} (lower is faster)"
        return _Quantity(title, units.ratio, bands)
    work = _work(sweep)
    for cell in cells:
        if id(cell) in times and min(time := times[id(cell)]) > 0:
            amount = _amounts(cell).get(work, 0.0) if work else 1.0
            bands[id(cell)] = amount / time[0], amount / time[2], amount / time[1]
    if work is None:
        return _Quantity("calls per second", units.count, bands)
    return _Quantity("throughput", lambda value: units.rate(value, work), bands)


def _panel(sweep: Sweep, where: Point, quantity: _Quantity, selection: Selection) -> Panel:
    """One slice's curves. `sweep` holds only the cells of this slice."""
    every = chart.every_variant(sweep.variants, selection)
    curves = {variant: Curve(every.index(variant)) for variant in sweep.variants}
    for cell in sweep.cells:
        x = cell.point[sweep.x or ""]
        if id(cell) in quantity.bands:
            curves[cell.variant].bands[x] = quantity.bands[id(cell)]
        elif cell.error:
            curves[cell.variant].gaps[x] = "skipped" if cell.skipped else "failed"
    for finding in findings_at(sweep, where) if selection.findings and sweep.cells else ():
        if finding.kind in _MARKED[selection.kind or "time"]:
            curves[finding.variant].findings.append(finding)
    return Panel(grid.describe(where), where, list(curves.values()))


def sweep_curves(sweep: Sweep, selection: Selection) -> Curves:
    """A panel for each slice, and in it a line for each variant."""
    cells = [cell for cell in sweep.cells if grid.within(cell.point, selection.where)]
    quantity, x = _quantity(sweep, cells, selection), sweep.x or ""
    by_slice = grid.by_slice(cells, x)
    panels = [
        _panel(dataclasses.replace(sweep, cells=by_slice[grid.key(p)]), p, quantity, selection)
        for p in grid.slices(sweep, selection.where)
    ]
    series = chart.variant_names(sweep.variants, selection)
    if "memory" in (selection.kind, *selection.kinds):
        every = chart.every_variant(sweep.variants, selection)
        for place in {every.index(cell.variant) for cell in cells if cell.logged_uncompiled}:
            series[place] = ", ".join(filter(None, (series[place], _UNCOMPILED)))
    limit = sweep.fit_bytes if selection.kind == "memory" else None
    return Curves(
        x=x,
        values=sweep.axes[x],
        y_title=quantity.title,
        fmt=quantity.fmt,
        series=series,
        panels=panels,
        log=selection.log,
        level=(limit, f"the limit, {units.round_size(limit)}") if limit else None,
        run=len([*sweep.axes.values()][-1]) if len(sweep.axes) > 2 else 1,
    )


def draw_variants(ax: Axes, sweep: Sweep, selection: Selection) -> PlotArea:
    """Draws a sweep without axes, as a bar for each variant."""
    quantity = _quantity(sweep, sweep.cells, selection)
    bands = [quantity.bands.get(id(cell)) for cell in sweep.cells]
    labels = []
    for cell, band in zip(sweep.cells, bands, strict=True):
        labels.append(quantity.fmt(band[0]) if band else "failed" if cell.error else "unknown")
        if quantity.fmt is units.size and cell.logged_uncompiled:
            labels[-1] += ", without torch.compile"
    ends = [max(band) if band else 0.0 for band in bands]
    rows, frame = bars.lay_out(ax, [cell.variant for cell in sweep.cells], ends, labels)
    every = chart.every_variant(sweep.variants, selection)
    for cell, row, band in zip(sweep.cells, rows, bands, strict=True):
        if band:
            ax.barh(row, band[0], bars.THICKNESS, color=chart.colour(every.index(cell.variant)))
            ax.hlines(row, band[1], band[2], color=chart.ink(ax), linewidth=1)
    ticks.with_units(ax.xaxis, quantity.fmt, is_binary=quantity.fmt is units.size)
    return dataclasses.replace(frame, x_title=quantity.title)


def draw_timing(ax: Axes, timing: Timing, selection: Selection) -> PlotArea:
    low, high = histogram_range(timing)
    shown = numpy.minimum(timing.samples, high)
    edges = numpy.linspace(low, high, 31) if high > low else [low * 0.99, low * 1.01 or 1e-9]
    ax.hist(shown, list(edges), color=chart.colour(0), rwidth=0.9)
    line = ax.axvline(timing.median, color=chart.ink(ax), linewidth=1.2)
    beyond = sum(sample > high for sample in timing.samples)
    suiting = next((name for name, size in units.TIME_UNITS.items() if low >= size), "ns")
    ticks.with_units(ax.xaxis, ticks.seconds(selection.unit or suiting, digits=6))
    ticks.with_units(ax.yaxis, units.count, is_whole=True)
    return PlotArea(
        "time per call" + (f" (the last bar includes {beyond:,} off the scale)" if beyond else ""),
        "samples",
        [(line, f"median {ticks.seconds(selection.unit)(timing.median)}")],
        HISTOGRAM_LINES * Lettering.inside(ax).line,
    )
