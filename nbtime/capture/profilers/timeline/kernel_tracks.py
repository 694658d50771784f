"""A timeline's kernels, on a track for each stream."""

import heapq
from collections.abc import Iterator

from nbtime import units
from nbtime.capture.profilers.kineto.chunk import Chunk
from nbtime.capture.profilers.kineto.recording import Recording
from nbtime.capture.profilers.places import Place
from nbtime.notes import Code, Note
from nbtime.results.timeline import Interval


class KernelTracks:
    """Keeps the `limit` longest kernels of one run."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        #: A heap: duration, number, start on the session's clock, track, name, and place.
        self._kept: list[tuple[float, int, float, str, str, Place]] = []
        self._count = 0

    def add(self, chunk: Chunk, recording: Recording) -> None:
        kind, origin_ns = recording.devices[0].type, chunk.segments[1].start_ns
        for kernel in chunk.kernels:
            span = kernel.span
            start_s = recording.chunk_started_s + (span.start_ns - origin_ns) / 1e9
            track = f"{kind}:{span.device} stream {span.track}"
            entry = span.duration_ns / 1e9, self._count, start_s, track, span.name, kernel.place
            self._count += 1
            push = heapq.heappush if len(self._kept) < self._limit else heapq.heappushpop
            push(self._kept, entry)

    def rows(self, run_start_s: float) -> list[Interval]:
        rows = (
            Interval(
                name=name,
                kind="kernel",
                track=track,
                start_s=max(start_s - run_start_s, 0.0),
                duration_s=duration_s,
                model=place.model,
                module=place.module,
                phase=place.phase,
            )
            for duration_s, _, start_s, track, name, place in self._kept
        )
        return sorted(rows, key=lambda row: (row.track, row.start_s))

    def notes(self) -> Iterator[Note]:
        if self._count > len(self._kept):
            yield Note(
                Code.TIMELINE_LIMIT,
                f"The run had {self._count:,} kernels, and the timeline keeps the {self._limit:,} "
                f"longest. None of the others took over {units.seconds(self._kept[0][0])}.",
            )
