"""From a result's rows to a table for people: one unit to a column, variants side by side."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from nbtime import units
from nbtime.notes import Code, code_of
from nbtime.render.tables import listings
from nbtime.render.tables.listings import ListedRow, ListedRows
from nbtime.render.tables.quantities import Format, format_of
from nbtime.render.views import blocks
from nbtime.render.views import sweep as sweep_views
from nbtime.render.views import tuning as tuning_views
from nbtime.render.views.blocks import FindingText, Selection, Table, TableColumn
from nbtime.results import grid
from nbtime.results.base import Grid, Point, Result
from nbtime.results.columns import TEXT_UNITS, TIME_UNITS, Column
from nbtime.results.comparison import Comparison
from nbtime.results.sweep import Sweep
from nbtime.results.tree import ModuleTree
from nbtime.results.tree_sweep import TreeSweep
from nbtime.results.tuning import Tuning

MAX_REASON_CHARACTERS = 400
#: One line of the table: each variant's row, or a single row under None.
_Line = dict[str | None, ListedRow]
_PAIRED = " It compares samples taken back to back, so it can differ from the ratio of the medians."
_MARKS = {
    "({})": "A ratio in brackets is unclear: the difference may be noise.",
    "≥{}": "≥ means at least: some operators' FLOPs could not be counted.",
}


def _labelled_findings(sweep: Sweep) -> Iterator[FindingText]:
    for where in grid.slices(sweep):
        here = Selection(where=where, lists_all_findings=True)
        payoffs = map(FindingText, sweep_views.payoff_sentences(sweep, here))
        for line in (*sweep_views.findings(sweep, here), *payoffs):
            yield line._replace(before=f"{grid.describe(where)}: {line.before}") if where else line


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
    """The rows sorted slice by slice, in whatever order the points were measured."""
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

    def columns(self, spec: Column, variants: list[str | None], fails: bool) -> list[TableColumn]:
        """A column for each variant, or one for None. With `fails`, they show what failed."""
        values = [row.value(spec.name) for row in self._listing.rows]
        form = format_of(spec.unit, values, self._unit, self._first_unit)
        if spec.unit in TIME_UNITS:
            self._first_unit = self._first_unit or form.unit
        heading = f"{spec.title} ({form.unit})" if form.unit else spec.title
        heading = form.unit if spec.unit.endswith("/s") else heading
        has_text = any(value is not None and not units.is_number(value) for value in values)
        is_words = spec.unit in TEXT_UNITS and has_text
        made = []
        for variant in variants:
            column = TableColumn(spec, heading if variant is None else variant, [], is_words)
            column.group = "" if variant is None else heading
            for line in self._lines:
                row = next(iter(line.values())) if variant is None else line.get(variant)
                column.cells.append(self._cell(column, form, row, fails))
            column.legend = list(dict.fromkeys(column.legend))
            made.append(column)
        return made

    def _cell(self, column: TableColumn, form: Format, row: ListedRow | None, fails: bool) -> str:
        value = row.value(column.spec.name) if row else None
        if row and row.error and fails and value is None:
            return f"{'skipped' if row.skipped else 'failed'} ({self._reasons[row.error]})"
        if row is None or value is None:
            return "" if column.is_words else units.UNKNOWN
        mark = row.marks.get(column.spec.name, "{}")
        if mark in _MARKS:
            column.legend.append(_MARKS[mark])
        return mark.format(units.printable(form.write(value)))

    def reasons(self) -> list[str]:
        texts = (units.clip(grid.reason(error), MAX_REASON_CHARACTERS) for error in self._reasons)
        return [f"({number}) {text}" for number, text in enumerate(texts, 1)]


def _says_something(listing: ListedRows, key: str, variant: str | None = None) -> bool:
    rows = (row for row in listing.rows if variant is None or row.record["variant"] == variant)
    return any(row.value(key) not in (None, "") for row in rows)


def _present(listing: ListedRows, columns: Sequence[str]) -> list[Column]:
    found = listing.columns(map(listing.key, columns))
    return [spec for spec in found if _says_something(listing, spec.name)]


def _with_names(listing: ListedRows, named: list[Column], leading: list[Column]) -> list[Column]:
    """The chosen columns, after `leading` and the rows' names, unless they name the rows."""
    names = _present(listing, listing.names)
    words = [f for f in named if f.unit in TEXT_UNITS and f not in leading]

    def distinct(specs: list[Column]) -> int:
        return len({tuple(row.value(spec.name) for spec in specs) for row in listing.rows})

    if not words or distinct([*leading, *words]) < distinct([*leading, *words, *names]):
        leading = [*leading, *names]
    return [*(spec for spec in leading if spec not in named), *named]


