"""Timing a decorated model's calls, and the backward passes they lead to, in any thread."""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import torch
from torch.nn.parameter import is_lazy

from nbtime.capture.core import devices, objects
from nbtime.capture.decorate import collective_patches
from nbtime.capture.decorate.higher_derivatives import HigherDerivatives
from nbtime.capture.decorate.model_steps import ModelSteps
from nbtime.capture.hooks import recursion_limit
from nbtime.capture.torch_private import private
from nbtime.capture.tracing import backward, collectives, members
from nbtime.capture.tracing.device_timer import DeviceTimer
from nbtime.capture.tracing.nodes import BACKWARD, FIRST, LATER, OUTSIDE, ModuleNodes, TimeCounter
from nbtime.capture.tracing.thread_clock import Call, NodeOwners, ThreadClock, ThreadState

_CONTAINERS = (list, tuple, dict)
_REGISTRIES = (private.PARAMETERS, private.CHILDREN)
#: Of a container, only this many of the latest items are looked at.
MAX_ITEMS = 64


class StepDetector:
    """Detects optimizer steps without any hook, by watching one trainable parameter."""

    def __init__(self, parameter: torch.Tensor | None = None) -> None:
        self._find = (lambda: None) if parameter is None else weakref.ref(parameter)
        self._version: int | None = None
        self._had_gradient = False

    def saw_backward(self) -> None:
        parameter = self._find()
        self._had_gradient = parameter is not None and parameter.grad is not None

    def has_stepped(self) -> bool:
        """Whether one came since the last check. A fused step may only show as a cleared grad."""
        parameter = self._find()
        if parameter is None or is_lazy(parameter):
            return False
        before, self._version = self._version, private.version(parameter)
        was_cleared = self._had_gradient and parameter.grad is None
        self._had_gradient &= not was_cleared
        return was_cleared or before != self._version


def _with_graphs(value: object) -> list[torch.Tensor]:
    items = [value]
    if type(value) in _CONTAINERS and value:
        items = list(value.values() if isinstance(value, dict) else value)[-MAX_ITEMS:]  # type: ignore[call-overload]
    return [t for t in items if type(t) is torch.Tensor and t.grad_fn is not None]


