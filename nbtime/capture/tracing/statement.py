"""Tracing runs of a statement: attributing each moment to a row of its tree."""

import collections
import contextlib
import functools
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import torch
from torch.compiler import is_dynamo_compiling

from nbtime.capture.core import devices, objects
from nbtime.capture.core.session import Session, Undo, without_collection
from nbtime.capture.hooks import recursion_limit, torch_events
from nbtime.capture.hooks.patches import Call, Handler, PatchSet
from nbtime.capture.hooks.torch_events import ModuleRun
from nbtime.capture.state.reach import Reach
from nbtime.capture.torch_private import private
from nbtime.capture.tracing import backward, members, nodes, phase_calls
from nbtime.capture.tracing.device_timer import DeviceTimer
from nbtime.capture.tracing.nodes import BACKWARD, OUTSIDE, ModuleNodes, TimeCounter, TreeNode
from nbtime.capture.tracing.phases import Phases
from nbtime.capture.tracing.regions import Regions
from nbtime.capture.tracing.roots import Roots
from nbtime.capture.tracing.steps import iterations
from nbtime.capture.tracing.steps.loops import DataLoops
from nbtime.capture.tracing.steps.step_log import RunSteps
from nbtime.capture.tracing.steps.window import StepWindow
from nbtime.capture.tracing.thread_clock import NodeOwners, ThreadClock, ThreadClocks, TimedCall

MAX_UNREAD_EVENTS = 20_000


class _Closure:
    """An optimizer's closure, whose time goes where it would have gone outside the optimizer."""

    def __init__(self, closure: Call, clock: ThreadClock, counter: TimeCounter) -> None:
        self._closure, self._clock, self._counter = closure, clock, counter

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_closure"), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        optimizer = self._clock.counter
        if optimizer is self._clock.idle:  # The optimizer kept it beyond the run.
            return self._closure(*args, **kwargs)
        self._clock.switch(self._counter)
        try:
            return self._closure(*args, **kwargs)
        finally:
            self._clock.switch(optimizer)


def _forget(
    calls: dict[int, ModuleRun], new_calls: dict[int, ModuleRun], key: int, _: object
) -> None:
    """Forget a module that has died, since another may get its id."""
    calls.pop(key, None)
    new_calls.pop(key, None)


