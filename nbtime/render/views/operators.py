"""The view of an operator table."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from nbtime import units
from nbtime.analysis import kernel_names
from nbtime.render.views import blocks
from nbtime.render.views.blocks import Outline, Selection, TreeLine, View
from nbtime.results import grid
from nbtime.results.columns import OPERATOR
from nbtime.results.operators import Operator, OpTable, Total, figures, totals

MAX_OPERATORS, MAX_SIGNATURES = 20, 12
#: Text cannot unfold, so it lists this many signatures under each total of this share or more.
SIGNATURES_IN_TEXT, MIN_OPEN_SHARE = 3, 0.1
#: Time in no operator is listed from this share on. Less may be the profiler's own.
MIN_GAP_SHARE = 0.05


def module_name(model: str | None, module: str | None) -> str:
    return ".".join(filter(None, (model, module)))


def operator_name(row: Operator) -> str:
    return kernel_names.short(row.op)


def _is_contiguous(shape: Sequence[int], strides: Sequence[int]) -> bool:
    expected = 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=False):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def operands(row: Operator) -> str:
    """Shapes, with the strides of those that are not contiguous; a kernel's template arguments."""
    if not row.shapes:
        return kernel_names.template_arguments(row.op)
    parts = (
        units.shape(shape) + ("" if _is_contiguous(shape, strides) else f" stride {strides}")
        for shape, strides in zip(row.shapes, row.strides, strict=False)
    )
    runs = [(part, len(list(alike))) for part, alike in itertools.groupby(parts)]
    return units.listing(
        [part if count == 1 else f"{part} ({count} tensors)" for part, count in runs], 4
    )


def with_gaps(table: OpTable) -> list[Operator]:
    """The operators and the larger intervals of time in none, slowest first."""
    times: dict[object, float] = defaultdict(float)
    for row in (*table.rows, *table.gaps):
        times[grid.key(row.where)] += row.time_s
    gaps = (gap for gap in table.gaps if gap.time_s >= MIN_GAP_SHARE * times[grid.key(gap.where)])
    return sorted([*table.rows, *gaps], key=lambda row: -row.time_s) if table.rows else []


def at_least(figure: str) -> str:
    """Marks a figure that comes from a partial count of FLOPs."""
    return "unknown" if figure == units.UNKNOWN else f"≥{figure}"


def group_name(table: OpTable, row: Operator) -> str:
    """What the row's group is called; in a table that is not grouped, its operator."""
    if not table.by:
        return operator_name(row)
    names, key = [], table.key_of(row)
    if {"model", "module"} <= key.keys() - row.where.keys():
        key["module"] = module_name(row.model, row.module) or None
        del key["model"]
    for column, value in key.items():
        if value == row.op:
            names.append(operator_name(row))
        elif column == "module" and column not in row.where and not value:
            names.append("in no module" if value is None else "a model itself")
        elif isinstance(value, str) and value:
            names.append(value)
        else:
            names.append(f"no {column}" if value is None else f"{column}={units.label(value)}")
    return ", ".join(names)


def _figures(total: Total, whole_s: float) -> dict[str, str]:
    values = figures(total) | {"share": total.time_s / whole_s if whole_s else None}
    values["calls"] = total.calls or None
    texts = {name: OPERATOR[name].text(value) for name, value in values.items()}
    if total.flops_partial:
        texts["flops"] = at_least(texts["flops"])
    if total.flops_partial and total.flops_per_s:
        texts["flops_per_s"] = at_least(texts["flops_per_s"])
    texts["efficiency"] += "*" if (values["efficiency"] or 0.0) > 1 else ""
    return texts


def _description(row: Operator) -> dict[str, str]:
    return {
        "dtype": row.dtype or "",
        "axis": ", ".join(map(str, row.axis or ())),
        "module": module_name(row.model, row.module) or ("" if row.calls else "outside modules"),
        "phase": row.phase if row.phase == "backward" else "",
    }


