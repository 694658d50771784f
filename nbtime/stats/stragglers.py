"""Whether one rank is slower than its peers."""

from collections.abc import Sequence

import numpy
from numpy.typing import NDArray

from nbtime.stats.summary import summarize

Times = NDArray[numpy.float64]
#: A straggler's excess is at least this share of a step.
MIN_SHARE = 0.05
#: With too few runs to show a spread, it is also this share of the usual rank's work.
MIN_RUNS, MIN_SHARE_OF_WORK = 3, 0.15
#: It also takes so many times its peers' time, where the excess lies.
MIN_RATIO = 1.1
#: And lies so many of their median deviations from them, since one of a thousand is always far out.
MIN_DEVIATIONS = 6


def usual(times: Times) -> Times:
    """The median over the ranks (dimension 0). Of two ranks it is the faster one's time."""
    return numpy.asarray(numpy.quantile(times, 0.5, axis=0, method="lower"))


def usual_position(times: Times) -> int:
    return int(numpy.argmin(abs(times - usual(times))))


def may_stand_out(times: Times, step_s: float) -> list[int]:
    """The positions of the ranks that are far enough from the usual one, slowest first."""
    excess = times - usual(times)
    deviation = float(usual(numpy.abs(excess)))
    far = numpy.flatnonzero(excess > max(MIN_SHARE * step_s, MIN_DEVIATIONS * deviation))
    return sorted(far.tolist(), key=lambda position: -excess[position])


def is_clear(
    time: float, usual_s: float, runs: Sequence[float], usual_runs: Sequence[float], work_s: float
) -> bool:
    """Whether a rank's time is above the usual one in most of its runs, and not only on average."""
    excess = time - usual_s
    if time < MIN_RATIO * usual_s:
        return False
    typical_s = summarize(usual_runs).median if usual_runs else usual_s
    if len(runs) < MIN_RUNS:
        is_steady = all(run - typical_s > excess / 2 for run in runs)
        return is_steady and excess > MIN_SHARE_OF_WORK * work_s
    return summarize(runs).band[0] - typical_s > excess / 2
