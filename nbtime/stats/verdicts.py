"""Whether one set of times is faster than another."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Literal

from nbtime.stats.summary import Summary, median_interval

#: Smaller differences between interleaved variants are never called.
DEAD_ZONE = 1.01
#: Times are the same only when their whole interval lies within this factor.
SAME = 1.02
#: Runs taken at different times differ by this much with no change to the code.
DRIFT_MARGIN = 1.25
MIN_RUNS = 3
#: Quartiles of fewer runs than this understate the spread, so the extremes stand in for them.
FEW_RUNS = 8
#: The median of the rounds' ratios agrees with the ratio of the medians within this share.
AGREEMENT = 0.1
#: A ratio within this factor of a margin is on it, not beyond it.
ROUNDING = 1 + 1e-6

#: The last two are for a row that only one of two trees has.
Verdict = Literal["faster", "slower", "same", "unclear", "added", "removed"]


@dataclass(frozen=True)
class Ratio:
    """Time over the baseline's time, with an interval where one is known."""

    value: float | None
    low: float | None = None
    high: float | None = None
    verdict: Verdict = "unclear"


def is_same(ratio: float) -> bool:
    return 1 / SAME <= ratio <= SAME


def _judge(value: float, low: float, high: float, margin: float) -> Ratio:
    if low > margin:
        return Ratio(value, low, high, "slower")
    if high < 1 / margin:
        return Ratio(value, low, high, "faster")
    return Ratio(value, low, high, "same" if is_same(low) and is_same(high) else "unclear")


def paired(baseline: Sequence[float], other: Sequence[float]) -> Ratio:
    """Judge samples taken in the same rounds by the median of each round's ratio."""
    ratios = [b / a for a, b in zip(baseline, other, strict=False) if a > 0]
    if not ratios:
        return Ratio(None)
    interval = median_interval(ratios)
    return _judge(median(ratios), *interval, DEAD_ZONE) if interval else Ratio(median(ratios))


def beside_medians(baseline: Sequence[float], other: Sequence[float]) -> Ratio:
    """As `paired`, unless a reader who divides the two medians would get another answer."""
    ratio = paired(baseline, other)
    if not ratio.value or not (usual := median(baseline)):
        return ratio
    plain = median(other) / usual
    is_opposite = ratio.verdict in ("faster", "slower") and (plain > 1) != (ratio.value > 1)
    if math.isclose(plain, ratio.value, rel_tol=AGREEMENT) and not is_opposite:
        return ratio
    if ratio.low is None or ratio.high is None:
        return Ratio(plain)
    return Ratio(plain, min(ratio.low, plain), max(ratio.high, plain))


def _range(summary: Summary) -> tuple[float, float]:
    if (summary.runs or FEW_RUNS) < FEW_RUNS and summary.min and summary.max:
        return summary.min, summary.max
    return summary.band


def _has_spread(summary: Summary) -> bool:
    return summary.iqr is not None and (summary.runs or MIN_RUNS) >= MIN_RUNS


def can_judge(summary: Summary) -> bool:
    return summary.median > 0 and _has_spread(summary)


def unpaired(before: Summary, after: Summary, drift: float = 1.0) -> Ratio:
    """Judge runs taken at different times: their middle halves must be well apart.

    `drift` is a change in the machine's speed for which there is other evidence.
    """
    if before.median <= 0:
        return Ratio(None)
    value = after.median / before.median
    if not (_has_spread(before) and _has_spread(after)) or _range(before)[0] <= 0:
        return Ratio(value)
    low, high = _range(after)[0] / _range(before)[1], _range(after)[1] / _range(before)[0]
    margin = DRIFT_MARGIN * (max(drift, 1.0) if value > 1 else 1 / min(drift, 1.0))
    return _judge(value, low, high, margin)


def exceeds(ratio: float, margin: float) -> bool:
    return ratio > (1 + margin) * ROUNDING


def by_margin(before: Summary, after: Summary, margin: float) -> Verdict:
    """Judge runs taken at different times by two separate tests, which a change must both pass.

    The medians differ by more than `margin`, and the middle halves do not overlap.
    """
    if not (can_judge(before) and can_judge(after)):
        return "unclear"
    if exceeds(after.median / before.median, margin) and _range(after)[0] > _range(before)[1]:
        return "slower"
    if exceeds(before.median / after.median, margin) and _range(before)[0] > _range(after)[1]:
        return "faster"
    return "same" if unpaired(before, after).verdict == "same" else "unclear"
