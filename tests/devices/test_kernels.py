"""Kernel and idle time, on traces with known answers."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from torch import nn
from torch.utils.data import DataLoader

import nbtime
from nbtime.capture.core import devices
from nbtime.capture.profilers.kineto import recording
from nbtime.capture.profilers.kineto.chunk import Kernel
from nbtime.capture.profilers.kineto.events import Kind, Span
from nbtime.capture.profilers.operators import idle
from nbtime.capture.profilers.timeline import profiler
from nbtime.notes import Code
from tests import timelines
from tests.devices import simulated
from tests.zoo import MS, Calls, cost, named_rows

X = torch.ones(1, requires_grad=True)


class Planted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, backward):
        ctx.backward = backward
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.backward()
        return grad, None


def layer(forward, backward=lambda: None):
    return Calls(lambda self, x: (forward(), Planted.apply(x, backward))[1])


def tree_of(*layers, **options):
    model = nn.Sequential(*layers)
    return nbtime.profile(lambda: model(X), ops=True, repeat=2, **options)


def column(tree, name):
    return {key: row[name] for key, row in named_rows(tree).items() if row[name]}


def causes(result):
    found = {cause: round(s / MS, 2) for cause, s in result.activity.idle_by_cause.items()}
    return {cause: ms for cause, ms in found.items() if ms}


def codes(result):
    return [note.code for note in result.notes]


def test_a_kernel_is_its_launchers_and_a_gap_is_where_the_host_was(gpu):
    first = layer(lambda: gpu.kernel(10), lambda: (cost(2), gpu.kernel(20)))
    second = layer(lambda: (cost(14), gpu.kernel(1)), lambda: gpu.kernel(3))
    tree = tree_of(first, second, backward=True)
    assert column(tree, "kernel_s") == {"model": 34, "model.0": 30, "model.1": 4}
    assert column(tree, "backward_kernel_s") == {"model": 23, "model.0": 20, "model.1": 3}
    assert column(tree, "idle_s") == {"model": 4, "model.1": 4}
    assert tree.activity.kernel_s + tree.activity.idle_s == approx(tree.untraced_s, rel=1e-4)
    assert "The device is busy: kernels run for 34.0 ms, 89% of the time." in repr(tree)


def test_idle_time_in_backward(gpu):
    tree = tree_of(layer(lambda: cost(1), lambda: (cost(5), gpu.kernel(2))), backward=True)
    assert column(tree, "idle_s") == {"model": 6, "model.0": 6}
    assert column(tree, "backward_idle_s") == {"model": 5, "model.0": 5}
    assert causes(tree) == {"launch": 6}
    assert "The device waits for the CPU to launch kernels" in repr(tree)


def test_overlapping_streams_are_counted_once(gpu):
    tree = tree_of(layer(lambda: gpu.kernel(10)), layer(lambda: gpu.kernel(4, stream=9)))
    assert column(tree, "kernel_s") == {"model": 10, "model.0": 8, "model.1": 2}
    assert [row.time_s for row in tree.operators.rows] == approx([10 * MS, 4 * MS])


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 20)), max_size=12))
def test_busy_time_is_the_union_of_the_kernels(spans):
    kernels = [Kernel(Span("k", Kind.KERNEL, *span), 0, None) for span in spans]
    shares = idle.busy_ns(kernels)
    covered = {moment for start, length in spans for moment in range(start, start + length)}
    assert sum(shares) == approx(len(covered))
    assert all(-1e-9 <= share <= span[1] + 1e-9 for share, span in zip(shares, spans, strict=True))


def test_waiting_for_data(gpu):
    model, loader = layer(lambda: gpu.kernel(4)), DataLoader([0] * 3, collate_fn=lambda _: cost(10))
    for measure in (nbtime.profile, nbtime.measure):
        result = measure(lambda: [model(X) for _ in loader], ops=True, repeat=2)
        assert causes(result) == {"data": 22}
        assert "The device waits for data: kernels run for 12.0 ms, 35% of the time" in repr(result)


def test_a_stall_is_named_with_its_module_and_line(gpu):
    def check():
        gpu.item()  # The line to find.

    slow_host = layer(lambda: (cost(9), gpu.kernel(1)))
    tree = tree_of(layer(lambda: gpu.kernel(6)), layer(check), slow_host)
    assert causes(tree) == {"sync": 6, "launch": 3} and column(tree, "idle_s")["model.2"] == 9
    (stall,) = tree.activity.stalls
    assert (stall.calls, stall.waited_s, stall.idle_s) == approx((1, 6 * MS, 6 * MS), rel=1e-3)
    assert stall.line.code.endswith("# The line to find.")
    where = f"test_kernels.py:{check.__code__.co_firstlineno + 1}"
    assert f"The device is stalled by item in model.1, at {where}:" in repr(tree)


def test_a_stall_in_a_busy_run_is_named_second(gpu):
    tree = tree_of(layer(lambda: (gpu.kernel(90), gpu.synchronize(), cost(10))))
    assert "The device is busy" in repr(tree)
    assert "It is also stalled by cudaDeviceSynchronize in model.0." in repr(tree)


@pytest.mark.parametrize("call", ["copy_in_background", "wait_on_another_thread"])
def test_what_does_not_hold_the_host_up_is_no_stall(gpu, call):
    tree = tree_of(layer(lambda: (getattr(gpu, call)(2), cost(9), gpu.kernel(1))))
    assert tree.activity.stalls == [] and set(causes(tree)) == {"launch"}


def test_kernels_of_no_operator_have_rows(gpu):
    def work():
        gpu.kernel(3, op=None, name="triton_poi_fused_add")
        gpu.kernel(2, op="Torch-Compiled Region: 0/0", name="triton_red_fused_sum")
        gpu.replay(("gemm", 5), ("gemm", 5), pause_ms=4)

    tree = tree_of(layer(work))
    found = {r.op: (r.module, r.calls, round(r.time_s / MS, 3)) for r in tree.operators.rows}
    assert found == {
        "gemm": ("0", 2, 10),
        "triton_poi_fused_add": ("0", 1, 3),
        "triton_red_fused_sum": ("0", 1, 2),
    }
    assert causes(tree) == {"queued": 8} and column(tree, "idle_s")["model.0"] == 8
    assert "pauses between kernels that are already launched" in repr(tree)


def test_a_timing_has_its_kernel_time(gpu, tmp_path):
    timing = nbtime.measure(lambda: (gpu.kernel(2), cost(8)), ops=True, repeat=2)
    assert timing.kernel_time == timing.to_records()[0]["kernel_s"] == approx(2 * MS)
    assert nbtime.measure(lambda: gpu.kernel(2), repeat=2).kernel_time is None
    timing.save(tmp_path / "t.json")
    assert nbtime.load(tmp_path / "t.json") == timing


def test_code_that_launches_nothing_says_so(gpu):
    timing = nbtime.measure(lambda: cost(1), ops=True, repeat=2)
    assert timing.kernel_time == 0 and "The device ran no kernel." in repr(timing)


@pytest.mark.parametrize(
    "event, is_lost",
    [
        (lambda gpu: gpu.lost_kernel(), True),
        (lambda gpu: setattr(gpu, "is_full", True), True),
        (lambda gpu: gpu.capture(), False),
    ],
)
def test_lost_records_are_said(gpu, event, is_lost):
    table = nbtime.operators(lambda: (gpu.kernel(1), event(gpu), gpu.kernel(1)))
    assert (Code.LOST_RECORDS in codes(table)) == is_lost


@pytest.mark.parametrize("once", [False, True])
def test_breaks_in_the_profile_lose_nothing_and_are_no_stalls(gpu, monkeypatch, once):
    monkeypatch.setattr(recording, "FIRST_CHUNK_S", 0)
    monkeypatch.setattr(recording, "LONGEST_CHUNK_S", 0)
    monkeypatch.setattr(recording.Recording, "_is_overdue", lambda _: False)
    model = nn.Sequential(*[layer(lambda ms=ms: (cost(1), gpu.kernel(ms))) for ms in (2, 3, 4)])
    tree = nbtime.profile(lambda: model(X), ops=True, timeline=True, once=once, repeat=1)
    assert gpu.starts > 6 and tree.activity.stalls == []
    assert column(tree, "kernel_s") == {"model": 9, "model.0": 2, "model.1": 3, "model.2": 4}
    assert timelines.outline(tree.timeline, "cpu:0 stream 7") == [
        "relu_kernel 1+2",
        "relu_kernel 4+3",
        "relu_kernel 8+4",
    ]


def test_kernels_are_on_the_timeline_by_stream(gpu, tmp_path):
    def forward():
        cost(1)
        gpu.kernel(4, name="void at::gemm<float>(int)")
        gpu.kernel(2, stream=9)

    model = nn.Sequential(layer(forward, lambda: gpu.kernel(3)))
    drawn = nbtime.profile(lambda: model(X), timeline=True, backward=True, repeat=1).timeline
    assert timelines.outline(drawn, "cpu:0 stream 7") == [
        "void at::gemm<float>(int) 1+4",
        "relu_kernel 5+3",
    ]
    kernels = [(row.track[-1], row.module, row.phase) for row in drawn.rows if row.kind == "kernel"]
    assert kernels == [("7", "0", "forward"), ("7", "0", "backward"), ("9", "0", "forward")]
    assert "cpu:0 stream 9" in drawn._repr_html_()
    drawn.save(tmp_path / "run.trace.json")
    events = json.loads((tmp_path / "run.trace.json").read_text())["traceEvents"]
    assert [event["dur"] for event in events if event.get("cat") == "kernel"] == [4000, 3000, 2000]


def test_a_timeline_keeps_the_longest_kernels(gpu, monkeypatch):
    monkeypatch.setattr(profiler, "MAX_SPANS", 4)
    drawn = nbtime.measure(lambda: [gpu.kernel(ms) for ms in (1, 5, 2, 4)], timeline=True).timeline
    assert timelines.outline(drawn, "cpu:0 stream 7") == ["relu_kernel 1+5", "relu_kernel 8+4"]
    assert "4 kernels, and the timeline keeps the 2 longest" in drawn.notes[0]


@pytest.mark.parametrize("magic", ["optime", "modeltree"])
def test_a_sweep_times_every_point_before_it_profiles_one(gpu, magic):
    model = Calls(lambda self, n: gpu.kernel(n) or cost(100 if gpu.starts else 0))
    measure = nbtime.sweep if magic == "optime" else nbtime.profile
    axes = {"kernel_s": [1, 2, 3]}
    sweep = measure({"a": lambda kernel_s: model(kernel_s)}, axes=axes, ops=True, repeat=2)
    results = [cell.result for cell in sweep.cells]
    times = [r.median if magic == "optime" else r.untraced_s for r in results]
    assert times == approx([1 * MS, 2 * MS, 3 * MS], rel=1e-3)
    records = [record for record in sweep.to_records() if record["kernel_s_"]]
    assert [(r["kernel_s"], round(r["kernel_s_"] / MS, 3)) for r in records] == [
        (n, n) for n in (1, 2, 3)
    ]
    assert len(sweep.operators.rows) == (3 if magic == "optime" else 1)


def test_a_point_that_fails_only_when_profiled_keeps_its_time(gpu):
    def work(n):
        gpu.kernel(n)
        assert not (gpu.is_running and n == 2), "out of luck"

    sweep = nbtime.sweep({"a": work}, axes={"n": [1, 2]}, ops=True, repeat=2)
    assert [cell.timing.kernel_time for cell in sweep.cells] == [approx(MS), None]
    assert "At n=2 · It was timed, but profiling it failed with AssertionError" in sweep.notes[-1]


def test_no_event_is_touched_while_a_graph_is_captured(gpu, monkeypatch):
    capturing, record = [], simulated.Event.record
    monkeypatch.setattr(devices, "is_capturing", lambda device: bool(capturing))
    monkeypatch.setattr(devices, "can_capture", lambda device: True)
    monkeypatch.setattr(simulated.Event, "record", lambda *a: 1 / (not capturing) and record(*a))
    monkeypatch.setattr(simulated.Event, "query", lambda event: 1 / (not capturing))
    captured, replayed = layer(lambda: cost(2)), layer(lambda: gpu.replay(("gemm", 5)))

    def capture_and_replay():
        capturing.append(True)
        captured(X)
        capturing.clear()
        replayed(X)

    tree = nbtime.profile(capture_and_replay, repeat=2)
    assert column(tree, "total_s") == {"captured": 2, "replayed": 5}
