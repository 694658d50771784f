"""The GPU benchmarks: ratios within one run, printed, each against its target."""

import statistics
import time

import pytest
import torch
from pytest import approx
from torch import nn

import nbtime
from tests import zoo
from tests.zoo import MS, Branches, rows


def report(what, ours, theirs, within=0.03):
    print(
        f"\n{what} on {torch.cuda.get_device_name()}: {ours / theirs:.3f}× of {theirs / MS:.3f} ms"
    )
    assert ours == approx(theirs, rel=within)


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


def gpt2_step(cuda, batch, length):
    transformers = pytest.importorskip("transformers")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config()).to(cuda)
    optimizer = torch.optim.AdamW(model.parameters(), 0.0, fused=True)
    ids = torch.randint(50_000, (batch, length), device=cuda)

    def step():
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    return step


@pytest.mark.parametrize("batch, length, target", [(8, 1024, 1.02), (1, 16, 1.15)])
def test_tracing_a_gpt2_step(cuda, batch, length, target):
    """On a plain clock in the step itself, which ends in a wait. Traced and untraced alternate."""
    step, times = gpt2_step(cuda, batch, length), {True: [], False: []}
    plain_code = nn.Module.__call__.__code__

    def timed():
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        times[nn.Module.__call__.__code__ is not plain_code].append(time.perf_counter() - start)

    nbtime.profile(timed, repeat=15)
    ratio = statistics.median(times[True]) / statistics.median(times[False])
    print(f"\ntraced over untraced at {batch}×{length}: {ratio:.3f}×")
    assert ratio <= target


def test_kernel_sums_on_a_gpt2_step(cuda):
    step = gpt2_step(cuda, 8, 1024)
    tree = nbtime.profile(step, ops=True, repeat=3)
    theirs = profiled(step, calls=3)
    report("the operators' sum", sum(row.time_s for row in tree.operators.rows), theirs, 0.01)
    tops = [row for row in tree.rows if row.parent is None]
    report("the rows' sum", sum(row.kernel_s or 0.0 for row in tops), theirs, 0.01)
    assert "The device is busy" in repr(tree)
