"""Timing collectives, in which a rank may be waiting for the others.

The time stays in the row that it was spent in, and also goes to that row's `waiting` counter.
Between a decorated model's calls there is no row, so its step log records the time.
"""

import threading
from typing import Any

import torch
from torch import distributed

from nbtime.capture.distributed import peers
from nbtime.capture.torch_private import private, private_distributed
from nbtime.capture.tracing.steps.step_log import StepLog
from nbtime.capture.tracing.thread_clock import Call, ThreadClock


class _CollectiveDepth(threading.local):
    def __init__(self) -> None:
        #: The clocks whose wait is being timed. One collective may call another.
        self.waiting: set[ThreadClock] = set()


_thread = _CollectiveDepth()


def methods() -> list[tuple[type, str]]:
    """The methods in which a rank waits for others. A future counts only in a distributed job."""
    if not distributed.is_available():
        return []
    found = private_distributed.waiting_methods()
    found += [(distributed.Work, "wait"), (distributed.ProcessGroup, "monitored_barrier")]
    return [*found, (torch.Future, "wait")] if peers.is_distributed() else found


def timed(clock: ThreadClock, call: Call, args: Any, kwargs: Any) -> Any:
    """Make the call, and count it as waiting in the clock's current row."""
    node, device_timer = clock.counter.node, clock.device_timer
    if node is None and (steps := clock.steps) and steps.wait_starts(clock.now(), device_timer):
        try:
            return call(*args, **kwargs)
        finally:
            steps.wait_ends(clock.now(), clock.device_timer)
    if node is None or clock in _thread.waiting:
        return call(*args, **kwargs)
    start, event = clock.now(), device_timer.event() if device_timer else None
    try:
        _thread.waiting.add(clock)
        return call(*args, **kwargs)
    finally:
        _thread.waiting.discard(clock)
        spent, counter = clock.now() - start, node.waiting
        counter.calls += 1
        counter.host_s += spent
        if device_timer and event is not None:
            device_timer.lap(counter, spent, event, is_last=True)


def until_pass_returns(clock: ThreadClock, steps: StepLog) -> None:
    """From a backward pass's callback, time the later ones: DDP's waits for the gradients."""
    if peers.is_distributed() and steps.wait_starts(clock.now(), clock.device_timer):
        private.after_backward_pass(lambda: steps.wait_ends(clock.now(), clock.device_timer))
