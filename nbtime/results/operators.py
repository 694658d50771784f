"""The operators that a piece of code runs."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from nbtime import units
from nbtime.errors import UsageError
from nbtime.results import grid
from nbtime.results.base import Point, Record, Result
from nbtime.results.columns import OPERATOR
from nbtime.results.roofline import Bound, Ceiling

Phase = Literal["forward", "backward", "optimizer"]
#: The `op` of time that passed in no operator.
NO_OPERATOR = "(no operator)"
#: What tells the rows of a tree apart.
RowKey = tuple[str | None, str | None]
_COLUMNS = OPERATOR.recorded()
_FIGURES = _COLUMNS[_COLUMNS.index("calls") :]
#: In these, a group's figure is more than the value that each of its rows has.
_SUMS = ("calls", "time_s", "flops", "bytes")


def row_key(model: str | None, path: str | None, is_region: bool) -> RowKey:
    """A tree row's key. A region outside modules may have the name of a phase or an optimizer."""
    return (None, model) if is_region and path is None else (model, path)


class InTreeRow:
    @property
    def row_key(self: Any) -> RowKey:
        return row_key(self.model, self.module, self.in_region)


@dataclass(frozen=True, kw_only=True)
class Operator(InTreeRow):
    """The calls of one operator with one signature, per run of the code."""

    op: str
    shapes: tuple[tuple[int, ...], ...]
    strides: tuple[tuple[int, ...], ...]
    dtype: str | None
    axis: tuple[int, ...] | None
    inplace: bool
    model: str | None
    module: str | None
    phase: Phase
    calls: int | float
    time_s: float
    flops: int | float | None
    #: In a sweep, the point and the variant.
    where: Point = field(default_factory=dict)
    in_region: bool = False
    #: Whether it did arithmetic that `flops` leaves out.
    flops_partial: bool = False
    #: The fewest bytes that the calls must move, and the one device whose memory they are in.
    bytes: int | float | None = None
    device: str | None = None
    ceiling: Ceiling | None = None

    @property
    def flops_per_s(self) -> float | None:
        return self.flops / self.time_s if self.flops and self.time_s else None

    def _floors(self) -> dict[Bound, float] | None:
        if self.ceiling is None or self.bytes is None or self.flops_partial:
            return None
        return self.ceiling.floors(self.flops, self.bytes)

    @property
    def _does_no_work(self) -> bool:
        return self.bytes == 0 and not self.flops and not self.flops_partial

    @property
    def floor_s(self) -> float | None:
        """The time that the calls would take at the ceiling."""
        floors = self._floors()
        return 0.0 if self._does_no_work else max(floors.values()) if floors else None

    @property
    def bound(self) -> Bound | None:
        if self._does_no_work:
            return "overhead"
        ceiling, floors = self.ceiling, self._floors()
        return ceiling.bound(floors, self.calls, self.time_s) if ceiling and floors else None

    @property
    def efficiency(self) -> float | None:
        floor_s = self.floor_s
        return floor_s / self.time_s if floor_s and self.time_s else None


class Total:
    """Some rows added up, with the figures that a row has."""

    def __init__(self, rows: Sequence[Operator]) -> None:
        self.rows = rows
        self.calls = sum(row.calls for row in rows)
        self.time_s = sum(row.time_s for row in rows)
        counted = [row.flops for row in rows if row.flops is not None]
        self.flops = sum(counted) if counted else None
        self.flops_partial = any(row.flops_partial for row in rows)
        self.flops_per_s = self.flops / self.time_s if self.flops and self.time_s else None
        self.bytes = _sum_if_known([row.bytes for row in rows])

    @property
    def bound(self) -> Bound | None:
        """What bounds more than half of the time, if anything does."""
        times: dict[Bound | None, float] = defaultdict(float)
        for row in self.rows:
            times[row.bound] += row.time_s
        most = max(times, key=times.__getitem__)
        return most if len(times) == 1 or times[most] > self.time_s / 2 else None

    @property
    def efficiency(self) -> float | None:
        floor_s = _sum_if_known([row.floor_s for row in self.rows])
        return floor_s / self.time_s if floor_s and self.time_s else None


