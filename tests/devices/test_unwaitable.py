import types

import pytest
import torch
from torch import nn

import nbtime
from nbtime.capture.core.devices import Devices
from tests.zoo import MS, cost

pytestmark = pytest.mark.usefixtures("clock")


@pytest.fixture(scope="module")
def lazy():
    pytest.importorskip("torch._lazy.ts_backend").init()
    return torch.device("lazy")


def test_a_device_that_the_code_reaches_is_refused_before_it_runs(lazy):
    x, model = torch.ones(2, device=lazy), nn.Linear(2, 2).to(lazy)
    with pytest.raises(nbtime.UsageError, match="cannot wait for the device lazy:0"):
        nbtime.measure(lambda: pytest.fail("it ran") or x @ x)
    with pytest.raises(nbtime.UsageError, match="cannot wait for the device lazy:0"):
        nbtime.profile(lambda: pytest.fail("it ran") or model)


def test_a_device_that_only_the_value_shows_is_refused(lazy):
    with pytest.raises(nbtime.UsageError, match="cannot wait for the device lazy:0"):
        nbtime.sweep(lambda n: cost(5) or torch.ones(n, device=lazy), axes={"n": [1, 2]})


def test_code_that_waits_itself_is_timed_on_request(lazy):
    x = torch.ones(2, device=lazy)
    timing = nbtime.measure(lambda: cost(5) or (x + x).cpu(), device="cpu", repeat=2)
    assert timing.median == pytest.approx(5 * MS)


@pytest.mark.parametrize("name", ["xla:0", "lazy:0", "vulkan:0"])
def test_such_a_device_is_named_and_cannot_be_chosen(name, monkeypatch):
    monkeypatch.setattr(torch, "xla", types.SimpleNamespace(synchronize=print), raising=False)
    found = Devices()
    assert not found.add(map(torch.device, [name, "cpu", "meta"]))
    assert (found.name, found.used) == (name, [])
    with pytest.raises(nbtime.UsageError, match=f"cannot wait for the device {name}"):
        nbtime.measure(lambda: cost(5), device=name)


def test_a_decorated_model_names_such_a_device_and_labels_its_times(lazy):
    model = nbtime.decorate(nn.Linear(2, 2).to(lazy))
    model(torch.ones(2, device=lazy))
    tree = nbtime.tree(model)
    assert tree.device == "lazy:0" and "launch times" in tree.notes[0]
