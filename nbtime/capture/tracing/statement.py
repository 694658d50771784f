"""Tracing runs of a statement: which row of its tree each moment belongs to."""

import collections
import contextlib
import functools
import itertools
import sys
import threading
import types
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import torch
from torch.compiler import is_dynamo_compiling

from nbtime.capture.core import devices
from nbtime.capture.core.session import Session, Undo, without_collection
from nbtime.capture.hooks import patches, recursion_limit, torch_events
from nbtime.capture.state.reach import Reach
from nbtime.capture.torch_private import private
from nbtime.capture.tracing import backward, evidence, members, phase_calls
from nbtime.capture.tracing.device_timer import DeviceTimer
from nbtime.capture.tracing.nodes import (
    BACKWARD,
    OUTSIDE,
    ModuleNodes,
    StepPart,
    TimeCounter,
    TreeNode,
)
from nbtime.capture.tracing.phases import Phases
from nbtime.capture.tracing.regions import Regions
from nbtime.capture.tracing.roots import Roots
from nbtime.capture.tracing.steps import turns
from nbtime.capture.tracing.steps.loops import DataLoops
from nbtime.capture.tracing.steps.step_log import RunSteps
from nbtime.capture.tracing.thread_clock import Call, NodeOwners, ThreadClock, TimedCall

MAX_UNREAD_EVENTS = 20_000


class _ThreadState(threading.local):
    """Each thread has its own lane. Only the tracing thread's takes the quick way."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.thread_clock = ThreadClock(clock)
        #: Autograd counts its nodes per thread.
        self.marks = NodeOwners()


class _Closure:
    """An optimizer's closure, whose time goes where it would have gone outside the optimizer."""

    def __init__(self, closure: Call, thread_clock: ThreadClock, counter: TimeCounter) -> None:
        self._closure, self._thread_clock, self._counter = closure, thread_clock, counter

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_closure"), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        optimizer = self._thread_clock.counter
        if optimizer is self._thread_clock.idle:  # The optimizer kept it beyond the run.
            return self._closure(*args, **kwargs)
        self._thread_clock.switch(self._counter)
        try:
            return self._closure(*args, **kwargs)
        finally:
            self._thread_clock.switch(optimizer)


