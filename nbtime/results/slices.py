"""The part of a sweep that a user chooses with `where`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TypeVar

from nbtime import units
from nbtime.errors import UsageError
from nbtime.results import grid, note_merger
from nbtime.results.base import Point, Value
from nbtime.results.sweep import Sweep
from nbtime.results.tree_sweep import TreeSweep

_Swept = TypeVar("_Swept", Sweep, TreeSweep)
MAX_LISTED = 12


def _label_of(given: object, name: str, labels: Sequence[Value]) -> Value:
    """A value may be given as its label, or as what the axis was made from, such as a dtype."""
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


def _outside(sweep: Sweep | TreeSweep, where: Point) -> set[str]:
    return {grid.describe(c.point) for c in sweep.cells if not grid.within(c.point, where)}


def _names(notes: Sequence[str], points: set[str]) -> bool:
    return any(f": {p}, " in note or note.endswith(f": {p}.") for note in notes for p in points)


def narrowed(sweep: _Swept, where: Point) -> _Swept:
    """The sweep with only those points. Each axis in `where` stays, with its one value."""
    if not where:
        return sweep
    axes = sweep.axes | {name: [value] for name, value in where.items()}
    cells = [cell for cell in sweep.cells if grid.within(cell.point, where)]
    # A gathered sweep's notes are of its ranks together.
    notes = list(sweep.notes) if sweep.rank_axis else note_merger.notes_within(sweep, where)
    part = dataclasses.replace(sweep, axes=axes, cells=cells, notes=notes)
    if isinstance(part, Sweep):
        if part.operators:
            rows = [row for row in part.operators.rows if grid.within(row.where, where)]
            gaps = [row for row in part.operators.gaps if grid.within(row.where, where)]
            part.operators = dataclasses.replace(part.operators, rows=rows, gaps=gaps)
        peaks = [cell.total_peak_bytes for cell in cells]
        log, outside = part.allocations, _outside(sweep, where)
        # The log's note names its point, whose peak another point may share.
        if log and (log.total_peak_bytes not in peaks or _names(log.notes, outside)):
            part.allocations = None
    return part
