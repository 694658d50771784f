import pytest

from nbtime.capture.state import snapshot


@pytest.fixture(params=["small", "medium", "large"])
def size(request, monkeypatch):
    """Copied at once into RAM, at once into a file, or only when something may change it."""
    if request.param != "small":
        monkeypatch.setattr(snapshot, "SMALL_BYTES", 0)
    if request.param == "large":
        monkeypatch.setattr(snapshot, "MEDIUM_BYTES", 0)
    return request.param


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(snapshot, "SMALL_BYTES", 0)
    monkeypatch.setattr(snapshot, "MEDIUM_BYTES", 0)
