import os
import signal
from unittest import mock

import pytest
import torch
from hypothesis import settings

from nbtime.capture.core import machine, session
from nbtime.capture.torch_private import private
from nbtime.tuning import heap
from tests import zoo

if "PYTEST_XDIST_WORKER" in os.environ:  # Each worker has one core, and so do its subprocesses.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


@pytest.fixture
def clock(monkeypatch):
    """nbtime's clock, moved only by `zoo.spend`."""
    fake = zoo.FakeClock()
    monkeypatch.setattr(session, "clock", fake)
    monkeypatch.setattr(zoo, "spend", fake.advance)
    return fake


@pytest.fixture(autouse=True, scope="session")
def interrupts_arrive():
    """A shell's background job starts with SIGINT ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def malloc_is_left_alone():
    """Applying a tuning could change malloc's settings for all the tests that follow."""
    with mock.patch.object(heap, "is_supported", lambda: False):
        yield


@pytest.fixture(autouse=True)
def terminal_is_wide():
    """Text wraps at the terminal's width, which must change no result."""
    with mock.patch.dict(os.environ, COLUMNS="1000"):
        yield


@pytest.fixture(autouse=True)
def machine_is_quiet():
    """Other tests take the CPUs, which must change no result."""
    with mock.patch.object(machine, "seconds_waited", lambda thread=None: 0.0):
        yield


@pytest.fixture(autouse=True)
def torch_is_left_as_found():
    torch.manual_seed(0)
    before = zoo.torch_state()
    yield
    hooks = private.step_hooks()[0]
    for key in [key for key, hook in hooks.items() if hook.__name__ == "match_layouts"]:
        del hooks[key]  # An applied tuning leaves this one on purpose.
    assert zoo.torch_state() == before


@pytest.fixture
def compiler():
    """A `torch.compile` backend that counts its compilations."""
    torch.compiler.reset()

    def backend(graph, inputs):
        backend.count += 1
        return graph.forward

    backend.count = 0
    yield backend
    torch.compiler.reset()


@pytest.fixture
def gpu(clock, monkeypatch):
    from tests.devices.profiled import Device

    return Device(clock, monkeypatch)


@pytest.fixture
def notebook(clock):
    from tests.shell import Notebook

    with Notebook() as opened:
        yield opened
