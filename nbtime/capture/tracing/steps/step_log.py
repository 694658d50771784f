"""Cutting time into steps, and each step into its parts.

A step is an iteration of the user's loop in which optimizers step or, with none, a call of the top
model. That is known only at the end, so time is kept in segments, each with what ended it.
"""

from __future__ import annotations

import collections
import functools
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, cast

from nbtime.capture.tracing.device_timer import DeviceTimer
from nbtime.capture.tracing.nodes import FIRST, LATER, StepPart, TreeNode
from nbtime.capture.tracing.steps.iterations import Crossed, LoopIterations, Position
from nbtime.capture.tracing.steps.loop_code import LoopId
from nbtime.results.tree import Step

#: A run keeps this many of its first segments, and of its latest.
FIRST_KEPT, LATEST_KEPT = 1000, 9000
_PARTS = len(StepPart)
PartTimes = list[float]
_Method = TypeVar("_Method", bound=Callable[..., None])
#: The part that ended, and when: on the host's clock, and as an event of a device's timer.
_Switch = tuple[StepPart, float, DeviceTimer | None, Any]


@dataclass(slots=True)
class StepSegment:
    #: The module whose call ended it, or None for an optimizer's step.
    end: TreeNode | None
    #: By part.
    times: PartTimes
    records_gradients: bool = False
    ends_in_backward: bool = False
    #: For an optimizer's step after the first.
    crossed: Crossed | None = None
    #: The time before each of these loops started, which is not in `times`.
    before_loops: dict[LoopId, PartTimes] = field(default_factory=dict)


def zero_times() -> PartTimes:
    return [0.0] * _PARTS


def add_times(first: PartTimes, second: PartTimes) -> PartTimes:
    return [a + b for a, b in zip(first, second, strict=True)]


def top_module(counts: collections.Counter[TreeNode | None]) -> TreeNode | None:
    """The outermost module called, in the model that takes longest of those called repeatedly."""

    @functools.cache
    def seconds(root: TreeNode) -> float:
        return sum(node.counters[stage].seconds for node in root.walk() for stage in (FIRST, LATER))

    # Of equals, the last to be called ends the step.
    repeated = [node for node in reversed(counts) if node and counts[node] > 1]
    return max(repeated, key=lambda n: (seconds(n.root), -n.depth, counts[n]), default=None)


def join_segments(segments: Iterable[StepSegment], top: TreeNode | None) -> list[PartTimes]:
    """Join segments into steps. A loss module between top model and backward is of that step."""
    steps: list[PartTimes] = []
    times, awaits_backward = zero_times(), False
    for segment in segments:
        times = add_times(times, segment.times)
        if segment.end is None or segment.end is top:
            steps.append(times)
            times, awaits_backward = zero_times(), segment.end is not None
        elif segment.ends_in_backward and awaits_backward:
            steps[-1], times = add_times(steps[-1], times), zero_times()
        awaits_backward &= not segment.ends_in_backward
    return steps


def as_step(index: int, times: PartTimes) -> Step:
    return {
        "index": index,
        "total_s": sum(times) - times[StepPart.IDLE],
        "forward_s": times[StepPart.FORWARD],
        "backward_s": times[StepPart.BACKWARD],
        "optimizer_s": times[StepPart.OPTIMIZER],
        "data_s": times[StepPart.DATA],
        "other_s": times[StepPart.OTHER],
    }


def queued(method: _Method) -> _Method:
    """Defer a `StepLog` method until the times before it are known: a device's come late."""
    return cast(_Method, lambda self, *args: self._then(functools.partial(method, self, *args)))


class StepLog:
    """Time by step part, on the device's clock where there is one."""

    #: How many items may be queued when none of them needs a device.
    _BATCH = 0

    def __init__(self) -> None:
        self._part = StepPart.IDLE
        self._times = zero_times()
        self._last: _Switch | None = None
        self._waiting = collections.deque[_Switch | Callable[[], None]]()
        self._settling = threading.RLock()
        self._uses_events = False

    def switch(self, part: StepPart, now: float, device_timer: DeviceTimer | None) -> None:
        """From now on, time belongs to `part`."""
        left, self._part = self._part, part
        event = device_timer.event() if device_timer else None
        self._uses_events = event is not None
        self._waiting.append((left, now, device_timer if self._uses_events else None, event))

    @queued
    def skip(self) -> None:
        """Leave out the time since the last switch."""
        self._last = None

    def wait_starts(self, now: float, device_timer: DeviceTimer | None) -> bool:
        """Start timing a collective that is in no row. Returns False if such are not timed."""
        return False

    def wait_ends(self, now: float, device_timer: DeviceTimer | None) -> None:
        if self._part is StepPart.WAITING:  # Another thread may have called the model meanwhile.
            self.switch(StepPart.IDLE, now, device_timer)
            self._settle_if_due()

    def _then(self, action: Callable[[], None]) -> None:
        self._waiting.append(action)
        self._settle_if_due()

    def _settle_if_due(self) -> None:
        if self._uses_events or len(self._waiting) > self._BATCH:
            self._settle(wait=False)

    def _settle(self, wait: bool) -> None:
        with self._settling:
            while self._waiting:
                item = self._waiting[0]
                if callable(item):
                    item()
                elif not self._add(item, wait):
                    return
                self._waiting.popleft()

    def _add(self, switch: _Switch, wait: bool) -> bool:
        """Add the time up to `switch`, unless the device has not got there yet."""
        part, now, timer, event = switch
        _, then, last_timer, last_event = self._last or (part, now, None, None)
        if timer and timer is last_timer:
            if (seconds := timer.between(last_event, event, wait)) is None:
                return False
            timer.give_back(last_event)
        else:
            seconds = now - then
        self._times[part] += max(seconds, 0.0)
        self._last = switch
        return True

    def _take(self) -> PartTimes:
        times, self._times = self._times, zero_times()
        return times


