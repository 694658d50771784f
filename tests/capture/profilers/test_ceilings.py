"""Ceilings, measured on a fake clock that products and copies move at planted rates."""

import collections

import pytest
import torch
from pytest import approx
from torch.utils.flop_counter import FlopCounterMode

import nbtime
from nbtime.capture.core import devices, scratch
from nbtime.capture.profilers.operators import ceilings
from nbtime.capture.torch_private import private
from nbtime.results.operators import OpTable
from tests.operator_tables import row

PEAKS = {torch.float32: 4e9, torch.bfloat16: 1e6}
BANDWIDTH, CALL_S = 2e9, 1e-6
A = torch.ones(8, 8)


@pytest.fixture
def machine(clock, monkeypatch):
    """The sides of the products that were measured, by dtype."""
    sides = collections.defaultdict(list)

    def product(left, right, out):
        assert (left[:2] @ right).std() > 0 and not private.profiler_is_running()
        assert not torch.is_autocast_enabled("cpu")
        sides[left.dtype].append(len(left))
        clock.advance(2 * len(left) ** 3 / PEAKS[left.dtype] / torch.get_num_threads())

    def copy(target, source):
        if target.nbytes == ceilings.MIN_COPY_BYTES:
            clock.advance(2 * target.nbytes / BANDWIDTH)
        return real_copy(target, source)

    real_copy = torch.Tensor.copy_
    monkeypatch.setattr(torch, "mm", product)
    monkeypatch.setattr(torch, "neg", lambda _: clock.advance(CALL_S))
    monkeypatch.setattr(torch.Tensor, "copy_", copy, raising=False)
    monkeypatch.setattr(ceilings, "MIN_COPY_BYTES", 2**20)
    monkeypatch.setattr(devices, "cache_bytes", lambda device: 1)
    return sides


def measured(clock, *rows, **fields):
    table = OpTable(rows=list(rows) or [row(ceiling=None)], **fields)
    ceilings.add_to(table, clock)
    return [row.ceiling for row in table.rows]


def test_a_table_holds_the_rates_of_the_machine_which_are_measured_once(machine):
    (first,) = nbtime.operators(lambda: A @ A).rows
    products = len(machine[torch.float32])
    (second,) = nbtime.operators(lambda: A @ A).rows
    assert first.ceiling == second.ceiling and len(machine[torch.float32]) == products
    rates = first.ceiling.flops_per_s, first.ceiling.bytes_per_s, first.ceiling.call_s
    assert rates == approx((4e9 * torch.get_num_threads(), BANDWIDTH, CALL_S), rel=1e-3)
    assert first.efficiency == approx(max(1024 / rates[0], 512 / rates[1]) / first.time_s)


def test_each_point_of_a_sweep_has_the_ceiling_of_its_threads(machine):
    sweep = nbtime.sweep(lambda: A @ A, axes={}, threads=[1, 2], ops=True, repeat=1, number=1)
    peaks = {row.ceiling.threads: row.ceiling.flops_per_s for row in sweep.operators.rows}
    assert peaks == approx({1: 4e9, 2: 8e9}, rel=1e-3)


def test_a_slow_dtype_gets_no_large_product(machine, clock):
    fast, slow = measured(clock, row(), row(dtype="bfloat16"))
    assert fast.flops_per_s / slow.flops_per_s == approx(4000, rel=1e-3)
    assert max(machine[torch.bfloat16]) == ceilings.FIRST_SIDE < max(machine[torch.float32])


def test_another_precision_has_another_ceiling(machine, clock, monkeypatch):
    (exact,) = measured(clock)
    monkeypatch.setitem(PEAKS, torch.float32, 8e9)
    monkeypatch.setattr(ceilings, "_precision", lambda *_, **__: "tf32")
    (rounded,) = measured(clock)
    assert (exact.precision, rounded.precision) == (None, "tf32")
    assert rounded.flops_per_s == approx(2 * exact.flops_per_s, rel=1e-3)


def test_measuring_leaves_no_trace(machine, clock):
    state = torch.get_rng_state()
    with FlopCounterMode(display=False) as counter, torch.autocast("cpu"), torch.device("meta"):
        (ceiling,) = measured(clock)
        assert torch.is_autocast_enabled("cpu")
    assert ceiling.flops_per_s and torch.equal(torch.get_rng_state(), state)
    assert counter.get_total_flops() == 0


def test_short_of_memory_the_ceiling_is_unknown_until_there_is_more(machine, tmp_path, monkeypatch):
    monkeypatch.setattr(scratch, "HOST_MEMORY", tmp_path / "meminfo")
    scratch.HOST_MEMORY.write_text("MemAvailable:     100 kB\n")
    table = nbtime.operators(lambda: A @ A)
    assert (table.rows[0].bound, table.rows[0].efficiency) == (None, None)
    assert "peak could not be measured for matmul" in table.notes[0]
    scratch.HOST_MEMORY.unlink()
    assert nbtime.operators(lambda: A @ A).rows[0].efficiency > 0


def test_a_clock_that_stands_still_gives_no_ceiling(clock):
    assert measured(clock) == [None]


def test_rows_whose_time_is_not_that_of_their_work_get_no_ceiling(machine, clock):
    others = [row(device=device, ceiling=None) for device in ("cuda:0", "meta", None)]
    assert measured(clock, *others) == [None] * 3
    assert measured(clock, kernel_times=True) == [None] and not machine
