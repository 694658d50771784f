"""Copies never cost the user a step that fits."""

import shutil
import types
import weakref

import pytest
import torch
from torch import nn

import nbtime
from nbtime.capture.core import scratch
from nbtime.capture.state import store
from nbtime.capture.state.records import memory
from tests.zoo import Training, assert_identical, cost

pytestmark = pytest.mark.usefixtures("clock")
X = torch.ones(3, 4)


@pytest.fixture
def places(monkeypatch):
    """The types of the copies that were made."""
    found, read = set(), memory.Memory.read

    def reading(one):
        found.update(map(type, state := read(one)))
        return state

    monkeypatch.setattr(memory.Memory, "read", reading)
    return found


def leave_free(monkeypatch, ram, disk):
    monkeypatch.setattr(scratch, "free_on_host", lambda: ram)
    monkeypatch.setattr(scratch, "is_in_memory", lambda folder: False)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=disk))


@pytest.mark.parametrize(
    "ram, disk, place", [(0, 2**40, store.Stored), (2**40, 0, torch.Tensor)], ids=["disk", "RAM"]
)
def test_copies_go_where_there_is_room(ram, disk, place, places, large, monkeypatch):
    leave_free(monkeypatch, ram, disk)
    monkeypatch.setattr(store, "CHUNK_BYTES", 24)
    training = Training()
    before = training.state()
    nbtime.sweep(dict.fromkeys("ab", training.step), repeat=3)
    assert places == {place}
    assert_identical(training.state(), before)


def test_with_no_room_anywhere_the_code_does_not_run(monkeypatch):
    leave_free(monkeypatch, 0, 0)
    training, calls = Training(), []
    with pytest.raises(nbtime.UsageError, match="no room.*TMPDIR.*--once"):
        nbtime.measure(lambda: [calls.append(1), training.step()])
    assert calls == []


def test_with_no_room_a_large_tensor_is_read_but_not_written(large, monkeypatch):
    leave_free(monkeypatch, 0, 0)
    x = torch.zeros(9)
    assert nbtime.measure(lambda: [cost(5), x + 1], repeat=2).notes == []
    with pytest.raises(nbtime.UsageError, match="no room"):
        nbtime.measure(lambda: x.add_(1))
    assert not x.any()


def test_a_limit_on_the_process_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(scratch, "_PROCESS", tmp_path)
    (tmp_path / "limits").write_text("Max address space         5000    unlimited    bytes\n")
    (tmp_path / "status").write_text("VmSize:\t  4 kB\n")
    assert scratch.free_on_host() == 5000 - 4096


def bytes_alive(storages):
    return sum(storage().nbytes() for storage in storages if storage() is not None)


@pytest.mark.parametrize("is_held", [False, True])
def test_gradients_that_the_code_drops_are_freed_unless_the_user_holds_them(is_held, size):
    model, seen = nn.Linear(4, 4, bias=False), []
    model(X).sum().backward()
    globals()["HELD"] = model.weight.grad if is_held else None
    values = model.weight.grad.clone()
    globals()["OLD"] = [weakref.ref(model.weight.grad.untyped_storage())]

    def step():
        model.zero_grad()
        model(2 * X).sum().backward()
        return cost(5), seen.append(bytes_alive(globals()["OLD"]))

    nbtime.measure(step, number=1, repeat=2)
    assert seen == [64 * is_held] * 3 and (model.weight.grad is globals()["HELD"]) == is_held
    assert_identical(model.weight.grad, values)


def test_weights_that_the_code_replaces_are_freed_as_it_goes(large):
    model, seen = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(8))), []
    before = [weight.clone() for weight in model.parameters()]
    globals()["OLD"] = [weakref.ref(weight.untyped_storage()) for weight in model.parameters()]
    nbtime.sweep(
        lambda _: cost(5),
        setup=lambda: [model.double(), seen.append(bytes_alive(globals()["OLD"]))],
        repeat=1,
    )
    assert seen[0] <= 64
    assert_identical(list(model.parameters()), before)


def test_a_waiting_variants_optimizer_state_leaves_the_device(large):
    model, seen = nn.Linear(4, 4, bias=False), set()
    optimizer, globals()["MOMENTS"] = torch.optim.Adam(model.parameters()), {}

    def step():
        model(X).sum().backward()
        optimizer.step()
        storage = optimizer.state[model.weight]["exp_avg"].untyped_storage()
        globals()["MOMENTS"][id(storage)] = weakref.ref(storage)
        return cost(5), seen.add(bytes_alive(globals()["MOMENTS"].values()))

    nbtime.sweep(dict.fromkeys("abc", step), number=1, repeat=3)
    assert len(globals()["MOMENTS"]) == 3 and seen == {64}
