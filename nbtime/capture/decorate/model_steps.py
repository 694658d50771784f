"""A decorated model's steps, and the gaps between its calls, where its loop does the rest."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from nbtime.capture.tracing.device_timer import DeviceTimer
from nbtime.capture.tracing.nodes import StepPart, TreeNode
from nbtime.capture.tracing.steps import step_log
from nbtime.capture.tracing.steps.step_log import PartTimes, StepLog, StepSegment, add_times
from nbtime.results.tree import Step

#: This many of the latest gaps are kept. They are averaged in at least MIN_WINDOWS windows, so that
#: a loader which stalls once in a few batches is slow in each.
GAPS_KEPT, GAP_WINDOW, MIN_WINDOWS = 256, 8, 4
STEPS_KEPT = 1000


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


UNKNOWN_GAP = Gap(math.nan, math.nan)


class ModelSteps(StepLog):
    """The latest steps of a decorated model. The time before a call belongs to that call's step."""

    # A model's call leaves the caches cold, so many at once cost little more than one.
    _BATCH = 200

    def __init__(self) -> None:
        super().__init__()
        self._segments: collections.deque[StepSegment] = collections.deque()
        self._counts: collections.Counter[TreeNode | None] = collections.Counter()
        self._between = Gap()
        #: The loop's own time before each of the latest calls, and since the last of them.
        self._own_gaps: collections.deque[float] = collections.deque(maxlen=GAPS_KEPT)
        self._own_gap_s = 0.0
        #: Whether the time that passes outside the model counts.
        self._is_in_gap = False

    def model_call_ended(self, node: TreeNode, records_gradients: bool) -> None:
        self._is_in_gap = True
        self._then(functools.partial(self._end_call, node, records_gradients))

    def wait_starts(self, now: float, device_timer: DeviceTimer | None) -> bool:
        is_timed = self._is_in_gap and self._part is StepPart.IDLE
        if is_timed:
            self.switch(StepPart.WAITING, now, device_timer)
        return is_timed

    def skip(self) -> None:
        self._is_in_gap = False
        self._then(self._forget_gap)

    def _forget_gap(self) -> None:
        self._times[StepPart.IDLE] = self._times[StepPart.WAITING] = 0.0
        self._last = None

    def end_gap(
        self, now: float, device_timer: DeviceTimer | None, take: Callable[[Gap], None]
    ) -> None:
        """Pass the time outside the model to `take`, and count none until the next switch."""

        def hand_over() -> None:
            self._take()
            take(self._between)
            self._between, self._last = Gap(), None

        self._is_in_gap = False
        self.switch(StepPart.IDLE, now, device_timer)
        self._then(hand_over)

    def _take(self) -> PartTimes:
        times, self._times = self._times, step_log.zero_times()
        own_s, wait_s = times[StepPart.IDLE], times[StepPart.WAITING]
        self._between += Gap(own_s + wait_s, wait_s)
        self._own_gap_s += own_s
        times[StepPart.OTHER] += own_s + wait_s
        times[StepPart.IDLE] = times[StepPart.WAITING] = 0.0
        return times

    def _end_call(self, node: TreeNode, records_gradients: bool) -> None:
        self._segments.append(StepSegment(node, self._take(), records_gradients))
        self._counts[node] += 1
        if self._own_gap_s:
            self._own_gaps.append(self._own_gap_s)
            self._own_gap_s = 0.0
        if self._counts[None] and not records_gradients:
            self._segments.pop()
        while len(self._segments) > (STEPS_KEPT + 1) * len(self._counts):
            self._segments.popleft()

    @step_log.queued
    def backward_ended(self) -> None:
        if self._segments:
            segment = self._segments.pop()
            times = add_times(segment.times, self._take())
            self._segments.append(StepSegment(segment.end, times, segment.records_gradients, True))

    @step_log.queued
    def weights_changed(self) -> None:
        """Join the calls that trained the weights into one step."""
        joined = []
        while self._segments and self._segments[-1].records_gradients:
            segment = self._segments.pop()
            joined.append(segment.times)
            self._counts[segment.end] -= 1
        if joined:
            self._segments.append(StepSegment(None, functools.reduce(add_times, joined)))
            self._counts[None] += 1

    def read(self) -> tuple[list[Step], Gap]:
        """The steps if there are several, and all the time between the model's calls."""
        self._settle(wait=True)
        with self._settling:
            # Once the model trains, its other calls are validation, and are of no step.
            top = None if self._counts[None] else step_log.top_module(self._counts)
            segments = (segment for segment in self._segments if top or segment.end is None)
            ends, latest = self._counts[top], step_log.join_segments(segments, top)[-STEPS_KEPT:]
        unseen = {"optimizer_s": None, "data_s": None}
        numbered = enumerate(latest, ends - len(latest))
        steps = [step_log.as_step(i, times) | unseen for i, times in numbered]
        return steps if len(steps) > 1 else [], self._between

    def own_gaps(self) -> list[float]:
        """The loop's own time before a call from outside, as means over recent windows."""
        self._settle(wait=True)
        with self._settling:
            gaps = list(self._own_gaps)
        if len(gaps) < MIN_WINDOWS:
            return []
        size = min(GAP_WINDOW, len(gaps) // MIN_WINDOWS)
        starts = range(len(gaps) % size, len(gaps), size)  # The last ends with the latest gap.
        return [fmean(gaps[start : start + size]) for start in starts]

    def checkpoint(self) -> Callable[[], None]:
        """A function that restores the present steps. The time until then is left out."""
        self._settle(wait=True)
        segments, counts, between = self._segments.copy(), self._counts.copy(), self._between
        own_gaps = self._own_gaps.copy()

        def restore() -> None:
            self._settle(wait=True)
            self._segments, self._counts, self._between = segments.copy(), counts.copy(), between
            self._own_gaps, self._own_gap_s, self._is_in_gap = own_gaps.copy(), 0.0, False
            self._times, self._last = step_log.zero_times(), None

        return restore
