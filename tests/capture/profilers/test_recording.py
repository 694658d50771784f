"""The real profiler, stopped and started again in the middle of the code."""

import collections
import os
import signal
import sys
import threading
import time

import pytest
import torch
from torch import nn
from torch.profiler import record_function
from torch.utils._python_dispatch import TorchDispatchMode

import nbtime
from nbtime.capture.core.session import Undo
from nbtime.capture.profilers.kineto import events, recording, restarts
from nbtime.capture.profilers.operators import waits
from tests.zoo import Calls

X = torch.ones(2, requires_grad=True)


@pytest.fixture
def stops(monkeypatch):
    """A break is due at every moment. Gives the list of chunks read."""
    monkeypatch.setattr(recording, "FIRST_CHUNK_S", 0)
    monkeypatch.setattr(recording, "LONGEST_CHUNK_S", 0)
    found, stop = [], events.Profile.stop
    monkeypatch.setattr(events.Profile, "stop", lambda self: found.append(1) or stop(self))
    return found


def calls(table):
    """Summed over shapes, whose rows come in the order of their times."""
    counts = collections.Counter()
    for row in table.rows:
        counts[row.op, row.module, row.phase] += row.calls
    return dict(counts)


def test_breaks_change_no_count(stops, monkeypatch):
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def loop():
        with record_function("round the whole loop"):
            for _ in range(3):
                optimizer.step(lambda: model(X).sum().backward())
                optimizer.zero_grad()
                X.grad = None

    broken = nbtime.measure(loop, ops=True, once=True).operators
    assert len(stops) > 9
    monkeypatch.setattr(recording, "FIRST_CHUNK_S", 1e9)
    assert calls(broken) == calls(nbtime.measure(loop, ops=True, once=True).operators)


def test_code_with_no_module_is_broken_too(stops):
    handler, threads, count = signal.getsignal(signal.SIGURG), threading.active_count(), [0]

    def loop():
        give_up = time.monotonic() + 60
        while len(stops) < 2 and time.monotonic() < give_up:
            count[0] += 1
            X.neg()
            sum(number for number in range(9))
            for _ in range(2000):
                pass

    (row,) = nbtime.measure(loop, ops=True, once=True).operators.rows
    assert len(stops) > 2 and row.calls == count[0]
    assert (signal.getsignal(signal.SIGURG), threading.active_count()) == (handler, threads)


def in_a_function(look):
    class Function(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: look() or x.clone())

    Function.apply(X)


def in_a_function_in_inference_mode(look):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return look() or x.clone()

    with torch.inference_mode():
        Function.apply(X)


def in_backward(look):
    y = X.neg()
    y.register_hook(lambda grad: look())
    torch.autograd.grad(y.sum(), X)


def in_a_packing_hook(look):
    with torch.autograd.graph.saved_tensors_hooks(lambda x: look() or x, lambda x: x):
        X.sin()


def in_a_dispatch_mode(look):
    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return look() or func(*args)

    with Mode():
        X.neg()


def in_a_module(look):
    with torch.no_grad():
        Calls(lambda self, x: look())(X)


@pytest.mark.parametrize(
    "place",
    [
        *(in_a_function, in_a_function_in_inference_mode),
        *(in_backward, in_a_packing_hook, in_a_dispatch_mode, in_a_module),
    ],
)
def test_no_break_comes_while_an_operator_runs(place):
    found, outermost = [], sys._getframe()
    place(lambda: found.append(restarts.is_safe(sys._getframe(), outermost)))
    assert set(found) == {place is in_a_module}


def test_the_profiler_writes_nothing_and_the_users_own_is_not_silenced(capfd, monkeypatch):
    monkeypatch.delenv("KINETO_LOG_LEVEL", raising=False)
    levels = []
    nbtime.operators(lambda: levels.append(os.environ.get("KINETO_LOG_LEVEL")))
    assert set(levels) == {None} and capfd.readouterr().err == ""
    lines = b"USDT:2026-01-02 03:04:05 6:7 Controller.cpp:8] start\nanother thread's\n"
    events._without_log_lines(os.write, 2, lines)
    assert capfd.readouterr().err == "another thread's\n"


def test_the_line_of_a_wait_is_sampled_from_another_thread():
    samples, undo = waits.LineSamples(), Undo()
    with undo.scope():
        samples.start(undo)
        start = time.time_ns()
        for _ in iter(lambda: len(samples._times) > 20, True):
            time.sleep(0.05)  # The wait.
        span = events.Span("wait", events.Kind.DRIVER, start, time.time_ns() - start)
    assert samples.line_during(span).code.endswith("# The wait.")
    assert samples.line_during(events.Span("earlier", events.Kind.DRIVER, 0, 9)) is None


def test_a_profiler_that_warms_up_is_refused_and_goes_on():
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=1)
    with torch.profiler.profile(schedule=schedule) as theirs:
        with pytest.raises(nbtime.UsageError, match="another profiler warms up"):
            nbtime.operators(X.neg)
        theirs.step()
        X.sin()
    assert "aten::sin" in [event.name for event in theirs.events()]
    assert [row.op for row in nbtime.operators(X.neg).rows] == ["aten::neg"]
