"""Whether one rank is slower than its peers."""

from collections.abc import Sequence

import numpy
from numpy.typing import NDArray

from nbtime.stats.summary import summarize

Times = NDArray[numpy.float64]
#: A straggler's excess is at least this share of a step: with runs that show a spread, and without.
MIN_SHARE, MIN_SHARE_OF_FEW_RUNS = 0.05, 0.15
MIN_RUNS = 3
#: It also takes so many times its peers' time, where the excess lies.
MIN_RATIO = 1.1
#: And lies so many of their median deviations from them, since one of a thousand is always far out.
MIN_DEVIATIONS = 6


def usual(times: Times) -> Times:
    """Over the ranks, which are the first dimension. Of two ranks it is the faster one's time."""
    return numpy.asarray(numpy.quantile(times, 0.5, axis=0, method="lower"))


def may_stand_out(times: Times, step_s: float) -> list[int]:
    """The positions of the ranks that are far enough from the usual one, slowest first."""
    excess = times - usual(times)
    deviation = float(usual(numpy.abs(excess)))
    far = numpy.flatnonzero(excess > max(MIN_SHARE * step_s, MIN_DEVIATIONS * deviation))
    return sorted(far.tolist(), key=lambda position: -excess[position])


def is_clear(time: float, usual_s: float, runs: Sequence[float], step_s: float) -> bool:
    """Whether a rank's time is above the usual one in most of its runs, and not only on average."""
    excess = time - usual_s
    if time < MIN_RATIO * usual_s:
        return False
    if len(runs) < MIN_RUNS:
        return excess > MIN_SHARE_OF_FEW_RUNS * step_s
    return excess > MIN_SHARE * step_s and summarize(runs).band[0] - usual_s > excess / 2
