"""The time per call over many calls in a row, where single calls differ."""

import itertools
from collections.abc import Sequence
from statistics import fmean, median
from typing import NamedTuple

from nbtime.stats.summary import heavy_tail

#: So many slow calls show that they recur, and so many blocks that they agree.
CYCLES = 3
#: Blocks agree when their means span less than this share of the mean of all.
TOLERANCE = 0.1
#: Slow calls at even intervals count from this many medians, and this share of all the time.
EVEN_FACTOR, EVEN_SHARE = 1.5, 0.05
MAX_LENGTH = 2000


class Blocks(NamedTuple):
    """Blocks of `length` samples each, from `start` to the last sample."""

    start: int
    length: int
    do_agree: bool

    def means(self, samples: Sequence[float]) -> list[float]:
        starts = range(self.start, len(samples) - self.length + 1, self.length)
        return [fmean(samples[first : first + self.length]) for first in starts]


def slow_calls_recur(samples: Sequence[float]) -> bool:
    """Whether the median leaves out slow samples that are part of the code's own time."""
    if len(heavy_tail(samples)) >= CYCLES:
        return True
    middle = median(samples) if samples else 0.0
    slow = [i for i, sample in enumerate(samples) if sample > EVEN_FACTOR * middle]
    gaps = {later - earlier for earlier, later in itertools.pairwise(slow)}
    is_even = len(slow) > CYCLES and len(gaps) == 1 and gaps != {1}
    return is_even and sum(samples[i] - middle for i in slow) > EVEN_SHARE * sum(samples)


def _agree(totals: Sequence[float]) -> bool:
    return max(totals) - min(totals) <= TOLERANCE * fmean(totals)


def blocks(samples: Sequence[float]) -> Blocks:
    """The shortest blocks whose means agree, such as whole cycles of a loader's workers.

    The first quarter is left out, or if need be the first half: batches that were prepared
    earlier are used up then. Where no blocks agree, the rest is one block.
    """
    count, sums = len(samples), [0.0, *itertools.accumulate(samples)]
    for skipped in (count // 4, count // 2):
        for length in range(1, min((count - skipped) // CYCLES, MAX_LENGTH) + 1):
            ends = range(count, skipped + length - 1, -length)
            totals = [sums[end] - sums[end - length] for end in ends]
            # Blocks shorter than a cycle can each hold one slow call, but not at every shift.
            first = ends[-1] - length
            shifted = (sums[end] - sums[end - length] for end in range(first + length, count + 1))
            if _agree(totals) and _agree(list(shifted)):
                return Blocks(first, length, do_agree=True)
    return Blocks(count // 4, max(count - count // 4, 1), do_agree=False)
