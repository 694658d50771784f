"""Lines over a sweep's first axis, in panels that share their scales and one legend."""

import dataclasses
import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any

import matplotlib
import numpy
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.path import Path

from nbtime import units
from nbtime.render.plots import chart
from nbtime.render.plots.chart import Plot, PlotArea
from nbtime.render.plots.layout import failure_marks, labels, ticks
from nbtime.render.plots.layout.labels import Label
from nbtime.render.plots.layout.lettering import Lettering, extent
from nbtime.results import grid
from nbtime.results.base import Point, Value
from nbtime.stats.scaling import Finding, exponent_text

#: Values that span this factor get a log axis.
LOG_SPAN = 8
#: Where x's name takes more of a panel's width than this, exponents are put on an x instead.
_SYMBOL_SHARE = 0.1
#: The least width that the lines themselves take.
_LEAST_EM = 6
#: In a narrower panel, labels go without their words.
_NARROW_EM = 24
#: Lines with more points than this have markers on only some.
_MAX_MARKERS = 24
_HEADROOM = 0.07
_HALO: dict[str, Any] = {"alpha": 0.25, "linestyle": "-", "marker": "", "solid_capstyle": "round"}
_RING: dict[str, Any] = {"marker": "o", "markerfacecolor": "none", "linestyle": "", "mew": 0.6}
_OPEN: dict[str, Any] = {"linestyle": "none", "markerfacecolor": "white", "markeredgewidth": 0.9}
_FORECAST: dict[str, Any] = {"linestyle": (0, (1, 2)), "markerfacecolor": "none", "linewidth": 1}
_LEVEL: dict[str, Any] = {"linestyle": (0, (6, 3)), "linewidth": 0.8, "marker": ""}
_ARROW = Path([(0, -1), (0, 1), (-0.5, 0.4), (0, 1), (0.5, 0.4)], [1, 2, 1, 2, 2])
#: A value with the two ends of its band.
Band = tuple[float, float, float]


@dataclass
class Curve:
    #: Its place in the legend.
    series: int
    bands: dict[Value, Band] = field(default_factory=dict)
    #: "failed" or "skipped", for values of x that have no band.
    gaps: dict[Value, str] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    #: The values of x that have this verdict.
    unclear: list[Value] = field(default_factory=list)


@dataclass
class Panel:
    title: str
    where: Point
    curves: list[Curve]

    def marks(self) -> list[failure_marks.Mark]:
        return failure_marks.marks({curve.series: curve.gaps for curve in self.curves})


def _calls_for_log(numbers: Sequence[float]) -> bool:
    return bool(numbers) and min(numbers) > 0 and max(numbers) >= LOG_SPAN * min(numbers)


def _factor(value: float) -> str:
    """A ratio as text that is short enough for a small panel, however large the ratio."""
    return units.ratio(value) if value < 10_000 else f"{units.count(value)}×"


def _is_even(spots: Sequence[float]) -> bool:
    """Whether the values are evenly spaced.

    The last step may differ, as that of an extended sweep does.
    """
    steps = numpy.diff(spots[:-1]) / (spots[-1] - spots[0])
    return len(spots) >= 4 and len(set(steps.round(6))) == 1


