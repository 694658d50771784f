"""Attributing the wait for a loop's next batch to `data`, whatever the loop reads from."""

import gc
import sys
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from nbtime.capture.core.objects import is_a
from nbtime.capture.hooks.patches import RESUMABLE, PatchSet
from nbtime.capture.tracing.phases import Phases
from nbtime.capture.tracing.steps import loop_code
from nbtime.capture.tracing.steps.step_log import RunSteps
from nbtime.capture.tracing.thread_clock import ThreadClock

_AT_HAND = (list, tuple, range, dict, set, str, torch.Tensor, numpy.ndarray, torch.nn.Module)
_VIEWS: tuple[Iterable[Any], ...] = ({}.keys(), {}.values(), {}.items())
_QUICK = frozenset(map(type, (*_VIEWS, *map(iter, ([], (), range(0), *_VIEWS)), reversed([]))))
#: A loop around the innermost one reads batches too, if its items took this much longer.
OUTER_WAIT_S = 1e-3


def _may_take_time(iterable: object) -> bool:
    """Whether getting its next item may be slow. False for a DataLoader, which is patched."""
    if is_a(iterable, (*_AT_HAND, torch.utils.data.DataLoader)) or type(iterable) in _QUICK:
        return False
    if type(iterable) in (enumerate, zip):
        parts = gc.get_referents(iterable)
        parts += [item for part in parts if type(part) is tuple for item in part]
        return any(_may_take_time(part) for part in parts if hasattr(type(part), "__next__"))
    return True


@dataclass(eq=False)
class _Loop:
    """One loop under way."""

    place: object
    label: str
    #: The time and the count of its items so far, until they are known to be batches.
    pending_s: float = 0.0
    pending: int = 0


class _Items(Iterator[Any]):
    def __init__(self, loops: "DataLoops", loop: _Loop, iterator: Iterator[Any]) -> None:
        self._loops, self._loop, self._iterator = loops, loop, iterator
        loops.running.append(loop)

    def __next__(self) -> Any:
        return self._loops.next_item(self._loop, self._iterator)

    def __del__(self) -> None:
        if self._loop in self._loops.running:
            self._loops.running.remove(self._loop)


class DataLoops:
    """Finds and times the user's loops that read batches.

    Such a loop is the innermost that may take time when a model is called, or an outer one whose
    items took longer.
    """

    def __init__(
        self, clock: ThreadClock, phases: Phases, functions: Iterable[types.FunctionType]
    ) -> None:
        self._clock, self._phases = clock, phases
        self.running: list[_Loop] = []
        self._of_batches: set[object] = set()
        self._is_reading = False
        self.patches = PatchSet(eager_only=True)
        for function in functions:
            code = function.__code__
            is_wanted = not code.co_flags & RESUMABLE and function.__name__ != "forward"
            if is_wanted and (rewritten := loop_code.reading_through(self._read, code)):
                self.patches.add_code(function, rewritten)

    def _read(self, place: object, iterable: Any, is_statement: bool) -> Any:
        steps = self._clock.steps
        if not (self._phases.may_start() and isinstance(steps, RunSteps)):
            return iterable
        if not (hasattr(type(iterable), "__iter__") or hasattr(type(iterable), "__getitem__")):
            return iterable  # The loop itself says what is wrong.
        loop = loop_code.next_loop(sys._getframe(1)) if is_statement else None
        if loop and loop in steps.iterations.loops:
            self._clock.update_steps()
            steps.loop_starts(loop)
        is_loader = is_a(iterable, torch.utils.data.DataLoader)
        if _may_take_time(iterable):
            label, is_loader = type(iterable).__name__, True
            iterable = _Items(self, _Loop(place, label), iter(iterable))
        return steps.iterations.counted(loop, iterable, is_loader) if loop else iterable

    def next_item(self, loop: _Loop, iterator: Iterator[Any]) -> Any:
        phases = self._phases
        if self._is_reading or not phases.may_start():
            return next(iterator)
        try:
            self._is_reading = True
            if loop.place in self._of_batches:
                return phases.next_batch_of(iterator, loop.label)
            before_s, batches = phases.seconds_outside(), phases.batches
            item = next(iterator)
            loop.pending_s += phases.seconds_outside() - before_s
            loop.pending += phases.batches == batches
            if is_a(item[-1] if type(item) is tuple and item else item, torch.nn.Module):
                self.running = [other for other in self.running if other is not loop]
            return item
        finally:
            self._is_reading = False

    def model_starts(self) -> None:
        if self.running and not self._is_reading:
            *outer, inner = self.running
            slow = [loop for loop in outer if loop.pending_s > inner.pending_s + OUTER_WAIT_S]
            for loop in (*slow, inner):
                if loop.place not in self._of_batches:
                    self._of_batches.add(loop.place)
                    self._phases.move_to_data(loop.pending_s, loop.pending, loop.label)
