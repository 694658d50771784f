"""Times the modules that compiled code runs eagerly, between its graphs.

A hook or a patch would fail Dynamo's guards. Python's profile function is invisible to them.
"""

import contextlib
import sys
import types
from collections.abc import Iterator

import torch

from nbtime.capture.compiled import placement
from nbtime.capture.core.session import Undo
from nbtime.capture.hooks import compiled_regions
from nbtime.capture.torch_private import private
from nbtime.capture.tracing.nodes import BACKWARD, TimeCounter, TreeNode
from nbtime.capture.tracing.statement import StatementTracer


class EagerCalls:
    def __init__(self, tracer: StatementTracer) -> None:
        self._tracer = tracer
        #: The modules that have been called.
        self.rows: set[TreeNode] = set()
        #: Whether another profile function was in the way.
        self.was_blocked = False
        #: The calls under way, each with the counter that it interrupted.
        self._calls: list[tuple[types.FrameType, TimeCounter]] = []
        module_call = getattr(torch.nn.Module, private.PLAIN_CALL).__code__
        switch = private.outside_compiler(self._switch)

        @private.never_compiled
        def on_event(frame: types.FrameType, event: str, argument: object) -> None:
            if frame.f_code is module_call and event in ("call", "return"):
                switch(frame, event == "call")

        self._on_event = on_event

    def watch(self, undo: Undo) -> None:
        undo.push_hook(self._stop)
        undo.push(self._calls.clear)
        compiled_regions.watch(undo, entered=self._start, left=self._stop)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Remove the profile function around a graph, which calls no module and must stay fast."""
        was_on = sys.getprofile() is self._on_event
        self._stop()
        try:
            yield
        finally:
            if was_on:
                sys.setprofile(self._on_event)

    def _start(self) -> None:
        if sys.getprofile() is not None:
            self.was_blocked = True
        elif self._tracer.may_time_compiled_code():
            sys.setprofile(self._on_event)

    def _stop(self) -> None:
        if sys.getprofile() is self._on_event:
            sys.setprofile(None)

    def _switch(self, frame: types.FrameType, is_starting: bool) -> None:
        thread_clock = self._tracer.thread_clock
        outer = thread_clock.counter
        if not is_starting:
            if self._calls and self._calls[-1][0] is frame:
                thread_clock.switch(self._calls.pop()[1])
        elif outer.node and self._tracer.may_time_compiled_code():
            module = frame.f_locals["self"]
            if (row := placement.row_of(self._tracer, module, outer.node)) is not outer.node:
                counter = thread_clock.counter_for(row)
                counter.calls += counter.stage != BACKWARD
                self.rows.add(row)
                self._calls.append((frame, outer))
                thread_clock.switch(counter)
