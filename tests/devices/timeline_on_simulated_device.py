"""Run by tests/capture/profilers/test_timeline.py in a process of their own."""

import pytest
import torch
from torch import nn

import nbtime
from nbtime.capture.core import devices
from nbtime.capture.profilers.timeline import switches
from nbtime.notes import Code
from tests.devices import simulated
from tests.timelines import outline
from tests.zoo import Calls, cost

LIBRARY = simulated.install()


@pytest.fixture(autouse=True)
def device(clock):
    simulated.timeline = simulated.Timeline(clock)
    return simulated.timeline


@pytest.fixture
def x():
    return torch.randn(4, 4).to("sim")


def layers(count=2):
    return nn.Sequential(*[nn.Linear(4, 4) for _ in range(count)]).to("sim")


@pytest.mark.parametrize("measure", [nbtime.measure, nbtime.profile])
def test_the_device_has_a_track_that_lags_the_host(measure, x):
    model = layers()
    timeline = measure(lambda: (cost(1), model(x)), timeline=True, repeat=1).timeline
    assert outline(timeline) == [
        "run 0+1.2",
        "  model 1+0.2",
        "    model.0 1+0.1",
        "    model.1 1.1+0.1",
    ]
    assert outline(timeline, "sim:0", with_overhead=True) == [
        "run 0+11",
        "  model 1+10",
        "    model.0 1+5",
        "    model.1 6+5",
    ]
    shown = " ".join(repr(timeline).split())
    assert "11.0 ms" in shown and "includes any time that the device was idle" in shown


def test_backward_on_the_autograd_thread(x):
    model = layers()
    timeline = nbtime.profile(lambda: model(x), backward=True, timeline=True, repeat=1).timeline
    assert outline(timeline, "sim:0")[4:] == [
        "  backward 10+15",
        "    model 10+15",
        "      model.1 10+10",
        "      model.0 20+5",
    ]


def test_events_are_reused_and_the_host_never_waits_for_one(device, x, monkeypatch):
    monkeypatch.setattr(switches, "UNREAD_EVENTS", 8)
    model, device.launch_ms = layers(100), 6
    nbtime.measure(lambda: model(x), once=True)
    plain, device.events = device.events, 0
    timeline = nbtime.measure(lambda: model(x), timeline=True, once=True).timeline
    assert device.events - plain <= 10
    assert outline(timeline, "sim:0")[-1] == "    model.99 594+6"
    device.launch_ms = 0.1
    timeline = nbtime.measure(lambda: model(x), timeline=True, once=True).timeline
    assert (outline(timeline)[0], outline(timeline, "sim:0")[0]) == ("run 0+10", "run 0+500")


def test_calls_under_graph_capture_have_no_span_on_the_device(x, monkeypatch):
    capturing = []
    monkeypatch.setattr(devices, "is_capturing", lambda device: bool(capturing))

    def forward(self, x):
        capturing.append(True)
        self.captured(x)
        capturing.clear()
        return self.plain(x)

    model = Calls(forward, captured=nn.Identity(), plain=nn.Linear(4, 4)).to("sim")
    timeline = nbtime.measure(lambda: model(x), timeline=True, repeat=1).timeline
    assert outline(timeline, "sim:0") == ["run 0+5", "  model 0+5", "    model.plain 0+5"]
    assert "    model.captured 0+0" in outline(timeline)


def test_a_device_without_events_has_a_note_and_no_track(x, monkeypatch):
    monkeypatch.setattr(devices, "has_events", lambda device: False)
    model = layers()
    timeline = nbtime.measure(lambda: model(x), timeline=True, repeat=1).timeline
    assert {row.track for row in timeline.rows} == {"host"}
    assert [note.code for note in timeline.notes] == [Code.LAUNCH_TIMES]
    assert "no timing events" in timeline.notes[0]


def test_a_device_found_during_the_only_run_has_a_note():
    timing = nbtime.measure(lambda: torch.ones(2).to("si" + chr(109)), timeline=True, once=True)
    assert "sim:0, which was found only during the run" in timing.timeline.notes[0]
