"""Cutting time into steps, and each step into its parts.

A step is a turn of the user's loop in which optimizers step or, with none, a call of the top model.
Which those are shows only in the end, so time is kept in pieces, each with the event that ended it.
"""

from __future__ import annotations

import collections
import functools
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from nbtime.capture.tracing.device_timer import DeviceTimer
from nbtime.capture.tracing.nodes import FIRST, LATER, StepPart, TreeNode
from nbtime.capture.tracing.steps import gaps, turns
from nbtime.capture.tracing.steps.gaps import Gap
from nbtime.capture.tracing.steps.loop_code import LoopId
from nbtime.capture.tracing.steps.turns import Crossed, Turns
from nbtime.results.steps import Step

#: A run keeps its first and its latest pieces, and a decorated model its latest steps.
FIRST_KEPT, LATEST_KEPT, DECORATED_KEPT = 1000, 9000, 1000
_PARTS = len(StepPart)
_Times = list[float]
#: The part that ended, and the fields of that moment.
_Turn = tuple[StepPart, float, DeviceTimer | None, Any]


@dataclass(slots=True)
class _Piece:
    #: The module whose call ended it, or None for an optimizer's step.
    end: TreeNode | None
    #: By part.
    times: _Times
    records_gradients: bool = False
    ends_in_backward: bool = False
    #: For an optimizer's step after the first.
    crossed: Crossed | None = None
    #: The time before each of these loops started, which is not in `times`.
    before_loops: dict[LoopId, _Times] = field(default_factory=dict)


@dataclass(slots=True)
class _Moment:
    host_s: float
    device_timer: DeviceTimer | None
    event: Any


def _nothing() -> _Times:
    return [0.0] * _PARTS


def _plus(first: _Times, second: _Times) -> _Times:
    return [a + b for a, b in zip(first, second, strict=True)]


def _top(ends: Iterable[TreeNode], counts: collections.Counter[TreeNode | None]) -> TreeNode | None:
    """The outermost module called, in the model that takes longest of those called repeatedly."""

    @functools.cache
    def seconds(root: TreeNode) -> float:
        return sum(node.counters[phase].seconds for node in root.walk() for phase in (FIRST, LATER))

    repeated = [node for node in ends if counts[node] > 1]
    # Of equals, the last to be called ends the step.
    return max(
        reversed(repeated), key=lambda n: (seconds(n.root), -n.depth, counts[n]), default=None
    )


def _joined(pieces: Iterable[_Piece], top: TreeNode | None) -> list[_Times]:
    """What follows the top model up to a backward pass, such as a loss module, is of its step."""
    steps: list[_Times] = []
    times, awaits_backward = _nothing(), False
    for piece in pieces:
        times = _plus(times, piece.times)
        if piece.end is None or piece.end is top:
            steps.append(times)
            times, awaits_backward = _nothing(), piece.end is not None
        elif piece.ends_in_backward and awaits_backward:
            steps[-1], times = _plus(steps[-1], times), _nothing()
        awaits_backward &= not piece.ends_in_backward
    return steps


def _step(index: int, times: _Times) -> Step:
    return {
        "index": index,
        "total_s": sum(times) - times[StepPart.IDLE],
        "forward_s": times[StepPart.FORWARD],
        "backward_s": times[StepPart.BACKWARD],
        "optimizer_s": times[StepPart.OPTIMIZER],
        "data_s": times[StepPart.DATA],
        "other_s": times[StepPart.OTHER],
    }


