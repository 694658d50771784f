"""The plot of a sweep."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from nbtime import units
from nbtime.errors import UsageError
from nbtime.render.plots import chart
from nbtime.render.plots.chart import PLAIN
from nbtime.render.views.blocks import Selection
from nbtime.results import grid
from nbtime.results.sweep import Sweep, SweepCell, findings_at, ratios_to_first
from nbtime.stats.scaling import Finding, exponent_text

#: More lines than this go into separate panels.
MAX_LINES = 8
#: A value with the two ends of its band.
_Band = tuple[float, float, float]


def _work(sweep: Sweep) -> str | None:
    given = {work for cell in sweep.cells if cell.timing for work in cell.timing.work}
    return next((work for work in ("flops", "bytes", "items") if work in given), None)


def kinds(sweep: Sweep) -> list[str]:
    """What this sweep can put on the y axis."""
    found = ["time", "throughput"]
    if len(sweep.variants) > 1:
        found.append("ratio")
    if any(cell.peak_bytes is not None for cell in sweep.cells):
        found.append("memory")
    return found


@dataclass
class _Quantity:
    title: str
    spell: Callable[[float], str]
    bands: dict[int, _Band]


def _quantity(sweep: Sweep, cells: list[SweepCell], kind: str) -> _Quantity:
    if kind not in kinds(sweep):
        raise UsageError(f"This sweep plots {', '.join(kinds(sweep))}; not {kind!r}.")
    times = {id(cell): (s.median, *s.band) for cell in cells if (s := cell.summary)}
    if kind == "time":
        return _Quantity("time per call", units.seconds, times)
    if kind == "memory":
        has_totals = any(cell.total_peak_bytes is not None for cell in sweep.cells)
        sizes = ((c, c.total_peak_bytes if has_totals else c.peak_bytes) for c in cells)
        peaks = {id(cell): (float(size),) * 3 for cell, size in sizes if size is not None}
        return _Quantity("peak memory" if has_totals else "peak increase", units.size, peaks)
    bands: dict[int, _Band] = {}
    if kind == "ratio":
        for cell, ratio in zip(cells, ratios_to_first(sweep, cells), strict=True):
            if ratio and ratio.value:
                bands[id(cell)] = ratio.value, ratio.low or ratio.value, ratio.high or ratio.value
            elif cell.variant == sweep.variants[0] and cell.summary:
                bands[id(cell)] = 1.0, 1.0, 1.0
        return _Quantity(f"time over {chart.short(sweep.variants[0], 20)}'s", units.ratio, bands)
    work = _work(sweep)
    for cell in cells:
        if id(cell) in times and min(time := times[id(cell)]) > 0:
            amount = cell.timing.work.get(work, 0.0) if work and cell.timing else 1.0
            bands[id(cell)] = amount / time[0], amount / time[2], amount / time[1]
    if work is None:
        return _Quantity("calls per second", units.count, bands)
    return _Quantity("throughput", lambda value: units.rate(value, work), bands)


def draw_sweep(ax: Axes, sweep: Sweep, selection: Selection) -> None:
    every = grid.slices(sweep, selection.where)
    shown = every[: max(1, MAX_LINES // len(sweep.variants))]
    cells = [c for c in sweep.cells if any(grid.within(c.point, where) for where in shown)]
    kind = selection.kind or "time"
    quantity = _quantity(sweep, cells, kind)
    if sweep.x is None:
        return _draw_variants(ax, sweep, quantity)
    title = sweep.x + (f"   ({grid.describe(shown[0])})" if len(shown) == 1 and shown[0] else "")
    title += (
        f"   ({len(shown)} of {len(every)} combinations shown)" if len(shown) < len(every) else ""
    )
    chart.size_axis(ax, sweep.axes[sweep.x], title, selection.log)
    ax.set_ylabel(quantity.title, **PLAIN)
    values = [band[0] for band in quantity.bands.values()]
    is_log = chart.calls_for_log(values) if selection.log is None else selection.log
    if is_log and values and min(values) > 0:
        ax.set_yscale("log")
    plot = _Lines(ax, sweep, sweep.x, quantity)
    for number, where in enumerate(shown):
        found = [f for f in findings_at(sweep, where) if f.kind != "fit"]
        for variant in sweep.variants:
            line = [c for c in cells if c.variant == variant and grid.within(c.point, where)]
            parts = [variant] if len(sweep.variants) > 1 else []
            if kind == "memory" and any(cell.logged_uncompiled for cell in line):
                parts.append("logged uncompiled")
            if len(shown) > 1:
                parts.append(grid.describe(where))
            own = [
                f
                for f in found
                if f.variant == variant and (kind == "time" or f.kind == "crossover")
            ]
            plot.add(
                line, ", ".join(parts), plot.style(variant, number), own if kind != "memory" else []
            )
    if kind == "memory" and sweep.fit_bytes and values and sweep.fit_bytes < 4 * max(values):
        limit = ax.axhline(sweep.fit_bytes, color=chart.ink(ax), linestyle="--", linewidth=1)
        plot.entries.append((limit, f"the limit, {units.round_size(sweep.fit_bytes)}"))
    if values:
        ax.margins(y=0.08)
        ax.set_ylim(bottom=None if ax.get_yscale() == "log" else 0)
        chart.unit_ticks(ax.yaxis, quantity.spell, is_binary=kind == "memory")
    else:
        chart.nothing(ax, "nothing measured here")
    chart.legend(ax, plot.entries + list(plot.keys.values()))


class _Lines:
    """The lines of one plot, with their failed points and findings."""

    def __init__(self, ax: Axes, sweep: Sweep, x: str, quantity: _Quantity) -> None:
        self._ax, self._sweep, self._x, self._bands = ax, sweep, x, quantity.bands
        self._positions = chart.positions(sweep.axes[x])
        self._is_numeric = grid.is_numeric(sweep.axes[x])
        self._count = 0
        self.entries: list[chart.Entry] = []
        #: Legend entries for the marks.
        self.keys: dict[str, chart.Entry] = {}

    def style(self, variant: str, place: int) -> dict[str, Any]:
        palette, several = chart.colours(), len(self._sweep.variants) > 1
        number = self._sweep.variants.index(variant) if several else place
        dashes = chart.DASHES[place % len(chart.DASHES) if several else 0]
        return {
            "color": palette[number % len(palette)],
            "marker": chart.MARKERS[number % len(chart.MARKERS)],
            "markersize": 4 if self._is_numeric else 6,
            "linestyle": dashes if self._is_numeric else "none",
        }

    def add(
        self, cells: list[SweepCell], label: str, style: dict[str, Any], found: list[Finding]
    ) -> None:
        ax, colour = self._ax, style["color"]
        shift = (
            0.0 if self._is_numeric else 0.09 * (self._count - (len(self._sweep.variants) - 1) / 2)
        )
        self._count += 1
        placed = sorted(
            ((self._positions[c.point[self._x]] + shift, c) for c in cells), key=lambda p: p[0]
        )
        xs = numpy.array([x for x, _ in placed])
        gap = (numpy.nan,) * 3
        ys, lows, highs = (
            numpy.array([self._bands.get(id(c), gap) for _, c in placed]).reshape(-1, 3).T
        )
        (line,) = ax.plot(xs, ys, **style)
        if self._is_numeric:
            ax.fill_between(xs, lows, highs, color=colour, alpha=0.2, linewidth=0)
        else:
            ax.vlines(xs, lows, highs, color=colour)
        for what, marker in (("failed", "x"), ("skipped", "|")):
            marked = [x for x, c in placed if c.error and c.skipped == (what == "skipped")]
            if marked:
                height = [1 - 0.04 * self._count] * len(marked)
                ax.plot(
                    marked,
                    height,
                    marker,
                    color=colour,
                    markeredgewidth=1.6,
                    transform=ax.get_xaxis_transform(),
                )
                self._key(what, marker=marker, linestyle="none")
        for finding in found:
            label = self._mark(finding, line, label)
        self.entries += [(line, label)] if label else []

    def _key(self, label: str, **style: Any) -> None:
        self.keys[label] = Line2D([], [], color=chart.ink(self._ax), **style), label

    def _mark(self, finding: Finding, line: Line2D, label: str) -> str:
        ax, colour = self._ax, line.get_color()
        xs, ys = numpy.asarray(line.get_xydata()).T
        span = (xs >= finding.between[0]) & (xs <= finding.between[1]) & ~numpy.isnan(ys)
        if finding.kind == "slope":
            ax.plot(xs[span], ys[span], color=colour, linewidth=3, linestyle=line.get_linestyle())
            return f"{chart.short(label, 40)}  ∝ {self._x}^{exponent_text(finding.value)}".strip()
        if finding.kind == "crossover":
            ax.axvline(finding.value, color=chart.ink(ax), linestyle=":", linewidth=1)
            self._key("crossover", linestyle=":", linewidth=1)
        else:
            middle = _middle(xs[span], ax.get_xscale()), _middle(ys[span], ax.get_yscale())
            text = f"cliff, {units.ratio(finding.value)}"
            style: dict[str, Any] = {
                "ha": "right",
                "va": "bottom",
                "fontsize": "small",
                "color": colour,
            }
            ax.annotate(text, middle, (-5, 2), textcoords="offset points", **style)
        return label


def _middle(ends: Any, scale: str) -> float:
    return float(numpy.sqrt(ends.prod()) if scale == "log" else ends.mean())


def _draw_variants(ax: Axes, sweep: Sweep, quantity: _Quantity) -> None:
    palette, ends, labels = chart.colours(), [], []
    for row, cell in enumerate(sweep.cells):
        band = quantity.bands.get(id(cell))
        ends.append(max(band) if band else 0.0)
        labels.append(quantity.spell(band[0]) if band else "failed")
        if quantity.spell is units.size and cell.logged_uncompiled:
            labels[-1] += ", uncompiled"
        if band:
            ax.barh(row, band[0], 0.6, color=palette[row % len(palette)])
            ax.hlines(row, band[1], band[2], color=chart.ink(ax))
    chart.bars(ax, [cell.variant for cell in sweep.cells], ends, labels)
    ax.set_xlabel(quantity.title, **PLAIN)
    chart.unit_ticks(ax.xaxis, quantity.spell, is_binary=quantity.spell is units.size)
