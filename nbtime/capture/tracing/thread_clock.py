"""Each thread's clock, which adds time to one counter after another, and the timed module call."""

import contextlib
import functools
import threading
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterator
from sys import _getframe, getrefcount
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from nbtime.capture.core import objects
from nbtime.capture.core.session import Session
from nbtime.capture.hooks.patches import Call
from nbtime.capture.torch_private import private
from nbtime.capture.torch_private.private import CALL_SLOT, PLAIN_CALL, next_node_number
from nbtime.capture.tracing import nodes
from nbtime.capture.tracing.device_timer import DeviceTimer
from nbtime.capture.tracing.nodes import BACKWARD, OUTSIDE, ModuleNodes, TimeCounter, TreeNode
from nbtime.capture.tracing.steps.step_log import StepLog

CountersByRoot = dict[TreeNode, tuple[TimeCounter, ...]]
_OWN_1, _OWN_2, _OWN_3, _OWN_4 = private.HOOKS
_GLOBAL_1, _GLOBAL_2, _GLOBAL_3, _GLOBAL_4 = private.GLOBAL_HOOKS
#: Replaces the counters of a module with several places, whose calls take the slow path.
NEVER_READY = (TimeCounter(None, OUTSIDE),) * 4
#: A slot is held by its `__dict__`, its TimedCall and its caller, a `__dict__` by its module, and
#: each by `getrefcount`. From Python 3.14 on, that would not hold of a variable given to it, so it
#: is given attributes.
_OWN_REFERENCES = 6


class NodeOwners:
    """Which counter made which autograd nodes, by autograd's sequence numbers.

    An entry, or mark, says that the nodes from its number up to the next entry's are its owner's.
    """

    __slots__ = ("numbers", "owners")

    def __init__(self) -> None:
        self.numbers: list[int] = []
        self.owners: list[TimeCounter | None] = []

    def add(self, owner: TimeCounter | None) -> None:
        self.numbers.append(next_node_number())
        self.owners.append(owner)

    def owner_of(self, number: int) -> TimeCounter | None:
        """The counter that made the node with this number; None before the first mark."""
        after = bisect_right(self.numbers, number)
        return self.owners[after - 1] if after else None


