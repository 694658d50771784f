"""Timing a decorated model's calls, and the backward passes they lead to, in any thread."""

import functools
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from nbtime.capture.core import devices, objects
from nbtime.capture.decorate import collective_patches
from nbtime.capture.decorate.backward_hooks import BackwardHooks, CallGraph, PassListener
from nbtime.capture.decorate.model_steps import ModelSteps
from nbtime.capture.hooks import recursion_limit
from nbtime.capture.torch_private import private
from nbtime.capture.tracing import members
from nbtime.capture.tracing.device_timer import DeviceTimer
from nbtime.capture.tracing.nodes import BACKWARD, FIRST, LATER, OUTSIDE, ModuleNodes, TimeCounter
from nbtime.capture.tracing.thread_clock import Call, ThreadClock, ThreadState

_CONTAINERS = (list, tuple, dict)
_REGISTRIES = (private.PARAMETERS, private.CHILDREN)
#: Of a container, only this many of the latest items are looked at.
MAX_ITEMS = 64


FindTensor = Callable[[], torch.Tensor | None]


def first_parameter(model: torch.nn.Module, is_trainable: bool = False) -> FindTensor:
    """Finds it through its module: `Module.to` cannot swap a tensor with a weak reference."""
    for module in members.walk(model):
        for name, parameter in members.registered(module, private.PARAMETERS):
            if parameter.requires_grad or not is_trainable:
                return functools.partial(_parameter, weakref.ref(module), name, id(parameter))
    return lambda: None


def _parameter(find: Callable[[], object], name: str, identity: int) -> torch.Tensor | None:
    """None while another tensor has its place, as under FSDP."""
    parameters: Any = getattr(find(), private.PARAMETERS, ())
    found = parameters[name] if name in parameters else None  # noqa: SIM401 - TorchScript's has no `get`.
    return found if id(found) == identity else None


class StepDetector:
    """Detects optimizer steps without any hook, by watching one trainable parameter."""

    def __init__(self, find: FindTensor = lambda: None) -> None:
        self._find = find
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


def _in_frames(error: Exception) -> Iterator[torch.Tensor]:
    """A hook may raise to skip the rest of a model. What it kept is among its variables."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        for value in objects.local_variables(frame).values():
            yield from _with_graphs(value)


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


class ModelTracer:
    """Traces the calls of one decorated model, with a clock for each thread."""

    def __init__(self, clock: Callable[[], float], on_entry: Callable[[], None]) -> None:
        self.steps = ModelSteps()
        self.step_detector = StepDetector()
        self.local = ThreadState(clock, self.steps)
        self.device_timers: dict[torch.device, DeviceTimer] = {}
        self.used = devices.Devices()
        #: One of the model's tensors, to tell where the model is when its arguments do not.
        self.device_tensor: FindTensor = lambda: None
        self.side_outputs: Callable[[], Iterable[torch.Tensor]] = list
        self.pass_listener: PassListener | None = None
        self._on_entry = on_entry
        self._backward = functools.cache(functools.partial(BackwardHooks, self))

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
        outer, outer_marks, outer_watcher = clock.counter, clock.marks, clock.output_watcher
        graph = None
        if torch.is_grad_enabled():
            graph = CallGraph(self._backward(clock.device_timer, recomputing), self.local)
        if outer_marks:
            outer_marks.add(None)
        entry = object()
        try:
            recursion_limit.widen(entry)
            # Each model call inside a method is an entry of its own, hooked before the method ends.
            clock.is_inside = counter.stage != OUTSIDE
            clock.marks, clock.output_watcher = graph.marks if graph else None, graph
            clock.is_quick = clock.is_inside and clock.is_plain
            value = self._run(clock, counter, call, args, kwargs)
        except Exception as error:
            if graph and graph.marks.numbers and not recomputing:  # Checkpoints raise to end early.
                graph.hook(None, _in_frames(error))
            raise
        finally:
            clock.marks, clock.output_watcher = outer_marks, outer_watcher
            clock.is_quick = clock.is_inside = False
            recursion_limit.narrow(entry)
            if outer_marks:
                outer_marks.add(outer)
            if counter.stage in (FIRST, LATER):
                self.steps.model_call_ended(node, graph is not None)
        if graph:
            graph.hook(value, self.side_outputs())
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