def _sum_if_known(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if len(known) == len(values) else None


def totals(rows: Iterable[Operator], key: Callable[[Operator], Hashable]) -> list[Total]:
    """The rows that share a key added up, slowest first."""
    alike: dict[Hashable, list[Operator]] = defaultdict(list)
    for row in rows:
        alike[key(row)].append(row)
    return sorted(map(Total, alike.values()), key=lambda total: -total.time_s)


@dataclass(kw_only=True, repr=False)
class OpTable(Result):
    """A row for each outermost operator and signature, slowest first."""

    rows: list[Operator]
    #: Whether times are the accelerator's kernel times; otherwise they are the host's.
    kernel_times: bool = False
    #: With host times: for each place, what passed there in no operator.
    gaps: list[Operator] = field(default_factory=list)
    #: The columns by which the records and views add the rows up; none for a record of each row.
    by: list[str] = field(default_factory=list)

    def grouped(self, by: str | Sequence[str] = "op") -> OpTable:
        """The table summed by some of its columns, slowest first.

        Args:
            by: a column's name, or several; a sweep's axes and `variant` are columns too
        """
        names = list(by) if isinstance(by, Iterable) and not isinstance(by, str) else [by]
        columns = list(_record(self.rows[0] if self.rows else _BLANK))
        wrong = [name for name in names if not isinstance(name, str) or name not in columns]
        if wrong or not names:
            problem = f"There is no column {wrong[0]!r}" if wrong else "Name at least one column"
            raise UsageError(f"{problem} to group by. The columns are {', '.join(columns)}.")
        # A path names a module only within its model.
        has_models = len({row.model for row in self.rows if row.module is not None}) > 1
        if has_models and "module" in names and "model" not in names:
            names.insert(names.index("module"), "model")
        return dataclasses.replace(
            self,
            by=list(dict.fromkeys(map(str, names))),
            rows=list(self.rows),
            gaps=list(self.gaps),
            notes=list(self.notes),
            environment=dict(self.environment),
        )

    def key_of(self, row: Operator) -> Record:
        """The row's values in the columns that the table is grouped by."""
        record = _record(row)
        return {name: record.get(name) for name in self.by}

    def groups(self) -> list[Total]:
        return totals(self.rows, lambda row: tuple(self.key_of(row).values()))

    def to_records(self) -> list[Record]:
        if not self.by:
            return list(map(_record, self.rows))
        return list(map(self._group_record, self.groups()))

    def _group_record(self, total: Total) -> Record:
        first = total.rows[0]
        key = self.key_of(first)
        # The figures keep the names that they have in the whole table, beside all of its axes.
        named = grid.beside(first.where, figures(total))
        sums = {name: value for name, value in named.items() if name not in first.where}
        differing = {
            n: value for n, value in sums.items() if n not in key or n.rstrip("_") in _SUMS
        }
        return grid.beside(key, differing)


_BLANK = Operator(
    op="", shapes=(), strides=(), dtype=None, axis=None, inplace=False, model=None, module=None,
    phase="forward", calls=0, time_s=0.0, flops=None,
)  # fmt: skip


def figures(row: Operator | Total) -> Record:
    """The columns that a total has as well as a row."""
    return {name: getattr(row, name) for name in _FIGURES}


def _record(row: Operator) -> Record:
    columns = {name: getattr(row, name) for name in _COLUMNS}
    columns["shapes"] = ", ".join(map(units.shape, row.shapes)) or None
    columns["strides"] = ", ".join(map(str, row.strides)) or None
    columns["axis"] = None if row.axis is None else ", ".join(map(str, row.axis))
    return grid.beside(row.where, columns)