class ThreadClock:
    """One thread's timeline: the counter on which time is running, and since when."""

    __slots__ = (
        *("now", "idle", "counter", "since", "marks", "is_quick", "is_inside"),
        *("device_timer", "event", "observers", "pass_id", "resume", "describes_outputs", "steps"),
        *("entered", "counter_root", "is_skipping", "is_in_plain_pass", "output_watcher"),
    )

    def __init__(self, now: Callable[[], float]) -> None:
        self.now = now
        self.counter = self.idle = TimeCounter(None, OUTSIDE)
        self.since = 0.0
        self.marks: NodeOwners | None = None
        #: Whether a nested call may take the fast path: a plain switch between counters.
        self.is_quick = False
        #: The same for a backward hook. It holds from `switch_in_pass` until any other switch.
        self.is_in_plain_pass = False
        self.describes_outputs = True
        self.device_timer: DeviceTimer | None = None
        self.event: Any = None
        self.steps: StepLog | None = None
        #: Called with each counter before time starts to run on it.
        self.observers: list[Callable[[TimeCounter], None]] = []
        #: The rest is for decorated models; a subclass would slow `TimedCall.run` where both kinds
        #: run. First, the backward pass under way and the counter to return to.
        self.pass_id, self.resume = -1, self.idle
        #: Identifies the model call whose outputs that pass reached last.
        self.entered: object = None
        #: Where only some calls are timed: the root of the counters in use, and whether the call
        #: under way is an untimed one.
        self.counter_root: TreeNode | None = None
        self.is_skipping = False
        #: Whether a call of the model is under way.
        self.is_inside = False
        #: That call's `CallGraph`, if it records one.
        self.output_watcher: Any = None

    @property
    def is_plain(self) -> bool:
        """Whether a switch of counters needs only the clocks."""
        return not (self.observers or private.is_script_tracing())

    def switch(self, counter: TimeCounter) -> None:
        """Add the time since the last switch to the current counter, and start `counter`."""
        self.is_in_plain_pass = False
        if self.observers:
            for observer in self.observers:
                observer(counter)
        now, left = self.now(), self.counter
        spent = now - self.since
        left.host_s += spent
        self.since, self.counter = now, counter
        if self.marks:
            self.marks.add(counter)
        if counter.part is not left.part and self.steps:
            self.steps.switch(counter.part, now, self.device_timer)
        if self.device_timer:
            if self.event is not None:
                self.event = self.device_timer.lap(left, spent, self.event, counter is self.idle)
            elif counter is not self.idle:
                self.event = self.device_timer.event()

    def switch_in_pass(self, counter: TimeCounter) -> None:
        """Switch to a backward counter, and let later hooks take the fast path if they can."""
        self.switch(counter)
        self.is_in_plain_pass = not (self.observers or self.marks or self.device_timer)

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        outer = self.counter
        self.switch(self.idle)
        try:
            yield
        finally:
            self.switch(outer)

    def update_steps(self) -> None:
        """Bring the step log up to now."""
        if self.steps:
            self.steps.switch(self.counter.part, self.now(), self.device_timer)

    def abandon(self) -> None:
        """Stop, and drop the time of a counter that an error left running."""
        self.counter, self.event, self.pass_id = self.idle, None, -1
        self.is_in_plain_pass = False
        if self.steps:
            self.steps.skip()

    def counter_for(self, node: TreeNode) -> TimeCounter:
        """The counter for a call of `node` that starts now."""
        stage = self.counter.stage
        if stage == OUTSIDE and node.kind == "module":
            stage = nodes.LATER if node.counters[nodes.FIRST].calls else nodes.FIRST
        return node.counters[stage]

    def run(self, counter: TimeCounter, call: Call, args: Any, kwargs: Any) -> Any:
        """Time one call on `counter`."""
        outer, node = self.counter, counter.node
        counter.calls += 1
        self.switch(counter)
        try:
            value = call(*args, **kwargs)
        finally:
            self.switch(outer)
        wants_output = self.describes_outputs and counter.stage != BACKWARD
        # Under torch.jit.trace, reading a shape would add to the graph.
        if node and node.output is None and wants_output and not private.is_script_tracing():
            node.output = objects.output_label(value)
        counter.is_ready = True
        return value


class ThreadState(threading.local):
    def __init__(self, now: Callable[[], float], steps: StepLog | None = None) -> None:
        self.thread_clock = ThreadClock(now)
        self.thread_clock.steps = steps
        #: Autograd numbers its nodes per thread.
        self.marks = NodeOwners()


class ThreadClocks:
    """A statement's clock for each thread. Only `main`, the tracing thread's, has a fast path."""

    def __init__(self, session: Session) -> None:
        self._session, self._lock = session, threading.RLock()
        self.local = ThreadState(session.clock)
        self.main = self.local.thread_clock

    def is_tracing_thread(self) -> bool:
        return self.local.thread_clock is self.main

    def current(self) -> ThreadClock | None:
        """This thread's clock; `main` on an autograd thread; None on an unrelated thread."""
        own = self.local.thread_clock
        if own is self.main or self._session.is_on_worker():
            return own
        return self.main if private.backward_pass_id() != -1 else None

    def may_switch(self) -> bool:
        """Whether this is the tracing thread, or one that runs its backward pass."""
        return self.current() is self.main

    @contextlib.contextmanager
    def paused(self, clock: ThreadClock | None = None) -> Iterator[None]:
        """Keep nbtime's own work out of one thread's time, by default this thread's."""
        clock = clock or self.current() or self.main
        stopped = contextlib.nullcontext() if clock is self.main else clock.stopped()
        with self._lock, self._session.pause(), stopped:  # The session's pause stops `main`.
            yield