class RunSteps(StepLog):
    """The steps of one run of a statement."""

    def __init__(self) -> None:
        super().__init__()
        self._first: list[StepSegment] = []
        self._latest: collections.deque[StepSegment] = collections.deque(maxlen=LATEST_KEPT)
        self._counts: collections.Counter[TreeNode | None] = collections.Counter()
        self._before_optimizer = zero_times()
        self._has_called_model = False
        self.iterations = LoopIterations()
        self._crossings: collections.Counter[Crossed] = collections.Counter()
        self._before_loops: dict[LoopId, PartTimes] = {}
        #: The models that have recorded gradients, and whether any has since the last step.
        self._trained: set[TreeNode] = set()
        self._is_training = False

    @queued
    def model_call_ended(self, node: TreeNode, is_of_step: bool, is_in_eval_mode: bool) -> None:
        """`is_of_step`: it recorded gradients, or ran in the loop of the latest step."""
        self._has_called_model = True
        if is_of_step:
            self._trained.add(node)
            self._is_training = True
        elif is_in_eval_mode and node in self._trained:
            self._leave_out_validation()
            self._has_called_model = True  # What follows it, up to the next batch, goes too.
        if not self._counts[None]:
            self._keep(segment := StepSegment(node, self._take()))
            self._before_optimizer = add_times(self._before_optimizer, segment.times)

    def batch_starts(self) -> None:
        self._then(self._leave_out_validation)

    @queued
    def move_to_data(self, seconds: float) -> None:
        moved = min(seconds, self._times[StepPart.OTHER])
        self._times[StepPart.OTHER] -= moved
        self._times[StepPart.DATA] += moved

    @queued
    def backward_ended(self) -> None:
        if self._first and not self._counts[None]:
            self._extend_latest(times := self._take())
            self._before_optimizer = add_times(self._before_optimizer, times)

    @queued
    def loop_starts(self, loop: LoopId) -> None:
        """Set aside the time before the start of a loop that has held a step before."""
        earlier = self._before_loops.get(loop, zero_times())
        self._before_loops[loop] = add_times(earlier, self._take())

    def optimizer_stepped(self, optimizer: object, position: Position) -> None:
        self._then(functools.partial(self._end_step, self.iterations.add_step(optimizer, position)))

    def _leave_out_validation(self) -> None:
        """Drop the time of calls without gradients, after a step and before the next batch."""
        if self._counts[None] and self._has_called_model and not self._is_training:
            self._take()
            self._has_called_model = False

    def _keep(self, segment: StepSegment) -> None:
        (self._first if len(self._first) < FIRST_KEPT else self._latest).append(segment)
        self._counts[segment.end] += 1

    def _extend_latest(self, times: PartTimes) -> None:
        segment = (self._latest or self._first)[-1]
        segment.times, segment.ends_in_backward = add_times(segment.times, times), True

    def _end_step(self, crossed: Crossed) -> None:
        times, before_loops, self._before_loops = self._take(), self._before_loops, {}
        if not self._counts[None]:
            for kept in (self._first, self._latest, self._counts):
                kept.clear()
            self._keep(StepSegment(None, add_times(self._before_optimizer, times)))
        elif self._has_called_model:
            self._keep(StepSegment(None, times, crossed=crossed, before_loops=before_loops))
            self._crossings[crossed] += 1
        else:  # Several optimizers share one step.
            self._extend_latest(functools.reduce(add_times, before_loops.values(), times))
        self._has_called_model, self._is_training = False, False

    def _join_iterations(
        self, segments: Iterable[StepSegment], inner: set[Crossed], top: TreeNode | None
    ) -> list[PartTimes]:
        """The times of each step. Time between two training loops is of no step."""
        joined: list[StepSegment] = []
        for segment in segments:
            times = segment.times
            for loop, before in segment.before_loops.items():
                if all(one.is_inner for one in self.iterations.loops[loop]):
                    times = add_times(times, before)
            if joined and segment.crossed in inner:
                joined[-1] = StepSegment(None, add_times(joined[-1].times, times))
            else:
                joined.append(replace(segment, times=times))
        return join_segments(joined, top)

    def steps(self) -> list[Step]:
        """The run's steps; empty unless there are several."""
        self._settle(wait=True)
        if self._counts.total() < 2:
            return []
        top = top_module(self._counts)
        # These crossings stay within one step.
        inner = {crossed for crossed in self._crossings if all(loop.is_inner for loop in crossed)}
        count = self._counts[top] - sum(self._crossings[crossed] for crossed in inner)
        if self._counts.total() <= FIRST_KEPT + LATEST_KEPT:
            first, latest = self._join_iterations([*self._first, *self._latest], inner, top), []
        else:
            first = self._join_iterations(self._first, inner, top)
            latest = self._join_iterations(self._latest, inner, top)
            if inner:  # These may lack their end, or their start.
                first = first[:-1]
            latest = latest if len(self._counts) == 1 and not inner else latest[1:]
        numbered = [*enumerate(first), *enumerate(latest, count - len(latest))]
        return [as_step(index, times) for index, times in numbered] if count > 1 else []
