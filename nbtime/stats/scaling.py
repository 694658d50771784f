"""How time grows with size: exponents, cliffs and crossovers."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from statistics import fmean, linear_regression
from typing import Literal, NamedTuple

from nbtime.stats.summary import Summary
from nbtime.stats.verdicts import Ratio

#: A step is a cliff when time grows this many times more than the steps beside it predict.
CLIFF = 2.5
#: A step is a drop when time falls to this many times less than they predict.
DROP = 1.5
#: The exponent is fitted over sizes within this factor of the largest, and at least three.
TAIL_SPAN = 8
MIN_FIT = 3
#: Where no interval is known, a variant leads only by more than this.
LEAD_WITHOUT_INTERVAL = 1.25
#: The largest errors at which an exponent has two decimals, is shown, and is recorded.
TWO_DECIMALS, ONE_DECIMAL, MAX_ERROR = 0.03, 0.3, 0.5


class Reading(NamedTuple):
    """A time at one size. Times under different regimes are not of the same work."""

    x: float
    time: Summary
    regime: Hashable = ()


def centred(middle: float, iqr: float | None) -> Summary:
    """A summary where only the width of the middle half is known, and not its ends."""
    if iqr is None:
        return Summary(middle)
    q1 = max(middle - iqr / 2, 0.0)
    return Summary(middle, q1, q1 + iqr)


class Contest(NamedTuple):
    """Two variants at one size, with the second's time over the first's."""

    first: Reading
    second: Reading
    ratio: Ratio


class Exponent(float):
    """A fitted exponent, with the error that the spread and the residuals leave in it."""

    error: float = 0.0


def _with_error(value: float, error: float) -> Exponent:
    fitted = Exponent(value)
    fitted.error = error
    return fitted


def _error_of(value: float) -> float:
    return value.error if isinstance(value, Exponent) else 0.0


def mean_exponent(values: Sequence[float]) -> Exponent:
    return _with_error(fmean(values), max(map(_error_of, values)))


def exponent_text(value: float) -> str:
    """An exponent with the decimals that its error supports."""
    error = _error_of(value)
    if error > ONE_DECIMAL:
        return "unclear"
    decimals = 2 if error <= TWO_DECIMALS else 1
    # Adding zero turns a negative zero into a plain one.
    return f"{round(value, decimals) + 0.0:.{decimals}f}"


@dataclass(frozen=True)
class Finding:
    """Something a sweep shows between two x values.

    `value` is the exponent of a slope, the growth in time over a cliff, or the estimated x of a
    crossover, after which `variant` is faster than `other`. That of a fit is the largest x whose
    memory fits, and `between` is what was measured. `where` holds the other axes.

    A straggler's `value` is its excess in seconds, and `where` is its whole point, with the rank.
    """

    kind: Literal["slope", "cliff", "crossover", "fit", "straggler"]
    variant: str
    between: tuple[float, float]
    value: float
    other: str | None = None
    where: dict[str, bool | int | float | str] = field(default_factory=dict)
    #: The row of a tree that holds most of a straggler's excess, if one does.
    module: str | None = None

    @property
    def is_prediction(self) -> bool:
        return self.kind == "fit" and not self.between[0] <= self.value <= self.between[1]


Fit = tuple[Exponent, tuple[float, float]]


def _fit(segment: Sequence[Reading]) -> Fit | None:
    large = sum(reading.x * TAIL_SPAN >= segment[-1].x for reading in segment)
    tail = segment[-max(MIN_FIT, min(large, (len(segment) + 1) // 2)) :]
    xs, ys = [math.log(r.x) for r in tail], [math.log(r.time.median) for r in tail]
    slope, intercept = linear_regression(xs, ys)
    middle = fmean(xs)
    offsets = [x - middle for x in xs]
    leverage = math.hypot(*offsets)
    residuals = [y - intercept - slope * x for x, y in zip(xs, ys, strict=True)]
    by_residuals = math.hypot(*residuals) / math.sqrt(len(tail) - 2) / leverage
    # More samples do not shrink this part: a busy machine shifts all of a point's samples at once.
    times = [reading.time for reading in tail]
    shifts = [d * t.iqr / 2 / t.median for d, t in zip(offsets, times, strict=True) if t.iqr]
    error = max(by_residuals, math.hypot(*shifts) / leverage**2)
    return (_with_error(slope, error), (tail[0].x, tail[-1].x)) if error <= MAX_ERROR else None


def _regimes(curve: Sequence[Reading]) -> list[list[Reading]]:
    """The runs of neighbouring sizes that share a regime, without what has no logarithm."""
    ordered = sorted((r for r in curve if r.x > 0 and r.time.median > 0), key=lambda r: r.x)
    return [list(run) for _, run in groupby(ordered, key=lambda r: r.regime)]


def _breaks(run: Sequence[Reading]) -> Iterator[tuple[int, Literal["cliff", "drop"]]]:
    """The positions of the readings that come just after a cliff or a drop."""
    steps = list(pairwise(run))
    slopes = [math.log(b.time.median / a.time.median) / math.log(b.x / a.x) for a, b in steps]
    for i, ((x0, a, _), (x1, b, _)) in enumerate(steps):
        beside = slopes[max(i - 1, 0) : i] + slopes[i + 1 : i + 2]
        if not beside:
            continue
        step = math.log(x1 / x0)
        most, least = max(1.0, *beside) * step, min(0.0, *beside) * step
        change = math.log(b.median / a.median)
        if change - math.log(CLIFF) > most and _exceeds(b.band[0], a.band[1], most):
            yield i + 1, "cliff"
        elif change + math.log(DROP) < least and _exceeds(a.band[0], b.band[1], -least):
            yield i + 1, "drop"


def _exceeds(larger: float, smaller: float, log_factor: float) -> bool:
    return larger > 0 and math.log(larger / smaller) > log_factor


def exponent(curve: Sequence[Reading]) -> Fit | None:
    """The log-log slope at the largest sizes that allow one, and the sizes it spans.

    It never spans a cliff, a drop or a change of regime, and is None where it is too uncertain.
    """
    for run in reversed(_regimes(curve)):
        edges = [0, *(position for position, _ in _breaks(run)), len(run)]
        for start, end in reversed(list(pairwise(edges))):
            if end - start >= MIN_FIT:
                return _fit(run[start:end])
    return None


def shape_of(variant: str, curve: Sequence[Reading]) -> Iterator[Finding]:
    """One variant's exponent and cliffs."""
    if (fit := exponent(curve)) and fit[0].error <= ONE_DECIMAL:
        yield Finding("slope", variant, fit[1], fit[0])
    for run in _regimes(curve):
        for position, kind in _breaks(run):
            if kind == "cliff":
                a, b = run[position - 1], run[position]
                yield Finding("cliff", variant, (a.x, b.x), b.time.median / a.time.median)


