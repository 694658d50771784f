"""Following a run from one of the user's lines to the next, forward and backward."""

import contextlib
import enum
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any

from nbtime.capture.core import devices
from nbtime.capture.core.session import Session
from nbtime.capture.hooks import compiled_regions, recursion_limit, torch_events
from nbtime.capture.hooks.patches import RESUMABLE, PatchSet
from nbtime.capture.profilers.lines import line_places, line_sources
from nbtime.capture.profilers.lines.line_clock import LineClock
from nbtime.capture.profilers.lines.line_places import FORWARD, Callee, LinePlaces
from nbtime.capture.torch_private import features, private
from nbtime.capture.tracing import backward
from nbtime.capture.tracing.nodes import TimeCounter

Trace = Callable[[FrameType, str, Any], Any]
_WORK_STARTERS = {threading.Thread: "start", ThreadPoolExecutor: "submit", BaseProcess: "start"}


class Unseen(enum.Enum):
    """What a run did that cannot be followed, each with the text of its note."""

    COMPILED = (
        "Lines inside compiled code cannot be seen. Their time goes to the line that calls it."
    )
    ELSEWHERE = (
        "Lines that run on other threads or in other processes are not listed. The wait for them "
        "counts toward the line that waits."
    )
    DISPLACED = (
        "Something else, such as a debugger, took over Python's trace function during the run. "
        "All the time after that counts toward the last line seen."
    )
    FORGOTTEN = (
        "The autograd graph was too long to link all of it to lines. Its oldest part counts "
        "toward the line that starts the backward pass."
    )


class _TraceFunction(threading.local):
    #: The trace function of ours that this thread has, or had until it entered compiled code.
    trace: Trace | None = None


_thread = _TraceFunction()


def _leave_forked_child() -> None:
    """A loader's worker would inherit the trace function, and must not touch the device."""
    if _thread.trace and sys.gettrace() is _thread.trace:
        sys.settrace(None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_forked_child)