class StepLog:
    """Time by part, on the device's clock where there is one.

    A device's times are known only later, so what is to be done with them waits its turn too.
    """

    #: How much may wait that needs no device.
    _BATCH = 0

    def __init__(self) -> None:
        self._part = StepPart.IDLE
        self._times = _nothing()
        self._last: _Moment | None = None
        self._waiting: collections.deque[_Turn | Callable[[], None]]
        self._waiting = collections.deque()
        self._settling = threading.RLock()
        self._uses_events = False

    def turn(self, part: StepPart, now: float, device_timer: DeviceTimer | None) -> None:
        """From now on, time belongs to `part`."""
        left, self._part = self._part, part
        event = device_timer.event() if device_timer else None
        self._uses_events = event is not None
        self._waiting.append((left, now, device_timer if self._uses_events else None, event))

    def skip(self) -> None:
        """Leave out the time since the last turn."""
        self._then(lambda: setattr(self, "_last", None))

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
                elif not self._add(item[0], _Moment(*item[1:]), wait):
                    return
                self._waiting.popleft()

    def _add(self, part: StepPart, moment: _Moment, wait: bool) -> bool:
        """Add the time up to `moment`, unless the device has not got there yet."""
        last, device_timer = self._last, moment.device_timer
        if last and device_timer and last.device_timer is device_timer:
            seconds = device_timer.between(last.event, moment.event, wait)
            if seconds is None:
                return False
            device_timer.give_back(last.event)
            self._times[part] += max(seconds, 0.0)
        elif last:
            self._times[part] += max(moment.host_s - last.host_s, 0.0)
        self._last = moment
        return True

    def _take(self) -> _Times:
        times, self._times = self._times, _nothing()
        return times


class RunSteps(StepLog):
    """The steps of one run of a statement."""

    def __init__(self) -> None:
        super().__init__()
        self._first: list[_Piece] = []
        self._latest: collections.deque[_Piece] = collections.deque(maxlen=LATEST_KEPT)
        self._counts: collections.Counter[TreeNode | None] = collections.Counter()
        self._before_optimizer = _nothing()
        self._has_called_model = False
        self.turns = Turns()
        self._crossings: collections.Counter[Crossed] = collections.Counter()
        self._before_loops: dict[LoopId, _Times] = {}
        #: The models that have recorded gradients, and whether any has since the last step.
        self._trained: set[TreeNode] = set()
        self._is_training = False

    def model_call_ended(self, node: TreeNode, is_of_turn: bool, is_in_eval_mode: bool) -> None:
        """A call is surely of a turn if it records gradients, or is in the latest step's loop."""
        self._then(functools.partial(self._end_call, node, is_of_turn, is_in_eval_mode))

    def batch_starts(self) -> None:
        self._then(self._leave_out_validation)

    def move_to_data(self, seconds: float) -> None:
        def move() -> None:
            moved = min(seconds, self._times[StepPart.OTHER])
            self._times[StepPart.OTHER] -= moved
            self._times[StepPart.DATA] += moved

        self._then(move)

    def backward_ended(self) -> None:
        self._then(self._end_backward)

    def loop_starts(self, loop: LoopId) -> None:
        """One that has held a step before."""

        def set_aside() -> None:
            self._before_loops[loop] = _plus(self._before_loops.get(loop, _nothing()), self._take())

        self._then(set_aside)

    def optimizer_stepped(self, optimizer: object, position: turns.Position) -> None:
        self._then(functools.partial(self._end_step, self.turns.add_step(optimizer, position)))

    def _leave_out_validation(self) -> None:
        """Calls with no gradient, after a step and before the next batch, are of no step."""
        if self._counts[None] and self._has_called_model and not self._is_training:
            self._take()
            self._has_called_model = False

    def _keep(self, piece: _Piece) -> None:
        (self._first if len(self._first) < FIRST_KEPT else self._latest).append(piece)
        self._counts[piece.end] += 1

    def _extend_latest(self, times: _Times) -> None:
        piece = (self._latest or self._first)[-1]
        piece.times, piece.ends_in_backward = _plus(piece.times, times), True

    def _end_call(self, node: TreeNode, is_of_turn: bool, is_in_eval_mode: bool) -> None:
        self._has_called_model = True
        if is_of_turn:
            self._trained.add(node)
            self._is_training = True
        elif is_in_eval_mode and node in self._trained:
            self._leave_out_validation()
            self._has_called_model = True  # What follows it, up to the next batch, goes too.
        if not self._counts[None]:
            self._keep(piece := _Piece(node, self._take()))
            self._before_optimizer = _plus(self._before_optimizer, piece.times)

    def _end_backward(self) -> None:
        if self._first and not self._counts[None]:
            self._extend_latest(times := self._take())
            self._before_optimizer = _plus(self._before_optimizer, times)

    def _end_step(self, crossed: Crossed) -> None:
        times, before_loops, self._before_loops = self._take(), self._before_loops, {}
        if not self._counts[None]:
            for kept in (self._first, self._latest, self._counts):
                kept.clear()
            self._keep(_Piece(None, _plus(self._before_optimizer, times)))
        elif self._has_called_model:
            self._keep(_Piece(None, times, crossed=crossed, before_loops=before_loops))
            self._crossings[crossed] += 1
        else:  # Several optimizers share one step.
            self._extend_latest(functools.reduce(_plus, before_loops.values(), times))
        self._has_called_model, self._is_training = False, False

    def _in_turns(self, pieces: Iterable[_Piece], within_turns: set[Crossed]) -> list[_Piece]:
        """What comes between two runs of the training loop, such as validation, is of no step."""
        joined: list[_Piece] = []
        for piece in pieces:
            times = piece.times
            for loop, before in piece.before_loops.items():
                if all(one.is_inner for one in self.turns.loops[loop]):
                    times = _plus(times, before)
            if joined and piece.crossed in within_turns:
                joined[-1] = _Piece(None, _plus(joined[-1].times, times))
            else:
                joined.append(_Piece(piece.end, times, ends_in_backward=piece.ends_in_backward))
        return joined

    def steps(self) -> list[Step]:
        """Empty unless there are several."""
        self._settle(wait=True)
        if self._counts.total() < 2:
            return []
        top = _top(filter(None, self._counts), self._counts)
        within_turns = {one for one in self._crossings if not turns.starts_a_step(one)}
        count = self._counts[top] - sum(self._crossings[one] for one in within_turns)
        if self._counts.total() <= FIRST_KEPT + LATEST_KEPT:
            pieces = [*self._first, *self._latest]
            first, latest = _joined(self._in_turns(pieces, within_turns), top), []
        else:
            first, latest = (
                _joined(self._in_turns(p, within_turns), top) for p in (self._first, self._latest)
            )
            if within_turns:  # These may lack their end, or their start.
                first = first[:-1]
            latest = latest if len(self._counts) == 1 and not within_turns else latest[1:]
        numbered = [*enumerate(first), *enumerate(latest, count - len(latest))]
        return [_step(index, times) for index, times in numbered] if count > 1 else []


