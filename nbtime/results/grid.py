"""The cells of a sweep, and helpers for its points and slices."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from nbtime import units
from nbtime.notes import Code, code_of
from nbtime.results.base import Grid, Point, Record, Result, Value
from nbtime.units import is_number

#: Starts the error of a skipped cell. Records have no other sign of one.
SKIPPED = "skipped: "
#: The error of a cell that the sweep stopped short of.
NOT_REACHED = SKIPPED + "stopped early"
#: Notes which say that a point timed other work than the points without them.
_REGIME_CODES = (Code.FELL_BACK, Code.CHANGED_SINCE)


@dataclass(kw_only=True)
class GridCell:
    """One variant at one point. `error` says why it has no measurement."""

    point: Point
    variant: str
    error: str | None = None
    skipped: bool = False


_Cell = TypeVar("_Cell", bound=GridCell)


def reason(error: str) -> str:
    """A cell's error, for a text that already says whether the cell was skipped."""
    return error.removeprefix(SKIPPED)


def regime(result: Result | None) -> tuple[str, ...]:
    """The notes that must be equal for two points to lie on one curve."""
    return tuple(note for note in result.notes if code_of(note) in _REGIME_CODES) if result else ()


def is_numeric(values: Sequence[Value]) -> bool:
    return all(map(is_number, values))


def points(axes: Mapping[str, Sequence[Value]]) -> list[Point]:
    """Every point of a grid, with x changing fastest."""
    names = list(axes)
    order = names[1:] + names[:1]
    combinations = itertools.product(*(axes[name] for name in order))
    return [{name: values[order.index(name)] for name in names} for values in combinations]


def slices(grid: Grid, where: Point | None = None) -> list[Point]:
    """Every combination of the axes after x that agrees with `where`."""
    rest = list(grid.axes)[1:]
    combinations = itertools.product(*(grid.axes[name] for name in rest))
    every = (dict(zip(rest, values, strict=True)) for values in combinations)
    return [point for point in every if within(point, where or {})]


def within(point: Point, where: Point) -> bool:
    return all(point.get(name) == value for name, value in where.items())


def key(point: Point) -> frozenset[tuple[str, Value]]:
    return frozenset(point.items())


def by_slice(cells: Iterable[_Cell], x: str | None) -> defaultdict[object, list[_Cell]]:
    """The cells by the `key` of their slice."""
    found: defaultdict[object, list[_Cell]] = defaultdict(list)
    for cell in cells:
        found[key({name: value for name, value in cell.point.items() if name != x})].append(cell)
    return found


def describe(point: Point) -> str:
    return ", ".join(f"{name}={units.label(value)}" for name, value in point.items())


def beside(axes: Mapping[str, Value | None], columns: Record) -> Record:
    """The axes and then the columns. A column with an axis's name gains an underscore."""
    record: Record = dict(axes)
    for name, value in columns.items():
        while name in record:
            name += "_"
        record[name] = value
    return record


def check(grid: Grid, cells: Sequence[GridCell]) -> None:
    """Raise ValueError if the grid is malformed or a cell lies outside it."""
    values = {name: set(axis) for name, axis in grid.axes.items()}
    if not grid.variants or not all(values.values()):
        raise ValueError("a sweep needs a variant, and a value on each axis")
    if grid.rank_axis is not None and grid.rank_axis not in values:
        raise ValueError("its axis of ranks is not among its axes")
    if any(len(values[name]) < len(axis) for name, axis in grid.axes.items()):
        raise ValueError("an axis holds the same value twice")
    for cell in cells:
        fits = cell.point.keys() == values.keys() and cell.variant in grid.variants
        if not fits or any(value not in values[name] for name, value in cell.point.items()):
            raise ValueError(f"{cell.variant} at {describe(cell.point)} is not on the sweep's axes")
