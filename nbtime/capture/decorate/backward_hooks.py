"""The hooks that follow backward passes into and out of the graphs of a decorated model's calls."""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Protocol

import torch

from nbtime.capture.core import objects
from nbtime.capture.core.autograd_graph import grad_fn_of
from nbtime.capture.decorate.higher_derivatives import HigherDerivatives
from nbtime.capture.torch_private import private
from nbtime.capture.tracing import backward, collectives
from nbtime.capture.tracing.backward import number_of
from nbtime.capture.tracing.device_timer import DeviceTimer
from nbtime.capture.tracing.nodes import BACKWARD, TimeCounter
from nbtime.capture.tracing.thread_clock import (
    Call,
    NodeOwners,
    ThreadClock,
    ThreadState,
    TimedCall,
)

if TYPE_CHECKING:
    from nbtime.capture.decorate.model_tracer import ModelTracer


class PassListener(Protocol):
    def pass_starts(self, clock: ThreadClock, is_nested: bool) -> None: ...
    def pass_ended(self, clock: ThreadClock, is_nested: bool) -> None: ...


class BackwardHooks:
    """Follows backward passes through the model. One hook for each counter serves all its calls."""

    def __init__(
        self, tracer: "ModelTracer", device_timer: DeviceTimer | None, is_nested: bool
    ) -> None:
        self._tracer, self._local, self._device_timer = tracer, tracer.local, device_timer
        #: Whether the calls recompute a checkpoint, so that their passes run inside another.
        self._is_nested = is_nested
        self.shared = backward.SharedHooks(self._local, self.enter)

    def enter(self, counter: TimeCounter) -> None:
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


def _nodes_of(value: object) -> list[Any]:
    outputs = [tensor for _, tensor in objects.tensors_in(value)]
    # Writing in place to an output that is a view cuts the view's own node out of the graph.
    outputs += [base for base in map(private.view_base, outputs) if base is not None]
    return [node for tensor in outputs if (node := grad_fn_of(tensor)) is not None]


