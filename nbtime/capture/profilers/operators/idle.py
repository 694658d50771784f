"""Divides a device's time into busy and idle, by place and by cause."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

from nbtime.capture.profilers.kineto.chunk import Chunk, Kernel
from nbtime.capture.profilers.operators.waits import Caller, DeviceWait
from nbtime.capture.profilers.places import Place
from nbtime.results.activity import Activity, IdleCause, Stall, Use


def busy_ns(kernels: Sequence[Kernel]) -> list[float]:
    """Each kernel's time, where those that run together share theirs equally."""
    ends = [(k.span.end_ns, True, number) for number, k in enumerate(kernels)]
    starts = [(k.span.start_ns, False, number) for number, k in enumerate(kernels)]
    shares = [0.0] * len(kernels)
    # What a kernel would have been given by now, had it run since the device was last idle.
    given, running, since = 0.0, 0, 0
    for now, is_end, number in sorted(starts + ends):
        given = given + (now - since) / running if running else 0.0
        shares[number] += given if is_end else -given
        running, since = running + (-1 if is_end else 1), now
    return shares


def _gaps(chunk: Chunk) -> Iterator[tuple[int, int, Kernel | None]]:
    """The intervals in which no kernel ran, each with the kernel that ended it."""
    free_since = chunk.segments[0].start_ns
    for kernel in chunk.kernels:
        if kernel.span.start_ns > free_since:
            yield free_since, kernel.span.start_ns, kernel
        free_since = max(free_since, kernel.span.end_ns)
    yield free_since, max(free_since, chunk.segments[-1].start_ns), None


@dataclasses.dataclass
class _StallTotals:
    calls: int = 0
    waited_ns: int = 0
    idle_ns: int = 0

    def add(self, other: "_StallTotals") -> None:
        self.calls += other.calls
        self.waited_ns += other.waited_ns
        self.idle_ns += other.idle_ns


class _WaitAttribution:
    """Attributes a device's idle time to the host's earlier waits for it.

    Without a wait the host would be ahead by its length, so it explains up to that much idle time.
    """

    def __init__(self, waits: Sequence[DeviceWait]) -> None:
        self._coming = collections.deque(waits)
        #: The latest last: each wait's caller, and what is left of its length.
        self._left: list[tuple[Caller, int]] = []

    def attribute(self, start_ns: int, end_ns: int) -> Iterator[tuple[Caller, int]]:
        """The waits that caused this idle interval, each with its part of it."""
        while self._coming and self._coming[0].start_ns < end_ns:
            wait = self._coming.popleft()
            if wait.start_ns > start_ns:
                yield from self._spend(wait.start_ns - start_ns)
                start_ns = wait.start_ns
            self._left.append((wait.caller, wait.end_ns - wait.start_ns))
        yield from self._spend(end_ns - start_ns)

    def _spend(self, idle_ns: int) -> Iterator[tuple[Caller, int]]:
        while idle_ns and self._left:
            caller, lead_ns = self._left.pop()
            part_ns = min(idle_ns, lead_ns)
            if part_ns < lead_ns:
                self._left.append((caller, lead_ns - part_ns))
            idle_ns -= part_ns
            yield caller, part_ns


class IdleBreakdown:
    """Sums busy and idle time over the chunks of all runs. All streams and devices count as one."""

    def __init__(self) -> None:
        self._kernel_ns: dict[Place, float] = collections.defaultdict(float)
        self._idle_ns: collections.Counter[Place] = collections.Counter()
        self._causes: collections.Counter[IdleCause] = collections.Counter()
        self._stalls: dict[Caller, _StallTotals] = collections.defaultdict(_StallTotals)

    def add(self, chunk: Chunk, waits: Sequence[DeviceWait]) -> None:
        for kernel, share_ns in zip(chunk.kernels, busy_ns(chunk.kernels), strict=True):
            self._kernel_ns[kernel.place] += share_ns
        for wait in waits:
            self._stalls[wait.caller].add(_StallTotals(1, wait.end_ns - wait.start_ns))
        attribution = _WaitAttribution(waits)
        for start_ns, end_ns, following in _gaps(chunk):
            queued = following if following and following.launched_ns < start_ns else None
            for segment in chunk.segments_between(start_ns, end_ns):
                length_ns = segment.end_ns - segment.start_ns
                if queued:  # The host may be anywhere by now, or have finished.
                    self._idle(segment.place or queued.place, "queued", length_ns)
                elif segment.place and segment.is_loading_data:
                    self._idle(segment.place, "data", length_ns)
                elif segment.place:
                    for caller, part_ns in attribution.attribute(segment.start_ns, segment.end_ns):
                        self._stalls[caller].idle_ns += part_ns
                        self._idle(segment.place, "sync", part_ns)
                        length_ns -= part_ns
                    self._idle(segment.place, "launch", length_ns)

    def _idle(self, place: Place, cause: IdleCause, length_ns: int) -> None:
        self._idle_ns[place] += length_ns
        self._causes[cause] += length_ns

    def _with_lines_filled_in(self) -> dict[Caller, _StallTotals]:
        """Merge each stall that has no source line into the like one that has, if that is unique.

        A short wait is seldom sampled, so its line is often unknown.
        """
        lined: dict[Caller, list[Caller]] = collections.defaultdict(list)
        for caller in self._stalls:
            if caller.line:
                lined[dataclasses.replace(caller, line=None)].append(caller)
        merged: dict[Caller, _StallTotals] = collections.defaultdict(_StallTotals)
        for caller, totals in self._stalls.items():
            alike = lined.get(caller, [])
            merged[alike[0] if len(alike) == 1 else caller].add(totals)
        return merged

    def activity(self, runs: int) -> Activity:
        def mean_s(total_ns: float) -> float:
            return total_ns / runs / 1e9

        uses = [
            Use(
                **vars(place),
                kernel_s=mean_s(self._kernel_ns.get(place, 0)),
                idle_s=mean_s(self._idle_ns[place]),
            )
            for place in dict.fromkeys([*self._kernel_ns, *self._idle_ns])
        ]
        stalls = [
            Stall(
                **vars(caller.place),
                call=caller.call,
                line=caller.line,
                calls=totals.calls / runs,
                waited_s=mean_s(totals.waited_ns),
                idle_s=mean_s(totals.idle_ns),
            )
            for caller, totals in self._with_lines_filled_in().items()
        ]
        return Activity(
            uses=uses,
            idle_by_cause={cause: mean_s(ns) for cause, ns in self._causes.most_common() if ns},
            stalls=sorted(stalls, key=lambda stall: -stall.idle_s),
        )
