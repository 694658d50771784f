"""The passing of time from one line to the next, with the observer's own time left out."""

import threading
from collections.abc import Callable
from typing import Any

from nbtime.capture.runtime import devices
from nbtime.capture.runtime.private import next_node_number
from nbtime.capture.tracing.accounts import Account
from nbtime.capture.tracing.lane import Marks, Stopwatch

#: After so many events the device is waited for, and they are used again.
MAX_EVENTS = 4096
#: With this many stretches of autograd nodes, the makers of the older half are forgotten.
MAX_MARKS = 200_000


class _Threads(threading.local):
    def __init__(self) -> None:
        #: Autograd counts its nodes per thread.
        self.marks = Marks()


class LineClock:
    """Time runs on `account` from `start` to the reading that is given to `charge`."""

    def __init__(self, clock: Callable[[], float], used: devices.Devices, first: Account) -> None:
        self.account = first
        self.is_running = False
        self.has_forgotten = False
        self._clock, self._used = clock, used
        self._since = 0.0
        self._local = _Threads()
        self._stopwatch = Stopwatch(used.with_events) if used.with_events else None
        self._event: Any = None
        self._laps = 0
        self.waits = bool(used.used) and not self.has_events
        self.read = self._wait_and_read if self.waits else clock

    @property
    def has_events(self) -> bool:
        return self._stopwatch is not None

    @property
    def marks(self) -> Marks:
        return self._local.marks

    def _wait_and_read(self) -> float:
        self._used.wait()
        return self._clock()

    def seconds(self, account: Account) -> float:
        """Known once the run has finished."""
        return max(account.lag_s, 0.0) if self.has_events else account.host_s

    def charge(self, now: float) -> None:
        self.account.host_s += now - self._since

    def start(self, account: Account) -> None:
        marks, number = self._local.marks, next_node_number()
        if marks.numbers and marks.numbers[-1] == number:
            marks.owners[-1] = account
        else:
            self._mark(marks, account)
        if self._stopwatch and (account is not self.account or self._event is None):
            self._lap(self._stopwatch, is_last=False)
        self.account = account
        self._since = self._clock()

    def stop(self) -> None:
        """For longer than a moment, so that the device's clock stops too."""
        self.is_running = False
        self.charge(self.read())
        if self._stopwatch and self._event is not None:
            self._lap(self._stopwatch, is_last=True)

    def resume(self, account: Account) -> None:
        self.start(account)
        self.is_running = True

    def switch(self, account: Account) -> None:
        self.is_running = False
        self.charge(self.read())
        self.resume(account)

    def finish(self) -> None:
        """Wait for the device, once the clock has stopped."""
        self._used.wait()
        if self._stopwatch:
            self._stopwatch.read(wait=True)
        self._local, self._laps = _Threads(), 0

    def _mark(self, marks: Marks, account: Account) -> None:
        if len(marks.numbers) >= MAX_MARKS:
            del marks.numbers[: MAX_MARKS // 2], marks.owners[: MAX_MARKS // 2]
            self.has_forgotten = True
        marks.add(account)

    def _lap(self, stopwatch: Stopwatch, is_last: bool) -> None:
        if devices.is_capturing(stopwatch.device):
            return
        self._laps += 1
        is_full = self._laps >= MAX_EVENTS
        event, self._event = self._event, None
        if event is not None:
            # With no host time to set against it, an account's lag is its time on the device.
            self._event = stopwatch.lap(self.account, 0.0, event, is_last or is_full)
        if is_full:
            stopwatch.read(wait=True)
            self._laps = 0
        if self._event is None and not is_last:
            self._event = stopwatch.event()
