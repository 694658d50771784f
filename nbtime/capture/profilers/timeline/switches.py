"""A compact log of a thread clock's switches, with their times on the host and on each device."""

import collections
import math
import threading
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from nbtime.capture.core import devices
from nbtime.capture.tracing.nodes import TimeCounter

#: Reading an event costs the host time, so a run with fewer switches reads none until it is over.
UNREAD_EVENTS = 2048


class DeviceClock:
    """Records when a device's current stream reached each switch, in seconds from the first."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        #: NaN for a switch made while a graph was being captured.
        self._times = array("d")
        self._unread: collections.deque[tuple[int, Any]] = collections.deque()
        self._pool: list[Any] = []
        self._last_read: Any = None
        self._elapsed_s = 0.0
        #: Autograd has a thread for each device.
        self._lock = threading.Lock()

    def mark(self) -> None:
        with self._lock:
            self._times.append(math.nan)
            if devices.is_capturing(self.device):
                return
            if len(self._unread) >= UNREAD_EVENTS and self._unread[0][1].query():
                self._read_oldest()
            event = self._pool.pop() if self._pool else devices.new_event(self.device)
            self._unread.append((len(self._times) - 1, devices.record(event, self.device)))

    def _read_oldest(self) -> None:
        position, event = self._unread.popleft()
        # From event to event, since a long interval in single precision loses its microseconds.
        if self._last_read is not None:
            self._elapsed_s += self._last_read.elapsed_time(event) / 1e3
            self._pool.append(self._last_read)
        self._times[position], self._last_read = self._elapsed_s, event

    def times(self) -> Sequence[float]:
        """The time of each switch. Waits for any event that has not completed."""
        while self._unread:
            self._unread[0][1].synchronize()
            self._read_oldest()
        return self._times


class SwitchLog:
    """The switches of one run, in 12 bytes each and 8 more for each device."""

    def __init__(self, clock: Callable[[], float], timed: Sequence[torch.device] = ()) -> None:
        self._clock = clock
        self.host_times = array("d")
        self.device_clocks = [DeviceClock(device) for device in timed]
        #: Twice the counter's index in `_counters`, plus one where the switch starts a call.
        self._codes = array("I")
        self._counters: list[TimeCounter] = []
        #: For each counter, its even code and its calls at the last switch to it.
        self._known: dict[TimeCounter, list[int]] = {}

    def add(self, counter: TimeCounter) -> None:
        known = self._known.get(counter)
        if known is None:
            known = self._known[counter] = [2 * len(self._counters), 0]
            self._counters.append(counter)
        self._codes.append(known[0] + (known[1] != counter.calls))
        known[1] = counter.calls
        for device_clock in self.device_clocks:
            device_clock.mark()
        self.host_times.append(self._clock())

    def switches(self) -> Iterator[tuple[TimeCounter, bool]]:
        """Each counter that the clock switched to, and whether that started a call."""
        return ((self._counters[code // 2], code % 2 == 1) for code in self._codes)
