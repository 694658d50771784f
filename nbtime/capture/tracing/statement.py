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
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from nbtime.capture.runtime import detours, devices, patches, private
from nbtime.capture.runtime.session import Session, Undo, without_collection
from nbtime.capture.state.reach import Reach
from nbtime.capture.tracing import backward, evidence, headroom, members, phase_calls, tags, turns
from nbtime.capture.tracing.accounts import BACKWARD, OUTSIDE, Account, Node, Part, Routes
from nbtime.capture.tracing.lane import Call, Lane, Marks, TimedCall
from nbtime.capture.tracing.loops import DataLoops
from nbtime.capture.tracing.phases import Phases
from nbtime.capture.tracing.regions import Regions
from nbtime.capture.tracing.roots import Roots
from nbtime.capture.tracing.steps import RunSteps
from nbtime.capture.tracing.stopwatch import Stopwatch
from nbtime.capture.tracing.watcher import Watcher

MAX_UNREAD_EVENTS = 20_000


class _Threads(threading.local):
    """Each thread has its own lane. Only the tracing thread's takes the quick way."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.lane = Lane(clock)
        #: Autograd counts its nodes per thread.
        self.marks = Marks()


class _Closure:
    """An optimizer's closure, whose time goes where it would have gone outside the optimizer."""

    def __init__(self, closure: Call, lane: Lane, account: Account) -> None:
        self._closure, self._lane, self._account = closure, lane, account

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_closure"), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        optimizer = self._lane.account
        if optimizer is self._lane.idle:  # The optimizer kept it beyond the run.
            return self._closure(*args, **kwargs)
        self._lane.switch(self._account)
        try:
            return self._closure(*args, **kwargs)
        finally:
            self._lane.switch(optimizer)


