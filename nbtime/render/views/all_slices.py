"""The view of a sweep that holds every slice, so that a reader needs no kernel to see them."""

import dataclasses
from typing import Any

from nbtime import units
from nbtime.render.views import kinds
from nbtime.render.views.blocks import Choice, ChoiceAxis, Option, Picture, Selection, View
from nbtime.results import grid, tree_sweep
from nbtime.results.base import Point, Result, Value
from nbtime.results.sweep import Sweep
from nbtime.results.tree_sweep import TreeSweep

#: An output holds so many slices. Those after the first few have their figures, but no plot.
MAX_SLICES, MAX_PLOTS = 100, 36
#: A sweep with more points, or more trees, holds the details of one size for each slice.
MAX_POINTS, MAX_TREES = 100, 12
MAX_UNMEASURED = 12


def in_order(values: list[Value]) -> list[Value]:
    return sorted(values) if grid.is_numeric(values) else values


def _largest_size(sweep: Sweep | TreeSweep, where: Point) -> Value:
    """The largest that was measured in this slice, or else the smallest."""
    x = sweep.x or ""
    measured = {c.point[x] for c in sweep.cells if grid.within(c.point, where) and not c.error}
    sizes = in_order(sweep.axes[x])
    return next((size for size in reversed(sizes) if size in measured), sizes[0])


def first_selection(sweep: Sweep | TreeSweep) -> Selection:
    """The first slice at its largest size. A gathered result opens at its worst straggler."""
    if sweep.x is None:
        return Selection()
    if slow := tree_sweep.worst_first(sweep):
        (_, at), *others = slow[0].where.items()
        return Selection(dict(others), at)
    where = grid.slices(sweep)[0]
    is_fit = isinstance(sweep, Sweep) and sweep.fit_bytes and _has_peaks(sweep)
    return Selection(where, _largest_size(sweep, where), "memory" if is_fit else None)


def _has_peaks(sweep: Sweep) -> bool:
    return any(cell.total_peak_bytes is not None for cell in sweep.cells)


def _axis(sweep: Sweep | TreeSweep, name: str) -> ChoiceAxis:
    values = sweep.axes[name]
    return ChoiceAxis(name, list(map(units.label, in_order(values))), grid.is_numeric(values))


def _slice(sweep: Sweep | TreeSweep, selection: Selection, slices: int) -> View:
    x, is_trees = sweep.x or "", isinstance(sweep, TreeSweep)
    here = {cell.point[x] for cell in sweep.cells if grid.within(cell.point, selection.where)}
    sizes = [size for size in in_order(sweep.axes[x]) if size in here]
    has_details = is_trees or any(c.result and kinds.has_details(c.result) for c in sweep.cells)
    has_room = (
        len(sizes) * slices * len(sweep.variants) <= MAX_TREES
        if has_details
        else len(sizes) * slices <= MAX_POINTS
    )
    if len(sizes) < 2 or selection.at not in sizes or not has_room:
        return kinds.sweep_view(sweep, selection, kinds.at_point(sweep, selection, among=slices))
    options = []
    for size in sizes:
        at = dataclasses.replace(selection, at=size)
        shown = View("", [], kinds.at_point(sweep, at, among=slices * len(sizes)))
        options.append(Option([units.label(size)], grid.describe({x: size}), shown))
    chosen = sizes.index(selection.at)
    choice = Choice([_axis(sweep, x)], options, chosen, is_size=True, repeats=not has_details)
    return kinds.sweep_view(sweep, selection, [choice])


def not_measured(places: list[Point]) -> list[str]:
    """A note that names these slices, if there are any."""
    names = [f"({grid.describe(where)})" for where in places]
    return [f"Not measured: {units.listing(names, MAX_UNMEASURED)}."] if names else []


def view(result: Result, selection: Selection | None = None) -> View:
    """The view of any result. For a sweep, `selection` says which slice shows first."""
    if not isinstance(result, Sweep | TreeSweep) or result.x is None or not result.cells:
        return kinds.view(result, selection)
    selection = selection or Selection()
    if selection.at is None:
        first = first_selection(result)
        kind = selection.kind or first.kind
        selection = dataclasses.replace(selection, where=first.where, at=first.at, kind=kind)
    by_slice: dict[object, Any] = grid.by_slice(result.cells, result.x)
    slices = grid.slices(result)
    measured = [p for p in slices if grid.key(p) in by_slice or p == selection.where]
    places = [p for i, p in enumerate(measured) if i < MAX_SLICES or p == selection.where]
    options = []
    for number, where in enumerate(places):
        part = result
        if len(measured) > MAX_PLOTS and result.rank_axis is None:  # A view reads every cell.
            part = dataclasses.replace(result, cells=by_slice[grid.key(where)])
        at = selection.at if where == selection.where else _largest_size(part, where)
        here = dataclasses.replace(selection, where=where, at=at)
        shown = _slice(part, here, len(places))
        i, plot = next((i, b) for i, b in enumerate(shown.blocks) if isinstance(b, Picture))
        has_plot = number < MAX_PLOTS or where == selection.where
        shown.blocks[i : i + 1] = [dataclasses.replace(plot, result=result)] if has_plot else []
        options.append(Option(list(map(units.label, where.values())), grid.describe(where), shown))
    notes = not_measured([p for p in slices if not by_slice.get(grid.key(p))])
    if left_out := len(measured) - len(places):
        notes.append(f"{left_out:,} more slices are not shown; .to_dataframe() has them all.")
    notes = [*options[0].view.notes, *notes]
    if len(options) == 1:
        return dataclasses.replace(options[0].view, notes=notes)
    for option in options:
        option.view.notes = []
        option.view.facts = [fact for fact in option.view.facts if fact != option.name]
    axes = [_axis(result, name) for name in selection.where]
    return View("", [], [Choice(axes, options, places.index(selection.where))], notes)
