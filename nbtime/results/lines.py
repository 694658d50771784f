"""The time of each line of the user's own code."""

from dataclasses import dataclass, field

from nbtime.results.base import Record, Result
from nbtime.results.columns import LINE


@dataclass(frozen=True, kw_only=True)
class Listing:
    """The text of a function or cell, with the lines that did not run."""

    #: A function's, with its class; empty for a cell or the top level of a file.
    name: str
    first_line: int
    code: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class SourceLine:
    """One line's figures per run. All but the self times include the user's lines that it calls."""

    #: A saved file holds only the end of the path.
    file: str = field(compare=False)
    line: int
    code: str
    function: str
    calls: int | float
    self_s: float
    total_s: float
    forward_s: float
    #: None where the code makes no backward pass.
    backward_s: float | None = None
    backward_self_s: float | None = None
    #: An index into the table's `listings`.
    listing: int | None = None

    @property
    def forward_self_s(self) -> float:
        return max(self.self_s - (self.backward_self_s or 0.0), 0.0)


@dataclass(kw_only=True, repr=False)
class LineTable(Result):
    """A row for each line of the user's own code that ran."""

    rows: list[SourceLine]
    listings: list[Listing] = field(default_factory=list)
    runs: int = 1
    #: Time that belongs to no line of the user's.
    outside_s: float = 0.0
    #: A run's wall time with all the work of observing it, and with none.
    observed_s: float | None = None
    unobserved_s: float | None = None
    #: Whether the times are by an accelerator's clock.
    device_times: bool = False

    def __post_init__(self) -> None:
        if not {row.listing for row in self.rows} <= {None, *range(len(self.listings))}:
            raise ValueError("a row names a listing that is not there")

    @property
    def total_s(self) -> float:
        """A run's time, less the observer's own as far as that can be left out."""
        return sum(row.self_s for row in self.rows) + self.outside_s

    def to_records(self) -> list[Record]:
        names = LINE.recorded()
        return [{name: getattr(row, name) for name in names} for row in self.rows]
