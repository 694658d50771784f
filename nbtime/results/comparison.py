"""Before and after."""

from dataclasses import dataclass

from nbtime.results import grid
from nbtime.results.base import Record, Result, Value
from nbtime.results.sweep import Sweep
from nbtime.results.timing import Timing
from nbtime.results.tree import ModuleTree
from nbtime.stats.verdicts import Verdict


@dataclass(frozen=True, kw_only=True)
class Change:
    """One matched point or module. `key` holds the columns that identify it."""

    key: dict[str, Value | None]
    before_s: float | None
    after_s: float | None
    ratio: float | None = None
    verdict: Verdict
    #: For a module, the change in its self time.
    self_change_s: float | None = None
    #: A module's earlier path and class, where they were different.
    before_path: str | None = None
    before_type: str | None = None
    #: The kernels that a module shares with others, which its times before and after leave out.
    before_shared_s: float | None = None
    after_shared_s: float | None = None


@dataclass(kw_only=True, repr=False)
class Comparison(Result):
    """What changed between two timings, sweeps or trees, which it keeps."""

    rows: list[Change]
    before: Timing | Sweep | ModuleTree
    after: Timing | Sweep | ModuleTree

    def to_records(self) -> list[Record]:
        columns = ["before_s", "after_s", "ratio", "verdict"]
        if isinstance(self.after, ModuleTree):
            columns += ["self_change_s", "before_path", "before_type"]
        return [
            grid.beside(row.key, {name: getattr(row, name) for name in columns})
            for row in self.rows
        ]
