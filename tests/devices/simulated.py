"""An asynchronous torch device, "sim", on the fake clock. It needs torch 2.10 and its own process.

Values are computed at once on the CPU; only the timeline is modelled. Each matrix product takes the
host `Timeline.launch_ms` and the device 5 ms. Backward runs on a real autograd worker thread. This
proves logic, not agreement with any hardware.
"""

import math

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_map_only

from nbtime.capture.profilers.kineto import recording
from tests import zoo

PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)


class Timeline:
    def __init__(self, clock):
        self.clock, self.free_at, self.waits, self.events, self.launch_ms = clock, 0.0, 0, 0, 0.1

    def position(self):
        return max(self.clock.now, self.free_at)

    def launch(self):
        self.free_at = self.position() + 5 * zoo.MS
        self.clock.advance(self.launch_ms * zoo.MS)

    def wait(self, until):
        self.waits += until > self.clock.now
        self.clock.now = max(self.clock.now, until)


timeline = None


class Event:
    def __init__(self, enable_timing):
        timeline.events += 1

    def record(self, stream):
        self.at = timeline.position()

    def query(self):
        return timeline.clock.now >= self.at

    def synchronize(self):
        timeline.wait(self.at)

    def elapsed_time(self, end):
        assert self.query() and end.query(), "an event was read before it had passed"
        return (end.at - self.at) / zoo.MS


class SimTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            values.shape,
            values.stride(),
            values.storage_offset(),
            dtype=values.dtype,
            device="sim:0",
        )
        tensor.on_host = values
        return tensor

    def __repr__(self):
        return f"SimTensor({self.on_host})"

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        plain_args, options = tree_map_only(cls, lambda t: t.on_host, (args, dict(kwargs or {})))
        leaves = (
            str(options.get("device")) == "cpu" or op is torch.ops.aten._local_scalar_dense.default
        )
        if options.get("device") is not None:
            options["device"] = "cpu"
        result = op(*plain_args, **options)
        if op in PRODUCTS:
            timeline.launch()
        if leaves:
            timeline.wait(timeline.free_at)
            return result
        return args[0] if op._schema.is_mutable else tree_map_only(torch.Tensor, cls, result)


def install():
    """Returns the library of kernels, which must be kept."""
    # A break in a profile comes by the real clock, and waits for the device.
    recording.FIRST_CHUNK_S = recording.LONGEST_CHUNK_S = recording.CHUNK_SPANS = math.inf
    backend = backend_registration._DummyBackendModule()
    backend.synchronize = lambda device=None: timeline.wait(timeline.free_at)
    backend.Event = Event
    backend.get_amp_supported_dtype = lambda: [torch.float16]
    backend_registration._setup_privateuseone_for_python_backend("sim", backend)
    library = torch.library.Library("aten", "IMPL")
    kernels = {
        "empty.memory_format": lambda size, dtype=None, **_: SimTensor(
            torch.empty(size, dtype=dtype)
        ),
        "empty_strided": lambda size, stride, dtype=None, **_: SimTensor(
            torch.empty_strided(size, stride, dtype=dtype)
        ),
    }
    for name, kernel in kernels.items():
        library.impl(name, kernel, "PrivateUse1")
    return library