def _shared_description(rows: Sequence[Operator]) -> dict[str, str]:
    """What all the rows agree in, and how many modules they ran in."""
    described = list(map(_description, rows))
    values = {column: {cells[column] for cells in described} for column in described[0]}
    shared = {column: min(found) if len(found) == 1 else "" for column, found in values.items()}
    count = len(values["module"])
    return shared | {
        "module": f"{count:,} modules" if count > 1 else units.clip(shared["module"], 40)
    }


def _in_place(row: Operator) -> str:
    return " (in place)" if row.inplace else ""


def _details(row: Operator) -> str:
    """The operands, and "in place" unless a trailing underscore in the name says so already."""
    return operands(row) + ("" if row.op.endswith("_") else _in_place(row))


def signature_of(row: Operator) -> object:
    """What rows that differ only in their module have in common."""
    return row.op, row.shapes, row.strides, row.dtype, row.axis, row.phase, grid.key(row.where)


def place_name(row: Operator, axes: Sequence[str]) -> str:
    return grid.describe({axis: row.where[axis] for axis in axes if axis in row.where})


def varying_axes(rows: Sequence[Operator]) -> list[str]:
    names = rows[0].where if rows else {}
    return [name for name in names if len({row.where.get(name) for row in rows}) > 1]


def _entry(name: str, total: Total, whole_s: float, axes: Sequence[str]) -> TreeLine:
    """A total that unfolds into signatures. One with a single signature shows that itself."""

    def cells(part: Total) -> dict[str, tuple[str, float | None]]:
        places = {place_name(row, axes) for row in part.rows}
        at = min(places) if len(places) == 1 else ""
        texts = {"at": at, **_figures(part, whole_s), **_shared_description(part.rows)}
        return {column: (text, None) for column, text in texts.items()}

    def signature_entry(part: Total) -> TreeLine:
        row = part.rows[0]
        operator = "" if operator_name(row) == name else operator_name(row)
        detail = _details(row) or ("" if operator else row.phase)
        modules = units.listing(sorted({module_name(r.model, r.module) for r in part.rows} - {""}))
        full_name = f"{row.op} {operands(row)}".strip() + (modules and f" in {modules}")
        return TreeLine(operator, detail, cells(part), full_name=full_name)

    signatures, first = totals(total.rows, signature_of), total.rows[0]
    if len(signatures) == 1:
        only = signature_entry(total)
        detail = " ".join(filter(None, (only.name, _details(first))))
        return TreeLine(name, detail, only.cells, full_name=only.full_name)
    parts = list(map(signature_entry, signatures[:MAX_SIGNATURES]))
    is_large = total.time_s >= MIN_OPEN_SHARE * whole_s
    return TreeLine(
        name,
        units.plural(len(signatures), "input shape") if total.calls else "",
        cells(total),
        children=parts,
        full_name=name,
        more=len(signatures) - len(parts),
        children_in_text=SIGNATURES_IN_TEXT if is_large else 0,
    )


def _outline(heading: str, entries: list[TreeLine], count: int, is_part: bool) -> Outline:
    lines = [line for line, _ in blocks.walk(entries, with_closed=True)]
    columns = [
        column
        for column in OPERATOR.viewed()
        if not blocks.is_blank(line.cells[column.name][0] for line in lines)
    ]
    listing = ".operators.to_dataframe()" if is_part else ".to_dataframe()"
    return Outline(columns, entries, heading, more=count - len(entries), full_listing=listing)


def _by_operator(rows: Sequence[Operator], is_part: bool) -> Outline:
    """Totals by operator.

    Each point and variant of a sweep has totals of its own, and its shares add up.
    """
    wholes = {
        grid.key(t.rows[0].where): t.time_s for t in totals(rows, lambda r: grid.key(r.where))
    }
    every = totals(rows, lambda row: (grid.key(row.where), operator_name(row)))

    def whole_s(total: Total) -> float:
        return wholes[grid.key(total.rows[0].where)]

    largest = sorted(every, key=lambda total: -total.time_s / (whole_s(total) or 1.0))
    order = list(wholes)
    shown = sorted(largest[:MAX_OPERATORS], key=lambda t: order.index(grid.key(t.rows[0].where)))
    axes = varying_axes(rows)
    entries = [_entry(operator_name(t.rows[0]), t, whole_s(t), axes) for t in shown]
    return _outline(OPERATOR["op"].heading, entries, len(every), is_part)


