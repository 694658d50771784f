"""The largest size that fits in memory, from the totals at each allocation of a few sizes.

A peak is the highest of many totals, each a polynomial in the size. Which is highest changes with
the size, so each is extended by itself.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy
from numpy.typing import NDArray

#: For each place in the code, the total after each allocation there.
Levels = Mapping[str, Sequence[int]]
#: A total is cubic only if a parabola misses a fourth size by this share of its growth.
CUBIC_EVIDENCE = 0.01
#: Memory that still fits at this many times the measured sizes does not grow.
FARTHEST = 2**40
#: A peak is predicted exactly within this share of its growth.
EXACT = 1e-4
#: A measured size is near the answer from this share of it.
NEAR = 0.93


class Measured(NamedTuple):
    x: float
    peak: int
    levels: Levels


def _aligned(sizes: Sequence[Measured]) -> NDArray[numpy.float64]:
    """The totals as a matrix: a row for each allocation that all sizes made, a column per size."""
    lines: list[tuple[int, ...]] = []
    for place in set.intersection(*(set(size.levels) for size in sizes)):
        totals = [size.levels[place] for size in sizes]
        is_alike = len(set(map(len, totals))) == 1  # Not so where a loop runs x times.
        lines += zip(*totals, strict=True) if is_alike else [tuple(map(max, totals))]
    return numpy.array(lines or [tuple(size.peak for size in sizes)], dtype=float)


def _peak_curve(sizes: Sequence[Measured]) -> Callable[[float], float]:
    """The peak as a function of size, by Newton's divided differences from the largest down."""
    xs = numpy.array([size.x for size in reversed(sizes)], dtype=float)
    totals = table = _aligned(sizes)[:, ::-1]
    terms = [table[:, 0]]
    for order in range(1, len(xs)):
        table = numpy.diff(table) / (xs[order:] - xs[:-order])
        # What has stopped rising is taken to stay level.
        terms.append(numpy.where(terms[-1] > 0, numpy.maximum(table[:, 0], 0), 0))
    if len(terms) == 4:
        miss = terms[3] * numpy.abs(xs[3] - xs[:3]).prod()
        is_cubic = miss > CUBIC_EVIDENCE * (totals[:, 0] - totals[:, 3])
        terms[3] = numpy.where(is_cubic, terms[3], 0)

    def peak(x: float) -> float:
        return float(numpy.max(sum(t * (x - xs[:n]).prod() for n, t in enumerate(terms))))

    return peak


def is_exact(measured: Sequence[Measured]) -> bool:
    """Whether the smaller sizes predict the largest one's peak, all but to the byte."""
    *others, last = measured
    growth = last.peak - others[-1].peak
    return len(others) > 1 and abs(_peak_curve(others[-4:])(last.x) - last.peak) <= EXACT * growth


def largest(measured: Sequence[Measured], limit: int) -> float | None:
    """As `predicted`, but a size that is known to fit is preferred to an uncertain one near it."""
    answer = predicted(measured, limit)
    known = max((size.x for size in measured if size.peak <= limit), default=0)
    return known if answer and known >= NEAR * answer and not is_exact(measured) else answer


def predicted(measured: Sequence[Measured], limit: int) -> float | None:
    """The largest size that fits: 0 if none does, and None if every size would.

    It takes two sizes or more, in order.
    """
    too_large = max((n + 1 for n, size in enumerate(measured) if size.peak <= limit), default=0)
    first = max(min(too_large + 1, len(measured)) - 4, 0)
    peak = _peak_curve(measured[first : first + 4])
    low = measured[too_large - 1].x if too_large else 0
    high = measured[too_large].x if too_large < len(measured) else max(low, 1) * FARTHEST
    if too_large == len(measured) and peak(high) <= limit:
        return None
    is_whole = all(isinstance(size.x, int) for size in measured)
    while (middle := (low + high) // 2 if is_whole else (low + high) / 2) not in (low, high):
        low, high = (middle, high) if peak(middle) <= limit + 0.5 else (low, middle)
    return low


def error_on_the_largest(measured: Sequence[Measured]) -> float | None:
    """How far off the other sizes are on the largest one's peak, where there are three of them."""
    *others, last = measured
    if len(others) < 3 or not last.peak:
        return None
    return abs(_peak_curve(others[-4:])(last.x) / last.peak - 1)
