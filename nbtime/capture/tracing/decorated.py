"""Charging a decorated model's calls, and the backward passes they lead to, in any thread."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch.nn.parameter import is_lazy

from nbtime.capture.runtime import devices, objects, private
from nbtime.capture.tracing import backward, headroom, waiting
from nbtime.capture.tracing.accounts import BACKWARD, FIRST, LATER, OUTSIDE, Account, Node, Routes
from nbtime.capture.tracing.lane import Call, Lane, Marks
from nbtime.capture.tracing.steps import ModelSteps
from nbtime.capture.tracing.stopwatch import Stopwatch


class _Lanes(threading.local):
    def __init__(self, clock: Callable[[], float], steps: ModelSteps) -> None:
        self.lane = Lane(clock)
        self.lane.steps = steps


class Trained:
    """One trainable parameter, which shows that an optimizer has stepped without any hook on it."""

    def __init__(self, parameter: torch.Tensor | None = None) -> None:
        self._find = (lambda: None) if parameter is None else weakref.ref(parameter)
        self._version: int | None = None
        self._had_gradient = False

    def saw_backward(self) -> None:
        parameter = self._find()
        self._had_gradient = parameter is not None and parameter.grad is not None

    def has_stepped(self) -> bool:
        """Since it was last asked. A fused step may leave no sign but the cleared gradient."""
        parameter = self._find()
        if parameter is None or is_lazy(parameter):
            return False
        before, self._version = self._version, private.version(parameter)
        was_cleared = self._had_gradient and parameter.grad is None
        self._had_gradient &= not was_cleared
        return was_cleared or before != self._version


def _can_time(device: torch.device | None) -> bool:
    return not (private.is_making_graph() or (device and devices.is_capturing(device)))


class PassListener(Protocol):
    def pass_starts(self, lane: Lane, is_nested: bool) -> None: ...
    def pass_ended(self, lane: Lane, is_nested: bool) -> None: ...


class ModelTracer:
    """Traces the calls of one decorated model, with a lane for each thread."""

    def __init__(self, clock: Callable[[], float], on_entry: Callable[[], None]) -> None:
        self.steps = ModelSteps()
        self.trained = Trained()
        self.local = _Lanes(clock, self.steps)
        self.stopwatches: dict[torch.device, Stopwatch] = {}
        self.used = devices.Devices()
        #: One of the model's tensors, to tell where the model is when its arguments do not.
        self.witness: Callable[[], torch.Tensor | None] = lambda: None
        self.side_outputs: Callable[[], Iterable[torch.Tensor]] = list
        self.pass_listener: PassListener | None = None
        self._on_entry = on_entry
        self._backward = functools.cache(functools.partial(_Backward, self))

    def call(self, routes: Routes, call: Call, args: Any, kwargs: Any) -> Any:
        lane = self.local.lane
        if lane.is_inside:
            return self._run(lane, lane.account_for(routes.pick(lane.account)), call, args, kwargs)
        device = self._device(args, kwargs)
        if not _can_time(device):
            return call(*args, **kwargs)
        recomputing = private.backward_pass_id() != -1
        if not recomputing and lane.account.phase == BACKWARD:
            lane.abandon()
        if lane.account is lane.idle:
            self._on_entry()
            waiting.listeners.add(self)
            lane.stopwatch = self._stopwatch(device)
            self.look_for_step()
        node = routes.pick(lane.account)
        account = node.accounts[BACKWARD] if recomputing else lane.account_for(node)
        outer, outer_marks = lane.account, lane.marks
        marks = Marks() if torch.is_grad_enabled() else None
        if outer_marks:
            outer_marks.add(None)
        entry = object()
        try:
            headroom.widen(entry)
            # Each model call inside a method is an entry of its own, hooked before the method ends.
            lane.is_inside = account.phase != OUTSIDE
            lane.marks, lane.is_quick = marks, lane.is_inside and lane.is_plain
            value = self._run(lane, account, call, args, kwargs)
        finally:
            lane.marks, lane.is_quick, lane.is_inside = outer_marks, False, False
            headroom.narrow(entry)
            if outer_marks:
                outer_marks.add(outer)
            if account.phase in (FIRST, LATER):
                self.steps.model_call_ended(node, marks is not None)
        if marks:
            self._backward(lane.stopwatch, recomputing).hook(value, marks)
        if lane.stopwatch:
            lane.stopwatch.read()
        return value

    def can_time(self, args: Any, kwargs: Any) -> bool:
        return _can_time(self._device(args, kwargs))

    def forget_hooks(self) -> None:
        self._backward.cache_clear()

    def look_for_step(self) -> None:
        if self.trained.has_stepped():
            self.steps.weights_changed()

    def _run(self, lane: Lane, account: Account, call: Call, args: Any, kwargs: Any) -> Any:
        node: Node | None = account.node
        if not node or node.kind != "method" or account.phase == BACKWARD:
            return lane.run(account, call, args, kwargs)
        stopwatch = lane.stopwatch
        start, event = lane.clock(), stopwatch.event() if stopwatch else None
        try:
            return lane.run(account, call, args, kwargs)
        finally:
            spent = lane.clock() - start
            node.inclusive.host_s += spent
            if stopwatch:
                stopwatch.lap(node.inclusive, spent, event, is_last=True)

    def _device(self, args: Any, kwargs: Any) -> torch.device | None:
        for tensor in (self.witness(), *args, *kwargs.values()):
            if isinstance(tensor, torch.Tensor) and not tensor.is_cpu:
                return None if tensor.is_meta else tensor.device
        return None

    def _stopwatch(self, device: torch.device | None) -> Stopwatch | None:
        if device is None:
            return None
        if device not in self.used.used:
            self.used.add([device])
        is_timed = device in self.used.used and devices.has_events(device)
        if is_timed and device not in self.stopwatches:
            self.stopwatches.setdefault(device, Stopwatch(device))
        return self.stopwatches.get(device)


class _Backward:
    """Follows backward passes through the model. One hook for each account serves all its calls."""

    def __init__(self, tracer: ModelTracer, stopwatch: Stopwatch | None, is_nested: bool) -> None:
        self._tracer, self._local, self._stopwatch = tracer, tracer.local, stopwatch
        #: Whether the calls recompute a checkpoint, so that their passes run inside another.
        self._is_nested = is_nested
        self._carriers: dict[Account, torch.Tensor] = {}

    def hook(self, value: object, marks: Marks) -> None:
        outputs = [tensor for _, tensor in objects.tensors_in(value)]
        # Writing in place to an output that is a view cuts the view's own node out of the graph.
        outputs += [base for base in map(private.view_base, outputs) if base is not None]
        roots = [tensor.grad_fn for tensor in outputs if tensor.grad_fn is not None]
        stored = (tensor.grad_fn for tensor in self._tracer.side_outputs())
        roots += [node for node in stored if node and backward.number_of(node) >= marks.numbers[0]]
        found = backward.borders(roots, marks)
        if not found.starts:
            return
        edges, carriers = _Edges(self._local, found), self._carriers
        # A shared hook would also run where `autograd.grad` only reads an output's gradient.
        for node, account in found.starts[: found.roots]:
            node.register_prehook(functools.partial(self._enter_call, edges, account))
        share = private.SHARE_HOOKS
        for node, account in found.starts[found.roots :]:
            if (carrier := carriers.get(account)) is None:
                enter = functools.partial(self._enter, account)
                carrier = carriers[account] = private.hook_carrier(enter)
            getattr(node, share)(carrier)

    def _enter_call(self, edges: "_Edges", account: Account, grads: object) -> None:
        self._enter(account, grads)
        self._local.lane.entered = edges.token

    def _enter(self, account: Account, grads: object) -> None:
        lane = self._local.lane
        if lane.pass_id != (pass_id := private.backward_pass_id()):
            self._begin(lane, pass_id)
        lane.switch(account)

    def _begin(self, lane: Lane, pass_id: int) -> None:
        if lane.account.phase == BACKWARD and not self._is_nested:
            lane.abandon()  # An error ended the last pass.
        resume, outer_pass, outer_resume = lane.account, lane.pass_id, lane.resume
        if resume is lane.idle:
            lane.stopwatch = self._stopwatch
        lane.pass_id, lane.resume = pass_id, resume
        if listener := self._tracer.pass_listener:
            listener.pass_starts(lane, self._is_nested)

        def end() -> None:
            lane.switch(resume)
            lane.pass_id, lane.resume = outer_pass, outer_resume
            if resume.phase != BACKWARD:
                self._tracer.trained.saw_backward()
                self._tracer.steps.backward_ended()
                waiting.until_pass_returns(lane, self._tracer.steps)
            if listener:
                listener.pass_ended(lane, self._is_nested)

        private.after_backward_pass(end)


class _Edges:
    """The hooks by which a pass leaves one call's graph. They hold no tensor and die with it."""

    def __init__(self, local: _Lanes, found: backward.Borders) -> None:
        self._local = local
        self.token = object()
        #: The account of the call's last node, once that has run.
        self._last: Account | None = None
        self._handles: list[Any] = []
        found.last.register_hook(self._leave_last)
        # These nodes can outlive the call's graph, so their hooks are weak and are removed with it.
        self._handles += [node.register_prehook(_weakly(self._leave)) for node in found.older]
        enter, leave = _weakly(self._enter_leaf), _weakly(self._leave_leaf)
        for node, _ in found.last.next_functions:
            if node is not None and backward.number_of(node) == private.LEAF_NUMBER:
                self._handles += [node.register_prehook(enter), node.register_hook(leave)]

    def __del__(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _leave_last(self, *grads: object) -> None:
        lane = self._local.lane
        if lane.pass_id == private.backward_pass_id() and lane.account is not lane.resume:
            self._last, lane.entered = lane.account, None
            lane.switch(lane.resume)

    def _leave(self, grads: object) -> None:
        """For a pass that skips the last node."""
        lane = self._local.lane
        if lane.entered is self.token and lane.pass_id == private.backward_pass_id():
            lane.entered = None
            lane.switch(lane.resume)

    def _enter_leaf(self, grads: object) -> None:
        if self._last and self._local.lane.pass_id == private.backward_pass_id():
            self._local.lane.switch(self._last)

    def _leave_leaf(self, *grads: object) -> None:
        lane = self._local.lane
        if lane.account is self._last:
            lane.switch(lane.resume)


def _weakly(method: Callable[..., None]) -> Callable[..., None]:
    find = weakref.WeakMethod(method)

    def hook(*grads: object) -> None:
        if alive := find():
            alive(*grads)

    return hook
