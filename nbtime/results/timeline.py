"""One run, span by span."""

import dataclasses
from dataclasses import dataclass

from nbtime.results.base import Record, Result


@dataclass(frozen=True, kw_only=True, slots=True)
class Interval:
    name: str
    kind: str
    track: str
    start_s: float
    duration_s: float
    model: str | None = None
    module: str | None = None
    phase: str | None = None


@dataclass(kw_only=True, repr=False)
class Timeline(Result):
    """A row for each span of one run."""

    rows: list[Interval]

    def to_records(self) -> list[Record]:
        return [dataclasses.asdict(row) for row in self.rows]
