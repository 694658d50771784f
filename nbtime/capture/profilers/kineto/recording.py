"""Runs torch's profiler in chunks, so that memory does not grow with the length of a run."""

import os
import sys
import time
import types
from collections.abc import Callable
from typing import Any

import torch

from nbtime.capture.core import devices, session
from nbtime.capture.core.session import Session
from nbtime.capture.profilers.kineto import events, restarts
from nbtime.capture.profilers.kineto.chunk import MARKER, OWN_WORK, Chunk, Mark
from nbtime.capture.profilers.kineto.long_passes import LongPasses
from nbtime.capture.profilers.places import place_of
from nbtime.capture.torch_private import private
from nbtime.capture.tracing.nodes import StepPart, TimeCounter
from nbtime.capture.tracing.thread_clock import ThreadClock
from nbtime.notes import Code, Note

#: The target size of a chunk, at up to 5 kB a span. The previous chunk's rate sets its length.
CHUNK_SPANS = 15_000
FIRST_CHUNK_S, LONGEST_CHUNK_S = 0.05, 1.0


class Recording:
    """Profiles runs with a marker at each switch of the thread clock.

    Profilers share one recording. Each adds a callback to `readers`, which receives every chunk.
    """

    def __init__(self, session: Session, thread_clock: ThreadClock, used: devices.Devices) -> None:
        private.require(private.Feature.OPERATORS)
        self.devices = events.recorded_devices(used)
        self.readers: list[Callable[[Chunk], None]] = []
        self.with_arguments = False
        #: While this returns False, what runs is left out as nbtime's own work is.
        self.is_wanted: Callable[[], bool] = lambda: True
        #: If set, a backward pass with more nodes is recorded in parts, each in a run of its own.
        self.part_size: int | None = None
        #: The whole runs. The further ones that record a pass's parts do not count.
        self.runs = 0
        #: The session's clock at the second marker of the latest chunk.
        self.chunk_started_s = 0.0
        self._session, self._thread_clock = session, thread_clock
        self._profile = events.Profile(session.undo, self.devices)
        self._passes = LongPasses(session, self._mark_counter)
        self._marks: list[Mark] = []
        self._length_s = FIRST_CHUNK_S
        #: The chunk's start on the real clock, as memory fills in real time. None while stopped.
        self._since: float | None = None
        self._run_frame: types.FrameType | None = None
        self._has_lost_records = False
        self._process = os.getpid()
        with private.inference_mode(False):
            self._own_tensors = [torch.empty(1, device=device) for device in self.devices]

    def run(self, call: Callable[[], Any]) -> Any:
        if self._run_frame:  # Another reader has started this run.
            return call()
        undo, clock = self._session.undo, self._thread_clock
        with undo.scope():
            with self._session.pause():
                undo.set_attribute(self, "_run_frame", sys._getframe())
                # First, so that other observers see a restart before the switch that triggers it.
                undo.set_attribute(clock, "observers", [self._switch, *clock.observers])
                restarts.keep_blocks_unrecorded(undo, lambda: self._passes.is_recording)
                restarts.Interrupter(undo, self._is_overdue, self._restart_if_safe)
                self.runs += not self.lacks_parts
                self._start()
                if self.part_size:
                    self._passes.start_run(self.part_size)
            value = call()
            self._wait()
            with self._session.pause():
                self._finish()
        self._passes.end_run()
        return value

    @property
    def lacks_parts(self) -> bool:
        """Whether the latest run needs further ones, for the rest of its backward passes."""
        return self._passes.part > 0

    def give_up_parts(self) -> bool:
        """If the parts came from passes that differ, start over with whole ones and return True."""
        if not (self.part_size and self._passes.do_differ):
            return False
        self.part_size, self.runs = None, 0
        return True

    def notes(self) -> list[Note]:
        text = (
            "The profiler lost some of its kernel records. Those kernels are missing, and their "
            "time counts as idle."
        )
        return [Note(Code.LOST_RECORDS, text)] if self._has_lost_records else []

    def _mark(self, mark: Mark) -> None:
        if self.part_size:
            private.record_spans(True)
        with private.profiler_marker(f"{MARKER}{len(self._marks)}"):
            self._marks.append(mark)
        if not self._passes.is_recording:
            private.record_spans(False)

    def _switch(self, counter: TimeCounter) -> None:
        if self._since is None or not self._passes.is_recording:
            return
        # A restart drains the device's queue. Among modules it soon fills again.
        if counter.part is StepPart.FORWARD and time.monotonic() - self._since > self._length_s:
            self._restart_if_safe(sys._getframe())
        self._mark_counter(counter)

    def _mark_counter(self, counter: TimeCounter | None = None) -> None:
        counter = counter or self._thread_clock.counter
        counts = counter.node and self._passes.is_recording and self.is_wanted()
        self._mark((place_of(counter), counter.part is StepPart.DATA) if counts else OWN_WORK)

    def _is_overdue(self) -> bool:
        since = self._since
        return since is not None and time.monotonic() - since > 1.5 * self._length_s

    def _restart_if_safe(self, frame: types.FrameType) -> None:
        """End the current chunk and start the next, unless a span may be open."""
        node = self._thread_clock.counter.node
        if self._since is None or node is None or node.opaque or os.getpid() != self._process:
            return
        is_capturing = any(map(devices.is_capturing, self.devices))
        if not is_capturing and restarts.is_safe(frame, self._run_frame):
            self._mark(OWN_WORK)
            self._wait()
            # An interrupted `once` run keeps its profile, which needs the profiler running.
            with session.interrupt_deferred(self._session.undo), self._session.pause():
                # A run's last chunk does not count. It may be so short that starting up fills it.
                self._length_s = min(CHUNK_SPANS * self._finish(), LONGEST_CHUNK_S)
                self._start()

    def _launch_own_kernels(self) -> None:
        """Launch a tiny kernel on each device, at the start and at the end of a chunk.

        The first absorbs the profiler's start-up cost. The last shows that records still arrive.
        """
        for tensor in self._own_tensors:
            tensor.fill_(1)
        self._wait()

    def _wait(self) -> None:
        for device in self.devices:
            devices.wait(device)

    def _start(self) -> None:
        self._marks = []
        self._profile.start(self.with_arguments)
        self._mark(OWN_WORK)
        self._launch_own_kernels()
        self._mark(OWN_WORK)
        self.chunk_started_s = self._session.clock()
        self._since = time.monotonic()

    def _finish(self) -> float:
        """Read the chunk, and return the seconds that it took for each span."""
        since, self._since = self._since, None
        took_s = time.monotonic() - (since or 0.0)
        self._mark(OWN_WORK)
        self._launch_own_kernels()
        with self._session.without_collection():
            chunk = Chunk(self._profile.stop(), self._marks, self.runs)
            for read in self.readers:
                read(chunk)
        self._has_lost_records |= chunk.has_lost_records()
        return took_s / chunk.size
