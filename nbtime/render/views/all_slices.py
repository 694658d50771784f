"""The view of a sweep that holds every slice, so that a reader needs no kernel to see them."""

import dataclasses

from nbtime import units
from nbtime.render.views import kinds
from nbtime.render.views.blocks import Choice, ChoiceAxis, Option, Picture, Selection, View
from nbtime.results import grid, tree_sweep
from nbtime.results.base import Point, Result, Value
from nbtime.results.sweep import Sweep
from nbtime.results.tree_sweep import TreeSweep

#: Later slices have their figures, but no plot.
MAX_PLOTS = 36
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
    has_room = len(sweep.cells) <= MAX_TREES if has_details else len(sizes) * slices <= MAX_POINTS
    if len(sizes) < 2 or selection.at not in sizes or not has_room:
        return kinds.sweep_view(sweep, selection, kinds.at_point(sweep, selection, among=slices))
    options = [
        Option(
            [units.label(size)],
            grid.describe({x: size}),
            View("", [], kinds.at_point(sweep, at, among=slices * len(sizes))),
        )
        for size in sizes
        for at in [dataclasses.replace(selection, at=size)]
    ]
    chosen = sizes.index(selection.at)
    choice = Choice([_axis(sweep, x)], options, chosen, is_size=True, repeats=not has_details)
    return kinds.sweep_view(sweep, selection, [choice])


def view(result: Result, selection: Selection | None = None) -> View:
    """The view of any result. For a sweep, `selection` says which slice shows first."""
    if not isinstance(result, Sweep | TreeSweep) or result.x is None or not result.cells:
        return kinds.view(result, selection)
    first = first_selection(result)
    selection = selection or first
    if selection.at is None:
        kind = selection.kind or first.kind
        selection = dataclasses.replace(selection, where=first.where, at=first.at, kind=kind)
    measured = {grid.key(cell.point) - {(result.x, cell.point[result.x])} for cell in result.cells}
    places = [p for p in grid.slices(result) if grid.key(p) in measured or p == selection.where]
    options = []
    for number, where in enumerate(places):
        at = selection.at if where == selection.where else _largest_size(result, where)
        shown = _slice(result, dataclasses.replace(selection, where=where, at=at), len(places))
        if number >= MAX_PLOTS and where != selection.where:
            shown.blocks = [block for block in shown.blocks if not isinstance(block, Picture)]
        options.append(Option(list(map(units.label, where.values())), grid.describe(where), shown))
    missing = [f"({grid.describe(p)})" for p in grid.slices(result) if p not in places]
    notes = [f"Not measured: {units.listing(missing, MAX_UNMEASURED)}."] if missing else []
    notes = [*options[0].view.notes, *notes]
    if len(options) == 1:
        return dataclasses.replace(options[0].view, notes=notes)
    for option in options:
        option.view.notes = []
        option.view.facts = [fact for fact in option.view.facts if fact != option.name]
    axes = [_axis(result, name) for name in selection.where]
    return View("", [], [Choice(axes, options, places.index(selection.where))], notes)
