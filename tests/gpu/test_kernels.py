"""Kernel records of a real device."""

import pytest
import torch
from pytest import approx
from torch import nn
from torch.utils.data import DataLoader

import nbtime
from nbtime.capture.profilers.kineto import recording
from nbtime.notes import Code
from tests.capture.wording import flat
from tests.zoo import MS, Calls, cost, named_rows


def layer(work):
    return Calls(lambda self, x: (work(), x)[1])


def tree_of(cuda, *works, **options):
    model, x = nn.Sequential(*map(layer, works)), torch.ones(1, device=cuda)
    tree = nbtime.profile(lambda: model(x), ops=True, repeat=3, **options)
    assert Code.LOST_RECORDS not in [note.code for note in tree.operators.notes]
    return tree


def test_busy_and_idle_by_module(cuda, kernel):
    tree = tree_of(cuda, lambda: kernel(10), lambda: (cost(30), kernel(5)))
    first, second = (named_rows(tree)[f"model.{i}"] for i in (0, 1))
    assert (first["kernel_s"], second["kernel_s"], second["idle_s"]) == approx(
        (10, 5, 20), rel=0.05
    )
    assert "The device waits for the CPU to launch kernels" in flat(tree)


def test_overlapping_streams_count_once(cuda, kernel):
    side = torch.cuda.Stream()

    def beside():
        with torch.cuda.stream(side):
            kernel(20)

    tree = tree_of(cuda, lambda: kernel(20), beside, timeline=True)
    assert tree.activity.kernel_s == approx(20 * MS, rel=0.05)
    assert len({row.track for row in tree.timeline.rows if row.kind == "kernel"}) == 2


@pytest.mark.parametrize("call", ["item", "cpu", "nonzero"])
def test_a_stall_is_named_with_its_line(cuda, kernel, call):
    x = torch.ones(1, device=cuda)

    def wait():
        getattr(x, call)()  # The wait.

    tree = tree_of(cuda, lambda: kernel(20), wait, lambda: (cost(15), kernel(1)))
    stall = tree.activity.stalls[0]
    assert stall.module == "1" and stall.line.code.endswith("# The wait.")
    assert "The device is stalled by" in repr(tree)


def test_waiting_for_data(cuda, kernel):
    model = layer(lambda: kernel(2))
    loader = DataLoader([0] * 3, collate_fn=lambda _: cost(10))
    tree = nbtime.profile(lambda: [model(0) for _ in loader], ops=True, device=cuda, repeat=3)
    assert "The device waits for data" in repr(tree)


def test_graphs_copies_and_compiled_kernels_have_rows(cuda):
    x, graph = torch.ones(2**20, device=cuda), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.sin().cos()
    compiled = torch.compile(lambda: x.exp().tanh())
    tree = tree_of(cuda, graph.replay, compiled, x.cpu)
    calls = {i: sum(row.calls for row in tree.operators.rows if row.module == i) for i in "012"}
    assert calls["0"] >= 2 and calls["1"] >= 1 and calls["2"] == 1
    assert any("triton" in row.op for row in tree.operators.rows)
    assert sum(row.time_s for row in tree.operators.rows) == approx(tree.activity.kernel_s, rel=0.1)


def test_breaks_lose_no_kernel(cuda, kernel, monkeypatch):
    monkeypatch.setattr(recording, "FIRST_CHUNK_S", 0)
    monkeypatch.setattr(recording, "LONGEST_CHUNK_S", 0)
    tree = tree_of(cuda, *[lambda: kernel(2)] * 4)
    assert tree.activity.kernel_s == approx(8 * MS, rel=0.05)


def test_a_graph_can_be_captured_while_tracing(cuda):
    model, x = nn.Sequential(nn.ReLU()), torch.ones(4, device=cuda)

    def capture():
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = model(x)
        graph.replay()
        assert y.sum().item() == 4

    assert named_rows(nbtime.profile(capture, ops=True, repeat=2))["model.0"]["calls"] == 1


def test_a_sweep_is_profiled_after_it_is_timed(cuda, kernel):
    sweep = nbtime.sweep({"a": kernel}, axes={"ms": [1, 2]}, ops=True, device=cuda, repeat=3)
    assert [cell.timing.kernel_time for cell in sweep.cells] == approx([MS, 2 * MS], rel=0.05)
