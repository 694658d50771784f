"""The timeline of one run, as nested spans on tracks."""

from dataclasses import dataclass
from typing import Literal

from nbtime.results.base import Record, Result
from nbtime.results.columns import SPAN
from nbtime.results.operators import Phase

HOST = "host"
#: A `run` is the whole of its track, a `backward` one pass, and `overhead` nbtime's own work.
SpanKind = Literal[
    "run",
    "module",
    "method",
    "optimizer",
    "phase",
    "region",
    "shared",
    "backward",
    "overhead",
    "kernel",
]


@dataclass(frozen=True, kw_only=True, slots=True)
class Interval:
    """One span. Its start is counted from the start of the run, on every track."""

    name: str
    kind: SpanKind
    track: str
    start_s: float
    duration_s: float
    model: str | None = None
    module: str | None = None
    phase: Phase | None = None
    #: The class of a module or an optimizer, or what a phase called.
    type: str | None = None
    #: How many spans of its track it lies in.
    depth: int = 0

    @property
    def end_s(self) -> float:
        return self.start_s + self.duration_s


@dataclass(kw_only=True, repr=False)
class Timeline(Result):
    """A row for each span of one run: track by track, in order of time, outer spans first."""

    rows: list[Interval]
    #: When the run began by its machine's calendar clock, in seconds since 1970.
    started_s: float | None = None

    def __post_init__(self) -> None:
        if any(row.start_s < 0 or row.duration_s < 0 or row.depth < 0 for row in self.rows):
            raise ValueError("a span has a negative start, duration or depth")

    @property
    def total_s(self) -> float:
        """From the start of the run until the last track has finished."""
        return max((row.end_s for row in self.rows), default=0.0)

    def to_records(self) -> list[Record]:
        names = SPAN.recorded()
        return [{name: getattr(row, name) for name in names} for row in self.rows]


def by_track(timeline: Timeline) -> dict[str, list[Interval]]:
    tracks: dict[str, list[Interval]] = {}
    for row in timeline.rows:
        tracks.setdefault(row.track, []).append(row)
    return tracks
