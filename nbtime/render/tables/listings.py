"""The rows of each kind of result, and the columns that its table in a file has by default."""

import dataclasses
import difflib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from nbtime import units
from nbtime.analysis import payoff
from nbtime.analysis.folding import levels_of
from nbtime.errors import UsageError
from nbtime.render.views import lines as line_views
from nbtime.render.views.allocations import site_place, site_totals
from nbtime.render.views.blocks import Selection
from nbtime.render.views.comparison import module_columns
from nbtime.render.views.operators import module_name, operands, operator_name
from nbtime.render.views.sweep import interval_text
from nbtime.results import columns, grid
from nbtime.results.allocations import AllocationLog, Site
from nbtime.results.base import Record, Result
from nbtime.results.columns import TITLES_BY_ALIAS, Column, ColumnSet, axis_column
from nbtime.results.comparison import Comparison
from nbtime.results.lines import LineTable
from nbtime.results.operators import OpTable, RowKey
from nbtime.results.sweep import Sweep, paired_and_plain_ratios
from nbtime.results.timeline import Timeline
from nbtime.results.timing import Timing
from nbtime.results.tree import ModuleTree
from nbtime.results.tree_sweep import TreeSweep, exponents
from nbtime.results.tuning import Tuning

_RATES = ["items_per_s", "flops_per_s", "bytes_per_s"]
_TREE_EXTRAS = [
    *("forward_s", "backward_s", "wait_s", "calls", "status", "kernel_s", "idle_s", "flops_per_s"),
    *("allocated_bytes", "saved_bytes", "kept_bytes", "per_sample_s", "parameters"),
]


@dataclass
class ListedRow:
    record: Record
    #: For people: more values, and better forms of the record's.
    shown: Record = field(default_factory=dict)
    #: For a figure that needs a label, a pattern such as `≥{}`.
    marks: dict[str, str] = field(default_factory=dict)
    #: Why it has no measurement.
    error: str | None = None
    skipped: bool = False
    #: What tells it from the other rows of its point and variant.
    identity: object = None

    def value(self, key: str) -> object:
        return self.shown.get(key, self.record.get(key))


@dataclass
class ListedRows:
    """A result's rows as unformatted values, and the columns that its table has by default."""

    known: ColumnSet
    #: The default columns: those that say which row it is, then its main figures, then those
    #: that a narrow page goes without, last first. None of these includes the axes.
    names: list[str]
    figures: list[str]
    extras: list[str]
    axes: list[str] = field(default_factory=list)
    rows: list[ListedRow] = field(default_factory=list)
    #: The variants, if they can stand side by side.
    variants: list[str] = field(default_factory=list)
    #: The variant that ratios are to.
    baseline: str | None = None
    #: Whether a ratio shows as other than the quotient of the medians.
    has_paired_ratio: bool = False
    #: The names and figures that a page goes without rather than split the table, last first.
    spare: list[str] = field(default_factory=list)

    def key(self, column: str) -> str:
        """A column's key in the records, where it gains an underscore if an axis has its name."""
        while column in self.axes:
            column += "_"
        return column

    def columns(self, only: Iterable[str] | None = None) -> list[Column]:
        """The columns that the rows have, or those of them with the keys `only`, in that order."""
        keys = dict.fromkeys(key for row in self.rows for key in (*row.record, *row.shown))
        known = list(keys) or [*self.axes, *map(self.key, [*self.names, *self.figures])]
        return [self._column(key) for key in (known if only is None else only) if key in known]

    def _column(self, key: str) -> Column:
        if key in self.axes:
            return axis_column(key)
        name = key.rstrip("_")
        if name in self.known:
            return dataclasses.replace(self.known[name], name=key)
        return Column(key, name.replace("_", " "), "words", tooltip="")

    def add(self, record: Record, shown: Record, identity: object = None) -> ListedRow:
        row = ListedRow(record, {self.key(name): value for name, value in shown.items()})
        row.identity = identity
        if record.get(self.key("flops_partial")):
            row.marks = dict.fromkeys(map(self.key, ("flops", "flops_per_s")), "≥{}")
        self.rows.append(row)
        return row


def _timing(timing: Timing) -> ListedRows:
    extras = [*_RATES, "total_peak_bytes", "peak_bytes", "device_s", "kernel_s", "runs"]
    extras += ["first_call_s", "device"]
    rows = [ListedRow(timing.to_records()[0])]
    return ListedRows(columns.TIMING, ["variant"], ["median_s", "iqr_s"], extras, rows=rows)