class TimedCall:
    """`run` makes one module's call, and `call` can go in its call slot, which held `inner`.

    The common case is inlined, since every function call and every extra object shows in the
    overhead. Anything else goes to `slow`. The module is held weakly, so that deleting it frees it
    at once.

    For a decorated model, `slot` is the `TimedSlot` that holds this in the module's `__dict__`; a
    module that takes over that `__dict__` calls it too. `by_root` gives its counters for
    each `ThreadClock.counter_root`.
    """

    __slots__ = (
        *("_local", "_counters", "_by_root", "_find", "_may_skip"),
        *("_inner", "_places", "_slow", "_slot", "is_watched", "has_side_branch"),
    )

    def __init__(
        self,
        find: weakref.ref[torch.nn.Module],
        inner: Call | None,
        places: ModuleNodes,
        local: Any,
        slow: Callable[[ModuleNodes, Call, Any, Any], Any],
        slot: Any = None,
        by_root: CountersByRoot | None = None,
    ) -> None:
        self._find: Any = find
        self._slot = slot
        self._inner, self._places, self._local, self._slow = inner, places, local, slow
        self._may_skip = inner is None and private.may_skip_hooks(find())
        self._counters = NEVER_READY if places.nodes[1:] else places.nodes[0].counters
        self._by_root: Any = by_root
        #: Whether a decorated model watches its output, and whether one has been seen that did not
        #: lead to the model's own. See `CallGraph`.
        self.is_watched, self.has_side_branch = slot is not None, False

    @private.never_compiled
    def _slow_call(self, args: Any, kwargs: Any) -> Any:
        if not is_dynamo_compiling():
            if (compiler := private.swap_frame_compiler(None)) is None:
                return self._slow(self._places, self._full_call(self._find()), args, kwargs)
            private.swap_frame_compiler(compiler)
        return (self._inner or getattr(self._find(), PLAIN_CALL))(*args, **kwargs)

    @private.never_compiled
    def _full_call(self, module: Any) -> Call:
        """The module's call, with its hooks."""
        call: Call = self._inner or getattr(module, PLAIN_CALL)
        watcher = self._local.thread_clock.output_watcher
        if watcher and (self.is_watched or private.has_forward_hooks(module)):
            return functools.partial(watcher.watch_output, self, call)
        return call

    @private.never_compiled
    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self._slow_call(args, kwargs)
        module = self._find()
        # Counting references rules out other holders faster than reading the caller's frame.
        if (
            (
                module is None
                or module.__dict__.get(CALL_SLOT) is not self._slot
                or getrefcount(self._slot) + getrefcount(module.__dict__) > _OWN_REFERENCES
            )
            and _getframe(1).f_locals.get("self", self) is not module
            and (borrowed := self._slot.call_of_copy())
        ):
            return borrowed(*args, **kwargs)
        return self.run(module, args, kwargs)

    @private.never_compiled
    def run(self, module: Any, args: Any, kwargs: Any) -> Any:
        clock = self._local.thread_clock
        outer, root = clock.counter, clock.counter_root
        counter = (self._counters if root is None else self._by_root[root])[outer.stage]
        if not (clock.is_quick and counter.is_ready):
            return self._slow_call(args, kwargs)
        own, marks = module.__dict__, clock.marks
        if (
            not self._may_skip
            or (marks and self.is_watched)
            or (own[_OWN_1] or own[_OWN_2] or own[_OWN_3] or own[_OWN_4])
            or (_GLOBAL_1 or _GLOBAL_2 or _GLOBAL_3 or _GLOBAL_4)
        ):
            call = self._full_call(module)
        else:  # torch would go straight to `forward` too. Doing so here saves a call.
            call = module.forward
        counter.calls += 1
        if clock.device_timer:
            clock.switch(counter)
            try:
                return call(*args, **kwargs)
            finally:
                clock.switch(outer)
        if marks:
            marks.numbers.append(next_node_number())
            marks.owners.append(counter)
        now = clock.now()
        outer.host_s += now - clock.since
        clock.since = now
        clock.counter = counter
        try:
            return call(*args, **kwargs) if kwargs or len(args) != 1 else call(args[0])
        finally:
            now = clock.now()
            counter.host_s += now - clock.since
            clock.since = now
            clock.counter = outer
            if marks:
                marks.numbers.append(next_node_number())
                marks.owners.append(outer)
