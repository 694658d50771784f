"""The line table on the real clock: planted costs, line_profiler's verdict, and its own cost."""

import statistics
import time

import torch
from torch import nn

import nbtime
from nbtime import units
from tests.benchmarks import faults
from tests.benchmarks.tools import PERCENT, Figure, at_most, must_miss, one_thread, seconds
from tests.zoo import MS, small_gpt2

TIMES = "{:.2f}×".format


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)

    def forward(self, x, loops):
        length = x.shape[1]
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        mask = torch.zeros(length, length)
        for i in range(length if loops else 0):
            for j in range(i + 1, length):
                mask[i, j] = -torch.inf
        return torch.softmax(q @ k.mT + mask, -1) @ v


def lines_of(function):
    with one_thread():
        return nbtime.measure(function, lines=True, repeat=7).lines


class SlowBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, ms):
        ctx.ms = ms
        return x

    @staticmethod
    def backward(ctx, grad):
        time.sleep(ctx.ms * MS)
        return grad, None


def _plain_sleep(ms):
    return statistics.median(seconds(lambda: time.sleep(ms * MS)) for _ in range(7))


def _planted_errors():
    x = torch.ones(2, requires_grad=True)

    def step():
        time.sleep(2 * MS)
        y = SlowBackward.apply(x, 8)
        time.sleep(5 * MS)
        y = SlowBackward.apply(y, 3)
        time.sleep(4 * MS)
        y = SlowBackward.apply(y, 6)
        y.sum().backward()

    rows = [row for row in lines_of(step).rows if row.function == "step"]
    planted = {"forward_s": (rows[0:6:2], (2, 5, 4)), "backward_s": (rows[1:6:2], (8, 3, 6))}
    for column, (lines, costs) in planted.items():
        pairs = zip(lines, costs, strict=True)
        errors = [abs(getattr(row, column) / _plain_sleep(ms) - 1) for row, ms in pairs]
        yield at_most(f"the worst line's error in {column}", max(errors), 0.05, PERCENT)


def _busy_wait_error():
    def step():
        end = time.perf_counter() + 5 * MS
        while time.perf_counter() < end:
            pass

    return abs(lines_of(step).total_s / (5 * MS) - 1)


def planted_lines():
    """sleeps of 2 to 8 ms beside a plain clock, in lines that do as little else as they can"""
    forward, backward = _planted_errors()
    yield from (forward, backward)
    yield Figure("a busy wait's error, which is a known limit", PERCENT(_busy_wait_error()))
    with faults.lines_without_marks():
        yield must_miss("no marks for the lines", list(_planted_errors())[1], backward)


def _line_profilers_top(call):
    from line_profiler import LineProfiler

    profiler = LineProfiler(Attention.forward)
    with one_thread():
        for _ in range(5):
            profiler.runcall(call)
    [timings] = profiler.get_stats().timings.values()
    return max(timings, key=lambda timing: timing[2])[0]


def top_line():
    """the costliest line of an attention layer, beside line_profiler's"""
    model, x = Attention(256), torch.randn(4, 64, 256)
    for what, loops in (("with a mask built by a loop", True), ("without", False)):

        def call(loops=loops):
            return model(x, loops)

        ours = max(lines_of(call).rows, key=lambda row: row.self_s).line
        theirs = _line_profilers_top(call)
        yield Figure(what, f"line {ours}", f"line {theirs}", ours == theirs)


def observing_lines():
    """what observing costs, and how much of that stays in the lines; one thread"""
    model, ids = small_gpt2(), torch.randint(2000, (2, 64))
    attention, x = Attention(256), torch.randn(4, 64, 256)

    def python_loop():
        total = 0
        for i in range(10_000):
            total += i

    cases = {
        "a small GPT-2, forward and backward": lambda: model(ids, labels=ids).loss.backward(),
        "a mask built by a loop": lambda: attention(x, True),
        "a loop that adds integers": python_loop,
    }
    for what, function in cases.items():
        table = lines_of(function)
        yield Figure(f"{what}: the run", TIMES(table.observed_s / table.unobserved_s))
        yield Figure("    the sum of its lines", TIMES(table.total_s / table.unobserved_s))
    each_s = (table.total_s - table.unobserved_s) / sum(row.calls for row in table.rows)
    yield Figure("    added to each line that runs", units.seconds(each_s))


ALL = [planted_lines, top_line, observing_lines]
