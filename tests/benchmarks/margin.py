"""`compare(..., margin=0.1)` as a test uses it: against a baseline that was saved and loaded."""

import contextlib
import os
import random
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import torch
from torch import nn

import nbtime
from nbtime.results import comparability
from nbtime.stats import verdicts
from tests.benchmarks.tools import Figure, at_least, at_most, must_miss, one_thread
from tests.zoo import Layer

TRIALS = 20
MARGIN = 0.1
BUDGET_S = 0.25
#: Units of work in a layer, as it was and with the planted 20%.
USUAL, SLOW = 5, 6


class Waits(Layer):
    def __init__(self, units):
        super().__init__(forward_ms=0.2 * units)


class Products(nn.Module):
    def __init__(self, units):
        super().__init__()
        self.units, self.linear, self.act = units, nn.Linear(256, 256), nn.GELU()

    def forward(self, x):
        for _ in range(self.units):
            y = self.act(self.linear(x))
        return y


def _call(layer, *units):
    model, x = nn.Sequential(*map(layer, units)), torch.randn(64, 256)
    return lambda: model(x)


def _is_slower(pair, without_verdict):
    try:
        return bool(nbtime.compare(*pair, margin=MARGIN).slower)
    except nbtime.UsageError:  # No verdict, as on a busy machine.
        return without_verdict


def _failures(pairs, without_verdict=False):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A warning fails no test, so it catches nothing.
        return sum(_is_slower(pair, without_verdict) for pair in pairs)


def _trials(measure, layer, plantings):
    """For each planting, every trial's baseline and result. Each builds its model anew."""
    pairs = {name: [] for name in plantings}
    with tempfile.TemporaryDirectory() as folder, one_thread():
        path = Path(folder, "baseline.json")
        for _ in range(TRIALS):
            measure(_call(layer, *[USUAL] * 4), budget=BUDGET_S).save(path)
            for name, units in plantings.items():
                result = measure(_call(layer, *units), budget=BUDGET_S)
                pairs[name].append((nbtime.load(path), result))
    return pairs


def _margin_ignored():
    return mock.patch.object(verdicts, "by_margin", lambda a, b, _: verdicts.unpaired(a, b).verdict)


def _figures(layer):
    whole = {"20% more in every layer": [SLOW] * 4, "unchanged": [USUAL] * 4}
    one = {"20% more in one layer of four": [USUAL, SLOW, USUAL, USUAL]}
    for kind, measure, plantings in (
        ("timing", nbtime.measure, whole),
        ("tree", nbtime.profile, one | whole),
    ):
        trials = _trials(measure, layer, plantings)
        unchanged = trials.pop("unchanged")
        ratios = sorted(nbtime.compare(*pair, MARGIN).rows[0].ratio for pair in unchanged)
        yield Figure(
            f"{kind}: unchanged, over its baseline", f"{ratios[0]:.2f}× to {ratios[-1]:.2f}×"
        )
        failed = _failures(unchanged, without_verdict=True)  # The error fails a test too.
        yield at_most(f"{kind}: unchanged, fails", failed, 1, str)
        for name, pairs in trials.items():
            figure = at_least(f"{kind}: {name}, caught", _failures(pairs), 19, str)
            yield figure
            with _margin_ignored():
                faulty = at_least(figure.what, _failures(pairs), 19, str)
            yield must_miss("the margin ignored", faulty, figure)


def margin_on_waits():
    """20 trials of margin=0.1 against a saved baseline, on four layers that each wait 1 ms"""
    yield from _figures(Waits)


def margin_on_tensors():
    """20 trials of margin=0.1 against a saved baseline, on four layers of matrix products"""
    yield from _figures(Products)


@contextlib.contextmanager
def _busy_processes(count):
    spin = [sys.executable, "-S", "-c", "while True: pass"]
    processes = [subprocess.Popen(spin) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def _timed(units, busy=0):
    with _busy_processes(busy), one_thread():
        return nbtime.measure(_call(Products, *[units] * 4), budget=BUDGET_S)


def _reloaded(result):
    with tempfile.TemporaryDirectory() as folder:
        result.save(path := Path(folder, "baseline.json"))
        return nbtime.load(path)


def busy_machine():
    """40 trials of margin=0.1 on matrix products, with busy processes coming and going, or none"""
    draw, counts = random.Random(0).choice, (0, 0, os.cpu_count(), 2 * os.cpu_count())
    pairs = [
        (_reloaded(_timed(USUAL, draw(counts))), _timed(USUAL, draw(counts))) for _ in range(40)
    ]
    yield (figure := at_most("unchanged code called slower", _failures(pairs), 1, str))
    with mock.patch.object(comparability, "_figure", lambda *_: 0.0):
        faulty = at_most("", _failures(pairs), 1, str)
    yield must_miss("the machine ignored", faulty, figure)
    pairs = [(_reloaded(_timed(USUAL)), _timed(SLOW)) for _ in range(40)]
    yield (figure := at_least("20% more work caught when quiet", _failures(pairs), 38, str))
    with _margin_ignored():
        yield must_miss("the margin ignored", at_least("", _failures(pairs), 38, str), figure)


ALL = [margin_on_waits, margin_on_tensors, busy_machine]
