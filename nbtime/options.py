"""The settings of a measurement, checked before anything runs."""

import numbers
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from nbtime.errors import UsageError
from nbtime.units import is_number

MAX_THREADS = 1024


@dataclass(frozen=True, kw_only=True)
class Options:
    number: int | None = None
    repeat: int | None = None
    budget: float = 1.0
    max_call: float = 5.0
    once: bool = False
    device: str | torch.device | None = None
    threads: tuple[int, ...] = ()
    cold: bool = False
    ops: bool = False
    memory: bool = False
    backward: bool = False
    samples: int | None = None
    depth: int | None = None

    def __post_init__(self) -> None:
        for name, least in (("number", 1), ("repeat", 1), ("samples", 1), ("depth", 0)):
            if (value := getattr(self, name)) is not None:
                check_count(name, value, least)
        for count in self.threads:
            check_count("threads", count, 1)
            if count > MAX_THREADS:
                raise UsageError(f"threads must be at most {MAX_THREADS}, not {count}.")
        if not (is_number(self.budget) and self.budget > 0):
            raise UsageError(f"budget must be a positive number of seconds, not {self.budget!r}.")
        if not (isinstance(self.max_call, int | float) and self.max_call > 0):
            raise UsageError(
                f"max-call must be a positive number of seconds, not {self.max_call!r}."
            )
        if self.once and {self.number, self.repeat} - {None, 1}:
            raise UsageError("once runs the code a single time: leave out the number and repeat.")


def check_count(name: str, value: object, least: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise UsageError(f"{name} must be a whole number of {least} or more, not {value!r}.")


def thread_counts(threads: int | Iterable[int] | None) -> tuple[int, ...]:
    if threads is None:
        return ()
    counts = threads if isinstance(threads, Iterable) else [threads]
    return tuple(dict.fromkeys(int(n) if isinstance(n, numbers.Integral) else n for n in counts))