def _sweep(sweep: Sweep, kind: str | None) -> ListedRows:
    plotted = {"ratio": ["ratio"], "throughput": _RATES, "memory": ["total_peak_bytes"]}
    figures = ["median_s", *plotted.get(kind or "", [])]
    extras = ["ratio", *_RATES, "total_peak_bytes", "pays_after", "iqr_s", "device_s", "kernel_s"]
    extras += [] if sweep.axes else ["interval", "verdict"]
    figures += ["p95_s"] if sweep.fit_s else []
    listing = ListedRows(columns.TIMING, [], figures, extras, list(sweep.axes))
    listing.variants, listing.baseline = sweep.variants, sweep.variants[0]
    pairs = paired_and_plain_ratios(sweep, sweep.cells)
    listing.has_paired_ratio = any(units.ratio(a) != units.ratio(b) for a, b in pairs)
    if not sweep.axes:
        listing.names, listing.variants = ["variant"], []
    pays_after = {id(one.cell): payoff.briefly(one) for one in payoff.payoffs(sweep)}
    for cell, record in zip(sweep.cells, sweep.to_records(), strict=True):
        interval = interval_text(record["ratio_low"], record["ratio_high"])
        row = listing.add(record, {"interval": interval, "pays_after": pays_after.get(id(cell))})
        row.error, row.skipped = cell.error, cell.skipped
        if record["verdict"] == "unclear":
            row.marks["ratio"] = "({})"
        if cell.logged_uncompiled:
            peaks = map(listing.key, ("total_peak_bytes", "peak_bytes"))
            row.marks |= dict.fromkeys(peaks, "{} (uncompiled)")
    return listing


def _add_tree(
    listing: ListedRows, tree: ModuleTree, records: Iterable[Record], depth: int | None
) -> dict[RowKey, ListedRow]:
    levels, added = levels_of(tree), {}
    for row, record in zip(tree.rows, records, strict=True):
        if depth is None or levels[row.key] <= depth:
            status = None if row.status == "container" else row.status
            shown = {"module": row.name, "status": status}
            added[row.key] = listing.add(record, shown, (row.key, row.type))
    return added


def _tree(tree: ModuleTree, depth: int | None) -> ListedRows:
    figures = ["total_s", "share", "self_s"]
    listing = ListedRows(columns.TREE, ["module", "type"], figures, [*_TREE_EXTRAS])
    listing.spare = ["share", "self_s", "type"]
    _add_tree(listing, tree, tree.to_records(), depth)
    if all(row.backward_s is None for row in tree.rows):
        listing.extras.remove("forward_s")
    return listing


def _tree_sweep(sweep: TreeSweep, selection: Selection, depth: int | None) -> ListedRows:
    extras = ["share", "exponent", "wait_s"] if selection.findings else ["share", "wait_s"]
    extras += ["self_s", "backward_s", "status"] if len(sweep.variants) == 1 else []
    listing = ListedRows(columns.TREE, ["module", "type"], ["total_s"], extras, list(sweep.axes))
    listing.variants = sweep.variants
    listing.spare = ["type"]
    records = iter(sweep.to_records())
    for cell in sweep.cells:
        own = [next(records) for _ in (cell.tree.rows if cell.tree else [cell])]
        if sweep.x and selection.at is not None and cell.point[sweep.x] != selection.at:
            continue
        if cell.tree is None:
            row = listing.add(own[0], {"module": None})
            row.error, row.skipped = cell.error, cell.skipped
            continue
        fitted = exponents(sweep, cell)  # Unlike the records', these know their own error.
        for key, row in _add_tree(listing, cell.tree, own, depth).items():
            row.shown[listing.key("exponent")] = fitted.get(key)
    return listing


def _comparison(comparison: Comparison) -> ListedRows:
    after = comparison.after
    figures = ["before_s", "after_s", "ratio", "verdict"]
    spare = ["after_s", "before_s"]
    pairs = zip(comparison.rows, comparison.to_records(), strict=True)
    if not isinstance(after, ModuleTree):
        axes = list(after.axes) if isinstance(after, Sweep) else []
        rows = [ListedRow(record) for _, record in pairs]
        return ListedRows(columns.CHANGE, ["variant"], figures, [], axes, rows, spare=spare)
    extras = ["self_change_s", "shared_before_s", "shared_after_s", "type"]
    listing = ListedRows(columns.CHANGE, ["module"], figures, extras, spare=spare)
    for change, record in pairs:
        listing.add(record, module_columns(change))
    return listing


def _operators(table: OpTable) -> ListedRows:
    axes = list(table.rows[0].where) if table.rows else []
    extras = ["calls", "flops_per_s", "bound", "efficiency", "flops", "bytes"]
    figures = ["time_s", "share"]
    if table.by:
        grouped_axes = [name for name in table.by if name in axes]
        listing = ListedRows(columns.OPERATOR, [], figures, extras, grouped_axes)
        listing.names = [name for name in table.by if name not in axes]
        whole_s = sum(row.time_s for row in table.rows)
        for total, record in zip(table.groups(), table.to_records(), strict=True):
            # A figure may have yielded its name to an axis, or to a column that is grouped by.
            shown = {n: record[f"{n}_"] for n in ("time_s", *extras) if f"{n}_" in record}
            listing.add(record, {**shown, "share": total.time_s / whole_s if whole_s else None})
        return listing
    extras = ["phase", *extras, "dtype", "axis"]
    listing = ListedRows(columns.OPERATOR, ["op", "module", "operands"], figures, extras, axes)
    listing.spare = ["operands", "share"]
    if all(row.phase == "forward" for row in table.rows):
        extras.remove("phase")
    wholes: dict[object, float] = defaultdict(float)
    for row in table.rows:
        wholes[grid.key(row.where)] += row.time_s
    for row, record in zip(table.rows, table.to_records(), strict=True):
        whole_s = wholes[grid.key(row.where)]
        in_place = " (in place)" if row.inplace and not row.op.endswith("_") else ""
        shown = {
            "op": operator_name(row) + in_place,
            "operands": operands(row),
            "module": module_name(row.model, row.module),
            "share": row.time_s / whole_s if whole_s else None,
        }
        listing.add(record, shown)
    return listing


