"""Attributes the calls of one compiled graph, and their backward passes, to modules."""

import contextlib
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from nbtime.capture.compiled import callers, markers, placement
from nbtime.capture.compiled.instrumented_graph import InstrumentedGraph
from nbtime.capture.compiled.owners import Stack
from nbtime.capture.compiled.placement import Placement, SharedRows
from nbtime.capture.core import objects
from nbtime.capture.core.session import Session
from nbtime.capture.torch_private import private, private_compiler
from nbtime.capture.tracing.nodes import BACKWARD, LATER, OUTSIDE, TreeNode
from nbtime.capture.tracing.statement import StatementTracer


class GraphTracer:
    """Runs the instrumented copy of one graph. Making it may raise `CannotInstrument`."""

    def __init__(
        self,
        session: Session,
        tracer: StatementTracer,
        shared: SharedRows,
        instrument: Callable[[Callable[[bool], Any]], InstrumentedGraph],
    ) -> None:
        self._session, self._tracer, self._shared = session, tracer, shared
        self._graph = instrument(self._running)
        calls = self._graph.module_calls
        #: The rest of the graph's modules are found from these.
        self._outermost = list(dict.fromkeys(stack[0] for stack in calls))
        self._placements: dict[tuple[object, ...], Placement] = {}
        #: The call under way, with its stage.
        self._current: tuple[Placement, int] | None = None
        #: The call that made each autograd node of this run, by the node's number.
        self._makers: dict[int, Placement] = {}

    def start_run(self) -> None:
        self._makers.clear()

    def rows(self) -> set[TreeNode]:
        """The rows of the modules that have run in this graph."""
        return {row for one in self._placements.values() for row in (one.base, *one.calls)}

    def call(self, frame: types.FrameType, args: Sequence[Any]) -> Any:
        """Run the graph. `frame` is that of the compiled function."""
        thread_clock = self._tracer.thread_clock
        outer, placed = thread_clock.counter, self._placement(frame)
        stage = self._count_calls(placed, frame.f_code.co_name == "forward")
        first_number = private.next_node_number()
        try:
            self._current = placed, stage
            if placed.base is not outer.node:
                thread_clock.switch(placement.counter_of(placed.base, stage))
            return self._graph.call(*args)
        finally:
            self._current = None
            made = range(first_number, private.next_node_number())
            self._makers.update(dict.fromkeys(made, placed))
            if thread_clock.counter is not outer:
                thread_clock.switch(outer)

    def _count_calls(self, placed: Placement, starts_a_call: bool) -> int:
        """Count the module calls in one run of the graph, and return their counter index."""
        thread_clock = self._tracer.thread_clock
        stage = thread_clock.counter.stage
        if stage == OUTSIDE:
            first = placed.base if placed.base.kind == "module" else next(iter(placed.calls), None)
            stage = thread_clock.counter_for(first).stage if first else LATER
        if stage != BACKWARD:
            for row, count in placed.calls.items():
                row.counters[stage].calls += count
            if starts_a_call and placed.base is not thread_clock.counter.node:
                placement.counter_of(placed.base, stage).calls += 1
        return stage

    @contextlib.contextmanager
    def _running(self, is_backward: bool) -> Iterator[None]:
        """Have the graph's markers switch the thread clock during one forward or backward pass."""
        thread_clock, current = self._tracer.thread_clock, self._current
        if is_backward:
            maker = self._makers.get(private_compiler.running_node_number())
            current = (maker, BACKWARD) if maker else None
        if current is None or thread_clock.counter is thread_clock.idle:
            with markers.listening(None):
                yield
            return
        outer, (placed, stage) = thread_clock.counter, current
        if len(placed.kernel_rows) < len(self._graph.owners):
            with self._session.pause():
                placed.resolve_markers(self._graph.owners)
        try:
            with markers.listening(placement.marker_callback(thread_clock, placed, stage)):
                yield
        finally:
            if thread_clock.counter is not outer:
                thread_clock.switch(outer)

    def _placement(self, frame: types.FrameType) -> Placement:
        variables, names = objects.local_variables(frame), frame.f_globals
        base = self._base(callers.holder(frame))
        outermost = (callers.module_at(source, variables, names) for source in self._outermost)
        key = (base, *(placement.row_of(self._tracer, module, base) for module in outermost))
        if key not in self._placements:
            with self._session.pause():
                calls = self._graph.module_calls
                rows: dict[Stack, TreeNode] = {(): base}
                for stack in calls:
                    module = callers.module_at(stack[-1], variables, names)
                    rows[stack] = placement.row_of(self._tracer, module, rows[stack[:-1]])
                self._placements[key] = Placement(base, rows, calls, self._shared)
        return self._placements[key]

    def _base(self, holder: torch.nn.Module | torch.optim.Optimizer | None) -> TreeNode:
        caller = self._tracer.thread_clock.counter.node
        assert caller
        if isinstance(holder, torch.optim.Optimizer):
            return self._tracer.optimizer_row(holder)
        return placement.row_of(self._tracer, holder, caller)