class LineTracer:
    """Attributes the time of a statement's runs to source lines, with `sys.settrace`."""

    def __init__(self, session: Session, used: devices.Devices) -> None:
        self.places = LinePlaces()
        self.clock = LineClock(session.clock, used, self.places.outside.counters[FORWARD])
        self.unseen: set[Unseen] = set()
        self.saw_backward = False
        self._session = session
        self._is_users: dict[str, bool] = {}
        self._trace = self._trace_function()
        self._passes = 0
        #: The counter of the autograd node that started last.
        self._node_counter: TimeCounter | None = None
        self._awaits_compiler = False

    def run(self, call: Callable[[], Any]) -> Any:
        session, clock, earlier = self._session, self.clock, sys.gettrace()
        with session.undo.scope():
            with session.pause():
                self._watch()
            on_pause = functools.partial(self._pause, session.on_pause)
            session.undo.set_attribute(session, "on_pause", on_pause)
            session.undo.set_attribute(_thread, "trace", self._trace)
            session.undo.push_hook(lambda: sys.settrace(earlier))
            try:
                sys.settrace(self._trace)
                clock.resume(self.places.outside.counters[FORWARD])
                value = call()
                clock.stop()
                if sys.gettrace() is not self._trace:
                    self.unseen.add(Unseen.DISPLACED)
            finally:
                # Here too, since a debugger must see each frame both start and end, or neither.
                sys.settrace(earlier)
        clock.finish()
        return value

    def _watch(self) -> None:
        undo = self._session.undo
        undo.push(lambda: recursion_limit.narrow(self))
        recursion_limit.widen(self)
        self._awaits_compiler = not features.compiler_is_loaded()
        compiled_regions.watch(undo, self._compiled_code_starts, self._compiled_code_ends)
        torch_events.backward_passes(undo, self._backward)
        for cls, name in _WORK_STARTERS.items():
            PatchSet().add_attribute(cls, name, self._flagging(getattr(cls, name))).apply(undo)

    def _flagging(self, start_work: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(start_work)
        def flag(*args: Any, **kwargs: Any) -> Any:
            if sys.gettrace() is self._trace:
                self.unseen.add(Unseen.ELSEWHERE)
            return start_work(*args, **kwargs)

        return flag

    @contextlib.contextmanager
    def _pause(self, others: Callable[[], Any]) -> Iterator[None]:
        if is_running := _thread.trace and self.clock.is_running:
            self.clock.stop()
        try:
            with others():
                yield
        finally:
            if is_running:
                self.clock.resume(self.clock.counter)

    def _trace_function(self) -> Trace:
        is_users, frame_starts = self._is_users, self._frame_starts

        @private.never_compiled
        def trace(frame: FrameType, event: str, argument: Any) -> Trace | None:
            # Every call in every library pays for this line, and it is the only one they pay for.
            return None if is_users.get(frame.f_code.co_filename) is False else frame_starts(frame)

        return trace

    @private.never_compiled
    def _frame_starts(self, frame: FrameType) -> Trace | None:
        """The trace function for a frame that starts or resumes, if it is to be followed."""
        clock = self.clock
        if not clock.is_running:
            return None
        clock.add_time(clock.read())
        counter, trace = self._entry(frame, clock.counter)
        clock.start(counter)
        return trace

    @private.outside_compiler
    def _entry(self, frame: FrameType, outer: TimeCounter) -> tuple[TimeCounter, Trace | None]:
        code = frame.f_code
        if code.co_filename not in self._is_users:
            self._is_users[code.co_filename] = line_sources.is_users(frame)
        if not self._is_users[code.co_filename]:
            return outer, None
        caller = line_places.place_of(outer)
        if outer is self._node_counter:
            caller = line_places.first_caller(code, caller)
        if (callee := self.places.callee(code, caller, outer.stage)) is None:
            return outer, None
        # A generator resumes in the middle of a line, of which Python says nothing.
        resumes = code.co_flags & RESUMABLE and frame.f_lineno not in (None, code.co_firstlineno)
        return self.places.counter(callee, frame) if resumes else outer, self._follow(callee, outer)

    def _follow(self, callee: Callee, outer: TimeCounter) -> Trace:
        clock, steps, learn = self.clock, callee.steps, self.places.step
        read, add_time, start = clock.read, clock.add_time, clock.start

        def follow(frame: FrameType, event: str, argument: Any) -> Any:
            add_time(read())
            if event == "line":
                counter, is_new = steps.get(frame.f_lasti) or learn(callee, frame)
                counter.calls += is_new
            elif event == "return":
                counter, frame.f_trace = outer, None  # A generator's frame may outlive the run.
            else:
                counter = clock.counter
            trace = frame.f_trace
            start(counter)
            return trace

        return follow

    def _compiled_code_starts(self) -> None:
        is_loading, self._awaits_compiler = self._awaits_compiler, False
        if _thread.trace and sys.gettrace() is _thread.trace:
            sys.settrace(None)
            if not is_loading:
                self.unseen.add(Unseen.COMPILED)

    def _compiled_code_ends(self) -> None:
        if _thread.trace and sys.gettrace() is None:
            sys.settrace(_thread.trace)

    def _backward(self, roots: list[Any], run: Callable[[], Any]) -> Any:
        clock, outer = self.clock, self.clock.counter
        if not (_thread.trace and clock.is_running):
            return run()
        self.saw_backward = True
        rest, node_counter, handles = line_places.backward_of(outer), self._node_counter, []
        try:
            self._passes += 1
            with self._session.pause():
                private.require(private.Feature.BACKWARD)
                found = backward.borders(roots, clock.marks)
                if found.older and clock.has_forgotten:
                    self.unseen.add(Unseen.FORGOTTEN)
                for node, counter in found.starts + [(node, rest) for node in found.older]:
                    handles.append(node.register_prehook(functools.partial(self._enter, counter)))
            clock.switch(rest)
            return run()
        finally:
            self._passes -= 1
            self._node_counter = node_counter
            clock.switch(outer)
            with self._session.pause():
                for handle in handles:
                    handle.remove()

    def _enter(self, counter: TimeCounter, grads: object) -> None:
        if _thread.trace is None:
            self._follow_worker()
        self._node_counter = counter
        self.clock.switch(counter)

    def _follow_worker(self) -> None:
        """Trace the thread on which autograd serves a device.

        No other thread can remove its trace function, so that removes itself at the first call
        after the backward pass.
        """
        earlier: Any = sys.gettrace()

        @private.never_compiled
        def trace(frame: FrameType, event: str, argument: Any) -> Any:
            if self._passes:
                return self._trace(frame, event, argument)
            _thread.trace = None
            sys.settrace(earlier)
            return earlier(frame, event, argument) if earlier else None

        _thread.trace = trace
        sys.settrace(trace)
