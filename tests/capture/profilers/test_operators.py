import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import nbtime
from tests.zoo import MS, cost, rows


def test_a_row_for_each_operator_and_signature():
    a, b = torch.ones(2, 3, 4), torch.ones(5, 4, dtype=torch.float64).T

    def work():
        a.sum((-1, 0)), a.sum((0, 2)), a.sum(1), b.relu(), a.relu_(), torch.stack([a, a], -1)

    fields = ("op", "shapes", "strides", "dtype", "axis", "inplace", "calls", "flops")
    assert {tuple(r[f] for f in fields) for r in nbtime.operators(work).to_records()} == {
        ("aten::sum", "2×3×4", "(12, 4, 1)", "float32", "0, 2", False, 2, None),
        ("aten::sum", "2×3×4", "(12, 4, 1)", "float32", "1", False, 1, None),
        ("aten::relu", "4×5", "(1, 4)", "float64", None, False, 1, None),
        ("aten::relu_", "2×3×4", "(12, 4, 1)", "float32", None, True, 1, None),
        ("aten::stack", "2×3×4, 2×3×4", "(12, 4, 1), (12, 4, 1)", "float32", "3", False, 1, None),
    }


def test_nested_operators_are_counted_once_and_nothing_is_printed(capfd):
    x, w = torch.ones(2, 3, 4), torch.ones(5, 4)
    (record,) = nbtime.operators(lambda: F.linear(x, w)).to_records()
    assert (record["op"], record["flops"]) == ("aten::linear", 2 * 6 * 4 * 5)
    assert record["flops_per_s"] == approx(record["flops"] / record["time_s"])
    assert capfd.readouterr() == ("", "")


def attention(x):
    return F.scaled_dot_product_attention(x, x, x)


@pytest.mark.parametrize(
    "layer",
    [
        nn.Linear(8, 3),
        nn.Conv2d(4, 6, 3, stride=2, padding=1),
        nn.ConvTranspose2d(4, 2, 3, bias=False),
        lambda x: x @ x.mT,
        lambda x: torch.einsum("abij,abjk->abik", x, x),
        lambda x: torch.baddbmm(x[0], x[0], x[1]),
        sdpa_kernel(SDPBackend.MATH)(attention),
    ],
)
def test_flops_agree_with_torchs_counter_forward_and_backward(layer):
    x = torch.randn(2, 4, 8, 8, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        layer(x).sum().backward()
    table = nbtime.operators(lambda: layer(x).sum().backward())
    assert sum(row.flops or 0 for row in table.rows) == counter.get_total_flops() > 0


def test_fused_attention_has_flops():
    x = torch.randn(2, 4, 16, 8, requires_grad=True)
    table = nbtime.operators(lambda: attention(x).sum().backward())
    product = 2 * 2 * 4 * 16 * 16 * 8
    assert {row.phase: row.flops for row in table.rows if row.flops} == {
        "forward": 2 * product,
        "backward": 5 * product,
    }


def test_operators_unfold_beneath_their_module():
    model, x = nn.Sequential(nn.Linear(4, 5), nn.Tanh()), torch.ones(3, 4)
    tree = nbtime.profile(lambda: model(x), backward=True, ops=True, repeat=2)
    placed = {(row.op, row.module, row.phase) for row in tree.operators.rows}
    assert placed >= {
        ("aten::linear", "0", "forward"),
        ("aten::mm", "0", "backward"),
        ("aten::tanh_backward", "1", "backward"),
    }
    assert [rows(tree)[path]["flops"] for path in ("", "0", "1")] == [240, 240, None]
    assert "tanh_backward" in tree._repr_html_().split("By module type")[0]
    titles = next(line for line in repr(tree).splitlines() if line.startswith("  module "))
    assert "FLOP/s" in titles


def test_inspection_comes_after_the_timing_unless_there_is_one_run(clock):
    calls = []

    def work():
        calls.append(cost(50 if torch.autograd.profiler._is_profiler_enabled else 5))
        return torch.ones(4)

    assert nbtime.measure(work, ops=True, memory=True).max == approx(5 * MS)
    calls.clear()
    once = nbtime.measure(work, ops=True, memory=True, once=True)
    assert (len(calls), once.allocations.peak_bytes) == (1, 16)
    assert [row.op for row in once.operators.rows] == ["aten::ones"]
    assert "ran once" in once.notes[0]


def test_inside_another_profiler_both_are_refused():
    with torch.profiler.profile() as outer:
        with pytest.raises(nbtime.UsageError, match="another profiler"):
            nbtime.operators(lambda: pytest.fail("it ran"))
        with pytest.raises(nbtime.UsageError, match="another profiler"), nbtime.allocations():
            pytest.fail("it ran")
        torch.ones(1)
    assert "aten::ones" in [event.name for event in outer.events()]


def test_grouping_by_module_keeps_models_apart():
    first, second = (nn.Sequential(nn.Linear(2, 2)) for _ in range(2))
    table = nbtime.operators(lambda: second(first(torch.ones(2)))).grouped("module")
    assert {(r["model"], r["module"]) for r in table.to_records()} >= {
        ("first", "0"),
        ("second", "0"),
    }
    assert "first.0" in repr(table)


def test_a_batch_of_dot_products_is_counted():
    x = torch.ones(32, 64)
    assert [row.flops for row in nbtime.operators(lambda: torch.linalg.vecdot(x, x)).rows] == [4096]
