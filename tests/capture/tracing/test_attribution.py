"""Time goes to the module that spent it, on whichever thread and however it was called."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from pytest import approx
from torch import nn

import nbtime
from nbtime.notes import Code
from tests.zoo import MS, Calls, Layer, cost, rows

pytestmark = pytest.mark.usefixtures("clock")
X = torch.ones(1)


def in_a_thread(function):
    (thread := threading.Thread(target=function)).start()
    thread.join()


def in_a_pool(function):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(function).result()


@pytest.mark.parametrize("elsewhere", [in_a_thread, in_a_pool])
def test_modules_on_the_codes_own_threads_have_rows(elsewhere):
    model = nn.Sequential(Layer(2), Layer(5))
    tree = nbtime.profile(lambda: elsewhere(lambda: model(X)), repeat=2)
    assert [rows(tree)[path]["total_s"] for path in "01"] == [2, 5]
    assert Code.SUMMED_OVER_THREADS in [note.code for note in tree.notes]


@pytest.mark.parametrize("elsewhere", [in_a_thread, in_a_pool])
def test_their_memory_counts(elsewhere):
    timing = nbtime.measure(lambda: elsewhere(lambda: torch.ones(2**20)), once=True, memory=True)
    assert timing.allocations.total_peak_bytes >= 4 * 2**20


def test_forward_called_directly_is_a_call():
    model = Calls(lambda self, x: self.layer.forward(x), layer=Layer(3))
    assert rows(nbtime.profile(lambda: model(X), repeat=1))["layer"]["total_s"] == 3


def test_an_update_alone_is_a_tree():
    model = Layer(1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer.register_step_pre_hook(lambda *_: cost(4))
    model(X).sum().backward()
    assert rows(nbtime.profile(lambda: optimizer.step(), repeat=2))["optimizer"]["total_s"] == 4


def test_a_slow_second_call_is_part_of_the_warm_up():
    amounts = iter([50, 1200])
    assert nbtime.measure(lambda: cost(next(amounts, 2))).median == approx(2 * MS, rel=0.01)
