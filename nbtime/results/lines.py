"""The time of each line of the user's own code."""

import dataclasses
from dataclasses import dataclass

from nbtime.results.base import Record, Result


@dataclass(frozen=True, kw_only=True)
class SourceLine:
    file: str
    line: int
    code: str
    function: str
    calls: int | float
    self_s: float
    total_s: float
    forward_s: float
    backward_s: float | None = None


@dataclass(kw_only=True, repr=False)
class LineTable(Result):
    """A row for each line of the user's own code that ran."""

    rows: list[SourceLine]

    def to_records(self) -> list[Record]:
        return [dataclasses.asdict(row) for row in self.rows]
