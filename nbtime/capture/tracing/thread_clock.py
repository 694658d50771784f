"""The passing of time from one account to the next, on the host and on a device."""

import weakref
from collections.abc import Callable
from sys import _getframe, getrefcount
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from nbtime.capture.core import tensor_info
from nbtime.capture.decorate import wrappers
from nbtime.capture.torch_private import private
from nbtime.capture.torch_private.private import CALL_SLOT, PLAIN_CALL, next_node_number
from nbtime.capture.tracing.device_timer import DeviceTimer
from nbtime.capture.tracing.nodes import (
    BACKWARD,
    FIRST,
    LATER,
    OUTSIDE,
    ModuleNodes,
    TimeCounter,
    TreeNode,
)
from nbtime.capture.tracing.steps.step_log import StepLog

Call = Callable[..., Any]
Pages = dict[TreeNode | None, tuple[TimeCounter, ...]]
_OWN_1, _OWN_2, _OWN_3, _OWN_4 = private.HOOKS
_GLOBAL_1, _GLOBAL_2, _GLOBAL_3, _GLOBAL_4 = private.GLOBAL_HOOKS
#: Stands in for the accounts of a module with several places, whose calls must be routed.
NEVER_READY = (TimeCounter(None, OUTSIDE),) * 4
#: A slot is held by its `__dict__`, its TimedCall and its caller, a `__dict__` by its module and
#: a variable, and each by `getrefcount`. From Python 3.14 on, that would not hold of a variable
#: given to it, so it is given attributes.
_OWN_REFERENCES = 7
_NO_ATTRIBUTES: dict[str, Any] = {}


class NodeOwners:
    """Which account made which autograd nodes. Autograd numbers its nodes as it makes them."""

    __slots__ = ("numbers", "owners")

    def __init__(self) -> None:
        self.numbers: list[int] = []
        self.owners: list[TimeCounter | None] = []

    def add(self, owner: TimeCounter | None) -> None:
        self.numbers.append(next_node_number())
        self.owners.append(owner)


class ThreadClock:
    """One timeline: the account on which time is running, and since when."""

    __slots__ = (
        *("clock", "idle", "counter", "since", "marks", "is_quick", "is_inside"),
        *("device_timer", "event", "observers", "pass_id", "resume", "describes_outputs", "steps"),
        *("entered", "page", "is_skipping"),
    )

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.counter = self.idle = TimeCounter(None, OUTSIDE)
        self.since = 0.0
        self.marks: NodeOwners | None = None
        #: Whether a nested call needs no more than a switch between accounts that are ready.
        self.is_quick = False
        self.is_inside = False
        self.describes_outputs = True
        self.device_timer: DeviceTimer | None = None
        self.event: Any = None
        self.steps: StepLog | None = None
        #: Told of each account before time starts to run on it.
        self.observers: list[Callable[[TimeCounter], None]] = []
        #: For a decorated model: the backward pass under way, and the account to return to.
        self.pass_id, self.resume = -1, self.idle
        #: Stands for the model call whose outputs that pass reached last.
        self.entered: object = None
        #: Where only some calls are timed: the root of the accounts in use, and whether the call
        #: under way is one of the others.
        self.page: TreeNode | None = None
        self.is_skipping = False

    @property
    def is_plain(self) -> bool:
        """Whether a switch of accounts needs only the clocks."""
        return not (self.observers or private.is_script_tracing())

    def switch(self, counter: TimeCounter) -> None:
        for observer in self.observers:
            observer(counter)
        now, left = self.clock(), self.counter
        spent = now - self.since
        left.host_s += spent
        self.since, self.counter = now, counter
        if self.marks:
            self.marks.add(counter)
        if counter.part is not left.part and self.steps:
            self.steps.turn(counter.part, now, self.device_timer)
        if self.device_timer:
            if self.event is not None:
                self.event = self.device_timer.lap(left, spent, self.event, counter is self.idle)
            elif counter is not self.idle:
                self.event = self.device_timer.event()

    def turn(self) -> None:
        """Bring the log of steps up to now."""
        if self.steps:
            self.steps.turn(self.counter.part, self.clock(), self.device_timer)

    def abandon(self) -> None:
        """Stop, without charging an account that an error left running."""
        self.counter, self.event, self.pass_id = self.idle, None, -1
        if self.steps:
            self.steps.skip()

    def counter_for(self, node: TreeNode) -> TimeCounter:
        """The account for a call of `node` that starts now."""
        phase = self.counter.phase
        if phase == OUTSIDE and node.kind == "module":
            phase = LATER if node.counters[FIRST].calls else FIRST
        return node.counters[phase]

    def run(self, counter: TimeCounter, call: Call, args: Any, kwargs: Any) -> Any:
        """Charge one call to `account`."""
        outer, node = self.counter, counter.node
        counter.calls += 1
        self.switch(counter)
        try:
            value = call(*args, **kwargs)
        finally:
            self.switch(outer)
        wants_output = self.describes_outputs and counter.phase != BACKWARD
        # Under torch.jit.trace, reading a shape would add to the graph.
        if node and node.output is None and wants_output and not private.is_script_tracing():
            node.output = tensor_info.output_label(value)
        counter.is_ready = True
        return value


