"""The part of a sweep that a user chooses with `where`."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from nbtime import units
from nbtime.errors import UsageError
from nbtime.notes import Note, Origin, code_of, origins_of
from nbtime.results import grid, note_merger
from nbtime.results.allocations import AllocationLog
from nbtime.results.base import Point, Value
from nbtime.results.sweep import Sweep, SweepCell, without_given_ratio
from nbtime.results.tree_sweep import TreeCell, TreeSweep

_Swept = TypeVar("_Swept", bound=Sweep | TreeSweep)
#: For some axes, and for "variant", the values to keep, in the sweep's own order.
Choice = dict[str, list[Any]]
MAX_LISTED = 12


def _label_of(given: object, labels: Sequence[Value]) -> Value | None:
    """The axis label that `given` names: the label itself, or its source, such as a dtype."""
    spellings = [str(given).removeprefix("torch."), getattr(given, "__name__", None)]
    if isinstance(given, tuple | list):
        spellings.append(units.shape(given))
    exact = [label for label in labels if isinstance(given, Value) and label == given]
    return next(iter(exact or [one for one in labels if units.label(one) in spellings]), None)


def _labels_of(given: object, name: str, labels: Sequence[Value]) -> list[Value]:
    """The labels that one value or several name. A tuple is one value if the axis has it."""
    whole, members = _label_of(given, labels), [given]
    is_one = isinstance(given, str) or getattr(given, "ndim", None) == 0
    if isinstance(given, Iterable) and not is_one:
        members = list(given)
    found = [_label_of(member, labels) for member in members]
    is_list = bool(found) and None not in found
    if whole is not None and not (is_list and isinstance(given, list)):
        return [whole]
    if is_list:
        return [label for label in labels if label in found]
    known = units.listing([units.label(label) for label in labels], MAX_LISTED)
    if not found:
        raise UsageError(f"where: the list for {name} is empty; it has {known}.")
    missing = given if isinstance(given, tuple) else members[found.index(None)]
    raise UsageError(f"where: {name} has no value {units.clip(repr(missing), 40)}; it has {known}.")


def _choosable(sweep: Sweep | TreeSweep) -> Choice:
    return {**sweep.axes, "variant": sweep.variants}


def choice_of(sweep: Sweep | TreeSweep, where: object) -> Choice:
    """`where` with lists of the sweep's own labels for its values."""
    if not isinstance(where, Mapping):
        raise UsageError(f"where must be a dict such as {{'heads': 4}}, not {where!r}.")
    known = _choosable(sweep)
    for name in where:
        if name not in known:
            axes = f"its axes are {', '.join(sweep.axes)}" if sweep.axes else "it has none"
            raise UsageError(
                f"where: this sweep has no axis {name!r}; {axes}. 'variant' chooses variants."
            )
    return {name: _labels_of(given, name, known[name]) for name, given in where.items()}


def shared_with(sweep: Sweep, choice: Choice) -> Choice:
    """As much of another sweep's choice as this one has values for."""
    known = _choosable(sweep)
    shared = {name: [v for v in known.get(name, ()) if v in kept] for name, kept in choice.items()}
    return {name: values for name, values in shared.items() if values}


def holds(choice: Choice, place: Mapping[str, Value | None]) -> bool:
    """Whether the choice includes a point with its variant."""
    return all(place.get(name) in values for name, values in choice.items())


def _holds_cell(choice: Choice, cell: grid.GridCell) -> bool:
    return holds(choice, {**cell.point, "variant": cell.variant})


def _has_log(sweep: Sweep, log: AllocationLog, choice: Choice) -> bool:
    """Whether the sweep's log is from the part. It is that of the last cell with its peak."""
    peak = log.total_peak_bytes
    cells = [cell for cell in sweep.cells if cell.total_peak_bytes == peak]
    if peak is None:  # Older logs know only their increase.
        cells = [cell for cell in cells if cell.peak_bytes == log.peak_bytes] or cells
    # Of ranks with equal peaks, any one's log stands for the others'.
    return any(_holds_cell(choice, cell) for cell in (cells if sweep.rank_axis else cells[-1:]))