class SideOutputs:
    """Finds tensors with a graph that a model stores and does not return, such as an extra loss.

    Searching a model takes too long for every call, so it is done ever more rarely.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._model, self._calls = weakref.ref(model), 0
        self._places: list[tuple[weakref.ref[torch.nn.Module], str]] = []

    def tensors(self) -> Iterator[torch.Tensor]:
        self._calls += 1
        is_power_of_4 = self._calls.bit_count() == 1 and self._calls.bit_length() % 2
        if is_power_of_4 and (model := self._model()) is not None:
            self._places = [
                (weakref.ref(module), name)
                for module in members.walk(model)
                for name, value in list(vars(module).items())
                if type(value) not in objects.PLAIN and name not in _REGISTRIES
                if _with_graphs(value)
            ]
        for find, name in self._places:
            yield from _with_graphs(getattr(find(), "__dict__", {}).get(name))


def _can_time(device: torch.device | None) -> bool:
    return not (private.is_making_graph() or (device and devices.is_capturing(device)))


class PassListener(Protocol):
    def pass_starts(self, clock: ThreadClock, is_nested: bool) -> None: ...
    def pass_ended(self, clock: ThreadClock, is_nested: bool) -> None: ...


class ModelTracer:
    """Traces the calls of one decorated model, with a clock for each thread."""

    def __init__(self, clock: Callable[[], float], on_entry: Callable[[], None]) -> None:
        self.steps = ModelSteps()
        self.step_detector = StepDetector()
        self.local = ThreadState(clock, self.steps)
        self.device_timers: dict[torch.device, DeviceTimer] = {}
        self.used = devices.Devices()
        #: One of the model's tensors, to tell where the model is when its arguments do not.
        self.device_tensor: Callable[[], torch.Tensor | None] = lambda: None
        self.side_outputs: Callable[[], Iterable[torch.Tensor]] = list
        self.pass_listener: PassListener | None = None
        self._on_entry = on_entry
        self._backward = functools.cache(functools.partial(_BackwardHooks, self))

    def call(self, places: ModuleNodes, call: Call, args: Any, kwargs: Any) -> Any:
        clock = self.local.thread_clock
        if clock.is_inside:
            counter = clock.counter_for(places.pick(clock.counter))
            return self._run(clock, counter, call, args, kwargs)
        device = self._device(args, kwargs)
        if not _can_time(device):
            return call(*args, **kwargs)
        recomputing = private.backward_pass_id() != -1
        if not recomputing and clock.counter.stage == BACKWARD:
            clock.abandon()
        if clock.counter is clock.idle:
            self._on_entry()
            collective_patches.add(self)
            clock.device_timer = self._device_timer(device)
            self.look_for_step()
        node = places.pick(clock.counter)
        counter = node.counters[BACKWARD] if recomputing else clock.counter_for(node)
        outer, outer_marks = clock.counter, clock.marks
        marks = NodeOwners() if torch.is_grad_enabled() else None
        if outer_marks:
            outer_marks.add(None)
        entry = object()
        try:
            recursion_limit.widen(entry)
            # Each model call inside a method is an entry of its own, hooked before the method ends.
            clock.is_inside = counter.stage != OUTSIDE
            clock.marks = marks
            clock.is_quick = clock.is_inside and clock.is_plain
            value = self._run(clock, counter, call, args, kwargs)
        finally:
            clock.marks = outer_marks
            clock.is_quick = clock.is_inside = False
            recursion_limit.narrow(entry)
            if outer_marks:
                outer_marks.add(outer)
            if counter.stage in (FIRST, LATER):
                self.steps.model_call_ended(node, marks is not None)
        if marks:
            self._backward(clock.device_timer, recomputing).hook(value, marks)
        if clock.device_timer:
            clock.device_timer.read()
        return value

    def can_time(self, args: Any, kwargs: Any) -> bool:
        return _can_time(self._device(args, kwargs))

    def forget_hooks(self) -> None:
        self._backward.cache_clear()

    def look_for_step(self) -> None:
        if self.step_detector.has_stepped():
            self.steps.weights_changed()

    def _run(
        self, clock: ThreadClock, counter: TimeCounter, call: Call, args: Any, kwargs: Any
    ) -> Any:
        node = counter.node
        if not node or node.kind != "method" or counter.stage == BACKWARD:
            return clock.run(counter, call, args, kwargs)
        device_timer = clock.device_timer
        start, event = clock.now(), device_timer.event() if device_timer else None
        try:
            return clock.run(counter, call, args, kwargs)
        finally:
            spent = clock.now() - start
            node.inclusive.host_s += spent
            if device_timer:
                device_timer.lap(node.inclusive, spent, event, is_last=True)

    def _device(self, args: Any, kwargs: Any) -> torch.device | None:
        for tensor in (self.device_tensor(), *args, *kwargs.values()):
            if isinstance(tensor, torch.Tensor) and not tensor.is_cpu:
                return None if tensor.is_meta else tensor.device
        return None

    def _device_timer(self, device: torch.device | None) -> DeviceTimer | None:
        if device is None:
            return None
        if device not in self.used.used:
            self.used.add([device])
        is_timed = device in self.used.used and devices.has_events(device)
        if is_timed and device not in self.device_timers:
            self.device_timers.setdefault(device, DeviceTimer(device))
        return self.device_timers.get(device)


class _BackwardHooks:
    """Follows backward passes through the model. One hook for each counter serves all its calls."""

    def __init__(
        self, tracer: ModelTracer, device_timer: DeviceTimer | None, is_nested: bool
    ) -> None:
        self._tracer, self._local, self._device_timer = tracer, tracer.local, device_timer
        #: Whether the calls recompute a checkpoint, so that their passes run inside another.
        self._is_nested = is_nested
        self._shared = backward.SharedHooks(self._local, self._enter)

    def hook(self, value: object, marks: NodeOwners) -> None:
        outputs = [tensor for _, tensor in objects.tensors_in(value)]
        # Writing in place to an output that is a view cuts the view's own node out of the graph.
        outputs += [base for base in map(private.view_base, outputs) if base is not None]
        roots = [tensor.grad_fn for tensor in outputs if tensor.grad_fn is not None]
        stored = (tensor.grad_fn for tensor in self._tracer.side_outputs())
        roots += [node for node in stored if node and backward.number_of(node) >= marks.numbers[0]]
        found = backward.borders(roots, marks)
        if not found.starts:
            return
        edges = _ExitHooks(self._local, found)
        higher = HigherDerivatives(marks, self._local, self._enter)
        # A shared hook would also run where `autograd.grad` only reads an output's gradient.
        for node, counter in found.starts[: found.roots]:
            node.register_prehook(functools.partial(self._enter_call, edges, higher, counter))
        self._shared.add(found.starts[found.roots :])

    def _enter_call(
        self, edges: "_ExitHooks", higher: HigherDerivatives, counter: TimeCounter, grads: object
    ) -> None:
        self._enter(counter)
        if torch.is_grad_enabled():
            higher.follow(private.running_node())
        self._local.thread_clock.entered = edges.token

    def _enter(self, counter: TimeCounter) -> None:
        clock = self._local.thread_clock
        if clock.pass_id != (pass_id := private.backward_pass_id()):
            self._begin(clock, pass_id)
        clock.switch_in_pass(counter)

    def _begin(self, clock: ThreadClock, pass_id: int) -> None:
        if clock.counter.stage == BACKWARD and not self._is_nested:
            clock.abandon()  # An error ended the last pass.
        resume = clock.counter
        outer_pass, outer_resume = clock.pass_id, clock.resume
        if resume is clock.idle:
            clock.device_timer = self._device_timer
        clock.pass_id, clock.resume = pass_id, resume
        if listener := self._tracer.pass_listener:
            listener.pass_starts(clock, self._is_nested)

        def end() -> None:
            clock.switch(resume)
            clock.pass_id, clock.resume = outer_pass, outer_resume
            if resume.stage != BACKWARD:
                self._tracer.step_detector.saw_backward()
                self._tracer.steps.backward_ended()
                collectives.until_pass_returns(clock, self._tracer.steps)
            if listener:
                listener.pass_ended(clock, self._is_nested)

        # A pass that fails never calls `end`, but frees it. The next one must not look like it.
        weakref.finalize(end, setattr, clock, "is_in_plain_pass", False)
        private.after_backward_pass(end)


class _ExitHooks:
    """Hooks that see a pass leave one call's graph. They hold no tensor and die with it."""

    def __init__(self, local: ThreadState, found: backward.Borders) -> None:
        self._local = local
        self.token = object()
        #: The counter of the call's last node, once that has run.
        self._last: TimeCounter | None = None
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
        clock = self._local.thread_clock
        if clock.pass_id == private.backward_pass_id() and clock.counter is not clock.resume:
            self._last, clock.entered = clock.counter, None
            clock.switch(clock.resume)

    def _leave(self, grads: object) -> None:
        """For a pass that skips the last node."""
        clock = self._local.thread_clock
        if clock.entered is self.token and clock.pass_id == private.backward_pass_id():
            clock.entered = None
            clock.switch(clock.resume)

    def _enter_leaf(self, grads: object) -> None:
        if self._last and self._local.thread_clock.pass_id == private.backward_pass_id():
            self._local.thread_clock.switch(self._last)

    def _leave_leaf(self, *grads: object) -> None:
        clock = self._local.thread_clock
        if clock.counter is self._last:
            clock.switch(clock.resume)


def _weakly(method: Callable[..., None]) -> Callable[..., None]:
    find = weakref.WeakMethod(method)

    def hook(*grads: object) -> None:
        if alive := find():
            alive(*grads)

    return hook
