"""One chunk of a profile: its spans, and which module the host was in at each moment."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nbtime.capture.profilers.kineto import events
from nbtime.capture.profilers.kineto.events import Kind, Span
from nbtime.capture.profilers.places import Place

#: A span with this name and a number is added to the profile at each switch of the thread clock.
MARKER = "nbtime marker "
#: The end of the last segment.
_NEVER = 2**63


@dataclass(frozen=True, slots=True)
class HostSegment:
    """The host's time from one marker to the next."""

    start_ns: int
    end_ns: int
    #: None while nbtime itself works.
    place: Place | None
    #: What the marker itself took.
    marker_ns: int = 0
    is_loading_data: bool = False


#: What a marker stands for: the place that the host enters, and whether it loads data there.
Mark = tuple[Place | None, bool]
OWN_WORK: Mark = None, False


@dataclass(frozen=True, slots=True)
class Kernel:
    """A kernel, with the time and the place of its launch."""

    span: Span
    launched_ns: int
    place: Place


class Chunk:
    """The spans from one start of torch's profiler to its stop, indexed by the markers among them.

    `marks` has an entry for each marker's number. The first and the last are OWN_WORK.
    """

    def __init__(self, spans: Sequence[Span], marks: Sequence[Mark], run: int) -> None:
        self.spans, self.run = spans, run
        everything = sorted(events.walk(spans), key=lambda span: span.start_ns)
        self.size = len(everything)
        markers = [span for span in everything if span.name.startswith(MARKER)]
        self._starts = [marker.start_ns for marker in markers]
        self.segments: list[HostSegment] = []
        for marker, end_ns in zip(markers, [*self._starts[1:], _NEVER], strict=False):
            place, is_loading = marks[int(marker.name.removeprefix(MARKER))]
            segment = HostSegment(marker.start_ns, end_ns, place, marker.duration_ns, is_loading)
            self.segments.append(segment)
        #: The kernels that the user's code launched, in order of their start.
        self.kernels: list[Kernel] = []
        #: The launch times of nbtime's own kernels.
        self.own_launches: list[int] = []
        for span in (span for span in everything if span.kind is Kind.KERNEL):
            launched_ns = span.start_ns if span.launched_ns is None else span.launched_ns
            if place := self.place_at(launched_ns):
                self.kernels.append(Kernel(span, launched_ns, place))
            else:
                self.own_launches.append(launched_ns)
        self.driver_calls = [span for span in everything if span.kind is Kind.DRIVER]

    @property
    def has_kernel_records(self) -> bool:
        return bool(self.kernels or self.own_launches)

    def place_at(self, time_ns: int) -> Place | None:
        position = bisect.bisect(self._starts, time_ns) - 1
        return self.segments[position].place if position >= 0 else None

    def segments_between(self, start_ns: int, end_ns: int) -> Iterator[HostSegment]:
        """The segments that overlap an interval, clipped to it."""
        for position in range(max(bisect.bisect(self._starts, start_ns) - 1, 0), len(self._starts)):
            whole = self.segments[position]
            if whole.start_ns >= end_ns:
                return
            marker_ns = whole.marker_ns if whole.start_ns >= start_ns else 0
            start, end = max(whole.start_ns, start_ns), min(whole.end_ns, end_ns)
            yield HostSegment(start, end, whole.place, marker_ns, whole.is_loading_data)

    def has_lost_records(self) -> bool:
        """Whether a launch has no kernel, or the records end before nbtime's closing kernel."""
        if not self.has_kernel_records:
            return False
        if max(self.own_launches, default=0) < self._starts[-1]:
            return True
        launches = sorted([*self.own_launches, *(kernel.launched_ns for kernel in self.kernels)])
        is_capturing = False
        for call in self.driver_calls:
            if "BeginCapture" in call.name or "EndCapture" in call.name:
                is_capturing = "BeginCapture" in call.name
            elif "LaunchKernel" in call.name and not is_capturing:
                # By time, since the runtime's launch may hold the driver's, which has the kernel.
                before = bisect.bisect_left(launches, call.start_ns)
                if before == bisect.bisect(launches, call.end_ns):
                    return True
        return False
