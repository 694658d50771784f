"""The GPU benchmarks: ratios within one run, printed, against a target of 3%."""

import statistics

import pytest
import torch
from pytest import approx
from torch import nn

import nbtime
from tests import zoo
from tests.zoo import MS, Branches, rows


def report(what, ours, theirs):
    print(
        f"\n{what} on {torch.cuda.get_device_name()}: {ours / theirs:.3f}× of {theirs / MS:.3f} ms"
    )
    assert ours == approx(theirs, rel=0.03)


def profiled(work, calls=20):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(calls):
            work()
        torch.cuda.synchronize()
    return sum(event.self_device_time_total for event in profile.key_averages()) / calls / 1e6


@pytest.mark.parametrize("ms", [0.1, 1, 20])
def test_planted_kernels(cuda, kernel, ms):
    timing = nbtime.measure(lambda: kernel(ms), device=cuda)
    report("waited time over planted", timing.median, ms * MS)
    report("device time over the profiler's", timing.device_time, profiled(lambda: kernel(ms)))


@pytest.mark.parametrize("n", [2048, 4096])
def test_cold_against_do_bench(cuda, n):
    triton = pytest.importorskip("triton.testing")
    a = torch.randn(n, n, device=cuda)
    ours, theirs = [], []
    for _ in range(3):
        ours.append(nbtime.measure(lambda: a @ a, cold=True).device_time)
        theirs.append(triton.do_bench(lambda: a @ a, return_mode="median") * MS)
    report("cold device time over do_bench's", statistics.median(ours), statistics.median(theirs))


def test_operator_times_are_kernel_times(cuda):
    a = torch.randn(2048, 2048, device=cuda)
    (row,) = nbtime.operators(lambda: a @ a).rows
    report("operator time over the profiler's", row.time_s, profiled(lambda: a @ a))


def test_planted_kernels_by_module(cuda, kernel, monkeypatch):
    monkeypatch.setattr(zoo, "spend", lambda seconds: kernel(seconds / MS))
    model, x = nn.Sequential(Branches()).to(cuda), torch.ones(2, device=cuda)
    found = rows(nbtime.profile(lambda: model(x), backward=True))
    for path in ("first", "left", "right"):
        for column, ms in zip(("forward_s", "backward_s"), Branches.PLANTED[path], strict=True):
            report(f"{path} {column} over planted", found[f"0.{path}"][column] * MS, ms * MS)
