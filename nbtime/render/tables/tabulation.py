"""From a result's rows to a table for people: one unit to a column, variants side by side."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from nbtime import units
from nbtime.notes import Code, code_of
from nbtime.render.tables import listings, quantities
from nbtime.render.tables.fields import Field
from nbtime.render.tables.listings import ListedRow, ListedRows
from nbtime.render.tables.printed import Column, Printed
from nbtime.render.views import blocks
from nbtime.render.views import sweep as sweep_views
from nbtime.render.views.blocks import Selection
from nbtime.results import grid
from nbtime.results.base import Grid, Point, Result
from nbtime.results.comparison import Comparison
from nbtime.results.sweep import Sweep
from nbtime.results.tree import ModuleTree
from nbtime.results.tree_sweep import TreeSweep

MAX_REASON_CHARACTERS = 400
#: One line of the table: each variant's row, or a single row under None.
_Line = dict[str | None, ListedRow]
_PAIRED = " It is the median of each round's ratio, so it can differ from that of the medians."
_MARKS = {
    "({})": "A ratio in brackets has the verdict unclear.",
    "≥{}": "≥ marks a figure that leaves out arithmetic which cannot be counted.",
}


def _labelled_findings(sweep: Sweep) -> Iterator[str]:
    for where in grid.slices(sweep):
        here = Selection(where=where, lists_all_findings=True)
        for line in sweep_views.findings(sweep, here) + sweep_views.payoff_sentences(sweep, here):
            yield f"{grid.describe(where)}: {line}" if where else line


def _depth(result: Result) -> int | None:
    if isinstance(result, TreeSweep):
        return next((cell.tree.depth for cell in result.cells if cell.tree), None)
    return result.depth if isinstance(result, ModuleTree) else None


def _held(result: Result, listing: ListedRows, selection: Selection) -> Point:
    """The axes that have one value, which the title gives. A sweep's x stays a column."""
    swept = result.after if isinstance(result, Comparison) else result
    if not isinstance(swept, Grid):
        seen = {axis: list({row.record[axis] for row in listing.rows}) for axis in listing.axes}
        is_named = bool(listing.names)
        return {axis: values[0] for axis, values in seen.items() if len(values) == 1 and is_named}
    axes = dict(swept.axes)
    if swept.x and isinstance(swept, TreeSweep) and selection.at is not None:
        axes[swept.x] = [selection.at]
    held = {name: values[0] for name, values in axes.items() if len(values) == 1}
    return {n: value for n, value in held.items() if n != swept.x or isinstance(swept, TreeSweep)}


def _in_grid_order(result: Grid, rows: list[ListedRow]) -> list[ListedRow]:
    """Slice by slice, in whatever order the points were measured."""
    names = [*list(result.axes)[1:], *list(result.axes)[:1]]
    places = {name: {value: i for i, value in enumerate(result.axes[name])} for name in names}
    return sorted(rows, key=lambda row: [places[name][row.record[name]] for name in names])


def _side_by_side(listing: ListedRows) -> list[_Line]:
    points: dict[object, list[ListedRow]] = defaultdict(list)
    for row in listing.rows:
        points[tuple(row.record[axis] for axis in listing.axes)].append(row)
    lines: list[_Line] = []
    for rows in points.values():
        failed: _Line = {row.record["variant"]: row for row in rows if row.error}
        alike: dict[object, _Line] = defaultdict(dict)
        for row in rows:
            if not row.error:
                alike[row.identity][row.record["variant"]] = row
        lines += [line | failed for line in alike.values()] or [failed]
    return lines


class _CellWriter:
    """Makes the columns of one table, which share a unit of time and a list of failures."""

    def __init__(self, listing: ListedRows, lines: list[_Line], unit: str | None) -> None:
        self._listing, self._lines, self._unit = listing, lines, unit
        self._first_unit: str | None = None
        reasons = dict.fromkeys(row.error for row in listing.rows if row.error)
        self._reasons = {reason: number for number, reason in enumerate(reasons, 1)}

    def columns(self, field: Field, variants: Sequence[str | None], fails: bool) -> list[Column]:
        """A column for each variant, or one for None. With `fails`, they show what failed."""
        values = [row.value(field.key) for row in self._listing.rows]
        form = quantities.format_of(field.quantity, values, self._unit, self._first_unit)
        if field.quantity in quantities.TIMES:
            self._first_unit = self._first_unit or form.unit
        heading = f"{field.name} ({form.unit})" if form.unit else field.name
        heading = form.unit if field.quantity.endswith("/s") else heading
        is_words = field.quantity in ("words", "label") and not all(
            value is None or units.is_number(value) for value in values
        )
        made = []
        for variant in variants:
            column = Column(heading if variant is None else variant, [], is_words)
            column.group = "" if variant is None else heading
            for line in self._lines:
                row = next(iter(line.values())) if variant is None else line.get(variant)
                column.cells.append(self._cell(column, field, form, row, fails))
            column.legend = list(dict.fromkeys(column.legend))
            made.append(column)
        return made

    def _cell(
        self,
        column: Column,
        field: Field,
        form: quantities.Format,
        row: ListedRow | None,
        fails: bool,
    ) -> str:
        value = row.value(field.key) if row else None
        if row and row.error and fails and value is None:
            return f"{'skipped' if row.skipped else 'failed'} ({self._reasons[row.error]})"
        if row is None or value is None:
            return "" if column.is_words else units.UNKNOWN
        mark = row.marks.get(field.key, "{}")
        if mark in _MARKS:
            column.legend.append(_MARKS[mark])
        return mark.format(units.printable(form.write(value)))

    def reasons(self) -> list[str]:
        return [
            f"({number}) {units.clip(reason.removeprefix('skipped: '), MAX_REASON_CHARACTERS)}"
            for reason, number in self._reasons.items()
        ]


