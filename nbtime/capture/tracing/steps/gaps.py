"""The time between a decorated model's calls, in which its loop loads data and steps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

#: So many of the latest gaps are kept. They are averaged in stretches, of which there are at least
#: MIN_STRETCHES, so that a loader which stalls once in a few batches is slow in each.
KEPT, STRETCH, MIN_STRETCHES = 256, 8, 4


@dataclass(frozen=True, slots=True)
class Gap:
    """One gap, or several added up."""

    total_s: float = 0.0
    #: The part of it that was spent in collectives.
    wait_s: float = 0.0

    def __add__(self, other: Gap) -> Gap:
        return Gap(self.total_s + other.total_s, self.wait_s + other.wait_s)

    def __mul__(self, factor: float) -> Gap:
        return Gap(self.total_s * factor, self.wait_s * factor)

    @property
    def is_known(self) -> bool:
        return not math.isnan(self.total_s)


UNKNOWN = Gap(math.nan, math.nan)


def stretches(seconds: Sequence[float]) -> list[float]:
    """The means of equally long stretches, of which the last ends with the latest gap."""
    if len(seconds) < MIN_STRETCHES:
        return []
    size = min(STRETCH, len(seconds) // MIN_STRETCHES)
    starts = range(len(seconds) % size, len(seconds), size)
    return [fmean(seconds[start : start + size]) for start in starts]
