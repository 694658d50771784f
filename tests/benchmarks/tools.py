"""What the benchmarks share. Ratios are taken on a plain clock, not with the code under test."""

import contextlib
import random
import statistics
import time
from dataclasses import dataclass

import torch

#: The plain clock. The tests of the benchmarks put the fake one here.
clock = time.perf_counter
PERCENT = "{:.1%}".format


@dataclass
class Figure:
    what: str
    measured: str
    target: str = ""
    is_met: bool | None = None

    def __str__(self):
        outcome = {True: "met", False: "MISSED", None: ""}[self.is_met]
        return f"  {self.what:<58}{self.measured:>20}  {self.target:<16}{outcome}".rstrip()


def at_most(what, value, limit, spell="{:.3f}×".format):
    return Figure(what, spell(value), f"at most {spell(limit)}", bool(value <= limit))


def at_least(what, value, limit, spell):
    return Figure(what, spell(value), f"at least {spell(limit)}", bool(value >= limit))


def must_miss(fault, faulty, sound):
    """Whether a fault was caught. A miss shows nothing if the sound figure is a miss too."""
    what = f"    with {fault}"
    if not faulty.is_met and not sound.is_met:
        return Figure(what, faulty.measured, "misses anyway")
    return Figure(what, faulty.measured, "must miss", not faulty.is_met)


def seconds(function):
    start = clock()
    function()
    return clock() - start


def ratios_to_first(timers, rounds):
    """The median, over shuffled rounds, of each timer's seconds over the first's."""
    times, order = {name: [] for name in timers}, random.Random(0)
    for _ in range(rounds + 2):
        for name in order.sample(list(timers), len(timers)):
            times[name].append(timers[name]())
    first, *others = times
    return {
        name: statistics.median(
            b / a for a, b in zip(times[first][2:], times[name][2:], strict=True)
        )
        for name in others
    }


@contextlib.contextmanager
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def shell(**variables):
    from IPython.core.interactiveshell import InteractiveShell

    instance = InteractiveShell.instance()
    instance.extension_manager.load_extension("nbtime")
    instance.user_ns.update(variables)
    return instance
