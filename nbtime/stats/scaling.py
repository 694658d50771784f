"""How time grows with size: exponents, cliffs and crossovers."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import linear_regression
from typing import Literal

from nbtime.stats.summary import Summary
from nbtime.stats.verdicts import Ratio

#: A step is a cliff when time grows this many times more than the steps beside it predict.
CLIFF = 2.5
#: The exponent is fitted over sizes within this factor of the largest, and at least three.
TAIL_SPAN = 8
MIN_FIT = 3
#: Where no interval is known, a variant leads only by more than this.
LEAD_WITHOUT_INTERVAL = 1.25

Curve = Sequence[tuple[float, Summary]]


@dataclass(frozen=True)
class Finding:
    """Something a sweep shows between two x values.

    `value` is the exponent of a slope, the growth in time over a cliff, or the estimated x of a
    crossover, after which `variant` is faster than `other`. `where` holds the further axes.
    """

    kind: Literal["slope", "cliff", "crossover"]
    variant: str
    between: tuple[float, float]
    value: float
    other: str | None = None
    where: dict[str, bool | int | float | str] = field(default_factory=dict)


def exponent(points: Sequence[tuple[float, float]]) -> tuple[float, tuple[float, float]] | None:
    """The log-log slope at large sizes of (size, time) pairs, and the sizes it spans."""
    usable = sorted((x, y) for x, y in points if x > 0 and y > 0)
    if len(usable) < MIN_FIT:
        return None
    large = sum(x * TAIL_SPAN >= usable[-1][0] for x, _ in usable)
    tail = usable[-max(MIN_FIT, min(large, (len(usable) + 1) // 2)) :]
    if tail[0][0] == tail[-1][0]:
        return None
    fit = linear_regression([math.log(x) for x, _ in tail], [math.log(y) for _, y in tail])
    return fit.slope, (tail[0][0], tail[-1][0])


def _cliff_steps(curve: Curve) -> list[int]:
    steps = list(pairwise(curve))
    slopes = [math.log(b.median / a.median) / math.log(x1 / x0) for (x0, a), (x1, b) in steps]
    found = []
    for i, ((x0, a), (x1, b)) in enumerate(steps):
        beside = slopes[max(i - 1, 0) : i] + slopes[i + 1 : i + 2]
        expected = max([1.0, *beside]) * math.log(x1 / x0)
        beyond_noise = b.band[0] > 0 and math.log(b.band[0] / a.band[1]) > expected
        if beside and beyond_noise and math.log(b.median / a.median / CLIFF) > expected:
            found.append(i)
    return found


def shape_of(variant: str, curve: Curve) -> Iterator[Finding]:
    """One variant's exponent and cliffs. The exponent is never fitted across a cliff."""
    curve = [(x, summary) for x, summary in curve if x > 0 and summary.median > 0]
    cliffs = _cliff_steps(curve)
    edges = [0, *(i + 1 for i in cliffs), len(curve)]
    for start, end in reversed(list(pairwise(edges))):
        if fit := exponent([(x, summary.median) for x, summary in curve[start:end]]):
            yield Finding("slope", variant, fit[1], fit[0])
            break
    for i in cliffs:
        (x0, a), (x1, b) = curve[i : i + 2]
        yield Finding("cliff", variant, (x0, x1), b.median / a.median)


def _is_clear(ratio: Ratio) -> bool:
    if ratio.low is None and ratio.value:
        return max(ratio.value, 1 / ratio.value) > LEAD_WITHOUT_INTERVAL
    return ratio.verdict in ("faster", "slower")


def crossovers(first: str, second: str, ratios: Sequence[tuple[float, Ratio]]) -> Iterator[Finding]:
    """Where the lead changes hands. `ratios` holds second over first, by rising x."""
    clear = [(x, math.log(r.value)) for x, r in ratios if r.value and _is_clear(r)]
    for (x0, lead0), (x1, lead1) in pairwise(clear):
        if lead0 * lead1 < 0:
            part = lead0 / (lead0 - lead1)
            at = x0 * (x1 / x0) ** part if x0 > 0 else x0 + (x1 - x0) * part
            winner, loser = (second, first) if lead1 < 0 else (first, second)
            yield Finding("crossover", winner, (x0, x1), at, loser)