def _says_something(listing: ListedRows, key: str, variant: str | None = None) -> bool:
    rows = (row for row in listing.rows if variant is None or row.record["variant"] == variant)
    return any(row.value(key) not in (None, "") for row in rows)


def _present(listing: ListedRows, columns: Sequence[str]) -> list[Field]:
    known = {field.key: field for field in listing.fields()}
    keys = (key for key in map(listing.key, columns) if key in known)
    return [known[key] for key in keys if _says_something(listing, key)]


def _with_names(listing: ListedRows, named: list[Field], leading: list[Field]) -> list[Field]:
    """The chosen columns, after `leading` and the rows' names, unless they name the rows."""
    names = _present(listing, listing.names)
    words = [f for f in named if f.quantity in ("words", "label") and f not in leading]

    def distinct(fields: list[Field]) -> int:
        return len({tuple(row.value(field.key) for field in fields) for row in listing.rows})

    if not words or distinct([*leading, *words]) < distinct([*leading, *words, *names]):
        leading = [*leading, *names]
    return [*(field for field in leading if field not in named), *named]


def _axes(listing: ListedRows, held: Point) -> list[Field]:
    known = {field.key: field for field in listing.fields()}
    return [known[axis] for axis in listing.axes if axis in known and axis not in held]


def for_records(
    result: Result, listing: ListedRows, named: list[Field], selection: Selection
) -> list[Field]:
    """The chosen columns and those that say which row is which, where each variant has a row."""
    # A file of records has no title to name its slice in.
    names_axes = any(field.key in listing.axes for field in named)
    leading = _axes(listing, _held(result, listing, selection) if names_axes else {})
    variant = [field for field in listing.fields() if field.key == "variant" and listing.variants]
    return _with_names(listing, named, [*leading, *variant])


def _ranked(listing: ListedRows, named: list[Field], held: Point) -> dict[Field, int]:
    """The columns in order, each with its rank. Those that tell rows apart are never missing."""
    leading, present = _axes(listing, held), functools.partial(_present, listing)
    if named:
        return dict.fromkeys(_with_names(listing, named, leading), 0)
    known = {field.key: field for field in listing.fields()}
    main = [known[key] for key in map(listing.key, listing.figures[:1]) if key in known]
    ranked = dict.fromkeys([*leading, *present(listing.names), *main, *present(listing.figures)], 0)
    for rank, field in enumerate(present(listing.extras), 1):
        ranked.setdefault(field, rank)
    return ranked


def _columns(
    listing: ListedRows, named: list[Field], held: Point, unit: str | None
) -> list[Column]:
    ranked = _ranked(listing, named, held)
    spare = {} if named else {listing.key(name): i for i, name in enumerate(listing.spare, 1)}
    keys = {*listing.axes, *map(listing.key, listing.names), "variant"}
    figures = [field for field in ranked if field.key not in keys]
    is_wide = len(listing.variants) > 1 and all(field.key != "variant" for field in ranked)
    lines: list[_Line] = _side_by_side(listing) if is_wide else [{None: r} for r in listing.rows]
    writer, columns = _CellWriter(listing, lines, unit), []
    for field, rank in ranked.items():
        variants: list[str | None] = [None]
        fails = field in figures[:1]
        if is_wide and field in figures:
            filled = [v for v in listing.variants if _says_something(listing, field.key, v)]
            shows_failures = fails and any(row.error for row in listing.rows)
            variants = [*(listing.variants if shows_failures or not filled else filled)]
        made = writer.columns(field, variants, fails)
        for column in made:
            column.rank, column.is_key = rank, field.key in keys
            column.spare = spare.get(field.key, 0)
        if field.key == "ratio" and listing.baseline is not None:
            how = _PAIRED if listing.has_paired_ratio else ""
            made[0].legend.insert(0, f"A ratio is the time over that of {listing.baseline}.{how}")
        if fails and field.key != "error":
            made[0].legend[:0] = writer.reasons()
        columns += made
    return columns


def table_of(result: Result, selection: Selection, caption: bool) -> Printed:
    listing, named = listings.chosen(result, selection, _depth(result), for_people=True)
    if isinstance(result, Grid):
        listing.rows = _in_grid_order(result, listing.rows)
    held = _held(result, listing, selection)
    found = _labelled_findings(result) if isinstance(result, Sweep) and selection.findings else ()
    told = (Code.FAILED, Code.SKIPPED) if any(row.error for row in listing.rows) else ()
    return Printed(
        _columns(listing, named, held, selection.unit),
        title=grid.describe(held),
        findings=list(found),
        notes=[note for note in result.notes if code_of(note) not in told],
        conditions=blocks.caption(result) if caption else "",
    )
