"""Run by tests/capture/profilers/test_lines.py in a process of their own."""

import sys
import threading

import pytest
import torch
from pytest import approx
from torch.utils.checkpoint import checkpoint

import nbtime
from nbtime.capture.core import devices
from nbtime.capture.profilers.lines import line_clock
from tests.devices import simulated
from tests.line_tables import costly, helpers_are_a_library, topics  # noqa: F401
from tests.zoo import MS, cost

LIBRARY = simulated.install()


@pytest.fixture(autouse=True)
def timeline(clock):
    simulated.timeline = simulated.Timeline(clock)
    return simulated.timeline


@pytest.fixture
def x():
    return torch.randn(4, 4).to("sim").requires_grad_()


def lines(function):
    return nbtime.measure(function, lines=True, repeat=1).lines


def test_a_kernel_goes_to_the_line_that_launches_it_and_not_the_one_that_waits(x):
    def run():
        y = x @ x
        cost(1)
        y = y @ x @ x
        y.cpu()
        cost(2)

    table = lines(run)
    assert costly(table, "self_s") == {"y = x @ x": 5, "y = y @ x @ x": 10, "cost(2)": 2}
    assert (table.total_s, table.unobserved_s) == approx([17 * MS] * 2, rel=1e-4)
    shown = " ".join(repr(table).split())
    assert table.notes == [] and "17.0 ms per run" in shown and "lines timed on the device" in shown


@pytest.mark.parametrize("reentrant", [False, True])
def test_backward_is_followed_on_autograds_thread_which_is_then_left_alone(x, reentrant):
    def block(y):
        y = y @ x
        return y.sin()

    def run():
        y = checkpoint(block, x, use_reentrant=reentrant)
        y = y @ x.detach()
        y.sum().backward()

    assert costly(lines(run), "self_s", "forward_s", "backward_s") == {
        "y = checkpoint(block, x, use_reentrant=reentrant)": (0, 5, 15),
        "y = y @ x.detach()": (10, 5, 5),
        "y = y @ x": (20, 5, 15),
    }
    seen, y = [], x @ x
    y.register_hook(lambda _: seen.append((threading.current_thread(), sys.gettrace())))
    y.sum().backward()
    assert seen[0][0] is not threading.current_thread() and seen[0][1] is None


def test_a_long_loop_uses_few_events(x, timeline, monkeypatch):
    monkeypatch.setattr(line_clock, "MAX_EVENTS", 16)

    def run():
        for _ in range(100):
            x @ x

    assert costly(nbtime.measure(run, lines=True, once=True).lines, "self_s") == {"x @ x": 500}
    assert timeline.events <= 20


def test_without_events_each_line_is_waited_for(x, monkeypatch):
    monkeypatch.setattr(devices, "has_events", lambda device: False)

    def run():
        x @ x
        cost(0.5)

    table = lines(run)
    assert costly(table, "self_s") == {"x @ x": 5, "cost(0.5)": 0.5}
    assert topics(table) == [("waited-at-modules", "")]


def test_a_device_found_during_the_only_run_gives_launch_times():
    make = eval("lambda: torch.ones(2, 2).to('s' + 'im'[:2].lower())")
    table = nbtime.measure(lambda: make() @ make(), lines=True, once=True).lines
    assert topics(table) == [("launch-times", "")]
