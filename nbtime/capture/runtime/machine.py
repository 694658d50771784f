"""How fast and how busy the machine is while code is sampled."""

import contextlib
import os
from collections.abc import Callable
from statistics import median

import torch

from nbtime.capture.runtime import private

#: The reference is so many products of matrices that fit in the cache and need one thread.
SIDE, PRODUCTS = 48, 40
#: It is timed between samples, no more often than this.
EVERY_S = 0.02


def seconds_waited(is_of_this_thread: bool = False) -> float | None:
    """For how long the process's threads have been ready to run with no CPU free. Linux only."""
    try:
        tasks = ["thread-self"] if is_of_this_thread else os.listdir("/proc/self/task")
    except OSError:
        return None
    waits = []
    for task in tasks:
        folder = task if is_of_this_thread else f"self/task/{task}"
        with contextlib.suppress(OSError), open(f"/proc/{folder}/schedstat", "rb", 0) as file:
            waits.append(int(file.read().split()[1]) / 1e9)
    return sum(waits) if waits else None


class Machine:
    """`clock` includes pauses."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self._start, self._waited = clock, clock(), seconds_waited()
        self._readings: list[float] = []
        self._due = self._start
        with private.without_modes():
            self._matrices = torch.ones(2, SIDE, SIDE, dtype=torch.float32, device="cpu").unbind()

    @property
    def is_due(self) -> bool:
        return self._clock() >= self._due

    def time_reference(self) -> None:
        factor, product = self._matrices
        with private.without_modes():
            product.addmm_(factor, factor, beta=0)
            start = self._clock()
            for _ in range(PRODUCTS):
                product.addmm_(factor, factor, beta=0)
            self._readings.append(self._clock() - start)
        self._due = self._clock() + EVERY_S

    def conditions(self) -> dict[str, float]:
        """For a result's environment. A clock that the products do not move can tell nothing."""
        if not self._readings or median(self._readings) < 1e-6:
            return {}
        found, waited = {"reference_s": median(self._readings)}, seconds_waited()
        if waited is not None and self._waited is not None:
            found["cpu_wait"] = max(waited - self._waited, 0) / (self._clock() - self._start)
        return found