def _headline(rows: Sequence[Operator], table: OpTable) -> str:
    """Names the operator with the largest share, as `_by_operator` gives it."""
    wholes = {
        grid.key(t.rows[0].where): t.time_s for t in totals(rows, lambda r: grid.key(r.where))
    }
    shares = [
        (total.time_s / (wholes[grid.key(total.rows[0].where)] or 1.0), total.rows[0])
        for total in totals(rows, lambda row: (grid.key(row.where), operator_name(row)))
        if total.calls
    ]
    if not shares:
        return "No operator ran."
    share, row = max(shares, key=lambda pair: pair[0])
    at = place_name(row, varying_axes(rows))
    whole_s = wholes[grid.key(row.where)]
    text = f"Costliest operator: {_cost(operator_name(row), share if whole_s else None, table)}"
    gaps_s = sum(one.time_s for one in rows if not one.calls and one.where == row.where)
    rest = "; most of that time is in no operator" if gaps_s > whole_s / 2 else ""
    return f"{text}{at and f' at {at}'}{rest}."


def _cost(name: str, share: float | None, table: OpTable) -> str:
    whole = "kernel time" if table.kernel_times else "profiled time"
    return units.clip(name, 60) + (
        "" if share is None else f", {units.percent(share)} of the {whole}"
    )


def operators_part(table: OpTable, is_from_same_run: bool = False) -> View:
    """The operators with their outline folded, for the view of a tree."""
    rows = with_gaps(table)
    outline = _by_operator(rows, is_part=True)
    outline.title = "By operator"
    facts = [_total_fact(table, rows)]
    facts += (
        [] if is_from_same_run else ["from separate runs, so they need not add up to the modules"]
    )
    answer = _headline(rows, table)
    return View("Operators", facts if rows else [], [outline], table.notes, headline=answer)


def _total_fact(table: OpTable, rows: Sequence[Operator]) -> str:
    kind = "of kernel time" if table.kernel_times else "under the profiler"
    return f"{units.seconds(sum(row.time_s for row in rows))} {kind}" if rows else ""


def _grouped_view(table: OpTable) -> View:
    groups, axes = table.groups(), [a for a in varying_axes(table.rows) if a not in table.by]
    whole_s = sum(group.time_s for group in groups)
    entries = [
        _entry(group_name(table, group.rows[0]), group, whole_s, axes)
        for group in groups[:MAX_OPERATORS]
    ]
    for entry in entries:
        entry.children_in_text = 0
    outline = _outline(", ".join(table.by), entries, len(groups), is_part=False)
    facts = [*blocks.conditions(table), _total_fact(table, table.rows)]
    facts += ["not counting the time between operators"] if table.gaps else []
    facts += [f"summed over {', '.join(axes)}"] if axes else []
    answer = "No operator ran."
    if groups:
        share = groups[0].time_s / whole_s if whole_s else None
        answer = f"Biggest cost: {_cost(entries[0].name, share, table)}."
    title = f"Operators by {', '.join(table.by)}"
    return View(title, facts, [outline], table.notes, headline=answer)


def operators_view(
    table: OpTable, selection: Selection | None = None, is_part: bool = False
) -> View:
    if table.by:
        return _grouped_view(table)
    where = selection.where if selection else {}
    rows = [row for row in table.rows if grid.within(row.where, where)]
    facts = [] if is_part else blocks.conditions(table)
    if rows and len(rows[0].where) > 1:  # A sweep: show the size that is selected, or the last.
        x = next(iter(rows[0].where))
        at = rows[-1].where.get(x) if selection is None or selection.at is None else selection.at
        where = {**where, x: at} if at is not None else where
        facts.append(f"at {x}={units.label(at)}")
    rows = [row for row in with_gaps(table) if grid.within(row.where, where)]
    facts.append(_total_fact(table, rows))
    outline = _by_operator(rows, is_part)
    return View("Operators", facts, [outline], table.notes, headline=_headline(rows, table))
