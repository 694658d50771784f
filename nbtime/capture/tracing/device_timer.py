"""Timing on a device's own clock."""

import collections
import threading
from typing import Any

import torch

from nbtime.capture.core import devices
from nbtime.capture.tracing.nodes import TimeCounter


def _has_passed(event: Any, wait: bool) -> bool:
    if wait:
        event.synchronize()
    return wait or event.query()


class DeviceTimer:
    """Events on one device. They are read once they have passed, so nothing waits for them."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream, self._can_capture = devices.stream_finder(device), devices.can_capture(device)
        self._pool: list[Any] = []
        self._laps = collections.deque[tuple[TimeCounter, float, Any, Any, bool]]()
        self._reading = threading.Lock()

    @property
    def unread(self) -> int:
        return len(self._laps)

    def event(self) -> Any:
        """Record an event. None while a graph is captured: the host's time then counts."""
        if self._can_capture and devices.is_capturing(self.device):
            return None
        try:
            event = self._pool.pop()
        except IndexError:
            event = devices.new_event(self.device)
        event.record(self._stream())
        return event

    def lap(self, counter: TimeCounter, host_s: float, start: Any, is_last: bool) -> Any:
        """End an interval now. Returns the event that starts the next, unless this is the last."""
        end = self.event()
        if end is not None:
            self._laps.append((counter, host_s, start, end, is_last))
        return None if is_last else end

    def read(self, wait: bool = False) -> None:
        """Add the intervals that the device has finished to their counters."""
        if devices.is_capturing(self.device):
            return
        laps, pool, passed = self._laps, self._pool, None
        with self._reading:
            while laps:
                counter, host_s, start, end, is_last = laps[0]
                # Most laps start at the event that ended the one before.
                if not (_has_passed(end, wait) and (start is passed or _has_passed(start, wait))):
                    return
                seconds = start.elapsed_time(end) / 1e3
                laps.popleft()
                counter.lag_s += seconds - host_s
                pool.append(start)
                if is_last:
                    pool.append(end)
                passed = None if is_last else end

    def between(self, start: Any, end: Any, wait: bool) -> float | None:
        """Seconds from one event to another; None if they have not both passed."""
        if devices.is_capturing(self.device):
            return None
        if not (_has_passed(end, wait) and _has_passed(start, wait)):
            return None
        return float(start.elapsed_time(end)) / 1e3

    def give_back(self, event: Any) -> None:
        self._pool.append(event)