class StatementTracer:
    """Traces runs of one statement. It learns the models and optimizers as they are called."""

    def __init__(self, session: Session, namespace: Mapping[str, Any], reach: Reach) -> None:
        self._session = session
        self._local = _ThreadState(session.clock)
        self.thread_clock = self._local.thread_clock
        self.roots = Roots(namespace, reach)
        #: Whether modules ran on threads that work for the code, and on any others.
        self.has_workers = self.missed_other_threads = False
        self._has_tags, self._lock = False, threading.RLock()
        self._reach, self._is_patched = reach, False
        self._run_frame: types.FrameType | None = None
        self._loops: DataLoops | None = None
        #: Whether the phases of a step and the user's regions get accounts of their own.
        self.sees_phases = False
        #: Told of each module before its first call.
        self.on_module: Callable[[torch.nn.Module], None] | None = None
        self.watcher: RunListener | None = None
        #: Told of each run before its clock starts.
        self.on_start: Callable[[], None] | None = None
        self._calls: dict[int, Call] = {}
        #: For each optimizer that is stepping on a lane, the account that it interrupted.
        self._stepping: dict[ThreadClock, list[TimeCounter]] = collections.defaultdict(list)
        self._phases = Phases(
            self.thread_clock, self.roots, self._is_tracing_thread, self._may_switch
        )
        self._regions = Regions(session, self.thread_clock, self.roots, self._may_switch)
        self._models = [model for _, model in reach.modules]
        self._patchs: patches.FunctionPatches | None = None
        #: The latest run's.
        self.steps = RunSteps()
        self.trimmer = backward.Trimmer(NodeOwners())
        #: Whether a module was called, if only as part of a phase.
        self.has_met_module = self.saw_backward = False
        self._waits_after_backward = False
        self._gradients = evidence.Gradients()
        # Changing a class would make compiled code that uses it compile again.
        models = [] if reach.has_compiled_code else [model for _, model in reach.modules]
        classes = (members.bypassing_class(m) for model in models for m in members.walk(model))
        #: Classes with a `__call__` of their own, which the watch on `Module`'s does not hear.
        self._class_calls = {cls: self._class_call(cls) for cls in set(classes) if cls}
        session.undo.push(self._forget_variables)

    def _forget_variables(self) -> None:
        """A tracer is full of cycles, so it lives on until the next collection of garbage."""
        self.roots.forget_variables()
        self._models, self.on_module = [], None
        self._calls.clear()
        self._patchs = None
        if self._loops:
            self._loops.forget()
        # A worker that is forked later must not be the one to free a device's events.
        self.thread_clock.device_timer, self.thread_clock.event, self.steps = None, None, RunSteps()

    def use_device(self, used: devices.Devices) -> None:
        """Time by the device's events or, where it has none, by waiting for it at each switch."""
        device, thread_clock = used.with_events, self.thread_clock
        if device and not (
            thread_clock.device_timer and thread_clock.device_timer.device == device
        ):
            thread_clock.device_timer = DeviceTimer(device)
        elif not device and used.used:
            thread_clock.device_timer, thread_clock.observers = None, [lambda _: used.wait()]
        thread_clock.is_quick = thread_clock.is_quick and thread_clock.is_plain

    def leave_device_alone(self) -> None:
        """Neither record events nor wait at switches, until the session's undo scope ends."""
        self._session.undo.set_attribute(self.thread_clock, "device_timer", None)
        self._session.undo.set_attribute(self.thread_clock, "observers", [])

    def start(self) -> None:
        """Start a run on cleared accounts. It ends when the session's undo scope does."""
        undo, thread_clock = self._session.undo, self.thread_clock
        with self._session.pause():
            self.roots.start_run()
            if not self._is_patched:
                self._patch()
            if self.sees_phases:
                self._start_phases()
            if self.on_start:
                self.on_start()
        self._stepping.clear()
        undo.push(self._stop)
        undo.set_attribute(self._session, "on_pause", self._pause)
        thread_clock.marks = self._local.marks = NodeOwners()
        self.trimmer = backward.Trimmer(thread_clock.marks)
        thread_clock.is_quick = thread_clock.is_plain
        thread_clock.switch(self.roots.outside.counters[OUTSIDE])

    @contextlib.contextmanager
    def patched(self) -> Iterator[None]:
        """Patch torch once for several runs. None of the user's code may run between them."""
        with self._session.undo.scope():
            self._patch()
            yield

    def _patch(self) -> None:
        undo = self._session.undo
        undo.set_attribute(self, "_is_patched", True)
        if self.sees_phases:
            self._patch_phases()
        torch_events.module_calls(undo, self._meet, self._calls)
        for cls, call in self._class_calls.items():
            undo.set_attribute(cls, "__call__", call)
        undo.push(lambda: recursion_limit.narrow(self))
        recursion_limit.widen(self)
        torch_events.backward_passes(undo, self._backward)
        torch_events.optimizer_steps(undo, self._step_starts, self._step_ends)
        torch_events.closures(undo, self._wrap_closure)

    def _patch_phases(self) -> None:
        undo = self._session.undo
        routes = itertools.chain(
            self._phases.routes(self._models), self._regions.routes(), self._own_routes()
        )
        self._patchs = self._patchs or patches.FunctionPatches(routes)
        self._patchs.take(undo)
        self._loops = self._loops or DataLoops(
            self.thread_clock, self._phases, self._reach.functions
        )
        self._loops.watch(undo)
        self._phases.patch_methods(undo)

    def _start_phases(self) -> None:
        assert self._loops
        self._loops.running.clear()
        self._phases.is_inside = False
        self._regions.start_run()
        self.steps = RunSteps()
        self._session.undo.set_attribute(self.thread_clock, "steps", self.steps)

    def _own_routes(self) -> Iterator[tuple[Any, patches.Route]]:
        for function in (threading.Condition.wait, threading.Thread.join):
            yield function, self._wait_for_thread
        if self._reach.calls_forward:
            classes = {type(module) for model in self._models for module in members.walk(model)}
            yield from ((cls.forward, self._forward) for cls in classes - self._class_calls.keys())

    def _wait_for_thread(self, call: Call, args: Any, kwargs: Any) -> Any:
        """What the workers do meanwhile is in their modules' rows, and must not count twice."""
        counter, start = self.thread_clock.counter, self.thread_clock.clock()
        try:
            return call(*args, **kwargs)
        finally:
            is_plain_wait = counter.node and counter.node.kind in ("outside", "module")
            if self.has_workers and is_plain_wait and self._is_tracing_thread():
                waited = self.thread_clock.clock() - start
                counter.host_s -= 0.0 if self.thread_clock.device_timer else waited

    def _forward(self, call: Call, args: Any, kwargs: Any) -> Any:
        """For `model.forward(x)`, which goes round `Module.__call__`."""
        module, thread_clock = args[0] if args else None, self.thread_clock_here()
        if thread_clock and isinstance(module, torch.nn.Module):
            places = self.roots.places(module)
            is_being_timed = places and thread_clock.counter.node in places.nodes
            if not is_being_timed and (routes := self._routes(module)):
                return self._call(routes, call, args, kwargs)
        return call(*args, **kwargs)

    def run(self, call: Callable[[], Any]) -> Any:
        """Trace one call."""
        with self._session.undo.scope():
            self._session.undo.set_attribute(self, "_run_frame", sys._getframe())
            self.start()
            value = call()
            self.thread_clock.switch(self.thread_clock.idle)
        return value

    def _stop(self) -> None:
        self.thread_clock.abandon()
        self.thread_clock.marks, self.thread_clock.is_quick = None, False

    @contextlib.contextmanager
    def _pause(self) -> Iterator[None]:
        thread_clock = self.thread_clock
        outer = thread_clock.counter
        thread_clock.switch(thread_clock.idle)
        try:
            yield
        finally:
            thread_clock.switch(outer)

    def _is_tracing_thread(self) -> bool:
        return self._local.thread_clock is self.thread_clock

    def thread_clock_here(self) -> ThreadClock | None:
        """The lane of this thread, or the tracing thread's on one that serves its backward pass."""
        own = self._local.thread_clock
        if own is self.thread_clock or self._session.is_on_worker():
            return own
        return self.thread_clock if private.backward_pass_id() != -1 else None

    def _may_switch(self) -> bool:
        return self.thread_clock_here() is self.thread_clock

    @contextlib.contextmanager
    def _paused(self, thread_clock: ThreadClock) -> Iterator[None]:
        """Keep nbtime's own work out of one thread's time."""
        outer = thread_clock.counter
        with self._lock, self._session.pause():
            if thread_clock is self.thread_clock:
                yield
                return
            thread_clock.switch(thread_clock.idle)
            try:
                yield
            finally:
                thread_clock.switch(outer)

    def _seeing_thread_clock(self) -> ThreadClock | None:
        """The lane on which a module's call is to be timed now, if any."""
        if (thread_clock := self.thread_clock_here()) is None:
            self.missed_other_threads = True
            return None
        counter = thread_clock.counter
        opaque = counter.node and counter.node.opaque
        is_open = opaque == "compiled" and self.roots.opens_compiled
        if opaque and not is_open and counter.phase != BACKWARD:
            return None
        if thread_clock is self.thread_clock:
            return None if self._phases.is_inside else thread_clock
        return None if getattr(self._phases.elsewhere, "is_loading", False) else thread_clock

    def _routes(self, module: torch.nn.Module) -> ModuleNodes | None:
        """The places of a module that is about to be called; None if it is not to be timed."""
        self.has_met_module = True
        if self.on_module:
            self.on_module(module)
        if (thread_clock := self._seeing_thread_clock()) is None:
            return None
        caller = thread_clock.counter.node
        if (wrappers := self.roots.wrapped.get(module)) and caller in wrappers.nodes:
            return None  # It shares its wrapper's row.
        return self.places_of(module, caller)

    def may_charge_compiled_code(self) -> bool:
        is_running = self.thread_clock.counter is not self.thread_clock.idle
        return is_running and self._may_switch() and not self._phases.is_inside

    def places_of(self, module: torch.nn.Module, caller: TreeNode | None) -> ModuleNodes | None:
        """A module that has no rows yet gets them."""
        if self.roots.places(module) is None:
            with (
                self._paused(self.thread_clock_here() or self.thread_clock),
                without_collection(Undo()),
            ):
                is_new = self.roots.places(module) is None  # Another thread may have been first.
                for member in self.roots.add_model(module, caller) if is_new else ():
                    self._calls.pop(id(member), None)
                    self._waits_after_backward |= phase_calls.waits_after_backward(member)
        return self.roots.places(module)

    def _meet(self, module: torch.nn.Module) -> Call | None:
        if self._class_calls and members.bypassing_class(module) in self._class_calls:
            return None
        if (routes := self._routes(module)) is None:
            return None
        calls, key, inner = self._calls, id(module), vars(module).get(private.CALL_SLOT)
        find = weakref.ref(module, lambda _: calls.pop(key, None))
        calls[key] = TimedCall(find, inner, routes, self._local, self._call).call
        return calls[key]

    def _class_call(self, cls: type) -> Call:
        plain = vars(cls)["__call__"]

        @functools.wraps(plain)
        @private.never_compiled
        def call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or (routes := self._routes(module)) is None:
                return plain(module, *args, **kwargs)
            return self._call(routes, plain, (module, *args), kwargs)

        return call

    def _call(self, routes: ModuleNodes, call: Call, args: Any, kwargs: Any) -> Any:
        if (thread_clock := self._seeing_thread_clock()) is None:
            return call(*args, **kwargs)
        node, is_entry = routes.pick(thread_clock.counter), thread_clock.counter.phase == OUTSIDE
        if thread_clock is not self.thread_clock:
            return self._call_on_worker(thread_clock, node, call, args, kwargs)
        if is_entry and self._loops:
            self._loops.model_starts()
        if is_entry and self.watcher:
            with self._session.pause():
                self.watcher.model_starts(self.roots.module_at(node.root), (args, kwargs))
        marks, thread_clock.marks = thread_clock.marks, self._local.marks
        try:
            value = thread_clock.run(thread_clock.counter_for(node), call, args, kwargs)
        finally:
            thread_clock.marks = marks
            if is_entry:
                self._model_call_ended(node)
        if is_entry and self.watcher:
            with self._session.pause():
                self.watcher.model_ended(value)
        if is_entry and self._gradients.wants_to_see(node):
            with self._session.pause():
                self._gradients.see(node, self.roots.module_at(node), value)
        return value

    def _call_on_worker(
        self, thread_clock: ThreadClock, node: TreeNode, call: Call, args: Any, kwargs: Any
    ) -> Any:
        self.has_workers, is_entry = True, thread_clock.counter.phase == OUTSIDE
        if not is_entry:
            return thread_clock.run(thread_clock.counter_for(node), call, args, kwargs)
        if self.watcher:
            with self._paused(thread_clock):
                self.watcher.model_starts(self.roots.module_at(node.root), (args, kwargs))
        thread_clock.marks, thread_clock.device_timer = (
            (marks := NodeOwners()),
            self.thread_clock.device_timer,
        )
        try:
            value = thread_clock.run(thread_clock.counter_for(node), call, args, kwargs)
        finally:
            thread_clock.marks = thread_clock.device_timer = None
        with self._paused(thread_clock):
            self._has_tags |= backward.tag((args, kwargs), value, marks)
            if self.watcher:
                self.watcher.model_ended(value)
        return value

    def maker_of(self, node_number: int) -> TimeCounter | None:
        """Who made an autograd node in this run, on this thread."""
        marks = self._local.marks
        stretch = bisect_right(marks.numbers, node_number) - 1
        return marks.owners[stretch] if stretch >= 0 else None

    def _model_call_ended(self, node: TreeNode) -> None:
        if self.thread_clock.steps:
            is_training = getattr(self.roots.module_at(node), "__dict__", {}).get("training", True)
            is_of_turn = torch.is_grad_enabled()
            if not is_of_turn and (loops := self.steps.turns.position.loops):
                with self._session.pause():
                    is_of_turn = turns.position(self._run_frame).loops == loops
            self.steps.model_call_ended(node, is_of_turn, not is_training)
        self.trimmer.trim()
        # Reading events takes time, and is only needed to keep a long run's memory flat.
        if (
            self.thread_clock.device_timer
            and self.thread_clock.device_timer.unread > MAX_UNREAD_EVENTS
        ):
            with self._session.pause():
                self.thread_clock.device_timer.read()

    def _backward(self, roots: list[Any], run: Callable[[], Any]) -> Any:
        if (thread_clock := self.thread_clock_here()) is None:
            return run()
        self.saw_backward = True
        outer, marks, was_quick = thread_clock.counter, thread_clock.marks, thread_clock.is_quick
        # A pass inside a pass, as in reentrant checkpointing, belongs to the module that starts it.
        rest = outer if outer.phase == BACKWARD else self.roots.outside.counters[BACKWARD]
        handles = []
        try:
            with self._paused(thread_clock):
                private.require(private.Feature.BACKWARD)  # Reading the code can miss a pass.
                found = backward.borders(roots, self._local.marks)
                starts = found.starts + [(node, rest) for node in found.older]
                if self._has_tags:
                    starts = list(backward.owners(roots, self.maker_of, rest))
                for node, counter in starts:
                    enter = functools.partial(self._enter, thread_clock, counter)
                    handles.append(node.register_prehook(enter))
                if self.sees_phases and self._waits_after_backward and outer.phase == OUTSIDE:
                    handles += [
                        root.register_prehook(self._await_collectives) for root in roots[:1]
                    ]
                if outer.phase == OUTSIDE and thread_clock is self.thread_clock:
                    self.trimmer.see(found)
                if self.watcher and outer.phase != BACKWARD:
                    self.watcher.backward_starts(roots)
                self._gradients.are_used()
            thread_clock.is_quick = False
            thread_clock.switch(rest)
            return run()
        finally:
            thread_clock.marks, thread_clock.is_quick = marks, was_quick
            thread_clock.switch(outer)
            with self._paused(thread_clock):
                for handle in handles:
                    handle.remove()
                if thread_clock.steps and outer.phase == OUTSIDE:
                    self.steps.backward_ended()
                if self.watcher and outer.phase != BACKWARD:
                    self.watcher.backward_ended()

    def _await_collectives(self, grads: object) -> None:
        """Callbacks run in order once the graph is done, so this one comes before the wrappers'."""

        def waiting_starts() -> None:
            counter = self._phases.counter("communication", "gradients")
            counter.calls += 1
            self.thread_clock.switch(counter)

        private.after_backward_pass(waiting_starts)

    def _enter(self, thread_clock: ThreadClock, counter: TimeCounter, grads: object) -> None:
        thread_clock.marks = self._local.marks if thread_clock is self.thread_clock else None
        thread_clock.switch(counter)

    def optimizer_row(self, optimizer: torch.optim.Optimizer) -> TreeNode:
        node = self.roots.find_optimizer(optimizer)
        if node is None:
            with self._paused(self.thread_clock_here() or self.thread_clock):
                node = self.roots.add_optimizer(optimizer)
                node.evidence = evidence.of_optimizer(optimizer)
        return node

    def _step_starts(self, optimizer: torch.optim.Optimizer) -> None:
        if (thread_clock := self.thread_clock_here()) is None:
            self.missed_other_threads = True
            return
        if self.watcher:
            with self._paused(thread_clock):
                self.watcher.step_starts(optimizer)
        counter = self.optimizer_row(optimizer).counters[OUTSIDE]
        counter.calls += (
            thread_clock.counter is not counter
        )  # A subclass's step may call its parent's.
        self._stepping[thread_clock].append(thread_clock.counter)
        thread_clock.switch(counter)

    def _step_ends(self, optimizer: torch.optim.Optimizer) -> None:
        if (thread_clock := self.thread_clock_here()) and self._stepping[thread_clock]:
            row = thread_clock.counter.node
            thread_clock.switch(self._stepping[thread_clock].pop())
            if thread_clock.steps and thread_clock.counter.part is not StepPart.OPTIMIZER:
                with self._session.pause():
                    self.steps.optimizer_stepped(row, turns.position(self._run_frame))
            if self.watcher:
                with self._paused(thread_clock):
                    self.watcher.step_ended(optimizer)

    def _wrap_closure(self, closure: Call) -> Call:
        if (thread_clock := self.thread_clock_here()) and self._stepping[thread_clock]:
            return _Closure(closure, thread_clock, self._stepping[thread_clock][-1])
        return closure


class RunListener(Protocol):
    """Told with the clock stopped, of model calls and steps that are in no other."""

    def model_starts(self, model: torch.nn.Module | None, arguments: object) -> None: ...
    def model_ended(self, value: object) -> None: ...
    def backward_starts(self, roots: list[Any]) -> None: ...
    def backward_ended(self) -> None: ...
    def step_starts(self, optimizer: torch.optim.Optimizer) -> None: ...
    def step_ended(self, optimizer: torch.optim.Optimizer) -> None: ...