def _said_by(cells: Iterable[SweepCell | TreeCell]) -> set[str]:
    said = (c.result.notes if c.result else [grid.reason(c.error or "")] for c in cells)
    return {text for texts in said for text in texts if text}


def _quotes(note: str, texts: set[str]) -> bool:
    return any(text in note for text in texts)


def _notes(sweep: Sweep | TreeSweep, choice: Choice) -> list[str]:
    """The notes that are about the part."""
    cells: Sequence[SweepCell | TreeCell] = sweep.cells
    variants = choice.get("variant", sweep.variants)
    kept = [cell for cell in cells if cell.variant in variants]
    notes = list(sweep.notes)
    if len(kept) < len(cells):  # Notes without origins, as gathered ones are, quote their cells.
        ours = _said_by(kept)
        theirs = _said_by(cells) - ours
        notes = [n for n in notes if origins_of(n) or _quotes(n, ours) or not _quotes(n, theirs)]
    if sweep.rank_axis:  # A gathered sweep's notes are of its ranks together.
        return notes
    unsteady = {
        grid.key(cell.point)
        for cell in kept
        if cell.result and set(map(code_of, cell.result.notes)) & set(note_merger.UNSTEADY)
    }

    def applies(note: str, origin: Origin) -> bool:
        is_noise = code_of(note) in note_merger.UNSTEADY  # Its origins do not say whose.
        if is_noise and len(kept) < len(cells) and grid.key(origin.point) not in unsteady:
            return False
        return holds(choice, {**origin.point, "variant": origin.variant or variants[0]})

    within: list[str] = []
    for note in notes:
        if origins := [origin for origin in origins_of(note) if applies(note, origin)]:
            within.append(Note(code_of(note), note, origins=origins))
        elif not origins_of(note):
            within.append(note)
    return note_merger.notes_within(dataclasses.replace(sweep, notes=within), {})


def _rebased(cells: list[SweepCell], first: str) -> list[SweepCell]:
    """The cells without what they store about a first variant that is left out."""
    agreeing = {
        grid.key(cell.point)
        for cell in cells
        if cell.variant == first and cell.timing and cell.timing.environment.get("same_value")
    }
    rebased = []
    for cell in map(without_given_ratio, cells):
        if cell.timing and grid.key(cell.point) not in agreeing:
            known = {k: v for k, v in cell.timing.environment.items() if k != "same_value"}
            cell.timing = dataclasses.replace(cell.timing, environment=known)
        rebased.append(cell)
    return rebased


def chosen(sweep: _Swept, choice: Choice) -> _Swept:
    """The sweep with only those points and variants. Ratios are to the first one that stays."""
    if not choice:
        return sweep
    changes: dict[str, Any] = {
        "axes": {name: choice.get(name, values) for name, values in sweep.axes.items()},
        "variants": choice.get("variant", sweep.variants),
        "cells": [cell for cell in sweep.cells if _holds_cell(choice, cell)],
        "notes": _notes(sweep, choice),
    }
    part = dataclasses.replace(sweep, **changes)
    if isinstance(sweep, Sweep) and isinstance(part, Sweep):
        if part.variants[0] != sweep.variants[0]:
            part.cells = _rebased(part.cells, part.variants[0])
        at_any_x = {name: values for name, values in choice.items() if name != sweep.x}
        part.further = [cell for cell in sweep.further if _holds_cell(at_any_x, cell)]
        if part.operators:
            rows = [row for row in part.operators.rows if holds(choice, row.where)]
            gaps = [row for row in part.operators.gaps if holds(choice, row.where)]
            part.operators = dataclasses.replace(part.operators, rows=rows, gaps=gaps)
        if part.allocations and not _has_log(sweep, part.allocations, choice):
            part.allocations = None
    return part


def narrowed(sweep: _Swept, where: Point) -> _Swept:
    """The sweep with only those points. Each axis in `where` stays, with its one value."""
    return chosen(sweep, {name: [value] for name, value in where.items()})
