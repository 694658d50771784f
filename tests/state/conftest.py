import pytest

from nbtime.capture.state import snapshot


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    """Past the copy limit, a tensor is copied only when something is about to change it."""
    if request.param == "large":
        monkeypatch.setattr(snapshot, "SMALL_BYTES", 0)
    return request.param


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(snapshot, "SMALL_BYTES", 0)
