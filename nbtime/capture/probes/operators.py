"""The operator table and, on a device with kernel records, its busy and idle time."""

from collections.abc import Callable
from typing import Any

from nbtime.analysis import operator_notes
from nbtime.capture.probes import ceilings, kineto, waits
from nbtime.capture.probes.base import Probe, Target
from nbtime.capture.probes.chunk import Chunk
from nbtime.capture.probes.ledger import Ledger
from nbtime.capture.probes.operator_sums import OperatorSums
from nbtime.notes import Code, Note
from nbtime.results.operators import OpTable


class OperatorProbe(Probe):
    option, field, title = "ops", "operators", "The operator table"
    max_runs = 5
    profiles = True

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._sums, self._ledger, self._lines = OperatorSums(), Ledger(), waits.LineSamples()
        self._recording = target.recording()
        self._recording.with_arguments = True
        self._recording.readers.append(self._read)
        if self._recording.devices:
            undo, tracer = target.session.undo, target.tracer
            undo.set_attribute(tracer, "sees_phases", True)
            self._lines.start(undo)
            if not target.shares_the_only_run:  # Events and waits would add to the idle time.
                tracer.leave_device_alone()

    def _read(self, chunk: Chunk) -> None:
        self._sums.add(chunk)
        if self._sums.kernel_times:
            self._ledger.add(chunk, waits.waits_in(chunk, self._lines))
        self._lines.forget()

    def run(self, call: Callable[[], Any]) -> Any:
        return self._recording.run(call)

    def result(self) -> OpTable:
        found, used = self._sums.table(self._recording.runs), self.target.used
        if used.used and not found.kernel_times:
            text = (
                f"The profiler has no kernel times for {used.name}: operator times are the "
                "host's launch times."
            )
            if kineto.recorded_devices(used) and not self._recording.devices:
                text += " It was found only during the run. Name it with the device option."
            found.notes.insert(0, Note(Code.LAUNCH_TIMES, text))
        found.notes += self._recording.notes()
        ceilings.add_to(found, self.target.session.clock)
        operator_notes.add_to(found)
        return found

    def further_fields(self) -> dict[str, Any]:
        has_kernels = self._sums.kernel_times
        return {"activity": self._ledger.activity(self._recording.runs)} if has_kernels else {}
