"""The operators that a piece of code runs."""

from dataclasses import dataclass, field
from typing import Literal

from nbtime import units
from nbtime.results import grid
from nbtime.results.base import Point, Record, Result

Phase = Literal["forward", "backward", "optimizer"]
#: The `op` of time that passed in no operator.
NO_OPERATOR = "(no operator)"
#: What tells the rows of a tree apart.
RowKey = tuple[str | None, str | None]


def row_key(model: str | None, path: str | None, is_region: bool) -> RowKey:
    """A region outside modules may have the name of a phase or an optimizer."""
    return (None, model) if is_region and path is None else (model, path)


@dataclass(frozen=True, kw_only=True)
class Operator:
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

    @property
    def row_key(self) -> RowKey:
        return row_key(self.model, self.module, self.in_region)

    @property
    def flops_per_s(self) -> float | None:
        return self.flops / self.time_s if self.flops and self.time_s else None


@dataclass(kw_only=True, repr=False)
class OpTable(Result):
    """A row for each outermost operator and signature, slowest first."""

    rows: list[Operator]
    #: Whether times are the accelerator's kernel times; otherwise they are the host's.
    kernel_times: bool = False
    #: With host times: for each place, what passed there in no operator.
    gaps: list[Operator] = field(default_factory=list)

    def to_records(self) -> list[Record]:
        return [grid.beside(row.where, _columns(row)) for row in self.rows]


def _columns(row: Operator) -> Record:
    return {
        "op": row.op,
        "shapes": ", ".join(map(units.shape, row.shapes)) or None,
        "strides": ", ".join(map(str, row.strides)) or None,
        "dtype": row.dtype,
        "axis": None if row.axis is None else ", ".join(map(str, row.axis)),
        "inplace": row.inplace,
        "model": row.model,
        "module": row.module,
        "phase": row.phase,
        "calls": row.calls,
        "time_s": row.time_s,
        "flops": row.flops,
        "flops_per_s": row.flops_per_s,
    }