@dataclass(kw_only=True)
class Curves:
    x: str
    values: Sequence[Value]
    y_title: str
    fmt: ticks.Formatter
    series: Sequence[str]
    panels: list[Panel]
    #: None lets the values decide, for each axis.
    log: bool | None = None
    is_y_linear: bool = False
    #: A line across all panels, with its name.
    level: tuple[float, str] | None = None
    #: What the exponents describe.
    fitted: str = "sizes used to estimate growth"
    #: So many panels in a row belong together.
    run: int = 1
    #: The user's own title for x.
    x_title: str | None = None
    #: The panels that the scales must suit, where those are more than the ones drawn.
    scaled_to: Sequence[Panel] = ()

    def __post_init__(self) -> None:
        # At a single size, as at names, the points stand side by side and have no line.
        self._is_numeric = grid.is_numeric(self.values) and len(self.values) > 1
        self.places = {
            value: float(value if self._is_numeric else i) for i, value in enumerate(self.values)
        }
        self._curves = [curve for panel in self.scaled_to or self.panels for curve in panel.curves]
        self._findings = [finding for curve in self._curves for finding in curve.findings]
        self._strip = failure_marks.Strip([mark for panel in self.panels for mark in panel.marks()])
        self._symbol, self._is_narrow = units.printable(self.x), False

    def plot(self) -> Plot:
        def draw(axes: Sequence[Axes]) -> PlotArea:
            frame = self.frame(axes)
            for ax, panel in zip(axes, self.panels, strict=True):
                self.draw(ax, panel)
            return frame

        return Plot(
            draw,
            [panel.title for panel in self.panels],
            run=self.run,
            has_given_x_title=self.x_title is not None,
        )

    def _style(self, ax: Axes, series: int) -> dict[str, Any]:
        scale = Lettering.inside(ax).points / (12 if self._is_narrow else 10)
        width = matplotlib.rcParams["lines.linewidth"]
        is_default = width == matplotlib.rcParamsDefault["lines.linewidth"]
        return {
            "color": chart.colour(series),
            "marker": chart.MARKERS[series % len(chart.MARKERS)],
            "markersize": (4.6 if self._is_numeric else 6) * scale,
            "markeredgewidth": 0.4,
            "linestyle": chart.DASHES[series % len(chart.DASHES)] if self._is_numeric else "none",
            "linewidth": width * scale if is_default else width,
        }

    def frame(self, axes: Sequence[Axes]) -> PlotArea:
        """Sets the scales that all panels share, and returns their titles and legend."""
        first = axes[0]
        if Lettering.inside(first).width(self._symbol) > _SYMBOL_SHARE * extent(first)[0]:
            self._symbol = "x" if len(self._symbol) > 1 else self._symbol
        self._is_narrow = extent(first)[0] < _NARROW_EM * Lettering.inside(first).points
        self._scale_y(first)
        spots = sorted({*self.places.values(), *self._answers()})
        is_log = _calls_for_log(spots) and not _is_even(spots) if self.log is None else self.log
        first.set_xscale("log" if is_log and self._is_numeric and spots[0] > 0 else "linear")
        if self._is_numeric:
            named = {place: units.label(value) for value, place in self.places.items()}
            ticks.at_values(first, {spot: f"{spot:,.10g}" for spot in spots} | named)
        marks = [self._labels(panel) for panel in self.panels]
        gutter = max(labels.gutter(first, at_ends) for _, at_ends in marks)

        def fit(ax: Axes) -> float:
            if ax is first:
                self._limit_x(ax, spots, gutter)
            if not self._is_numeric:
                ticks.at_names(ax, [units.label(value) for value in self.values])
            if ax is not first:
                return 0.0
            heights = (labels.least_height(ax, *mark) for mark in marks)
            return max(self._strip.least_height(ax), *heights)

        is_renamed = self._symbol != units.printable(self.x) and any(
            finding.kind in ("slope", "fit") for finding in self._findings
        )
        title = f"{self.x} ({self._symbol})" if is_renamed else self.x
        title = title if self.x_title is None else self.x_title
        widths = [labels.least_width(first, free) for free, _ in marks]
        least = gutter + max(_LEAST_EM * Lettering.inside(first).points, *widths)
        return PlotArea(title, self.y_title, self._entries(first), least_width=least, fit=fit)

    def _answers(self) -> list[float]:
        return [float(f.value) for f in self._findings if f.kind == "fit" and f.value]

    def _limit_x(self, ax: Axes, spots: Sequence[float], gutter: float) -> None:
        is_log, width = ax.get_xscale() == "log", extent(ax)[0]
        low, high = (math.log(spot) if is_log else spot for spot in (spots[0], spots[-1]))
        margin = (high - low) * max(0.04, 5 / max(width - gutter, 20)) or 0.5
        margin = margin if self._is_numeric else 0.5
        low, high = low - margin, high + margin
        high = low + (high - low) / max(1 - gutter / width, 0.3)
        ax.set_xlim((math.exp(low), math.exp(high)) if is_log else (low, high))

    def _scale_y(self, ax: Axes) -> None:
        bands = [band for curve in self._curves for band in curve.bands.values()]
        if not bands:
            ax.set(ylim=(0, 1), yticks=[])
            return
        level = [self.level[0]] if self.level else []
        middles = [band[0] for band in bands] + level
        reach = [end for band in bands for end in band if math.isfinite(end)] + level
        factor = 1 / (1 - self._strip.share)
        is_log = _calls_for_log(middles) if self.log is None else self.log
        if is_log and min(middles) > 0 and not self.is_y_linear:
            low, high = min(end for end in reach if end > 0), max(reach)
            span = max(high / low, 2.0)
            ax.set_yscale("log")
            bottom, top = low / span**_HEADROOM, high * span**_HEADROOM
            ax.set_ylim(bottom, bottom * (top / bottom) ** factor)
        else:
            top = max(reach) * (1 + _HEADROOM) or 1.0
            ax.set_ylim(0, top * factor)
        highest = top if self._strip.share else math.inf
        ticks.with_units(ax.yaxis, self.fmt, self.fmt is units.size, highest=highest)

    def _entries(self, ax: Axes) -> list[chart.Entry]:
        entries: list[chart.Entry] = [
            (Line2D([], [], **self._style(ax, number)), name)
            for number, name in enumerate(self.series)
            if name
        ]
        kinds, em = {finding.kind for finding in self._findings}, Lettering.inside(ax).points
        lacks = {what for curve in self._curves for what in curve.gaps.values()}
        keys: dict[str, dict[str, Any]] = {}
        if "slope" in kinds:
            fitted = next(c for c in self._curves if any(f.kind == "slope" for f in c.findings))
            keys[self.fitted] = _HALO | {"linewidth": 0.6 * em}
            keys[self.fitted]["color"] = self._style(ax, fitted.series)["color"]
        if "cliff" in kinds and self._is_narrow:
            keys["sudden jump"] = {
                "marker": _ARROW,
                "linestyle": "",
                "fillstyle": "none",
                "mew": 0.6,
            }
        if "crossover" in kinds:
            keys["one overtakes another"] = _RING | {"markersize": 0.8 * em}
        if self.level and self.level[1]:
            keys[self.level[1]] = _LEVEL
        if any(finding.is_prediction and finding.value for finding in self._findings):
            keys["prediction"] = _FORECAST | {"marker": "o", "markersize": 0.6 * em, "mew": 1}
        if any(curve.unclear for curve in self._curves):
            keys["unclear"] = _OPEN | {"marker": "o", "markersize": 0.55 * em}
        keys |= {what: failure_marks.style(ax, what) for what in sorted(lacks)}
        ink = chart.ink(ax)
        return entries + [
            (Line2D([], [], **{"color": ink} | style), key) for key, style in keys.items()
        ]

    def _labels(self, panel: Panel) -> tuple[list[Label], list[Label]]:
        """A panel's labels: those beside what they name, and those at the ends of the lines."""
        free, at_ends = [], []
        for curve in panel.curves:
            for found in curve.findings:
                label = Label("", (0.0, 0.0), chart.colour(curve.series))
                if found.kind == "slope":
                    last = max(curve.bands, key=self.places.__getitem__)
                    spot = self.places[last], curve.bands[last][0]
                    power = exponent_text(found.value).replace("-", "−")
                    text = self._symbol if self._is_narrow else f"time ~ {self._symbol}"
                    at_ends.append(dataclasses.replace(label, text=text, spot=spot, exponent=power))
                elif found.kind == "cliff" and all(x in curve.bands for x in found.between):
                    ends = [(x, curve.bands[x][0]) for x in found.between]
                    text = ("↑" if self._is_narrow else "jumps ") + _factor(found.value)
                    free.append(dataclasses.replace(label, text=text, spot=ends[0], until=ends[1]))
                elif found.kind == "fit" and self.level:
                    sign = "≈" if found.is_prediction else "="
                    value = f"{found.value:,.10g}"
                    text = f"{self._symbol} {sign} {value}" if found.value else "none fits"
                    spot = found.value or found.between[0], self.level[0]
                    free.append(dataclasses.replace(label, text=text, spot=spot))
        return free, at_ends

    def shifts(self, panel: Panel) -> list[float]:
        """How far each curve stands to the side, where the axis has names and not numbers."""
        count = len(panel.curves)
        step = 0.0 if self._is_numeric else min(0.12, 0.7 / count)
        return [step * (number - (count - 1) / 2) for number in range(count)]

    def draw(self, ax: Axes, panel: Panel, says_if_empty: bool = True) -> None:
        """Draws what differs from panel to panel: the lines, marks and labels."""
        lines = []
        for curve, shift in zip(panel.curves, self.shifts(panel), strict=True):
            lines += self._draw_curve(ax, curve, shift)
        lines += self._strip.draw(ax, panel.marks(), self.places)
        if self.level:
            lines.append(ax.axhline(self.level[0], color=chart.ink(ax), zorder=1.5, **_LEVEL))
        if says_if_empty and not any(curve.bands for curve in panel.curves):
            lettering = Lettering.inside(ax)
            style = {"transform": ax.transAxes, "ha": "center", "va": "center", **lettering.style}
            ax.text(0.5, 0.45, "nothing\nmeasured", **style)
        free, at_ends = self._labels(panel)
        spots = [(self.places[x], band[0]) for c in panel.curves for x, band in c.bands.items()]
        labels.add(ax, free, spots, lines, at_ends)

    def _draw_curve(self, ax: Axes, curve: Curve, shift: float) -> list[Line2D]:
        style, em = self._style(ax, curve.series), Lettering.inside(ax).points
        ordered = sorted([*curve.bands, *curve.gaps], key=self.places.__getitem__)
        xs = numpy.array([self.places[x] + shift for x in ordered])
        bands = [curve.bands.get(x, (numpy.nan,) * 3) for x in ordered]
        ys, lows, highs = numpy.array(bands).reshape(-1, 3).T
        every = math.ceil(len(xs) / _MAX_MARKERS) if self._is_numeric and not curve.gaps else 1
        lines = ax.plot(xs, ys, markevery=max(every, 1), **style)
        if curve.unclear:
            spots = [(self.places[x] + shift, curve.bands[x][0]) for x in curve.unclear]
            ax.plot(*numpy.transpose(spots), **(style | _OPEN))
        colour = style["color"]
        if not self._is_numeric:
            ax.vlines(xs, lows, highs, color=colour, linewidth=1)
        elif (highs > lows).any():
            ax.fill_between(xs, lows, highs, color=colour, alpha=0.15, linewidth=0)
        known = ~numpy.isnan(ys)
        for found in curve.findings:
            span = known & (xs >= found.between[0]) & (xs <= found.between[1])
            if found.kind == "slope":
                ax.plot(xs[span], ys[span], color=colour, linewidth=0.6 * em, zorder=1.9, **_HALO)
            elif found.kind == "crossover" and span.any():
                to_scale = ax.transScale.transform
                along = to_scale(numpy.column_stack([xs[span], ys[span]]))
                at = to_scale([(found.value, 1.0)])[0, 0]
                ring = ax.transScale.inverted().transform([(at, numpy.interp(at, *along.T))])
                lines += ax.plot(
                    *ring.T, color=chart.ink(ax), markersize=0.8 * em, zorder=3, **_RING
                )
            elif found.kind == "fit" and found.value and self.level and span.any():
                ends = [xs[span][-1], found.value], [ys[span][-1], self.level[0]]
                answer: dict[str, Any] = style | {
                    "markersize": 0.7 * em,
                    "markeredgewidth": 1,
                    "markevery": [1],
                }
                answer |= _FORECAST if found.is_prediction else {"linestyle": "none"}
                lines += ax.plot(*ends, **answer)
        return lines

    def without_findings(self) -> "Curves":
        def bare(panel: Panel) -> Panel:
            curves = [dataclasses.replace(curve, findings=[]) for curve in panel.curves]
            return dataclasses.replace(panel, curves=curves)

        return dataclasses.replace(self, panels=list(map(bare, self.panels)))

    def showing(self, where: Point, hidden: Container[str]) -> "Curves":
        """One slice without the `hidden` lines, on the same scales."""

        def shown(panel: Panel) -> Panel:
            curves = [curve for curve in panel.curves if self.series[curve.series] not in hidden]
            return dataclasses.replace(panel, curves=curves)

        panels = [shown(panel) for panel in self.panels if grid.within(panel.where, where)]
        series = ["" if name in hidden else name for name in self.series]
        return dataclasses.replace(self, panels=panels, series=series, scaled_to=self.panels)

    def overlaid(self) -> "Curves":
        """All panels in one, each line with its own place in the legend."""
        names, curves = [""] * (len(self.panels) * len(self.series)), []
        for number, panel in enumerate(self.panels):
            for curve in panel.curves:
                place = number * len(self.series) + curve.series
                names[place] = ", ".join(filter(None, (self.series[curve.series], panel.title)))
                curves.append(dataclasses.replace(curve, series=place))
        return dataclasses.replace(self, series=names, panels=[Panel("", {}, curves)])