class StatementTracer:
    """Traces runs of one statement. It learns the models and optimizers as they are called."""

    def __init__(self, session: Session, namespace: Mapping[str, Any], reach: Reach) -> None:
        self._session = session
        self._local = _Threads(session.clock)
        self.lane = self._local.lane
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
        self.watcher: Watcher | None = None
        #: Told of each run before its clock starts.
        self.on_start: Callable[[], None] | None = None
        self._calls: dict[int, Call] = {}
        #: For each optimizer that is stepping on a lane, the account that it interrupted.
        self._stepping: dict[Lane, list[Account]] = collections.defaultdict(list)
        self._phases = Phases(self.lane, self.roots, self._is_tracing_thread, self._may_switch)
        self._regions = Regions(session, self.lane, self.roots, self._may_switch)
        self._models = [model for _, model in reach.modules]
        self._detours: detours.Functions | None = None
        #: The latest run's.
        self.steps = RunSteps()
        self.trimmer = backward.Trimmer(Marks())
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
        self._detours = None
        if self._loops:
            self._loops.forget()
        # A worker that is forked later must not be the one to free a device's events.
        self.lane.stopwatch, self.lane.event, self.steps = None, None, RunSteps()

    def use_device(self, used: devices.Devices) -> None:
        """Time by the device's events or, where it has none, by waiting for it at each switch."""
        device, lane = used.with_events, self.lane
        if device and not (lane.stopwatch and lane.stopwatch.device == device):
            lane.stopwatch = Stopwatch(device)
        elif not device and used.used:
            lane.stopwatch, lane.observers = None, [lambda _: used.wait()]
        lane.is_quick = lane.is_quick and lane.is_plain

    def leave_device_alone(self) -> None:
        """Neither record events nor wait at switches, until the session's undo scope ends."""
        self._session.undo.set_attribute(self.lane, "stopwatch", None)
        self._session.undo.set_attribute(self.lane, "observers", [])

    def start(self) -> None:
        """Start a run on cleared accounts. It ends when the session's undo scope does."""
        undo, lane = self._session.undo, self.lane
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
        lane.marks = self._local.marks = Marks()
        self.trimmer = backward.Trimmer(lane.marks)
        lane.is_quick = lane.is_plain
        lane.switch(self.roots.outside.accounts[OUTSIDE])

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
        patches.module_calls(undo, self._meet, self._calls)
        for cls, call in self._class_calls.items():
            undo.set_attribute(cls, "__call__", call)
        undo.push(lambda: headroom.narrow(self))
        headroom.widen(self)
        patches.backward_passes(undo, self._backward)
        patches.optimizer_steps(undo, self._step_starts, self._step_ends)
        patches.closures(undo, self._wrap_closure)

    def _patch_phases(self) -> None:
        undo = self._session.undo
        routes = itertools.chain(
            self._phases.routes(self._models), self._regions.routes(), self._own_routes()
        )
        self._detours = self._detours or detours.Functions(routes)
        self._detours.take(undo)
        self._loops = self._loops or DataLoops(self.lane, self._phases, self._reach.functions)
        self._loops.watch(undo)
        self._phases.patch_methods(undo)

    def _start_phases(self) -> None:
        assert self._loops
        self._loops.running.clear()
        self._phases.is_inside = False
        self._regions.start_run()
        self.steps = RunSteps()
        self._session.undo.set_attribute(self.lane, "steps", self.steps)

    def _own_routes(self) -> Iterator[tuple[Any, detours.Route]]:
        for function in (threading.Condition.wait, threading.Thread.join):
            yield function, self._wait_for_thread
        if self._reach.calls_forward:
            classes = {type(module) for model in self._models for module in members.walk(model)}
            yield from ((cls.forward, self._forward) for cls in classes - self._class_calls.keys())

    def _wait_for_thread(self, call: Call, args: Any, kwargs: Any) -> Any:
        """What the workers do meanwhile is in their modules' rows, and must not count twice."""
        account, start = self.lane.account, self.lane.clock()
        try:
            return call(*args, **kwargs)
        finally:
            is_plain_wait = account.node and account.node.kind in ("outside", "module")
            if self.has_workers and is_plain_wait and self._is_tracing_thread():
                waited = self.lane.clock() - start
                account.host_s -= 0.0 if self.lane.stopwatch else waited

    def _forward(self, call: Call, args: Any, kwargs: Any) -> Any:
        """For `model.forward(x)`, which goes round `Module.__call__`."""
        module, lane = args[0] if args else None, self.lane_here()
        if lane and isinstance(module, torch.nn.Module):
            places = self.roots.places(module)
            is_being_timed = places and lane.account.node in places.nodes
            if not is_being_timed and (routes := self._routes(module)):
                return self._call(routes, call, args, kwargs)
        return call(*args, **kwargs)

    def run(self, call: Callable[[], Any]) -> Any:
        """Trace one call."""
        with self._session.undo.scope():
            self._session.undo.set_attribute(self, "_run_frame", sys._getframe())
            self.start()
            value = call()
            self.lane.switch(self.lane.idle)
        return value

    def _stop(self) -> None:
        self.lane.abandon()
        self.lane.marks, self.lane.is_quick = None, False

    @contextlib.contextmanager
    def _pause(self) -> Iterator[None]:
        lane = self.lane
        outer = lane.account
        lane.switch(lane.idle)
        try:
            yield
        finally:
            lane.switch(outer)

    def _is_tracing_thread(self) -> bool:
        return self._local.lane is self.lane

    def lane_here(self) -> Lane | None:
        """The lane of this thread, or the tracing thread's on one that serves its backward pass."""
        own = self._local.lane
        if own is self.lane or self._session.is_on_worker():
            return own
        return self.lane if private.backward_pass_id() != -1 else None

    def _may_switch(self) -> bool:
        return self.lane_here() is self.lane

    @contextlib.contextmanager
    def _paused(self, lane: Lane) -> Iterator[None]:
        """Keep nbtime's own work out of one thread's time."""
        outer = lane.account
        with self._lock, self._session.pause():
            if lane is self.lane:
                yield
                return
            lane.switch(lane.idle)
            try:
                yield
            finally:
                lane.switch(outer)

    def _seeing_lane(self) -> Lane | None:
        """The lane on which a module's call is to be timed now, if any."""
        if (lane := self.lane_here()) is None:
            self.missed_other_threads = True
            return None
        account = lane.account
        opaque = account.node and account.node.opaque
        is_open = opaque == "compiled" and self.roots.opens_compiled
        if opaque and not is_open and account.phase != BACKWARD:
            return None
        if lane is self.lane:
            return None if self._phases.is_inside else lane
        return None if getattr(self._phases.elsewhere, "is_loading", False) else lane

    def _routes(self, module: torch.nn.Module) -> Routes | None:
        """The places of a module that is about to be called; None if it is not to be timed."""
        self.has_met_module = True
        if self.on_module:
            self.on_module(module)
        if (lane := self._seeing_lane()) is None:
            return None
        caller = lane.account.node
        if (wrappers := self.roots.wrapped.get(module)) and caller in wrappers.nodes:
            return None  # It shares its wrapper's row.
        return self.places_of(module, caller)

    def may_charge_compiled_code(self) -> bool:
        is_running = self.lane.account is not self.lane.idle
        return is_running and self._may_switch() and not self._phases.is_inside

    def places_of(self, module: torch.nn.Module, caller: Node | None) -> Routes | None:
        """A module that has no rows yet gets them."""
        if self.roots.places(module) is None:
            with self._paused(self.lane_here() or self.lane), without_collection(Undo()):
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

    def _call(self, routes: Routes, call: Call, args: Any, kwargs: Any) -> Any:
        if (lane := self._seeing_lane()) is None:
            return call(*args, **kwargs)
        node, is_entry = routes.pick(lane.account), lane.account.phase == OUTSIDE
        if lane is not self.lane:
            return self._call_on_worker(lane, node, call, args, kwargs)
        if is_entry and self._loops:
            self._loops.model_starts()
        if is_entry and self.watcher:
            with self._session.pause():
                self.watcher.model_starts(self.roots.module_at(node.root), (args, kwargs))
        marks, lane.marks = lane.marks, self._local.marks
        try:
            value = lane.run(lane.account_for(node), call, args, kwargs)
        finally:
            lane.marks = marks
            if is_entry:
                self._model_call_ended(node)
        if is_entry and self.watcher:
            with self._session.pause():
                self.watcher.model_ended(value)
        if is_entry and self._gradients.wants_to_see(node):
            with self._session.pause():
                self._gradients.see(node, self.roots.module_at(node), value)
        return value

    def _call_on_worker(self, lane: Lane, node: Node, call: Call, args: Any, kwargs: Any) -> Any:
        self.has_workers, is_entry = True, lane.account.phase == OUTSIDE
        if not is_entry:
            return lane.run(lane.account_for(node), call, args, kwargs)
        if self.watcher:
            with self._paused(lane):
                self.watcher.model_starts(self.roots.module_at(node.root), (args, kwargs))
        lane.marks, lane.stopwatch = (marks := Marks()), self.lane.stopwatch
        try:
            value = lane.run(lane.account_for(node), call, args, kwargs)
        finally:
            lane.marks = lane.stopwatch = None
        with self._paused(lane):
            self._has_tags |= tags.tag((args, kwargs), value, marks)
            if self.watcher:
                self.watcher.model_ended(value)
        return value

    def maker_of(self, node_number: int) -> Account | None:
        """Who made an autograd node in this run, on this thread."""
        marks = self._local.marks
        stretch = bisect_right(marks.numbers, node_number) - 1
        return marks.owners[stretch] if stretch >= 0 else None

    def _model_call_ended(self, node: Node) -> None:
        if self.lane.steps:
            is_training = getattr(self.roots.module_at(node), "__dict__", {}).get("training", True)
            is_of_turn = torch.is_grad_enabled()
            if not is_of_turn and (loops := self.steps.turns.position.loops):
                with self._session.pause():
                    is_of_turn = turns.position(self._run_frame).loops == loops
            self.steps.model_call_ended(node, is_of_turn, not is_training)
        self.trimmer.trim()
        # Reading events takes time, and is only needed to keep a long run's memory flat.
        if self.lane.stopwatch and self.lane.stopwatch.unread > MAX_UNREAD_EVENTS:
            with self._session.pause():
                self.lane.stopwatch.read()

    def _backward(self, roots: list[Any], run: Callable[[], Any]) -> Any:
        if (lane := self.lane_here()) is None:
            return run()
        self.saw_backward = True
        outer, marks, was_quick = lane.account, lane.marks, lane.is_quick
        # A pass inside a pass, as in reentrant checkpointing, belongs to the module that starts it.
        rest = outer if outer.phase == BACKWARD else self.roots.outside.accounts[BACKWARD]
        handles = []
        try:
            with self._paused(lane):
                private.require(private.Feature.BACKWARD)  # Reading the code can miss a pass.
                found = backward.borders(roots, self._local.marks)
                starts = found.starts + [(node, rest) for node in found.older]
                if self._has_tags:
                    starts = list(tags.owners(roots, self.maker_of, rest))
                for node, account in starts:
                    enter = functools.partial(self._enter, lane, account)
                    handles.append(node.register_prehook(enter))
                if self.sees_phases and self._waits_after_backward and outer.phase == OUTSIDE:
                    handles += [
                        root.register_prehook(self._await_collectives) for root in roots[:1]
                    ]
                if outer.phase == OUTSIDE and lane is self.lane:
                    self.trimmer.see(found)
                if self.watcher and outer.phase != BACKWARD:
                    self.watcher.backward_starts(roots)
                self._gradients.are_used()
            lane.is_quick = False
            lane.switch(rest)
            return run()
        finally:
            lane.marks, lane.is_quick = marks, was_quick
            lane.switch(outer)
            with self._paused(lane):
                for handle in handles:
                    handle.remove()
                if lane.steps and outer.phase == OUTSIDE:
                    self.steps.backward_ended()
                if self.watcher and outer.phase != BACKWARD:
                    self.watcher.backward_ended()

    def _await_collectives(self, grads: object) -> None:
        """Callbacks run in order once the graph is done, so this one comes before the wrappers'."""

        def waiting_starts() -> None:
            account = self._phases.account("communication", "gradients")
            account.calls += 1
            self.lane.switch(account)

        private.after_backward_pass(waiting_starts)

    def _enter(self, lane: Lane, account: Account, grads: object) -> None:
        lane.marks = self._local.marks if lane is self.lane else None
        lane.switch(account)

    def optimizer_row(self, optimizer: torch.optim.Optimizer) -> Node:
        node = self.roots.find_optimizer(optimizer)
        if node is None:
            with self._paused(self.lane_here() or self.lane):
                node = self.roots.add_optimizer(optimizer)
                node.evidence = evidence.of_optimizer(optimizer)
        return node

    def _step_starts(self, optimizer: torch.optim.Optimizer) -> None:
        if (lane := self.lane_here()) is None:
            self.missed_other_threads = True
            return
        if self.watcher:
            with self._paused(lane):
                self.watcher.step_starts(optimizer)
        account = self.optimizer_row(optimizer).accounts[OUTSIDE]
        account.calls += lane.account is not account  # A subclass's step may call its parent's.
        self._stepping[lane].append(lane.account)
        lane.switch(account)

    def _step_ends(self, optimizer: torch.optim.Optimizer) -> None:
        if (lane := self.lane_here()) and self._stepping[lane]:
            row = lane.account.node
            lane.switch(self._stepping[lane].pop())
            if lane.steps and lane.account.part is not Part.OPTIMIZER:
                with self._session.pause():
                    self.steps.optimizer_stepped(row, turns.position(self._run_frame))
            if self.watcher:
                with self._paused(lane):
                    self.watcher.step_ended(optimizer)

    def _wrap_closure(self, closure: Call) -> Call:
        if (lane := self.lane_here()) and self._stepping[lane]:
            return _Closure(closure, lane, self._stepping[lane][-1])
        return closure
