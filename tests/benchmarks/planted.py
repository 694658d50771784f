"""The rows of a tree, against the same rows timed by the model itself with nbtime absent."""

import itertools
import statistics

import torch
from torch import nn

import nbtime
from nbtime import units
from tests.benchmarks import faults, tools
from tests.benchmarks.tools import PERCENT, Figure, at_most, must_miss
from tests.zoo import cost

FORWARD, BACKWARD = "forward_self_s", "backward_self_s"
ROUNDS = 5
STEPS = 50


class _SlowBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, layer):
        ctx.layer = layer
        return x

    @staticmethod
    def backward(ctx, grad):
        ctx.layer.backward_start = tools.clock()
        cost(ctx.layer.planted_ms[BACKWARD])
        return grad, None


class Planted(nn.Module):
    """Waits for a fixed time each way, and notes on the plain clock how its last step went."""

    def __init__(self, forward_ms, backward_ms, *children):
        super().__init__()
        self.planted_ms = {FORWARD: forward_ms, BACKWARD: backward_ms}
        self.inner = nn.ModuleList(children)
        self.call_s = self.backward_start = None

    def timed_call(self, x):
        start = tools.clock()
        x = self(x)
        self.call_s = tools.clock() - start
        return x

    def forward(self, x):
        for child in self.inner:
            x = child.timed_call(x)
        cost(self.planted_ms[FORWARD])
        return _SlowBackward.apply(x, self)


class Experiment:
    """Each way of timing gives seconds per step, by a row's path and column."""

    def __init__(self):
        self.model = Planted(2, 3, Planted(1, 2), Planted(3, 4, Planted(5, 1)), Planted(4, 5))
        self.layers = {p: m for p, m in self.model.named_modules() if isinstance(m, Planted)}
        self.planted = {
            (path, column): ms / 1e3
            for path, layer in self.layers.items()
            for column, ms in layer.planted_ms.items()
        }
        self._x = torch.ones(2, requires_grad=True)
        self._backward_end = None

    def step(self):
        x = self._x.clone()
        x.register_hook(self._end_backward)
        self.model.timed_call(x).sum().backward()

    def _end_backward(self, grad):
        self._backward_end = tools.clock()

    def _stamped_step(self):
        self.step()
        times = {
            (path, FORWARD): layer.call_s - sum(child.call_s for child in layer.inner)
            for path, layer in self.layers.items()
        }
        starts = sorted((layer.backward_start, path) for path, layer in self.layers.items())
        for (start, path), (end, _) in itertools.pairwise([*starts, (self._backward_end, None)]):
            times[path, BACKWARD] = end - start
        return times

    def untraced(self):
        return _medians([self._stamped_step() for _ in range(STEPS)])

    def traced(self):
        return self._rows(nbtime.profile(self.step), steps=1)

    def decorated(self):
        nbtime.decorate(self.model)
        try:
            for _ in range(STEPS):
                self.step()
            return self._rows(nbtime.tree(self.model), STEPS)
        finally:
            nbtime.undecorate(self.model)

    def _rows(self, tree, steps):
        records = {record["path"]: record for record in tree.to_records()}
        return {(path, column): records[path][column] / steps for path, column in self.planted}


def _medians(tables):
    return {row: statistics.median(table[row] for table in tables) for row in tables[0]}


def _worst_error(name, times, truth):
    error = max(abs(times[row] / truth[row] - 1) for row in truth)
    return at_most(name, error, 0.05, PERCENT)


def planted_tree():
    """worst error over the rows, with 1 to 5 ms planted forward and backward"""
    experiment = Experiment()
    ways = {"%modeltree": experiment.traced, "decorate": experiment.decorated}
    untraced, sound, faulty = [], {name: [] for name in ways}, {name: [] for name in ways}
    for _ in range(ROUNDS):
        untraced.append(experiment.untraced())
        for name, way in ways.items():
            sound[name].append(way())
            with faults.slow_backward_switches(ms=0.1):
                faulty[name].append(way())
    truth = _medians(untraced)
    torchs_cost = max(truth[row] - planted for row, planted in experiment.planted.items())
    yield Figure("the most that torch adds to a row, untraced", units.seconds(torchs_cost))
    for name in ways:
        figure = _worst_error(name, _medians(sound[name]), truth)
        yield figure
        yield must_miss(
            "100 µs in every backward switch",
            _worst_error(name, _medians(faulty[name]), truth),
            figure,
        )


ALL = [planted_tree]
