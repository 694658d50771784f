"""Attributes time to the running line, leaving out the time of the trace function itself."""

import threading
from collections.abc import Callable
from typing import Any

from nbtime.capture.core import devices
from nbtime.capture.torch_private.private import next_node_number
from nbtime.capture.tracing.nodes import TimeCounter
from nbtime.capture.tracing.thread_clock import DeviceTimer, NodeOwners

#: After this many device events, nbtime waits for the device and reuses them.
MAX_EVENTS = 4096
#: At this many ranges of autograd nodes, the owners of the older half are dropped.
MAX_MARKS = 200_000


class _ThreadMarks(threading.local):
    def __init__(self) -> None:
        #: Autograd counts its nodes per thread.
        self.marks = NodeOwners()


class LineClock:
    """Adds the time from `start(counter)` to the next `add_time(now)` to that counter.

    It also notes which counter was current as each autograd node was made, for the backward pass.
    """

    def __init__(
        self, clock: Callable[[], float], used: devices.Devices, first: TimeCounter
    ) -> None:
        self.counter = first
        self.is_running = False
        self.has_forgotten = False
        self._clock, self._used = clock, used
        self._since = 0.0
        self._local = _ThreadMarks()
        self._device_timer = DeviceTimer(used.with_events) if used.with_events else None
        self._event: Any = None
        self._laps = 0
        self.has_events = self._device_timer is not None
        self.waits = bool(used.used) and not self.has_events
        self.read = self._wait_and_read if self.waits else clock

    @property
    def marks(self) -> NodeOwners:
        return self._local.marks

    def _wait_and_read(self) -> float:
        self._used.wait()
        return self._clock()

    def seconds(self, counter: TimeCounter) -> float:
        """A counter's time: on the device if events are used. Valid after `finish`."""
        return max(counter.lag_s, 0.0) if self.has_events else counter.host_s

    def add_time(self, now: float) -> None:
        self.counter.host_s += now - self._since

    def start(self, counter: TimeCounter) -> None:
        marks, number = self._local.marks, next_node_number()
        if marks.numbers and marks.numbers[-1] == number:
            marks.owners[-1] = counter
        else:
            self._mark(marks, counter)
        if self._device_timer and (counter is not self.counter or self._event is None):
            self._lap(self._device_timer, is_last=False)
        self.counter = counter
        self._since = self._clock()

    def stop(self) -> None:
        """Stop the host's clock and also the device's, for a longer pause."""
        self.is_running = False
        self.add_time(self.read())
        if self._device_timer and self._event is not None:
            self._lap(self._device_timer, is_last=True)

    def resume(self, counter: TimeCounter) -> None:
        self.start(counter)
        self.is_running = True

    def switch(self, counter: TimeCounter) -> None:
        self.is_running = False
        self.add_time(self.read())
        self.resume(counter)

    def finish(self) -> None:
        """Wait for the device, once the clock has stopped."""
        self._used.wait()
        if self._device_timer:
            self._device_timer.read(wait=True)
        self._local, self._laps = _ThreadMarks(), 0

    def _mark(self, marks: NodeOwners, counter: TimeCounter) -> None:
        if len(marks.numbers) >= MAX_MARKS:
            del marks.numbers[: MAX_MARKS // 2], marks.owners[: MAX_MARKS // 2]
            self.has_forgotten = True
        marks.add(counter)

    def _lap(self, device_timer: DeviceTimer, is_last: bool) -> None:
        if devices.is_capturing(device_timer.device):
            return
        self._laps += 1
        is_full = self._laps >= MAX_EVENTS
        event, self._event = self._event, None
        if event is not None:
            # With no host time to subtract, a counter's lag is its time on the device.
            self._event = device_timer.lap(self.counter, 0.0, event, is_last or is_full)
        if is_full:
            device_timer.read(wait=True)
            self._laps = 0
        if self._event is None and not is_last:
            self._event = device_timer.event()
