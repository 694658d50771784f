"""A device and its profiler on the fake clock, which give events shaped as Kineto's are.

Code plants its work with `kernel`, `item` and the like. This proves logic, not that real records
look like these.
"""

import contextlib
import itertools
import sys
from types import SimpleNamespace

import torch

from nbtime.capture.core import devices
from nbtime.capture.profilers.kineto import events, recording
from nbtime.capture.profilers.operators import waits
from nbtime.capture.torch_private import private
from tests.devices import simulated
from tests.devices.simulated import Event
from tests.zoo import MS

CPU, CUDA = torch.autograd.DeviceType.CPU, torch.autograd.DeviceType.CUDA


def listed(name, start, end, number, linked=0, kind=CPU, track=1, is_annotation=False):
    known = {"name": name, "start_ns": start, "duration_ns": end - start, "device_type": kind}
    known |= {"correlation_id": number, "linked_correlation_id": linked, "device_index": 0}
    known |= {"device_resource_id": track, "is_user_annotation": is_annotation}
    known |= {"concrete_inputs": []}
    return SimpleNamespace(**{key: lambda value=value: value for key, value in known.items()})


class Device:
    """Launching takes no time. Both counters start at 1, so that their ids collide."""

    def __init__(self, clock, monkeypatch):
        self.clock, self._free_at = clock, {}
        self.starts, self.is_running, self.is_full = 0, False, False
        self._forget()
        self._samples, self.events = [], 0
        monkeypatch.setattr(events, "recorded_devices", lambda used: [torch.device("cpu")])
        monkeypatch.setattr(events, "Profile", lambda undo, recorded: self)
        monkeypatch.setattr(private, "profiler_marker", self._span)
        monkeypatch.setattr(devices, "wait", lambda device: self.synchronize())
        monkeypatch.setattr(devices, "is_accelerator", lambda device: device.type == "cpu")
        monkeypatch.setattr(devices, "mentioned", lambda words: {torch.device("cpu")})
        monkeypatch.setattr(devices, "new_event", lambda device: Event(enable_timing=True))
        monkeypatch.setattr(simulated, "timeline", self)
        monkeypatch.setattr(recording.Recording, "_launch_own_kernels", lambda _: self.kernel(0))
        monkeypatch.setattr(recording, "FIRST_CHUNK_S", 1e9)
        monkeypatch.setattr(recording, "LONGEST_CHUNK_S", 1e9)
        monkeypatch.setattr(recording, "CHUNK_SPANS", 1e18)
        monkeypatch.setattr(waits.LineSamples, "start", lambda s, undo: self._samples.append(s))
        monkeypatch.setattr(waits, "time", SimpleNamespace(time_ns=self._now))

    def _forget(self):
        self._tree, self._flat, self._open = [], [], 0
        self._torch_ids, self._driver_ids = itertools.count(1), itertools.count(1)

    def _now(self):
        """Every reading is a nanosecond later, so that events have an order."""
        self.clock.advance(1e-9)
        return round(self.clock.now * 1e9)

    def position(self):
        return max(self.clock.now, self._free_at.get(7, 0) / 1e9)

    def wait(self, until):
        self.clock.now = max(self.clock.now, until)

    def start(self, with_arguments):
        self._forget()
        self.starts, self.is_running, self.is_full = self.starts + 1, True, False

    def stop(self):
        self.is_running = False
        return events.read(self._tree, self._flat)

    @contextlib.contextmanager
    def _span(self, name):
        start, self._open = self._now(), next(self._torch_ids) if name else 0
        yield
        if name and self.is_running:
            end, fields = self._now(), SimpleNamespace(inputs=[])
            times = {"start_time_ns": start, "duration_time_ns": end - start, "start_tid": 1}
            known = {"name": name, "correlation_id": self._open, "extra_fields": fields}
            self._tree.append(SimpleNamespace(children=[], **known, **times))
            self._flat.append(listed(name, start, end, self._open))
        self._open = 0

    def _call(self, name, work=(), stream=7, until=None, thread=1, pause_ms=0):
        """A call into the driver, which queues the kernels in `work` and may wait."""
        start, number = self._now(), next(self._driver_ids)
        events = []
        for kernel, ms in work:
            begin = max(self._now(), self._free_at.get(stream, 0) + round(pause_ms * 1e6))
            self._free_at[stream] = end = begin + round(ms * 1e6)
            events.append(listed(kernel, begin, end, number, self._open, CUDA, stream))
        if until and (wait_s := until() / 1e9 - self.clock.now) > 0:
            self.clock.advance(wait_s)
        events.append(listed(name, start, self._now(), number, self._open, track=thread))
        if self.is_running and not self.is_full:
            self._flat += events

    def kernel(self, ms, op="aten::relu", name="relu_kernel", stream=7):
        with self._span(op):
            self._call("cudaLaunchKernel", [(name, ms)], stream)

    def lost_kernel(self):
        self._call("cudaLaunchKernel")

    def capture(self):
        for name in ("cudaStreamBeginCapture", "cudaLaunchKernel", "cudaStreamEndCapture"):
            self._call(name)

    def replay(self, *work, pause_ms=0):
        self._call("cudaGraphLaunch", work, pause_ms=pause_ms)

    def synchronize(self):
        self._call("cudaDeviceSynchronize", until=lambda: max(self._free_at.values(), default=0))

    def item(self):
        """Samples the caller's line in the middle of the wait, as the sampling thread would."""
        with self._span("aten::item"):
            for samples in self._samples[-1:]:
                samples._positions.append((sys._getframe(1).f_code, sys._getframe(1).f_lasti))
                samples._times.append(self._now())
            copy = [("Memcpy DtoH", 0)]
            self._call("cudaMemcpyAsync", copy, until=lambda: self._free_at[7])
            self._call("cudaStreamSynchronize")

    def copy_in_background(self, ms):
        with self._span("aten::copy_"):
            self._call("cudaMemcpyAsync", [("Memcpy HtoD", ms)])

    def wait_on_another_thread(self, ms):
        self._call("cudaEventSynchronize", until=lambda: self._now() + ms * MS * 1e9, thread=2)
