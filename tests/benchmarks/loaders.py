"""A training step that waits for its batches, beside a plain clock over the same loop."""

import queue
import threading
import time
import warnings
from unittest import mock

import torch
from torch import nn

import nbtime
from nbtime.capture.benchmark.sampling.rounds import Rounds
from tests.benchmarks.tools import PERCENT, Figure, at_least, must_miss, one_thread, seconds

TRIALS, LOAD_S, PLAIN_STEPS = 20, 0.02, 48


class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        time.sleep(LOAD_S)
        return torch.randn(8)


def _prefetched(batches):
    ready, is_over = queue.Queue(4), threading.Event()

    def fill():
        while not is_over.is_set():
            ready.put(next(batches))

    (thread := threading.Thread(target=fill, daemon=True)).start()
    try:
        while True:
            yield ready.get()
    finally:
        is_over.set()
        while not ready.empty():
            ready.get()
        thread.join()


def _loader(workers):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # More workers than cores.
        return iter(torch.utils.data.DataLoader(Slow(), num_workers=workers))


def _errors(batches, trials):
    """Timings and trees take turns."""
    model = nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step():
        optimizer.zero_grad()
        model(next(batches)).mean().backward()
        optimizer.step()

    def steps(count):
        for _ in range(count):
            step()

    steps(12)  # Use up what was prefetched.
    plain = seconds(lambda: steps(PLAIN_STEPS)) / PLAIN_STEPS
    for trial in range(trials):
        read = nbtime.profile(step).total_s if trial % 2 else nbtime.measure(step).median
        yield abs(read / plain - 1)


def _within(what, errors):
    return at_least(what, sum(error <= 0.1 for error in errors) / len(errors), 0.95, PERCENT)


def loader_fed_steps():
    """20 trials of a step whose batches take 20 ms: the share within 10% of a plain clock"""
    loaders = {"a prefetch thread": lambda: _prefetched(_loader(0))}
    loaders |= {f"{n} workers": lambda n=n: _loader(n) for n in (0, 2, 4)}
    with one_thread():
        for name, make in loaders.items():
            errors = list(_errors(make(), TRIALS))
            yield (figure := _within(name, errors))
            yield Figure("    worst error", PERCENT(max(errors)))
        with (
            mock.patch.object(Rounds, "are_sustained", lambda _: False),
            mock.patch.object(Rounds, "_check_for_slow_calls", lambda _: None),
        ):
            faulty = _within("", list(_errors(_loader(4), 4)))
    yield must_miss("no sustained sampling", faulty, figure)


ALL = [loader_fed_steps]
