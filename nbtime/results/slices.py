"""The part of a sweep that a user chooses with `where`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TypeVar

from nbtime import units
from nbtime.errors import UsageError
from nbtime.results import grid, note_merger
from nbtime.results.allocations import AllocationLog
from nbtime.results.base import Point, Value
from nbtime.results.sweep import Sweep
from nbtime.results.tree_sweep import TreeSweep

_Swept = TypeVar("_Swept", Sweep, TreeSweep)
MAX_LISTED = 12


def _label_of(given: object, name: str, labels: Sequence[Value]) -> Value:
    """The axis label that `given` names: the label itself, or its source, such as a dtype."""
    spellings = [str(given).removeprefix("torch."), getattr(given, "__name__", None)]
    if isinstance(given, tuple | list):
        spellings.append(units.shape(given))
    exact = [label for label in labels if isinstance(given, Value) and label == given]
    for label in exact or [label for label in labels if units.label(label) in spellings]:
        return label
    known = units.listing([units.label(label) for label in labels], MAX_LISTED)
    hint = " Give one value for each axis." if isinstance(given, list | set | tuple) else ""
    raise UsageError(
        f"where: {name} has no value {units.clip(repr(given), 40)}; it has {known}.{hint}"
    )


def point_of(sweep: Sweep | TreeSweep, where: object) -> Point:
    """`where` with the sweep's own labels for its values."""
    if not isinstance(where, Mapping):
        raise UsageError(f"where must be a dict such as {{'heads': 4}}, not {where!r}.")
    for name in where:
        if name not in sweep.axes:
            known = f"its axes are {', '.join(sweep.axes)}" if sweep.axes else "it has none"
            raise UsageError(f"where: this sweep has no axis {name!r}; {known}.")
    return {name: _label_of(given, name, sweep.axes[name]) for name, given in where.items()}


def _has_log(sweep: Sweep, log: AllocationLog, where: Point) -> bool:
    """Whether the sweep's log is from the slice. It is that of the last cell with its peak."""
    peak = log.total_peak_bytes
    cells = [cell for cell in sweep.cells if cell.total_peak_bytes == peak]
    if peak is None:  # Older logs know only their increase.
        cells = [cell for cell in cells if cell.peak_bytes == log.peak_bytes] or cells
    # Of ranks with equal peaks, any one's log stands for the others'.
    return any(
        grid.within(cell.point, where) for cell in (cells if sweep.rank_axis else cells[-1:])
    )


def narrowed(sweep: _Swept, where: Point) -> _Swept:
    """The sweep with only those points. Each axis in `where` stays, with its one value."""
    if not where:
        return sweep
    axes = sweep.axes | {name: [value] for name, value in where.items()}
    cells = [cell for cell in sweep.cells if grid.within(cell.point, where)]
    # A gathered sweep's notes are of its ranks together.
    notes = list(sweep.notes) if sweep.rank_axis else note_merger.notes_within(sweep, where)
    part = dataclasses.replace(sweep, axes=axes, cells=cells, notes=notes)
    if isinstance(sweep, Sweep) and isinstance(part, Sweep):
        if part.operators:
            rows = [row for row in part.operators.rows if grid.within(row.where, where)]
            gaps = [row for row in part.operators.gaps if grid.within(row.where, where)]
            part.operators = dataclasses.replace(part.operators, rows=rows, gaps=gaps)
        if part.allocations and not _has_log(sweep, part.allocations, where):
            part.allocations = None
    return part
