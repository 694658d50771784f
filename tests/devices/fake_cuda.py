"""A `torch.cuda` on the fake clock, which enforces the rules of the real one.

A forked child may not use it, nothing may wait for it while a graph is captured, the first two
calls of a kernel can be slow, and its memory is limited. Tensors stay on the CPU. This proves
logic, not agreement with any hardware.

Timed code gives it work through the functions of this module. Like a driver's, its state is out of
nbtime's sight, so none of it is put back after a measurement.
"""

import collections
import contextlib
import os
import weakref
from types import SimpleNamespace

import torch

from nbtime.capture.core import devices
from nbtime.capture.torch_private import private
from tests.zoo import MS

LAUNCH_S, WAIT_S = 5e-6, 10e-6
FORKED = "Cannot re-initialize CUDA in forked subprocess"
CAPTURING = "operation not permitted when stream is capturing"
UNFINISHED = "device not ready"
FULL = "CUDA out of memory"


def _driver():
    return vars(torch.cuda)["fake"]


def launch(ms, name="kernel", first_ms=0, second_ms=0):
    """Queue a kernel. Its first and its second launch also hold up the host."""
    _driver().launch(ms, name, first_ms, second_ms)


def place(tensor):
    """Count a tensor's storage as device memory for as long as it has bytes."""
    return _driver().place(tensor)


@contextlib.contextmanager
def capture():
    _driver().is_capturing = True
    try:
        yield
    finally:
        _driver().is_capturing = False


class Event:
    def __init__(self, enable_timing=False):
        _driver().events.add(self)
        _driver().events_made += 1

    def record(self, stream=None):
        _driver().use()
        self.at = max(_driver().clock.now, _driver().free_at)
        self.is_captured = _driver().is_capturing

    def query(self):
        _driver().ask(self.is_captured)
        return _driver().clock.now >= self.at

    def synchronize(self):
        _driver().ask(self.is_captured)
        _driver().clock.now = max(_driver().clock.now, self.at)

    def elapsed_time(self, end):
        if not (self.query() and end.query()):
            _driver().refuse(UNFINISHED)
        return (end.at - self.at) / MS


class Graph:
    """A captured graph. It runs `work`, but holds no reference that could be followed to it."""

    def __init__(self, work):
        self.number = len(_driver().graphs)
        _driver().graphs.append(work)

    def replay(self):
        _driver().graphs[self.number]()


class FakeCuda:
    def __init__(self, clock, monkeypatch):
        self.clock, self.free_at, self.is_capturing = clock, 0.0, False
        self.capacity, self.count, self.current = 2**30, 1, 0
        #: Under cudaMallocAsync the allocator's counts stay at 0.
        self.has_counts = True
        self.launches, self.graphs = collections.Counter(), []
        self.events, self.events_made = weakref.WeakSet(), 0
        #: The devices that were waited for, which starts a context on each.
        self.contexts = set()
        self.peak, self._served, self._storages = 0, 1, weakref.WeakSet()
        self._process = os.getpid()
        # A pipe also tells of rules that a child broke, and of errors that were swallowed.
        self._heard, self._told = os.pipe()
        os.set_blocking(self._heard, False)
        self._install(monkeypatch)

    def _install(self, monkeypatch):
        replacements = {
            "fake": self,
            "Event": Event,
            "CUDAGraph": Graph,
            "is_available": lambda: True,
            "is_initialized": lambda: os.getpid() == self._process,
            "device_count": lambda: self.count,
            "current_device": lambda: self.use(self.current),
            "set_device": lambda device: self.use(),
            "current_stream": lambda device=None: self.use(0),
            "set_stream": lambda stream: self.use(),
            "is_current_stream_capturing": lambda: self.use(self.is_capturing),
            "synchronize": self.synchronize,
            "get_sync_debug_mode": lambda: 0,
            "get_rng_state": lambda device=None: self.use(torch.zeros(1)),
            "set_rng_state": lambda state, device=None: self.use(),
            "get_rng_state_all": lambda: self.use([]),
            "set_rng_state_all": lambda states: self.use(),
            "get_device_name": lambda device=None: "Fake",
            "get_device_properties": lambda device=None: SimpleNamespace(L2_cache_size=1024),
            "memory_stats": self._statistics,
            "mem_get_info": lambda device=None: (self.capacity - self.allocated(), self.capacity),
            "memory_allocated": self.allocated,
            "memory_reserved": self.allocated,
            "max_memory_allocated": lambda device=None: self.peak,
        }
        for name, value in replacements.items():
            monkeypatch.setattr(torch.cuda, name, value, raising=name != "fake")
        monkeypatch.setattr(private, "cuda_stream_number", lambda index: self.use(0))
        monkeypatch.setattr(private, "has_cuda_context", lambda index: index == self.current)
        monkeypatch.setattr(devices, "_cuda_streams", {})
        on_host = torch.empty

        def empty(*size, device=None, **options):
            if str(device).startswith("cuda"):
                return self.place(on_host(*size, **options))
            return on_host(*size, device=device, **options)

        monkeypatch.setattr(torch, "empty", empty)

    def close(self):
        os.close(self._heard)
        os.close(self._told)

    def broken_rules(self):
        """Those since the last call, in any process."""
        try:
            return os.read(self._heard, 2**16).decode().splitlines()
        except BlockingIOError:
            return []

    def refuse(self, rule, error=RuntimeError):
        os.write(self._told, f"{rule}\n".encode())
        raise error(rule)

    def use(self, value=None):
        if os.getpid() != self._process:
            self.refuse(FORKED)
        return value

    def ask(self, is_captured=False):
        """Anything that waits for the device, or asks how far it has come."""
        self.use()
        if self.is_capturing or is_captured:
            self.refuse(CAPTURING)

    def synchronize(self, device=None):
        self.ask()
        index = getattr(device, "index", device)
        self.contexts.add(self.current if index is None else index)
        self.clock.now = max(self.clock.now, self.free_at) + WAIT_S

    def launch(self, ms, name, first_ms, second_ms):
        self.use()
        self.launches[name] += 1
        self.clock.advance(LAUNCH_S + {1: first_ms, 2: second_ms}.get(self.launches[name], 0) * MS)
        if not self.is_capturing:
            self.free_at = max(self.clock.now, self.free_at) + ms * MS

    def allocated(self, device=None):
        return sum(storage.nbytes() for storage in self._storages)

    def place(self, tensor):
        self.use()
        storage = tensor.untyped_storage()
        if storage not in self._storages:
            if self.allocated() + storage.nbytes() > self.capacity:
                self.refuse(FULL, torch.OutOfMemoryError)
            self._storages.add(storage)
            self._served, self.peak = self._served + 1, max(self.peak, self.allocated())
        return tensor

    def _statistics(self, index=None):
        is_counted = self.has_counts and index in (None, self.current)
        return {"allocation.all.allocated": self._served if is_counted else 0}