class TimedCall:
    """`call` stands in for one module's call. `inner` is what stood in its call slot before.

    The common case is written out in full, since every function call and every further object
    shows in the overhead. Anything else goes to `slow`. The module is held weakly, so that deleting
    it frees it at once. `slot` is what holds it in the module's `__dict__`, if anything does; a
    module that takes over that `__dict__` calls it too. `pages` gives its accounts for each
    `ThreadClock.page`.
    """

    __slots__ = (
        *("_local", "_pages", "_find", "_may_skip_hooks", "_inner", "_routes", "_slow"),
        "_slot",
    )

    def __init__(
        self,
        find: weakref.ref[torch.nn.Module],
        inner: Call | None,
        routes: ModuleNodes,
        local: Any,
        slow: Callable[[ModuleNodes, Call, Any, Any], Any],
        slot: object = None,
        pages: Pages | None = None,
    ) -> None:
        self._find: Any = find
        self._slot = slot
        self._inner, self._routes, self._local, self._slow = inner, routes, local, slow
        self._may_skip_hooks = inner is None and private.may_skip_hooks(find())
        counters = NEVER_READY if routes.nodes[1:] else routes.nodes[0].counters
        self._pages: Pages = {None: counters} if pages is None else pages

    @private.never_compiled
    def _unhurried(self, args: Any, kwargs: Any) -> Any:
        call = self._inner or getattr(self._find(), PLAIN_CALL)
        if not is_dynamo_compiling():
            if (compiler := private.swap_frame_compiler(None)) is None:
                return self._slow(self._routes, call, args, kwargs)
            private.swap_frame_compiler(compiler)
        return call(*args, **kwargs)

    @private.never_compiled
    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self._unhurried(args, kwargs)
        module = self._find()
        own = _NO_ATTRIBUTES if module is None else module.__dict__
        if (
            self._slot is not None
            # Counting references rules out other holders faster than reading the caller's frame.
            and (
                own.get(CALL_SLOT) is not self._slot
                or getrefcount(self._slot) + getrefcount(module.__dict__) > _OWN_REFERENCES
            )
            and _getframe(1).f_locals.get("self", self) is not module
            and (borrowed := wrappers.borrowers_call(self._find))
        ):
            return borrowed(*args, **kwargs)
        thread_clock = self._local.thread_clock
        outer = thread_clock.counter
        counter = self._pages[thread_clock.page][outer.phase]
        if not (thread_clock.is_quick and counter.is_ready):
            return self._unhurried(args, kwargs)
        if (
            not self._may_skip_hooks
            or (own[_OWN_1] or own[_OWN_2] or own[_OWN_3] or own[_OWN_4])
            or (_GLOBAL_1 or _GLOBAL_2 or _GLOBAL_3 or _GLOBAL_4)
        ):
            call = self._inner or getattr(module, PLAIN_CALL)
        else:  # torch would go straight to `forward` too. Doing so here saves a call.
            call = module.forward
        counter.calls += 1
        if thread_clock.device_timer:
            thread_clock.switch(counter)
            try:
                return call(*args, **kwargs)
            finally:
                thread_clock.switch(outer)
        marks = thread_clock.marks
        if marks:
            marks.numbers.append(next_node_number())
            marks.owners.append(counter)
        now = thread_clock.clock()
        outer.host_s += now - thread_clock.since
        thread_clock.since = now
        thread_clock.counter = counter
        try:
            return call(*args, **kwargs)
        finally:
            now = thread_clock.clock()
            counter.host_s += now - thread_clock.since
            thread_clock.since = now
            thread_clock.counter = outer
            if marks:
                marks.numbers.append(next_node_number())
                marks.owners.append(outer)
