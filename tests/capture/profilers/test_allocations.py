import contextlib
import weakref

import numpy
import pytest
import torch
from torch import nn

import nbtime
from nbtime.capture.profilers.memory import profiler
from nbtime.results.allocations import alive_at_peak
from tests.zoo import rows

MIB = 2**20


def test_bytes_lines_peak_and_survivors_are_exact():
    with nbtime.allocations() as log:
        first = torch.ones(2, 100)
        second = torch.zeros(50, dtype=torch.int64)
        del first
        third = torch.tensor([1.0, 2.0])
    assert (log.peak_bytes, log.total_bytes, log.alive_bytes) == (1200, 1208, 408)
    records = log.to_records()
    assert [(r["id"], r["status"]) for r in records] == [
        (0, "created"),
        (1, "created"),
        (0, "destroyed"),
        (2, "created"),
    ]
    fields = ("shape", "stride", "dtype", "device", "type", "numel", "nbytes", "references", "op")
    assert [records[0][f] for f in fields] == [
        "2×100",
        "(100, 1)",
        "float32",
        "cpu",
        "Tensor",
        200,
        800,
        1,
        "aten::ones",
    ]
    assert records[0]["stack"].endswith("first = torch.ones(2, 100)")
    assert sorted(r["timestamp"] for r in records) == [r["timestamp"] for r in records]
    assert [(r["holder"], r["nbytes"]) for r in log.alive()] == [
        ("second", second.nbytes),
        ("third", third.nbytes),
    ]
    assert [storage.nbytes for storage in alive_at_peak(log)] == [800, 400]


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_views_and_in_place_operators_add_no_bytes(mode):
    with mode():
        x, borrowed = torch.ones(4, 4), numpy.ones(9)
        with nbtime.allocations() as log:
            x.view(16), x.T, x[1:], x.reshape(2, 8), x.add_(1), x.contiguous(), x.split(2)
            torch.add(x, x, out=x), nn.functional.dropout(x, training=False), x.to("cpu")
            torch.from_numpy(borrowed)
            assert log.total_bytes == 0
            x.T.reshape(16)
    assert log.total_bytes == 64


def test_freeing_an_older_tensor_gives_no_negative_amount():
    old = torch.ones(100)
    with nbtime.allocations() as log:
        del old
    assert (log.to_records(), log.peak_bytes, log.alive_bytes) == ([], 0, 0)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_a_four_mib_temporary(mode):
    with mode(), nbtime.allocations() as log:
        torch.ones(MIB).sum()
    assert (log.peak_bytes, log.alive_bytes) == (4 * MIB + 4, 0)
    assert "Temporaries inside an operator" in repr(log)


def test_a_resize_and_a_sparse_tensor():
    with nbtime.allocations() as log:
        grown = torch.empty(2).resize_(10)
        sparse = torch.eye(3).to_sparse()
    assert {r["holder"] for r in log.alive()} == {"grown", "sparse"}
    assert log.alive_bytes == grown.nbytes + sparse.indices().nbytes + sparse.values().nbytes


class Hoarder(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 8, bias=False)

    def forward(self, x):
        self.last = self.linear(x).detach() * 2
        return self.linear(x)


def test_a_tensor_kept_on_self_and_a_gradient_name_their_holders():
    model, x = nn.Sequential(Hoarder()), torch.ones(2, 4)
    with nbtime.allocations() as log:
        model(x).sum().backward()
    kept, grad = log.alive()
    assert (kept["holder"], kept["module"]) == ("model[0].last", "0")
    assert kept["stack"].endswith("self.last = self.linear(x).detach() * 2")
    assert (grad["holder"], grad["module"], grad["phase"]) == (
        "model[0].linear.weight.grad",
        "0.linear",
        "backward",
    )


def test_a_tree_gains_bytes_allocated_and_kept():
    model, x = Hoarder(), torch.ones(2, 4)
    found = rows(nbtime.profile(lambda: model(x).shape, memory=True, repeat=1))
    assert [(found[p]["allocated_bytes"], found[p]["kept_bytes"]) for p in ("", "linear")] == [
        (192, 64),
        (128, 0),
    ]


def test_the_log_keeps_no_tensor_alive_and_stops_at_its_end():
    with nbtime.allocations() as log:
        x = torch.ones(4)
    reference = weakref.ref(x)
    del x
    assert reference() is None
    assert len(log.alive()) == 1


def test_an_error_inside_ends_the_log():
    with pytest.raises(ZeroDivisionError), nbtime.allocations() as log:
        torch.ones(4), 1 / 0
    torch.ones(4)
    assert log.total_bytes == 16


def test_past_the_limit_it_stops_listing_and_keeps_its_totals(monkeypatch):
    monkeypatch.setattr(profiler, "MAX_ENTRIES", 5)
    with nbtime.allocations() as log:
        for size in range(1, 11):
            torch.ones(size)
    assert (len(log.to_records()), log.peak_bytes, log.total_bytes, log.alive()) == (5, 40, 220, [])
    assert "only the first 5 of 20" in log.notes[-1]


def test_a_compiled_function_logged_before_its_first_call_still_compiles(compiler):
    compiled = torch.compile(lambda x: x + 1, backend=compiler)
    with nbtime.allocations() as log:
        compiled(torch.ones(2))
    compiled(torch.ones(2))
    assert (log.total_bytes, compiler.count) == (16, 1)
