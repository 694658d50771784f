"""Tracing runs of a statement: which module, optimizer or outside code each moment belongs to."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from nbtime.capture.runtime import devices, patches, private
from nbtime.capture.runtime.session import Session
from nbtime.capture.state.reach import Reach
from nbtime.capture.tracing import backward, headroom, members
from nbtime.capture.tracing.accounts import BACKWARD, OUTSIDE, Account, Routes
from nbtime.capture.tracing.lane import Call, Lane, Marks, Stopwatch, TimedCall
from nbtime.capture.tracing.roots import Roots


class _Threads(threading.local):
    """Only the tracing thread has the real lane. Others' send every call the slow way."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.lane = Lane(clock)
        #: Autograd counts its nodes per thread.
        self.marks = Marks()


class StatementTracer:
    """Traces runs of one statement. It learns the models and optimizers as they are called."""

    def __init__(self, session: Session, namespace: Mapping[str, Any], reach: Reach) -> None:
        self._session = session
        self._local = _Threads(session.clock)
        self.lane = self._local.lane
        self.roots = Roots(namespace, reach)
        self.missed_other_threads = False
        #: Whether the phases of a step and the user's regions get accounts of their own.
        self.sees_phases = False
        #: Told of each module before its first call.
        self.on_module: Callable[[torch.nn.Module], None] | None = None
        #: Told of each backward pass before it starts.
        self.on_backward: Callable[[], None] | None = None
        self._calls: dict[int, Call] = {}
        self._steps: list[Account] = []
        # Changing a class would make compiled code that uses it compile again.
        models = [] if reach.has_compiled_code else [model for _, model in reach.modules]
        classes = (members.bypassing_class(m) for model in models for m in members.walk(model))
        #: Classes with a `__call__` of their own, which the watch on `Module`'s does not hear.
        self._class_calls = {cls: self._class_call(cls) for cls in set(classes) if cls}

    def use_device(self, used: devices.Devices) -> None:
        """Time by the device's events or, where it has none, by waiting for it at each switch."""
        device, lane = used.with_events, self.lane
        if device and not (lane.stopwatch and lane.stopwatch.device == device):
            lane.stopwatch = Stopwatch(device)
        elif not device and used.used:
            lane.stopwatch, lane.observers = None, [lambda _: used.wait()]

    def start(self) -> None:
        """Start a run on cleared accounts. It ends when the session's undo scope does."""
        undo, lane = self._session.undo, self.lane
        with self._session.pause():
            self.roots.start_run()
        self._steps.clear()
        undo.push(self._stop)
        undo.set_attribute(self._session, "on_pause", self._pause)
        patches.module_calls(undo, self._meet, self._calls)
        for cls, call in self._class_calls.items():
            undo.set_attribute(cls, "__call__", call)
        undo.push(lambda: headroom.narrow(self))
        headroom.widen(self)
        patches.backward_passes(undo, self._backward)
        patches.optimizer_steps(undo, self._step_starts, self._step_ends)
        lane.marks = self._local.marks = Marks()
        lane.is_quick = lane.is_plain
        lane.switch(self.roots.outside.accounts[OUTSIDE])

    def run(self, call: Callable[[], Any]) -> Any:
        """Trace one call."""
        with self._session.undo.scope():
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

    def _is_ours(self) -> bool:
        """Whether this thread is the tracing one, or works on its backward pass."""
        if self._local.lane is self.lane or private.backward_pass_id() != -1:
            return True
        self.missed_other_threads = True
        return False

    def _can_see(self) -> bool:
        account = self.lane.account
        in_compiled_module = account.node and account.node.opaque and account.phase != BACKWARD
        return self._is_ours() and not in_compiled_module

    def _routes(self, module: torch.nn.Module) -> Routes | None:
        """The places of a module that is about to be called; None if it is not to be timed."""
        if self.on_module:
            self.on_module(module)
        if not self._can_see():
            return None
        if self.roots.routes.get(module) is None:
            caller = self.lane.account.node
            with self._session.pause():
                for member in self.roots.add_model(module, caller):
                    self._calls.pop(id(member), None)
        return self.roots.routes.get(module)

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
        if not self._can_see():
            return call(*args, **kwargs)
        lane = self.lane
        marks, lane.marks = lane.marks, self._local.marks
        try:
            return lane.run(lane.account_for(routes.pick(lane.account)), call, args, kwargs)
        finally:
            lane.marks = marks

    def _backward(self, roots: list[Any], run: Callable[[], Any]) -> Any:
        if not self._is_ours():
            return run()
        if self.on_backward:
            self.on_backward()
        lane = self.lane
        outer, marks, was_quick = lane.account, lane.marks, lane.is_quick
        # A pass inside a pass, as in reentrant checkpointing, belongs to the module that starts it.
        rest = outer if outer.phase == BACKWARD else self.roots.outside.accounts[BACKWARD]
        handles = []
        try:
            with self._session.pause():
                private.require(private.Feature.BACKWARD)  # Reading the code can miss a pass.
                found = backward.borders(roots, self._local.marks)
                for node, account in found.starts + [(node, rest) for node in found.older]:
                    handles.append(node.register_prehook(functools.partial(self._enter, account)))
            lane.is_quick = False
            lane.switch(rest)
            return run()
        finally:
            lane.marks, lane.is_quick = marks, was_quick
            lane.switch(outer)
            with self._session.pause():
                for handle in handles:
                    handle.remove()

    def _enter(self, account: Account, grads: object) -> None:
        self.lane.marks = self._local.marks
        self.lane.switch(account)

    def _step_starts(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._is_ours():
            return
        node = self.roots.find_optimizer(optimizer)
        if node is None:
            with self._session.pause():
                node = self.roots.add_optimizer(optimizer)
        lane, account = self.lane, node.accounts[OUTSIDE]
        account.calls += lane.account is not account  # A subclass's step may call its parent's.
        self._steps.append(lane.account)
        lane.switch(account)

    def _step_ends(self, optimizer: torch.optim.Optimizer) -> None:
        if self._steps and self._is_ours():
            self.lane.switch(self._steps.pop())