class StatementTracer:
    """Traces runs of one statement. It learns the models and optimizers as they are called."""

    def __init__(self, session: Session, namespace: Mapping[str, Any], reach: Reach) -> None:
        self._session = session
        self._clocks = clocks = ThreadClocks(session)
        self._local, self.thread_clock = clocks.local, clocks.main
        self.thread_clock_here = clocks.current
        self.roots = Roots(namespace, reach)
        self.roots.script_variables = self._script_variables
        #: Whether modules ran on threads that work for the code, and on any others.
        self.has_workers = self.missed_other_threads = False
        self._has_tags = False
        self._reach, self._is_patched = reach, False
        self._run_frame: types.FrameType | None = None
        self._loops: DataLoops | None = None
        #: Whether the phases of a step and the user's regions get counters of their own.
        self.sees_phases = False
        #: Called with each module before its first call.
        self.on_module: Callable[[torch.nn.Module], None] | None = None
        self.listener: RunListener | None = None
        #: Set where only some of the run's steps are measured.
        self.window: StepWindow | None = None
        #: Called for each run before its clock starts.
        self.on_start: Callable[[], None] | None = None
        self._calls: dict[int, ModuleRun] = {}
        #: Made in the pause in which a model gets its rows, and waiting for their first call.
        self._new_calls: dict[int, ModuleRun] = {}
        #: For each optimizer that is stepping on a thread, the counter that it interrupted.
        self._stepping: dict[ThreadClock, list[TimeCounter]] = collections.defaultdict(list)
        self._phases = Phases(clocks, self.roots)
        self._regions = Regions(session, clocks, self.roots)
        self._models = [model for _, model in reach.modules]
        self._phase_patches: PatchSet | None = None
        #: The steps of the latest run.
        self.steps = RunSteps()
        self.trimmer = backward.Trimmer(NodeOwners())
        #: Whether a module was called, if only as part of a phase.
        self.saw_module = self.saw_backward = self._saw_nested_pass = False
        #: Until a run makes a backward pass, later ones do not mark calls without gradients.
        self._always_marks, self._has_run = True, False
        self._waits_after_backward = False
        self._shared_hooks = backward.SharedHooks(self, clocks.main.switch_in_pass)
        # Changing a class would make compiled code that uses it compile again.
        models = [] if reach.has_compiled_code else self._models
        classes = (members.bypassing_class(m) for model in models for m in members.walk(model))
        #: Classes with a `__call__` of their own, which bypasses the patch on `Module`'s.
        self._class_calls = {cls: self._class_call(cls) for cls in set(classes) if cls}
        session.undo.push(self._forget_variables)

    def _forget_variables(self) -> None:
        """Drop the user's objects now: a tracer has cycles, so it lives until the next GC."""
        self.roots.forget_variables()
        self._models, self.on_module = [], None
        self._calls.clear()
        self._new_calls.clear()
        self._shared_hooks.clear()
        self._phase_patches = None
        if self._loops:
            self._loops.patches = PatchSet()
        # A worker that is forked later must not be the one to free a device's events.
        self.thread_clock.device_timer, self.thread_clock.event, self.steps = None, None, RunSteps()

    def _script_variables(self) -> list[tuple[str, Any]]:
        """The variables of a script that the traced code runs, from its outermost frame inward."""
        frames, frame = [], sys._getframe(1)
        while frame.f_back and frame is not self._run_frame:
            frames.append(frame)
            frame = frame.f_back
        own = [
            one for one in reversed(frames) if not objects.is_library_file(one.f_code.co_filename)
        ]
        if not (self._run_frame and any(self.roots.is_script(one.f_globals) for one in frames)):
            return []
        scopes = (scope for one in own for scope in (one.f_globals, objects.local_variables(one)))
        return [pair for scope in scopes for pair in list(scope.items())]

    def use_device(self, used: devices.Devices) -> None:
        """Time by the device's events or, where it has none, by waiting for it at each switch."""
        device, clock = used.with_events, self.thread_clock
        timer = clock.device_timer
        if device and not (timer and timer.device == device):
            clock.device_timer = DeviceTimer(device)
        elif not device and used.used:
            clock.device_timer, clock.observers = None, [lambda _: used.wait()]
        clock.is_quick = clock.is_quick and clock.is_plain

    def leave_device_alone(self) -> None:
        """Neither record events nor wait at switches, until the session's undo scope ends."""
        self._session.undo.set_attribute(self.thread_clock, "device_timer", None)
        self._session.undo.set_attribute(self.thread_clock, "observers", [])

    def start(self) -> None:
        """Start a run on cleared counters. It ends when the session's undo scope does."""
        undo, clock = self._session.undo, self.thread_clock
        with self._session.pause():
            self.roots.start_run()
            if not self._is_patched:
                self._patch()
            if self.sees_phases:
                self._start_phases()
            if self.on_start:
                self.on_start()
        self._stepping.clear()
        self._always_marks = not self._has_run or self.saw_backward or bool(self.listener)
        self._has_run = True
        undo.push(self._stop)
        undo.set_attribute(self._session, "on_pause", clock.stopped)
        clock.marks = self._local.marks = NodeOwners()
        self.trimmer = backward.Trimmer(clock.marks)
        clock.is_quick = clock.is_plain
        clock.counter = clock.idle  # A shared hook may have run since, on a graph that was kept.
        clock.switch(self.roots.outside.counters[OUTSIDE])

    def forget_earlier_steps(self) -> None:
        """Go on as if the run had started now. The clock must be paused."""
        if timer := self.thread_clock.device_timer:
            timer.read(wait=True)
        self.roots.counters().clear()
        self.steps = self.thread_clock.steps = RunSteps()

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
        torch_events.module_calls(undo, self._on_first_call, self._calls)
        for cls, call in self._class_calls.items():
            PatchSet().add_attribute(cls, "__call__", call).apply(undo)
        undo.push(lambda: recursion_limit.narrow(self))
        recursion_limit.widen(self)
        torch_events.backward_passes(undo, self._backward)
        torch_events.optimizer_steps(undo, self._step_starts, self._step_ends)
        torch_events.closures(undo, self._wrap_closure)

    def _patch_phases(self) -> None:
        undo = self._session.undo
        if not self._phase_patches:
            patches = PatchSet(eager_only=True).add_functions(self._handlers())
            self._phase_patches = patches.add_methods(self._phases.method_handlers)
        self._phase_patches.apply(undo)
        # This comes second, so that it leaves alone a function whose code is already swapped.
        if not self._loops:
            self._loops = DataLoops(self.thread_clock, self._phases, self._reach.functions)
        self._loops.patches.apply(undo)

    def _start_phases(self) -> None:
        assert self._loops
        self._loops.running.clear()
        self._phases.is_inside = False
        self._regions.start_run()
        self.steps = RunSteps()
        self._session.undo.set_attribute(self.thread_clock, "steps", self.steps)

    def _handlers(self) -> Iterator[tuple[Any, Handler]]:
        yield from self._phases.handlers(self._models)
        yield from self._regions.handlers()
        for function in (threading.Condition.wait, threading.Thread.join):
            yield function, self._wait_for_thread
        if self._reach.calls_forward:
            classes = {type(module) for model in self._models for module in members.walk(model)}
            yield from ((cls.forward, self._forward) for cls in classes - self._class_calls.keys())

    def _wait_for_thread(self, call: Call, args: Any, kwargs: Any) -> Any:
        """Leave out a wait for workers, whose time is already in their modules' rows."""
        counter, start = self.thread_clock.counter, self.thread_clock.now()
        try:
            return call(*args, **kwargs)
        finally:
            is_plain_wait = counter.node and counter.node.kind in ("outside", "module")
            if self.has_workers and is_plain_wait and self._clocks.is_tracing_thread():
                waited = self.thread_clock.now() - start
                counter.host_s -= 0.0 if self.thread_clock.device_timer else waited

    def _forward(self, call: Call, args: Any, kwargs: Any) -> Any:
        """For `model.forward(x)`, which bypasses `Module.__call__`."""
        module, clock = args[0] if args else None, self.thread_clock_here()
        if clock and isinstance(module, torch.nn.Module):
            known = self.roots.places(module)
            is_being_timed = known and clock.counter.node in known.nodes
            if not is_being_timed and (places := self._places(module)):
                return self._call(places, call, args, kwargs)
        return call(*args, **kwargs)

    def run(self, call: Callable[[], Any]) -> Any:
        with self._session.undo.scope():
            self._session.undo.set_attribute(self, "_run_frame", sys._getframe())
            self.start()
            value = call()
            self.thread_clock.switch(self.thread_clock.idle)
        return value

    def _stop(self) -> None:
        self.thread_clock.abandon()
        self.thread_clock.marks, self.thread_clock.is_quick = None, False

    def _timing_clock(self) -> ThreadClock | None:
        """The clock on which to time a module call that starts now, if any."""
        if (clock := self.thread_clock_here()) is None:
            self.missed_other_threads = True
            return None
        counter = clock.counter
        opaque = counter.node and counter.node.opaque
        is_open = opaque == "compiled" and self.roots.opens_compiled
        if opaque and not is_open and counter.stage != BACKWARD:
            return None
        if clock is self.thread_clock:
            return None if self._phases.is_inside else clock
        return None if getattr(self._phases.elsewhere, "is_loading", False) else clock

    def _places(self, module: torch.nn.Module) -> ModuleNodes | None:
        """The places of a module that is about to be called; None if it is not to be timed."""
        self.saw_module = True
        if self.on_module:
            self.on_module(module)
        if (clock := self._timing_clock()) is None:
            return None
        caller = clock.counter.node
        if (wrappers := self.roots.wrapped.get(module)) and caller in wrappers.nodes:
            return None  # It shares its wrapper's row.
        return self.places_of(module, caller)

    def may_time_compiled_code(self) -> bool:
        is_running = self.thread_clock.counter is not self.thread_clock.idle
        return is_running and self._clocks.may_switch() and not self._phases.is_inside

    def places_of(self, module: torch.nn.Module, caller: TreeNode | None) -> ModuleNodes | None:
        """A module's places. One that has no rows yet gets them."""
        if self.roots.places(module) is None:
            with self._clocks.paused(), without_collection(Undo()):
                is_new = self.roots.places(module) is None  # Another thread may have been first.
                for member in self.roots.add_model(module, caller) if is_new else ():
                    self._calls.pop(id(member), None)
                    if vars(member).get(private.CALL_SLOT) is None:
                        self._new_calls[id(member)] = self._timed_call(member)
                    self._waits_after_backward |= phase_calls.waits_after_backward(member)
        return self.roots.places(module)

    def _on_first_call(self, module: torch.nn.Module) -> ModuleRun | None:
        """Make and cache the timed call of a module that has none yet."""
        if self._class_calls and members.bypassing_class(module) in self._class_calls:
            return None
        if (places := self._places(module)) is None:
            return None
        if not self.thread_clock.describes_outputs:  # Its first call needs no slow path then.
            for stage in (nodes.FIRST, nodes.LATER):
                places.nodes[0].counters[stage].is_ready = True
        call = self._new_calls.pop(id(module), None)
        # The code may have filled the module's slot since then, as by `module.compile()`.
        if call is None or vars(module).get(private.CALL_SLOT) is not None:
            call = self._timed_call(module)
        self._calls[id(module)] = call
        return call

    def _timed_call(self, module: torch.nn.Module) -> ModuleRun:
        places, inner = self.roots.places(module), vars(module).get(private.CALL_SLOT)
        assert places
        find = weakref.ref(
            module, functools.partial(_forget, self._calls, self._new_calls, id(module))
        )
        return TimedCall(find, inner, places, self._local, self._call).run

    def _class_call(self, cls: type) -> Call:
        plain = vars(cls)["__call__"]

        @functools.wraps(plain)
        @private.never_compiled
        def call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or (places := self._places(module)) is None:
                return plain(module, *args, **kwargs)
            return self._call(places, plain, (module, *args), kwargs)

        return call

    def _call(self, places: ModuleNodes, call: Call, args: Any, kwargs: Any) -> Any:
        """The slow path of a module call, which every outermost call takes."""
        if (clock := self._timing_clock()) is None:
            return call(*args, **kwargs)
        node, is_entry = places.pick(clock.counter), clock.counter.stage == OUTSIDE
        if clock is not self.thread_clock:
            return self._call_on_worker(clock, node, call, args, kwargs)
        if is_entry and self.window:
            self.window.model_starts(node)
        if is_entry and self._loops:
            self._loops.model_starts()
        if is_entry and self.listener:
            with self._session.pause():
                self.listener.model_starts(self.roots.module_at(node.root), (args, kwargs))
        needs_marks = self._always_marks or torch.is_grad_enabled()
        marks, clock.marks = clock.marks, self._local.marks if needs_marks else None
        try:
            value = clock.run(clock.counter_for(node), call, args, kwargs)
        finally:
            clock.marks = marks
            if is_entry:
                self._model_call_ended(node)
        if is_entry and self.listener:
            with self._session.pause():
                self.listener.model_ended(value)
        return value

    def _call_on_worker(
        self, clock: ThreadClock, node: TreeNode, call: Call, args: Any, kwargs: Any
    ) -> Any:
        self.has_workers, is_entry = True, clock.counter.stage == OUTSIDE
        if not is_entry:
            return clock.run(clock.counter_for(node), call, args, kwargs)
        if self.listener:
            with self._clocks.paused(clock):
                self.listener.model_starts(self.roots.module_at(node.root), (args, kwargs))
        clock.marks = marks = NodeOwners()
        clock.device_timer = self.thread_clock.device_timer
        try:
            value = clock.run(clock.counter_for(node), call, args, kwargs)
        finally:
            clock.marks = clock.device_timer = None
        with self._clocks.paused(clock):
            self._has_tags |= backward.tag((args, kwargs), value, marks)
            if self.listener:
                self.listener.model_ended(value)
        return value

    def maker_of(self, node_number: int) -> TimeCounter | None:
        """The counter that made an autograd node in this run, on this thread."""
        return self._local.marks.owner_of(node_number)

    def _model_call_ended(self, node: TreeNode) -> None:
        if self.thread_clock.steps:
            is_training = getattr(self.roots.module_at(node), "__dict__", {}).get("training", True)
            is_of_step = torch.is_grad_enabled()
            if not is_of_step and (loops := self.steps.iterations.position.loops):
                with self._session.pause():
                    is_of_step = iterations.position(self._run_frame).loops == loops
            self.steps.model_call_ended(node, is_of_step, not is_training)
        self.trimmer.trim()
        # Reading events takes time, and is only needed to keep a long run's memory flat.
        if (timer := self.thread_clock.device_timer) and timer.unread > MAX_UNREAD_EVENTS:
            with self._session.pause():
                timer.read()

    def _backward(self, roots: list[Any], run: torch_events.BackwardPass) -> Any:
        """Run a backward pass with hooks on the nodes at which it moves to another module."""
        if (clock := self.thread_clock_here()) is None:
            return run()
        outer, marks, was_quick = clock.counter, clock.marks, clock.is_quick
        clock.switch(clock.idle)  # Even starting and ending a pause takes some microseconds.
        self._saw_nested_pass |= outer.stage == BACKWARD
        # Where no pass runs nodes that a pass made, the cheapest hooks will do, with no marks.
        is_simple = self.saw_backward and not (self._saw_nested_pass or self._has_tags)
        is_simple &= clock is self.thread_clock and run.is_plain_backward
        self.saw_backward = True
        # A pass inside a pass, as in reentrant checkpointing, belongs to the module that starts it.
        rest = outer if outer.stage == BACKWARD else self.roots.outside.counters[BACKWARD]
        handles = []
        try:
            with self._clocks.paused(clock):
                private.require(private.Feature.BACKWARD)  # Reading the code can miss a pass.
                found = backward.borders(roots, self._local.marks)
                starts = found.starts + [(node, rest) for node in found.older]
                if self._has_tags:
                    starts = list(backward.owners(roots, self.maker_of, rest))
                if is_simple:
                    self._shared_hooks.add(found.starts)
                    del starts[: len(found.starts)]
                for node, counter in starts:
                    enter = functools.partial(self._enter, clock, counter)
                    handles.append(node.register_prehook(enter))
                if self.sees_phases and self._waits_after_backward and outer.stage == OUTSIDE:
                    handles += [r.register_prehook(self._await_collectives) for r in roots[:1]]
                if outer.stage == OUTSIDE and clock is self.thread_clock:
                    self.trimmer.see(found)
                if self.listener and outer.stage != BACKWARD:
                    self.listener.backward_starts(roots)
                del found, starts  # Freeing the nodes' Python objects is nbtime's work too.
            clock.is_quick = False
            clock.switch(rest)
            clock.marks = None if is_simple else marks
            return run()
        finally:
            clock.marks, clock.is_quick = marks, was_quick
            clock.switch(clock.idle)
            with self._clocks.paused(clock):
                for handle in handles:
                    handle.remove()
                if clock.steps and outer.stage == OUTSIDE:
                    self.steps.backward_ended()
                if self.listener and outer.stage != BACKWARD:
                    self.listener.backward_ended()
            clock.switch(outer)

    def _await_collectives(self, grads: object) -> None:
        """Count the end of the pass, where DDP and FSDP wait for gradients, as communication.

        The engine runs callbacks in order, so this one comes before theirs.
        """

        def waiting_starts() -> None:
            counter = self._phases.counter("communication", "gradients")
            counter.calls += 1
            self.thread_clock.switch(counter)

        private.after_backward_pass(waiting_starts)

    def _enter(self, clock: ThreadClock, counter: TimeCounter, grads: object) -> None:
        clock.marks = self._local.marks if clock is self.thread_clock else None
        clock.switch(counter)

    def optimizer_row(self, optimizer: torch.optim.Optimizer) -> TreeNode:
        if (node := self.roots.find_optimizer(optimizer)) is None:
            with self._clocks.paused():
                node = self.roots.add_optimizer(optimizer)
        return node

    def _step_starts(self, optimizer: torch.optim.Optimizer) -> None:
        if (clock := self.thread_clock_here()) is None:
            self.missed_other_threads = True
            return
        if self.window and not self._stepping[clock]:
            self.window.stop_if_done()
        if self.listener:
            with self._clocks.paused(clock):
                self.listener.step_starts(optimizer)
        counter = self.optimizer_row(optimizer).counters[OUTSIDE]
        # A subclass's step may call its parent's.
        counter.calls += clock.counter is not counter
        self._stepping[clock].append(clock.counter)
        clock.switch(counter)

    def _step_ends(self, optimizer: torch.optim.Optimizer) -> None:
        if (clock := self.thread_clock_here()) and self._stepping[clock]:
            row = clock.counter.node
            clock.switch(self._stepping[clock].pop())
            if clock.steps and clock.counter.part is not nodes.StepPart.OPTIMIZER:
                with self._session.pause():
                    self.steps.optimizer_stepped(row, iterations.position(self._run_frame))
                if self.window:
                    self.window.optimizer_stepped(optimizer)
            if self.listener:
                with self._clocks.paused(clock):
                    self.listener.step_ended(optimizer)

    def _wrap_closure(self, closure: Call) -> Call:
        if (clock := self.thread_clock_here()) and self._stepping[clock]:
            return _Closure(closure, clock, self._stepping[clock][-1])
        return closure


class RunListener(Protocol):
    """Callbacks for outermost model calls, backward passes and steps. The clock is paused."""

    def model_starts(self, model: torch.nn.Module | None, arguments: object) -> None: ...
    def model_ended(self, value: object) -> None: ...
    def backward_starts(self, roots: list[Any]) -> None: ...
    def backward_ended(self) -> None: ...
    def step_starts(self, optimizer: torch.optim.Optimizer) -> None: ...
    def step_ended(self, optimizer: torch.optim.Optimizer) -> None: ...
