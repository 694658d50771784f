"""A decorated model's times over equal windows of its calls, which serve as a tree's runs."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy
from numpy.typing import NDArray

Times = NDArray[numpy.float64]
#: Windows start short. Once there are `_MERGE_AT` they are joined in pairs, until each
#: has this many calls and seconds. From then on the latest `KEPT` are kept.
CALLS, SECONDS, KEPT = 8, 0.1, 32
_MERGE_AT = 8
#: Even the first lasts this long for each row, up to SECONDS, so that reading them costs little.
SECONDS_PER_ROW = 2e-3


class _Start(NamedTuple):
    call: int
    clock_s: float
    spent: Times


@dataclass
class Windows:
    """The latest windows. Fields are replaced, never mutated, so a shallow copy is a checkpoint."""

    #: For each window, the times for one call.
    means: list[Times] = field(default_factory=list)
    #: The call at whose start the next may end. The first call, with its one-off costs, is in none.
    due: int = 2
    _calls: int = 1
    _is_grown: bool = False
    _start: _Start | None = None

    def close(self, call: int, now: float, spent: Callable[[], Times]) -> None:
        """Start a window at this call, unless the one before is still too short."""
        start = self._start
        took_s = now - start.clock_s if start else math.nan
        if start and not self.means and took_s < min(SECONDS_PER_ROW * len(start.spent), SECONDS):
            self._calls *= 2
            self.due = start.call + self._calls
            return
        if not (self._is_grown and took_s < SECONDS):
            self._start = _Start(call, now, spent())
            if start:
                self._add((self._start.spent - start.spent) / (call - start.call), took_s)
        self.due = call + self._calls

    def read(self, calls: int, spent: Callable[[], Times]) -> list[Times]:
        """Each window's times per call. Until one has closed, those of the open window."""
        if self.means or not self._start:
            return self.means
        return [(spent() - self._start.spent) / (calls + 1 - self._start.call)]

    def _add(self, mean: Times, took_s: float) -> None:
        self.means = [*self.means, mean][-KEPT:]
        self._is_grown |= self._calls >= CALLS and took_s >= SECONDS
        if len(self.means) == _MERGE_AT and not self._is_grown:
            pairs = zip(self.means[::2], self.means[1::2], strict=True)
            self.means = [(first + second) / 2 for first, second in pairs]
            self._calls *= 2