def _is_clear(contest: Contest) -> bool:
    ratio = contest.ratio
    if ratio.low is None and ratio.value:
        lower, upper = sorted((contest.first.time.band, contest.second.time.band))
        return lower[1] < upper[0] and max(ratio.value, 1 / ratio.value) > LEAD_WITHOUT_INTERVAL
    return ratio.verdict in ("faster", "slower")


def crossovers(first: str, second: str, contests: Sequence[Contest]) -> Iterator[Finding]:
    """Where the faster variant changes, within one regime. `contests` are sorted by x."""
    for _, group in groupby(contests, key=lambda c: (c.first.regime, c.second.regime)):
        run = list(group)
        leads = ((c.first.x, c.ratio.value) for c in run if _is_clear(c))
        clear = [(x, math.log(ratio)) for x, ratio in leads if ratio]
        # A lead that the times at the largest size do not show is no finding.
        last = run[-1].second.time.median - run[-1].first.time.median
        while clear and clear[-1][1] * last < 0:
            clear.pop()
        for (x0, lead0), (x1, lead1) in pairwise(clear):
            if lead0 * lead1 < 0:
                part = lead0 / (lead0 - lead1)
                at = x0 * (x1 / x0) ** part if x0 > 0 else x0 + (x1 - x0) * part
                winner, loser = (second, first) if lead1 < 0 else (first, second)
                yield Finding("crossover", winner, (x0, x1), at, loser)
