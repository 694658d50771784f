"""FLOPs, bytes and ceilings on a real GPU."""

import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nbtime
from nbtime.capture.profilers.operators import ceilings
from nbtime.results.operators import OpTable
from tests.operator_tables import row


def slowest(work):
    found = nbtime.operators(work).rows[0]
    print(f"\n{found.op} {found.dtype}: {found.bound}, {found.efficiency}, {found.ceiling}")
    return found


def total_flops(work):
    rows = nbtime.operators(work).rows
    assert not any(row.flops_partial for row in rows)
    return sum(row.flops or 0 for row in rows)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_large_product_is_near_the_compute_ceiling(cuda, dtype):
    a, b = torch.randn(2, 8192, 8192, device=cuda, dtype=dtype)
    found = slowest(lambda: a @ b)
    assert found.bound == "compute" and 0.7 < found.efficiency < 1.2


def test_a_large_sum_is_near_the_memory_ceiling_and_a_tiny_one_is_overhead(cuda):
    a, b = torch.randn(2, 2**27, device=cuda)
    found, tiny = slowest(lambda: a + b), a[:8]
    assert (found.bytes, found.bound) == (3 * 2**29, "memory") and 0.7 < found.efficiency < 1.3
    assert slowest(lambda: tiny * 2).bound == "overhead"


def test_a_convolution_is_held_against_cudnns_precision(cuda):
    layer, x = nn.Conv2d(512, 512, 3).to(cuda), torch.randn(32, 512, 34, 34, device=cuda)
    found = slowest(lambda: layer(x))
    assert found.ceiling.precision == "tf32" and 0.2 < found.efficiency < 2.5


def test_a_transfer_has_bytes_but_no_ceiling(cuda):
    x = torch.ones(2**20)
    found = slowest(lambda: x.to(cuda))
    assert (found.bytes, found.ceiling) == (2 * 2**22, None)


def test_measuring_leaves_the_device_as_it_was(cuda):
    a = torch.randn(64, 64, device=cuda)
    a @ a  # cuBLAS keeps a workspace from its first use on.
    torch.cuda.reset_peak_memory_stats()
    torch.empty(2**24, device=cuda)
    state, held = torch.cuda.get_rng_state(), torch.cuda.memory_allocated()
    peak, reserved = torch.cuda.max_memory_allocated(), torch.cuda.memory_reserved()
    table = OpTable(rows=[row(device=str(cuda), ceiling=None)], kernel_times=True)
    ceilings.add_to(table, lambda: time.perf_counter())  # Another clock measures afresh.
    assert table.rows[0].ceiling.flops_per_s > 1e11 and table.rows[0].ceiling.bytes_per_s > 1e10
    assert torch.equal(torch.cuda.get_rng_state(), state) and torch.cuda.memory_allocated() == held
    assert torch.cuda.max_memory_allocated() == pytest.approx(peak, abs=2**21)
    assert torch.cuda.memory_reserved() <= reserved


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_cudnns_recurrent_layers(cuda, kind):
    layer = kind(16, 32, num_layers=2, bidirectional=True).to(cuda)
    x = torch.ones(5, 3, 16, device=cuda, requires_grad=True)
    forward = 2 * 15 * sum(p.numel() for p in layer.parameters() if p.dim() == 2)
    assert total_flops(lambda: layer(x)[0].sum().backward()) == 3 * forward


def test_fused_attention_with_shared_heads(cuda):
    query, key = (
        torch.randn(2, heads, 128, 64, device=cuda, dtype=torch.float16, requires_grad=True)
        for heads in (8, 2)
    )

    def work():
        F.scaled_dot_product_attention(query, key, key, enable_gqa=True).sum().backward()

    assert total_flops(work) == 7 * 2 * (2 * 8 * 128 * 128 * 64)


def test_dtypes_under_autocast(cuda):
    a = torch.randn(64, 64, device=cuda)
    table = nbtime.operators(torch.autocast("cuda")(lambda: F.linear(a, a).softmax(1)))
    dtypes = {row.op: row.dtype for row in table.rows}
    assert (dtypes["aten::linear"], dtypes["aten::softmax"]) == ("float16", "float32")
