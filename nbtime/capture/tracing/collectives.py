"""Time spent in collectives, where a rank may be waiting for the others.

It stays with the row that it was spent in. A second account of that row says how much it was.
Between a decorated model's calls there is no row, and its steps keep the count.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import distributed
from torch.compiler import is_dynamo_compiling

from nbtime.capture.core import session
from nbtime.capture.distributed import peers
from nbtime.capture.torch_private import private, private_distributed
from nbtime.capture.tracing.steps.step_log import ModelSteps
from nbtime.capture.tracing.thread_clock import Call, ThreadClock


class _CollectiveDepth(threading.local):
    def __init__(self) -> None:
        #: The lanes whose wait is being timed. One collective may call another.
        self.waiting: set[ThreadClock] = set()


_thread = _CollectiveDepth()


def methods() -> list[tuple[type, str]]:
    """Those in which a rank waits for others. Outside a job, a future is no sign of one."""
    if not distributed.is_available():
        return []
    found = private_distributed.waiting_methods()
    found += [(distributed.Work, "wait"), (distributed.ProcessGroup, "monitored_barrier")]
    return [*found, (torch.Future, "wait")] if peers.is_distributed() else found


def timed(thread_clock: ThreadClock, call: Call, args: Any, kwargs: Any) -> Any:
    """Count the call as waiting, in the row that the lane is in."""
    node, device_timer = thread_clock.counter.node, thread_clock.device_timer
    if node is None and isinstance(thread_clock.steps, ModelSteps):
        return _between_calls(thread_clock, thread_clock.steps, call, args, kwargs)
    if node is None or thread_clock in _thread.waiting:
        return call(*args, **kwargs)
    start, event = thread_clock.clock(), device_timer.event() if device_timer else None
    try:
        _thread.waiting.add(thread_clock)
        return call(*args, **kwargs)
    finally:
        _thread.waiting.discard(thread_clock)
        spent, counter = thread_clock.clock() - start, node.waiting
        counter.calls += 1
        counter.host_s += spent
        if device_timer and event is not None:
            device_timer.lap(counter, spent, event, is_last=True)


def _between_calls(
    thread_clock: ThreadClock, steps: ModelSteps, call: Call, args: Any, kwargs: Any
) -> Any:
    is_timed = steps.wait_starts(thread_clock.clock(), thread_clock.device_timer)
    try:
        return call(*args, **kwargs)
    finally:
        if is_timed:
            steps.wait_ends(thread_clock.clock(), thread_clock.device_timer)


def until_pass_returns(thread_clock: ThreadClock, steps: ModelSteps) -> None:
    """Call it from a backward pass's callback. DDP's follows, and waits for the gradients."""
    if peers.is_distributed() and steps.wait_starts(
        thread_clock.clock(), thread_clock.device_timer
    ):
        private.after_backward_pass(
            lambda: steps.wait_ends(thread_clock.clock(), thread_clock.device_timer)
        )


class _HasThreadClocks(Protocol):
    @property
    def local(self) -> Any: ...


class _Listeners:
    """The tracers of decorated models, for which a few methods of torch's classes are wrapped.

    That happens only in a distributed job, and ends when the last of them is undecorated.
    """

    def __init__(self) -> None:
        self._tracers: weakref.WeakSet[_HasThreadClocks] = weakref.WeakSet()
        #: For each class and name, the method and its wrapper.
        self._wrapped: dict[tuple[type, str], tuple[Any, Call]] = {}

    def add(self, tracer: _HasThreadClocks) -> None:
        """At each timed call of the model, since it may have been sharded after the last."""
        if not peers.is_distributed() or session.is_measuring():
            return
        self._tracers.add(tracer)
        for cls, name in methods():
            if (cls, name) not in self._wrapped:
                method = vars(cls)[name]
                self._wrapped[cls, name] = method, self._wrapper(getattr(cls, name))
                setattr(cls, name, self._wrapped[cls, name][1])

    def remove(self, tracer: _HasThreadClocks) -> None:
        self._tracers.discard(tracer)
        if self._tracers or session.is_measuring():
            return
        for (cls, name), (method, wrapper) in list(self._wrapped.items()):
            if vars(cls)[name] is wrapper:  # Otherwise someone else's wrapper calls it.
                setattr(cls, name, method)
                del self._wrapped[cls, name]

    def _wrapper(self, method: Call) -> Call:
        @private.never_compiled
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            call: Callable[[], Any] = functools.partial(method, *args, **kwargs)
            for tracer in () if is_dynamo_compiling() else list(self._tracers):
                call = functools.partial(timed, tracer.local.thread_clock, call, (), {})
            return call()

        return functools.update_wrapper(wrapper, method)


listeners = _Listeners()