class CallGraph:
    """Hooks the graph of one model call. It holds no node, and dies with that graph.

    A pass may also start from a side branch, whose output the model does not return, but which a
    hook or a global variable keeps. To hold such nodes until the model returns would keep graphs
    that it drops. So a module's output gets a hook, which follows the branch once a pass reaches
    it. That is done in the module's first call, in later ones if it is then on a side branch, and
    whenever it has forward hooks.
    """

    def __init__(self, hooks: BackwardHooks, local: ThreadState) -> None:
        self._hooks, self._local = hooks, local
        self.marks = NodeOwners()
        self._higher = HigherDerivatives(self.marks, local, hooks.enter)
        #: The numbers of the nodes that each watched module gave.
        self._watched: list[tuple[TimedCall, set[int]]] = []
        #: Those of the nodes walked so far, if any module was watched.
        self._walked: set[int] = set()
        self._has_ended = False

    def hook(self, value: object, stored: Iterable[torch.Tensor]) -> None:
        """Call this with what the model returned, and with the tensors that it stored."""
        roots = [*_nodes_of(value), *self._own(map(grad_fn_of, stored))]
        self._hook(found := backward.borders(roots, self.marks))
        self._hook_gaps(found.walked)
        self._has_ended = True
        for module, numbers in self._watched:
            module.has_side_branch |= not numbers <= self._walked
            module.is_watched = module.has_side_branch

    def watch_output(self, module: TimedCall, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        value = call(*args, **kwargs)
        nodes = self._own(_nodes_of(value))
        self._watched.append((module, set(map(number_of, nodes))))
        for node in nodes:
            node.register_prehook(self._reach_output)
        return value

    def _own(self, nodes: Iterable[Any]) -> list[Any]:
        """Those that this call made. Older ones may outlive any number of calls."""
        made = range(self.marks.numbers[0], private.next_node_number())
        return [node for node in nodes if node is not None and number_of(node) in made]

    def _reach_output(self, grads: object) -> None:
        clock, node = self._local.thread_clock, private.running_node()
        if not self._has_ended:
            return  # A pass inside the call is part of its forward time.
        if number_of(node) not in self._walked:
            with clock.stopped():
                enter = self._hook(backward.borders([node], self.marks))
            if enter:
                enter(grads)  # The node's pre-hooks are already running.
        elif torch.is_grad_enabled():
            self._higher.follow(node)

    def _hook_gaps(self, walked: dict[int, Any]) -> None:
        """A pass may run nodes that no walk found, such as those of a loss that is kept in a list.

        They run right after the next higher number, so their module takes over when that one ends.
        """
        numbers, owner_of = sorted(walked), self.marks.owner_of
        if not numbers or numbers[-1] - numbers[0] < len(numbers):
            return
        for below, above in itertools.pairwise(numbers):
            owner = owner_of(above - 1) if above > below + 1 else None
            if owner and owner.node and owner is not owner_of(above):
                _ExitHooks(self._local, walked[above], then=owner.node.counters[BACKWARD])

    def _hook(self, found: backward.Borders) -> Callable[[object], None] | None:
        """Returns the last root's pre-hook, if that root is the call's."""
        enter = None
        if self._watched:
            self._walked.update(found.walked)
        if found.starts:
            edges = _ExitHooks(self._local, found.last, found.older)
            # A shared hook would also run where `autograd.grad` only reads an output's gradient.
            for node, counter in found.starts[: found.roots]:
                node.register_prehook(enter := functools.partial(self._enter, edges, counter))
            self._hooks.shared.add(found.starts[found.roots :])
        return enter

    def _enter(self, edges: "_ExitHooks", counter: TimeCounter, grads: object) -> None:
        self._hooks.enter(counter)
        if torch.is_grad_enabled():
            self._higher.follow(private.running_node())
        self._local.thread_clock.entered = edges.token


class _ExitHooks:
    """Hooks that see a pass leave the known part of a graph. They hold no tensor and die with it.

    After `last` and its leaves, time runs on `then`, or by default as it did before the pass.
    """

    def __init__(
        self,
        local: ThreadState,
        last: Any,
        older: Iterable[Any] = (),
        then: TimeCounter | None = None,
    ) -> None:
        self._local, self._then = local, then
        self.token = object()
        #: The counter of the last node, once that has run.
        self._last: TimeCounter | None = None
        self._handles: list[Any] = []
        last.register_hook(self._leave_last)
        # These nodes can outlive the call's graph, so their hooks are weak and are removed with it.
        self._handles += [node.register_prehook(_weakly(self._leave)) for node in older]
        enter, leave = _weakly(self._enter_leaf), _weakly(self._leave_leaf)
        for node, _ in last.next_functions:
            if node is not None and number_of(node) == private.LEAF_NUMBER:
                self._handles += [node.register_prehook(enter), node.register_hook(leave)]

    def __del__(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _leave_last(self, *grads: object) -> None:
        clock = self._local.thread_clock
        if clock.pass_id == private.backward_pass_id() and clock.counter is not clock.resume:
            self._last = clock.counter
            if not self._then:
                clock.entered = None
            clock.switch(self._then or clock.resume)

    def _leave(self, grads: object) -> None:
        """For a pass that skips the last node."""
        clock = self._local.thread_clock
        if clock.entered is self.token and clock.pass_id == private.backward_pass_id():
            clock.entered = None
            clock.switch(clock.resume)

    def _enter_leaf(self, grads: object) -> None:
        clock = self._local.thread_clock
        if self._then and clock.counter is not self._then:
            self._last = None  # The leaf has waited for another of its users.
        if self._last and clock.pass_id == private.backward_pass_id():
            clock.switch(self._last)

    def _leave_leaf(self, *grads: object) -> None:
        clock = self._local.thread_clock
        if clock.counter is self._last:
            clock.switch(self._then or clock.resume)


def _weakly(method: Callable[..., None]) -> Callable[..., None]:
    find = weakref.WeakMethod(method)

    def hook(*grads: object) -> None:
        if alive := find():
            alive(*grads)

    return hook
