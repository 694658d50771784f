"""Runs that look inside the code, for its operators and its allocations."""

import sys
import types
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from weakref import WeakValueDictionary

import torch

from nbtime.capture.probes import operators
from nbtime.capture.probes.allocations import AllocationWatch
from nbtime.capture.probes.operators import OperatorWatch
from nbtime.capture.run.point import PointRun, VariantRun
from nbtime.capture.runtime import devices, environment, objects
from nbtime.capture.runtime.session import Session
from nbtime.capture.state.reach import Reach
from nbtime.capture.tracing.statement import StatementTracer
from nbtime.options import Options
from nbtime.results.allocations import AllocationLog
from nbtime.results.operators import OpTable

#: Operator times are medians over at most this many runs, which together take about this long.
OPERATOR_RUNS, OPERATOR_RUNS_S = 5, 0.25
SHARED_RUN = (
    "The code ran once, so its times include the cost of recording operators or allocations."
)


def refuse_inside_profiler(options: Options) -> None:
    if options.ops or options.memory:
        operators.refuse_inside_profiler(
            "The operator table" if options.ops else "The allocation log"
        )


def _variables(namespace: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The user's variables, with IPython's output history last."""
    pairs = list(namespace.items())
    return iter(sorted(pairs, key=lambda pair: pair[0].startswith("_") or pair[0] == "Out"))


class Inspector:
    """Gathers what `ops` and `memory` ask for, for one variant."""

    def __init__(
        self, point: PointRun, variant: VariantRun, tracer: StatementTracer, call: Callable[[], Any]
    ) -> None:
        self._point, self._variant, self._tracer, self._call = point, variant, tracer, call
        self.operators: OpTable | None = None
        self.allocations: AllocationLog | None = None

    @property
    def is_wanted(self) -> bool:
        return self._point.options.ops or self._point.options.memory

    def shared_first_call(self) -> None:
        """With `once`, make the only run serve the timing and the inspections."""
        point, variant = self._point, self._variant
        variant.notes.append(SHARED_RUN)
        self._inspect(
            point.options.ops, point.options.memory, lambda run: point.first_call(variant, run)
        )

    def extra_runs(self, call_s: float) -> None:
        """Run again for each inspection, now that the timing is over."""
        point, variant = self._point, self._variant
        if variant.is_slow and self.is_wanted:
            variant.notes.append(
                "Operators and allocations need another run: raise max-call to get them."
            )
        if variant not in point.active():
            return
        runs = max(1, min(OPERATOR_RUNS, int(OPERATOR_RUNS_S / max(call_s, 1e-9))))
        runs = int(point.ranks.largest(runs)[0])
        with point.attempt(variant):
            # Profiling can slow what follows it, so it comes last.
            for ops, memory in ((False, point.options.memory), (point.options.ops, False)):
                if ops or memory:
                    self._inspect(ops, memory, self._repeat(runs if ops else 1))
                    variant.code.reset()

    def _repeat(self, count: int) -> Callable[[Callable[[], Any]], None]:
        code = self._variant.code

        def repeat(run: Callable[[], Any]) -> None:
            for _ in range(count):
                code.reset()
                if code.each:
                    code.each()
                run()

        return repeat

    def _inspect(self, ops: bool, memory: bool, drive: Callable[[Callable[[], Any]], None]) -> None:
        session, tracer, variant = self._point.session, self._tracer, self._variant
        profile: OperatorWatch | None = None
        log: AllocationWatch | None = None
        runs, value = 0, None

        def run() -> Any:
            nonlocal log, runs, value
            if profile:
                profile.run = runs
            runs += 1
            with session.undo.scope():
                with session.pause():
                    log = AllocationWatch(session, tracer, sys._getframe()) if memory else None
                value = tracer.run(self._call)
            if log:
                with session.pause():
                    reached = [*variant.reach.modules, *variant.reach.training_state]
                    variables = [*_variables(self._point.program.namespace), *reached]
                    self.allocations = log.finish([*variables, ("the result", value)])
            return value

        with session.undo.scope():
            if ops:
                profile = OperatorWatch(session, variant.used)
                observers = [*tracer.lane.observers, profile.mark]
                session.undo.set_attribute(tracer.lane, "observers", observers)
            drive(run)
            variant.used.wait()
        if profile:
            self.operators = profile.table()
        for result in filter(None, (self.operators, self.allocations)):
            result.environment, result.source = (
                environment.describe(variant.used),
                self._point.program.source,
            )
        if memory and self.allocations and variant.reach.has_compiled_code:
            self.allocations.notes.append(
                "Compiled code ran uncompiled for the log; compiled, it may allocate less."
            )


class LogAllocations:
    """The context manager behind `nbtime.allocations()`."""

    def __enter__(self) -> AllocationLog:
        operators.refuse_inside_profiler("The allocation log")
        self._frame = frame = sys._getframe(1)
        self._session = session = Session()
        try:
            session.open()
            named = torch.nn.Module | torch.optim.Optimizer
            own = objects.local_variables(frame)
            models = WeakValueDictionary({n: v for n, v in own.items() if objects.is_a(v, named)})
            tracer = StatementTracer(session, ChainMap(models, frame.f_globals), Reach([]))
            self._watch = AllocationWatch(session, tracer, frame)
            tracer.lane.describes_outputs = False
            tracer.start()
        except BaseException:
            session.undo.unwind()
            raise
        return self._watch.log

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        frame: types.FrameType = self._frame
        try:
            self._session.undo.unwind()
            log = self._watch.finish(
                [*objects.local_variables(frame).items(), *_variables(frame.f_globals)]
            )
            used = devices.Devices()
            used.add(map(devices.parse, {storage.device for storage in log.storages}))
            log.environment = environment.describe(used)
        finally:
            del self._frame, self._watch, self._session
