"""How fast and how busy the machine is while code is sampled."""

import contextlib
import os
from collections.abc import Callable
from statistics import median

import torch

from nbtime.capture.torch_private import private

#: The reference workload: multiply-adds of a vector that fits in the cache. torch runs so short an
#: elementwise operator on one thread. A matrix product of any size may use several, and on a busy
#: machine would then wait milliseconds for them.
ELEMENTS, OPERATIONS = 8192, 80
#: It is timed between samples, no more often than this.
EVERY_S = 0.02


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def seconds_waited(thread: str = "thread-self") -> float | None:
    """For how long a thread has been ready to run with no CPU free. Linux only."""
    try:
        with open(f"/proc/{thread}/schedstat", "rb", 0) as file:
            return int(file.read().split()[1]) / 1e9
    except OSError:
        return None


def waits_by_thread() -> dict[str, float]:
    waits = {}
    with contextlib.suppress(OSError):
        tasks = os.listdir("/proc/self/task")
        waits = {task: seconds_waited(f"self/task/{task}") for task in tasks}
    return {task: waited for task, waited in waits.items() if waited is not None}


def longest_wait_since(before: dict[str, float]) -> float:
    """The most that any thread has waited for a CPU since `waits_by_thread` gave `before`."""
    return max([0.0, *(s - before.get(task, 0) for task, s in waits_by_thread().items())])


class Machine:
    """Times a reference workload between samples, and reads CPU waits. `clock` includes pauses."""

    @private.without_modes
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self._start, self._waited = clock, clock(), waits_by_thread()
        self._readings: list[float] = []
        self._due = self._start
        self._vectors = torch.ones(2, ELEMENTS, dtype=torch.float32, device="cpu").unbind()

    @property
    def is_due(self) -> bool:
        return self._clock() >= self._due

    @private.without_modes
    def time_reference(self) -> None:
        factor, total = self._vectors
        total.addcmul_(factor, factor)
        start = self._clock()
        for _ in range(OPERATIONS):
            total.addcmul_(factor, factor)
        self._readings.append(self._clock() - start)
        self._due = self._clock() + EVERY_S

    def conditions(self) -> dict[str, float]:
        """Entries for a result's environment; none if the workload does not advance the clock."""
        if not self._readings or median(self._readings) < 1e-6:
            return {}
        found = {"reference_s": median(self._readings)}
        if self._waited:
            found["cpu_wait"] = longest_wait_since(self._waited) / (self._clock() - self._start)
        return found
