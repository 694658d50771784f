"""Giving the user's own `record_function` blocks rows of the tree."""

import contextlib
import inspect
import sys
import types
from dataclasses import dataclass
from typing import Any

from torch.profiler import record_function

from nbtime.capture.core import objects
from nbtime.capture.core.session import Session
from nbtime.capture.hooks import patches
from nbtime.capture.hooks.patches import Call, Handler
from nbtime.capture.tracing.nodes import StepPart, TimeCounter
from nbtime.capture.tracing.roots import Roots
from nbtime.capture.tracing.thread_clock import ThreadClocks


@dataclass
class _OpenRegion:
    block: record_function
    counter: TimeCounter
    #: Where time goes when the block ends.
    outer: TimeCounter
    start_s: float
    #: The counters that its whole span is added to, each with its starting event on a device.
    totals: list[tuple[TimeCounter, Any]]


def _is_users(frame: types.FrameType | None) -> bool:
    """Whether the user wrote the `with` that this frame runs, or the function that it decorates."""
    while frame and frame.f_globals is vars(contextlib):
        if frame.f_code.co_name == "inner":
            decorated = inspect.unwrap(objects.local_variables(frame)["func"])
            if code := getattr(decorated, "__code__", None):
                return not objects.is_library_file(code.co_filename)
        frame = frame.f_back
    return frame is not None and not objects.is_library_file(frame.f_code.co_filename)


class Regions:
    def __init__(self, session: Session, clocks: ThreadClocks, roots: Roots) -> None:
        self._session, self._roots = session, roots
        self._clock, self._is_ours = clocks.main, clocks.may_switch
        self._open: list[_OpenRegion] = []

    def handlers(self) -> list[tuple[Any, Handler]]:
        return [(record_function.__enter__, self._enter), (record_function.__exit__, self._exit)]

    def start_run(self) -> None:
        self._open.clear()

    def _enter(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        value, clock = call(*args, **kwargs), self._clock
        outer = clock.counter
        if not (outer.node and _is_users(sys._getframe(patches.FRAMES + 1)) and self._is_ours()):
            return value
        if node := self._roots.region(args[0].name, outer.node):
            counter = node.counters[outer.stage]
            counter.calls += 1
            # A block in a dataset is still part of loading data.
            counter.part = StepPart.OTHER if outer.part is StepPart.IDLE else outer.part
            clock.switch(counter)
            is_outermost = not any(opened.counter.node is node for opened in self._open)
            spanned = [node] if is_outermost else []
            if outer.node.kind == "phase":
                spanned.append(outer.node)
            timer = clock.device_timer
            totals = [(n.inclusive, timer and timer.event()) for n in spanned]
            self._open.append(_OpenRegion(args[0], counter, outer, self._session.now(), totals))
        return value

    def _exit(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        mine = [i for i, opened in enumerate(self._open) if opened.block is args[0]]
        if mine and self._is_ours():
            self._close(mine[-1])
        return call(*args, **kwargs)

    def _close(self, position: int) -> None:
        """Close a block. A generator can hold one open, so it need not be the latest."""
        closed, clock = self._open.pop(position), self._clock
        later = self._open[position:]
        if later and later[0].outer is closed.counter:
            later[0].outer = closed.outer
        elif clock.counter is closed.counter:
            clock.switch(closed.outer)
        spent = self._session.now() - closed.start_s
        for total, event in closed.totals:
            total.host_s += spent
            if clock.device_timer and event is not None:
                clock.device_timer.lap(total, spent, event, is_last=True)
