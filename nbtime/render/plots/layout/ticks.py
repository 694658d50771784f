"""Ticks that carry their units, as many as the axis has room for when it is drawn."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis

from nbtime import units
from nbtime.render.plots.layout.lettering import PLAIN, Lettering, extent

Formatter = Callable[[float], str]
#: Gives ways to tick the range between two values, from the densest to the sparsest.
Choices = Callable[[float, float], Iterable[Sequence[float]]]
MAX_TICKS = 8
#: The least distance between ticks on an upright axis, in lines of text.
_PITCH_LINES = 1.45
_TRAILING_ZEROS = re.compile(r"(\.\d*?[1-9])0+(?!\d)|\.0+(?!\d)")


def seconds(unit: str | None, digits: int = 3) -> Formatter:
    """Writes times in this unit, or each in the one that suits it."""
    if unit is None:
        return units.seconds

    def fmt(value: float) -> str:
        scaled = value / units.TIME_UNITS[unit]
        decimals = max(digits - 1 - math.floor(math.log10(abs(scaled))), 0) if scaled else 0
        return f"{scaled:,.{decimals}f} {unit}" if scaled else "0"

    return fmt


def lettering_of(axis: Axis) -> Lettering:
    label = axis.get_major_ticks(1)[0].label1
    return Lettering(float(label.get_fontsize()), axis.axes.figure.dpi, label.get_color())


class _Fitting(ticker.Locator):
    """The first choice of ticks whose labels differ and stay clear of each other."""

    def __init__(self, axis: Axis, choices: Choices, fmt: Formatter, is_turned: bool) -> None:
        self._axis, self._choices, self._fmt = axis, choices, fmt
        self._is_across, self._is_turned = axis is axis.axes.xaxis, is_turned
        self._lettering = lettering_of(axis)
        self.may_overhang = True
        self._last: tuple[object, Sequence[float]] = None, []

    def __call__(self) -> Sequence[float]:
        low, high = sorted(self._axis.get_view_interval())
        length = extent(self._axis.axes)[0 if self._is_across else 1]
        if self._last[0] != (state := (low, high, round(length, 3))):
            fitting = (
                c for c in self._ranked(low, high, length) if self._fits(c, low, high, length)
            )
            self._last = state, next(fitting, [])
        return self._last[1]

    def _ranked(self, low: float, high: float, length: float) -> Iterator[list[float]]:
        """The choices of ticks, best first.

        One tick gives no scale, so the two ends of a denser choice come before it.
        """
        seen: list[list[float]] = []
        for choice in self._choices(low, high):
            inside = [tick for tick in choice if low <= tick <= high]
            if (
                inside[1:]
                and not self.may_overhang
                and self._overhangs(inside[-1], low, high, length)
            ):
                inside.pop()
            if inside not in seen:
                seen.append(inside)
                if len(inside) > 1:
                    yield inside
        yield from ([ticks[0], ticks[-1]] for ticks in reversed(seen) if len(ticks) > 2)
        yield from (ticks for ticks in seen if len(ticks) == 1)

    def _overhangs(self, tick: float, low: float, high: float, length: float) -> bool:
        start, end, place = self._axis.get_transform().transform(numpy.array([low, high, tick]))
        return bool((end - place) / (end - start) * length < self._room(self._fmt(tick)) / 2)

    def _room(self, label: str) -> float:
        if not self._is_across:
            return _PITCH_LINES * self._lettering.line
        if self._is_turned:
            return self._lettering.height(label)
        return self._lettering.width(label) + 0.6 * self._lettering.points

    def _fits(self, ticks: Sequence[float], low: float, high: float, length: float) -> bool:
        labels = list(map(self._fmt, ticks))
        start, end, *places = self._axis.get_transform().transform(numpy.array([low, high, *ticks]))
        gaps = numpy.diff(places) * length / (end - start)
        needs = [(a + b) / 2 for a, b in itertools.pairwise(map(self._room, labels))]
        return len(set(labels)) == len(labels) and bool((gaps >= needs).all())


def _install(axis: Axis, choices: Choices, fmt: Formatter, is_turned: bool = False) -> None:
    axis.set_major_locator(_Fitting(axis, choices, fmt, is_turned))
    axis.set_minor_locator(ticker.NullLocator())
    axis.set_major_formatter(lambda value, _: fmt(value))


def keep_inside(axis: Axis) -> None:
    """Drops a last tick whose label would overhang, since a layout engine leaves it no margin."""
    if isinstance(locator := axis.get_major_locator(), _Fitting):
        locator.may_overhang = False


def _even(low: float, high: float, is_binary: bool, is_whole: bool) -> Iterator[list[float]]:
    base, multiples = (2.0, (1,)) if is_binary else (10.0, (1, 2, 5))
    least = max((high - low) / (MAX_TICKS - 1), 1.0 if is_whole or is_binary else 0.0)
    first = math.floor(math.log(least, base))
    for power, multiple in itertools.product(range(first, first + 6), multiples):
        if (step := multiple * base**power) >= least:
            yield [i * step for i in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _logarithmic(low: float, high: float, is_binary: bool) -> Iterator[list[float]]:
    base = 2.0 if is_binary else 10.0
    powers = range(math.floor(math.log(low, base)), math.ceil(math.log(high, base)) + 1)
    if high / low < 5:
        yield from (ticks for ticks in _even(low, high, is_binary, False) if len(ticks) > 1)
    for multiples in () if is_binary else ((1, 2, 5), (1, 3)):
        ticks = [m * base**p for p in powers for m in multiples if low <= m * base**p <= high]
        if len(ticks) <= MAX_TICKS:
            yield ticks
    for stride in range(max(len(powers) // (MAX_TICKS + 1), 1), len(powers) + 1):
        starts = ([base**p for p in powers if p % stride == start] for start in range(stride))
        yield max(starts, key=lambda ticks: sum(low <= tick <= high for tick in ticks))


def with_units(
    axis: Axis,
    fmt: Formatter,
    is_binary: bool = False,
    is_whole: bool = False,
    highest: float = math.inf,
) -> None:
    """Ticks at round values, up to `highest`. Call it once the axis has its scale."""

    def choices(low: float, high: float) -> Iterator[list[float]]:
        high = min(high, highest) if highest > low else high
        if axis.get_scale() == "log":
            ways = _logarithmic(low, high, is_binary)
        else:
            ways = _even(low, high, is_binary, is_whole)
        return ([tick for tick in way if tick <= highest] for way in ways)

    def trimmed(value: float) -> str:
        return _TRAILING_ZEROS.sub(r"\1", fmt(value)).replace("-", "−")

    _install(axis, choices, trimmed)


def at_values(ax: Axes, labels: dict[float, str], is_turned: bool = False) -> None:
    """Ticks on x at these places: all of them, or evenly fewer, counting from the last."""
    spots = sorted(labels)

    def choices(low: float, high: float) -> Iterator[list[float]]:
        yield spots
        start, end, *places = ax.xaxis.get_transform().transform(numpy.array([low, high, *spots]))
        for count in range(min(4 * len(spots), 40), 0, -1):
            chosen = [len(spots) - 1]
            for i in reversed(range(len(spots) - 1)):
                if places[chosen[-1]] - places[i] >= (end - start) / count:
                    chosen.append(i)
            yield [spots[i] for i in reversed(chosen)]

    _install(ax.xaxis, choices, lambda value: labels.get(value, ""), is_turned)


def at_names(ax: Axes, names: Sequence[str]) -> None:
    """Puts a name under each of 0, 1, 2 and so on, rotated if wrapping would break its words."""
    lettering = lettering_of(ax.xaxis)
    low, high = ax.get_xlim()
    room = extent(ax)[0] / (high - low) - 0.7 * lettering.points
    widest = max(lettering.width(units.printable(name)) for name in names)
    is_turned = room < max(widest / 4, *map(lettering.longest_word, names))
    if is_turned:
        room = max(7 * lettering.points, 1.2 * widest / max(room // lettering.line, 1))
    wrapped = {float(i): lettering.wrap(name, room) for i, name in enumerate(names)}
    at_values(ax, wrapped, is_turned)
    ax.tick_params(axis="x", labelrotation=90 if is_turned else 0)
    for tick in ax.xaxis.get_major_ticks(len(names)):
        tick.label1.set(**PLAIN)