def _allocations_by_line(log: AllocationLog) -> ListedRows:
    groups: dict[tuple[str, str | None], list[Site]] = defaultdict(list)
    for site in log.sites:
        groups[site_place(site), site.line.code if site.line else None].append(site)
    records: list[Record] = [
        {"line": line, "code": code, **site_totals(sites)} for (line, code), sites in groups.items()
    ]
    records.sort(key=lambda record: -record["allocated_bytes"])
    rows, figures = list(map(ListedRow, records)), ["tensors", "allocated_bytes", "alive_bytes"]
    spare = ["alive_bytes", "tensors"]
    return ListedRows(columns.ALLOCATION, ["line", "code"], figures, [], rows=rows, spare=spare)


def _lines(table: LineTable) -> ListedRows:
    extras = ["calls", "backward_s", "function"]
    listing = ListedRows(columns.LINE, ["file", "line", "code"], ["self_s", "total_s"], extras)
    listing.spare = ["total_s"]
    for row, record in zip(table.rows, table.to_records(), strict=True):
        function = line_views.function_name(table, row)
        listing.add(record, {"file": line_views.short_file(row.file), "function": function})
    return listing


def _of_records(result: Result, selection: Selection, depth: int | None) -> ListedRows:
    match result:
        case Timing():
            return _timing(result)
        case Sweep():
            return _sweep(result, selection.kind)
        case ModuleTree():
            return _tree(result, depth)
        case TreeSweep():
            return _tree_sweep(result, selection, depth)
        case Comparison():
            return _comparison(result)
        case OpTable():
            return _operators(result)
        case AllocationLog():
            rows = list(map(ListedRow, result.to_records()))
            return ListedRows(columns.ALLOCATION, ["id", "status"], ["nbytes"], [], rows=rows)
        case LineTable():
            return _lines(result)
        case Timeline():
            rows, extras = list(map(ListedRow, result.to_records())), ["track", "phase", "kind"]
            return ListedRows(columns.SPAN, ["name"], ["start_s", "duration_s"], extras, rows=rows)
        case Tuning():
            others = (row for row in result.rows if row.status != "kept")
            rows = [ListedRow(row.to_record()) for row in (*result.applied, *others)]
            extras = ["error", "one_time_s", "reason"]
            return ListedRows(columns.TUNING, ["change", "status"], ["speedup"], extras, rows=rows)
    raise TypeError(f"{type(result).__name__} is not an nbtime result")


def _find(known: Sequence[Column], name: str) -> Column | None:
    """The column with this name, title, or title in a notebook."""
    by_title = {column.title: column for column in reversed(known)}
    by_name = {column.name: column for column in known}
    return by_name.get(name) or by_title.get(name) or by_title.get(TITLES_BY_ALIAS.get(name, ""))


def _unknown_column(known: Sequence[Column], name: str) -> UsageError:
    spellings = {one.lower(): one for column in known for one in (column.name, column.title)}
    close = difflib.get_close_matches(name.lower(), spellings, 1)
    hint = f" Did you mean {spellings[close[0]]!r}?" if close else ""
    choices = dict.fromkeys(c.name if c.name == c.title else f"{c.title} ({c.name})" for c in known)
    return UsageError(f"There is no column {name!r}.{hint} The columns are {', '.join(choices)}.")


def chosen(
    result: Result, selection: Selection, depth: int | None, for_people: bool
) -> tuple[ListedRows, list[Column]]:
    """The rows shown, and the columns that the user named, if any.

    An allocation log is listed by line for people, unless they name columns of its records.
    """
    names, others = selection.columns or (), []
    if isinstance(result, AllocationLog) and (for_people or names):
        by_line = _allocations_by_line(result)
        others = by_line.columns()
        if all(_find(others, name) for name in names):
            return by_line, _named(others, names, [])
    listing = _of_records(result, selection, depth)
    return listing, _named(listing.columns(), names, others)


def _named(known: list[Column], names: Sequence[str], others: list[Column]) -> list[Column]:
    found = {name: _find(known, name) for name in names}
    missing = [name for name, one in found.items() if one is None]
    for name in missing:
        if not _find(others, name):
            raise _unknown_column([*others, *known], name)
    if missing:
        problem = (
            "is a total per line, so it cannot be shown with the columns of single allocations"
        )
        raise UsageError(f"The column {missing[0]!r} {problem}.")
    return list(dict.fromkeys(filter(None, found.values())))
