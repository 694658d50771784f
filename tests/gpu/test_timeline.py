"""The timeline's device track on real devices."""

import pytest
import torch
from torch import nn

import nbtime
from tests.zoo import MS, Calls


def durations(timeline, track):
    return {row.name: row.duration_s for row in timeline.rows if row.track == track}


@pytest.mark.parametrize("measure", [nbtime.measure, nbtime.profile])
def test_a_device_with_events_has_the_hosts_spans(device, measure):
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU()).to(device)
    x = torch.randn(8, 64, device=device)
    timeline = measure(lambda: model(x).sum().backward(), timeline=True, repeat=2).timeline
    on_host = set(durations(timeline, "host")) - {"nbtime"}
    assert {"model.0", "backward"} <= on_host
    assert set(durations(timeline, str(device))) == (set() if device.type == "mps" else on_host)


def test_a_kernel_lies_in_the_module_that_launched_it(cuda, kernel):
    model = nn.Sequential(Calls(lambda self, x: kernel(40)), Calls(lambda self, x: kernel(20)))
    timing = nbtime.measure(lambda: model(None), device="cuda:0", timeline=True, repeat=2)
    on_device = durations(timing.timeline, "cuda:0")
    assert [on_device["model.0"], on_device["model.1"]] == pytest.approx([40 * MS, 20 * MS], 0.25)
    assert durations(timing.timeline, "host")["model"] < on_device["model"] / 2


def test_a_graph_can_be_captured_in_the_run(cuda):
    model, x = nn.ReLU(), torch.ones(8, device=cuda)

    def capture():
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            model(x)

    timeline = nbtime.measure(capture, timeline=True, repeat=1, number=1).timeline
    assert "model" in durations(timeline, "host") and "model" not in durations(timeline, "cuda:0")