class ModelSteps(StepLog):
    """The latest steps of a decorated model. The time before a call belongs to that call's step."""

    # A model's call leaves the caches cold, so many at once cost little more than one.
    _BATCH = 200

    def __init__(self) -> None:
        super().__init__()
        self._pieces: collections.deque[_Piece] = collections.deque()
        self._counts: collections.Counter[TreeNode | None] = collections.Counter()
        self._between = Gap()
        #: The loop's own time before each of the latest calls, and since the last of them.
        self._own_gaps: collections.deque[float] = collections.deque(maxlen=gaps.KEPT)
        self._own_gap_s = 0.0
        #: Whether the time that passes outside the model counts.
        self._is_in_gap = False

    def model_call_ended(self, node: TreeNode, records_gradients: bool) -> None:
        self._is_in_gap = True
        self._then(functools.partial(self._end_call, node, records_gradients))

    def backward_ended(self) -> None:
        self._then(self._end_backward)

    def weights_changed(self) -> None:
        """The calls that trained them were one step."""
        self._then(self._join_training_calls)

    def wait_starts(self, now: float, device_timer: DeviceTimer | None) -> bool:
        """For a collective between the model's calls. Returns whether it is being timed."""
        is_timed = self._is_in_gap and self._part is StepPart.IDLE
        if is_timed:
            self.turn(StepPart.WAITING, now, device_timer)
        return is_timed

    def wait_ends(self, now: float, device_timer: DeviceTimer | None) -> None:
        if self._part is StepPart.WAITING:  # Another thread may have called the model meanwhile.
            self.turn(StepPart.IDLE, now, device_timer)
            self._settle_if_due()

    def skip(self) -> None:
        self._is_in_gap = False
        self._then(self._forget_gap)

    def _forget_gap(self) -> None:
        self._times[StepPart.IDLE] = self._times[StepPart.WAITING] = 0.0
        self._last = None

    def end_gap(
        self, now: float, device_timer: DeviceTimer | None, take: Callable[[Gap], None]
    ) -> None:
        """Hand over the time outside the model so far, and leave out what follows until a turn."""

        def hand_over() -> None:
            self._take()
            take(self._between)
            self._between, self._last = Gap(), None

        self._is_in_gap = False
        self.turn(StepPart.IDLE, now, device_timer)
        self._then(hand_over)

    def _take(self) -> _Times:
        times = self._times
        self._times = _nothing()
        own_s, wait_s = times[StepPart.IDLE], times[StepPart.WAITING]
        self._between += Gap(own_s + wait_s, wait_s)
        self._own_gap_s += own_s
        times[StepPart.OTHER] += own_s + wait_s
        times[StepPart.IDLE] = times[StepPart.WAITING] = 0.0
        return times

    def _end_call(self, node: TreeNode, records_gradients: bool) -> None:
        self._pieces.append(_Piece(node, self._take(), records_gradients))
        self._counts[node] += 1
        if self._own_gap_s:
            self._own_gaps.append(self._own_gap_s)
            self._own_gap_s = 0.0
        if self._counts[None] and not records_gradients:
            self._pieces.pop()
        while len(self._pieces) > (DECORATED_KEPT + 1) * len(self._counts):
            self._pieces.popleft()

    def _end_backward(self) -> None:
        if self._pieces:
            piece = self._pieces.pop()
            times = _plus(piece.times, self._take())
            self._pieces.append(_Piece(piece.end, times, piece.records_gradients, True))

    def _join_training_calls(self) -> None:
        joined = []
        while self._pieces and self._pieces[-1].records_gradients:
            joined.append(piece := self._pieces.pop())
            self._counts[piece.end] -= 1
        if joined:
            self._pieces.append(_Piece(None, functools.reduce(_plus, (p.times for p in joined))))
            self._counts[None] += 1

    def read(self) -> tuple[list[Step], Gap]:
        """The steps if there are several, and all the time between the model's calls."""
        self._settle(wait=True)
        with self._settling:
            # Once the model trains, its other calls are validation, and are of no step.
            top = None if self._counts[None] else _top(filter(None, self._counts), self._counts)
            pieces = (piece for piece in self._pieces if top or piece.end is None)
            ends, latest = self._counts[top], _joined(pieces, top)[-DECORATED_KEPT:]
        unseen = {"optimizer_s": None, "data_s": None}
        steps = [_step(i, times) | unseen for i, times in enumerate(latest, ends - len(latest))]
        return steps if len(steps) > 1 else [], self._between

    def own_gaps(self) -> list[float]:
        """The loop's own time before a call from outside, in stretches of the latest ones."""
        self._settle(wait=True)
        with self._settling:
            return gaps.stretches(list(self._own_gaps))

    def checkpoint(self) -> Callable[[], None]:
        """A function that puts the steps back as they are now. The time until then is left out."""
        self._settle(wait=True)
        pieces, counts, between = self._pieces.copy(), self._counts.copy(), self._between
        own_gaps = self._own_gaps.copy()

        def restore() -> None:
            self._settle(wait=True)
            self._pieces, self._counts, self._between = pieces.copy(), counts.copy(), between
            self._own_gaps, self._own_gap_s, self._is_in_gap = own_gaps.copy(), 0.0, False
            self._times, self._last = _nothing(), None

        return restore
