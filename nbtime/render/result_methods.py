"""What a result's `plot`, `save` and reprs call: the only module here that `results` imports.

Each function imports its renderer itself, so that printing a result does not load matplotlib.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from nbtime import units
from nbtime.analysis.folding import change_levels
from nbtime.errors import UsageError
from nbtime.options import Options
from nbtime.render.views.blocks import Selection
from nbtime.results import slices
from nbtime.results.base import PathLike, Result
from nbtime.results.comparison import Comparison
from nbtime.results.sweep import Sweep
from nbtime.results.tree import ModuleTree
from nbtime.results.tree_sweep import TreeSweep

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MIN_INCHES, MAX_INCHES = 1.5, 30


def _size(size: object) -> tuple[float, float]:
    sides = list(size) if isinstance(size, tuple | list) else []
    if len(sides) == 2 and all(units.is_number(s) and MIN_INCHES <= s <= MAX_INCHES for s in sides):
        return float(sides[0]), float(sides[1])
    raise UsageError(
        f"size must be a width and a height of {MIN_INCHES} to {MAX_INCHES} inches, "
        f"such as (3.3, 2.5), not {size!r}."
    )


def _unit(unit: object) -> str:
    name = {"us": "µs", "μs": "µs"}.get(str(unit), str(unit))
    if name not in units.TIME_UNITS:
        raise UsageError(f"unit must be s, ms, us or ns, not {unit!r}.")
    return name


def _columns(columns: object) -> tuple[str, ...]:
    is_list = isinstance(columns, Iterable) and not isinstance(columns, str)
    names = tuple(columns) if is_list and isinstance(columns, Iterable) else (columns,)
    if not names or not all(isinstance(name, str) for name in names):
        raise UsageError(f"columns must be a list of one or more names, not {columns!r}.")
    return tuple(dict.fromkeys(map(str, names)))


def _to_depth(result: Result, depth: int) -> Result:
    match result:
        case ModuleTree():
            return dataclasses.replace(result, depth=depth)
        case TreeSweep():
            cells = [
                dataclasses.replace(c, tree=c.tree and dataclasses.replace(c.tree, depth=depth))
                for c in result.cells
            ]
            return dataclasses.replace(result, cells=cells)
        case Comparison(before=ModuleTree() as before, after=ModuleTree() as after):
            levels = change_levels(before, after, result.rows)
            rows = [row for row, level in zip(result.rows, levels, strict=True) if level <= depth]
            after = dataclasses.replace(after, depth=depth)
            return dataclasses.replace(result, rows=rows, after=after)
    raise UsageError(f"depth is for module trees; this is a {type(result).__name__}.")


def _within(result: Result, where: object) -> Result:
    match result:
        case Sweep():
            return slices.narrowed(result, slices.point_of(result, where))
        case TreeSweep():
            return slices.narrowed(result, slices.point_of(result, where))
        case Comparison(before=Sweep() as before, after=Sweep() as after):
            point = slices.point_of(after, where)
            rows = [row for row in result.rows if point.items() <= row.key.items()]
            return dataclasses.replace(
                result, rows=rows, before=before, after=slices.narrowed(after, point)
            )
    raise UsageError(f"where chooses a slice of a sweep; this is a {type(result).__name__}.")


def _chosen(
    result: Result,
    *,
    kind: str | None,
    size: object,
    where: object,
    findings: bool,
    unit: object,
    depth: int | None,
    columns: object = None,
) -> tuple[Result, Selection]:
    """The part of the result that is asked for, and how to show it. The result is not changed."""
    if isinstance(findings, str):
        raise UsageError(f"findings must be True or False, not {findings!r}.")
    if where is not None and where != {}:
        result = _within(result, where)
    if depth is not None:
        depth = Options(depth=depth).depth or 0
        result = _to_depth(result, depth)
    return result, Selection(
        depth=depth,
        kind=kind,
        findings=bool(findings),
        unit=None if unit is None else _unit(unit),
        columns=None if columns is None else _columns(columns),
        size=None if size is None else _size(size),
    )


def plot(result: Result, ax: Axes | None, **choices: Any) -> Figure:
    from nbtime.render.plots import figures

    part, selection = _chosen(result, **choices)
    return figures.plot(part, ax, selection)


def save(result: Result, path: PathLike, caption: bool, **choices: Any) -> None:
    from nbtime.render.export import save

    part, selection = _chosen(result, **choices)
    save.save(part, path, selection, caption)


def as_text(result: Result) -> str:
    from nbtime.render import text

    return text.render(result)


def as_html(result: Result) -> str:
    from nbtime.render import html

    return html.render(result)