def _axes(listing: ListedRows, held: Point) -> list[Column]:
    return listing.columns(axis for axis in listing.axes if axis not in held)


def for_records(
    result: Result, listing: ListedRows, named: list[Column], selection: Selection
) -> list[Column]:
    """The chosen columns and those that say which row is which, where each variant has a row."""
    # A file of records has no title to name its slice in.
    names_axes = any(spec.name in listing.axes for spec in named)
    leading = _axes(listing, _held(result, listing, selection) if names_axes else {})
    variant = listing.columns(["variant"] if listing.variants else [])
    return _with_names(listing, named, [*leading, *variant])


def _ranked(listing: ListedRows, named: list[Column], held: Point) -> dict[Column, int]:
    """The columns in order, each with its rank. Those that tell rows apart are never missing."""
    leading, present = _axes(listing, held), functools.partial(_present, listing)
    if named:
        return dict.fromkeys(_with_names(listing, named, leading), 0)
    main = listing.columns(map(listing.key, listing.figures[:1]))
    ranked = dict.fromkeys([*leading, *present(listing.names), *main, *present(listing.figures)], 0)
    for rank, spec in enumerate(present(listing.extras), 1):
        ranked.setdefault(spec, rank)
    return ranked


def _columns(
    listing: ListedRows, named: list[Column], held: Point, unit: str | None
) -> list[TableColumn]:
    ranked = _ranked(listing, named, held)
    spare = {} if named else {listing.key(name): i for i, name in enumerate(listing.spare, 1)}
    keys = {*listing.axes, *map(listing.key, listing.names), "variant"}
    figures = [spec for spec in ranked if spec.name not in keys]
    is_wide = len(listing.variants) > 1 and all(spec.name != "variant" for spec in ranked)
    lines: list[_Line] = _side_by_side(listing) if is_wide else [{None: r} for r in listing.rows]
    writer, columns = _CellWriter(listing, lines, unit), []
    for spec, rank in ranked.items():
        variants: list[str | None] = [None]
        fails = spec in figures[:1]
        if is_wide and spec in figures:
            filled = [v for v in listing.variants if _says_something(listing, spec.name, v)]
            shows_failures = fails and any(row.error for row in listing.rows)
            variants = [*(listing.variants if shows_failures or not filled else filled)]
        made = writer.columns(spec, variants, fails)
        for column in made:
            column.rank, column.is_key = rank, spec.name in keys
            column.spare = spare.get(spec.name, 0)
        if spec.name == "ratio" and listing.baseline is not None:
            how = _PAIRED if listing.has_paired_ratio else ""
            made[0].legend.insert(
                0,
                f"A ratio is the time divided by that of {listing.baseline}: below 1× is "
                f"faster.{how}",
            )
        if fails and spec.name != "error":
            made[0].legend[:0] = writer.reasons()
        columns += made
    return columns


def table_of(result: Result, selection: Selection, caption: bool) -> Table:
    listing, named = listings.chosen(result, selection, _depth(result), for_people=True)
    if isinstance(result, Grid):
        listing.rows = _in_grid_order(result, listing.rows)
    held = _held(result, listing, selection)
    found = _labelled_findings(result) if isinstance(result, Sweep) and selection.findings else ()
    in_legend = (Code.FAILED, Code.SKIPPED) if any(row.error for row in listing.rows) else ()
    return Table(
        _columns(listing, named, held, selection.unit),
        title=tuning_views.headline(result) if isinstance(result, Tuning) else grid.describe(held),
        findings=list(found),
        notes=[note for note in result.notes if code_of(note) not in in_legend],
        caption=blocks.caption(result) if caption else "",
    )
