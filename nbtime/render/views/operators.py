"""What an operator table says."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from nbtime import units
from nbtime.render.views import blocks
from nbtime.render.views.blocks import Selection, Table, View
from nbtime.results import grid
from nbtime.results.operators import Operator, OpTable

MAX_OPERATORS = 20
#: Time in no operator is listed from this share on. Less may be the profiler's own.
MIN_GAP_SHARE = 0.05


def module_name(model: str | None, module: str | None) -> str:
    return ".".join(filter(None, (model, module)))


def operator_name(row: Operator) -> str:
    return row.op.removeprefix("aten::")


def _is_contiguous(shape: Sequence[int], strides: Sequence[int]) -> bool:
    expected = 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=False):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def operands(row: Operator) -> str:
    """Shapes, with the strides of those that are not contiguous."""
    parts = (
        units.shape(shape) + ("" if _is_contiguous(shape, strides) else f" stride {strides}")
        for shape, strides in zip(row.shapes, row.strides, strict=False)
    )
    runs = [(part, len(list(alike))) for part, alike in itertools.groupby(parts)]
    return units.listing([part if count == 1 else f"{count} of {part}" for part, count in runs], 4)


def with_gaps(table: OpTable) -> list[Operator]:
    """The operators and the larger stretches of time in none, slowest first."""
    totals: dict[object, float] = defaultdict(float)
    for row in (*table.rows, *table.gaps):
        totals[grid.key(row.where)] += row.time_s
    gaps = (gap for gap in table.gaps if gap.time_s >= MIN_GAP_SHARE * totals[grid.key(gap.where)])
    return sorted([*table.rows, *gaps], key=lambda row: -row.time_s) if table.rows else []


def operators_table(rows: Sequence[Operator], limit: int | None = None) -> Table:
    total = sum(row.time_s for row in rows)
    places = {grid.key(row.where) for row in rows}
    lines = [
        {
            "at": grid.describe(row.where) if len(places) > 1 else "",
            "operator": operator_name(row) + (" (in place)" if row.inplace else ""),
            "time": units.seconds(row.time_s),
            "share": units.percent(row.time_s / total if total else None),
            "calls": units.count(row.calls or None),
            "FLOPs": units.count(row.flops),
            "rate": units.rate(row.flops_per_s, "flops"),
            "operands": operands(row),
            "dtype": row.dtype or "",
            "axis": ", ".join(map(str, row.axis or ())),
            "module": module_name(row.model, row.module)
            or ("" if row.calls else "outside modules"),
            "phase": row.phase if row.phase == "backward" else "",
        }
        for row in rows[:limit]
    ]
    shown = blocks.table(lines, "at,operator,operands,dtype,axis,module,phase")
    shown.more, shown.widths = len(rows) - len(lines), {"operator": 28, "operands": 36}
    return shown


def operators_view(
    table: OpTable, selection: Selection | None = None, is_part: bool = False
) -> View:
    where = selection.where if selection else {}
    rows = [row for row in table.rows if grid.within(row.where, where)]
    facts = [] if is_part else blocks.conditions(table)
    if rows and len(rows[0].where) > 1:  # A sweep: show the size that is read out, or the last.
        x = next(iter(rows[0].where))
        at = rows[-1].where.get(x) if selection is None or selection.at is None else selection.at
        where = {**where, x: at} if at is not None else where
        facts.append(f"at {x}={units.label(at)}")
    rows = [row for row in with_gaps(table) if grid.within(row.where, where)]
    kind = "of kernel time" if table.kernel_times else "under the profiler"
    total = f"{units.seconds(sum(row.time_s for row in rows))} {kind}" if rows else "none seen"
    return View("Operators", [*facts, total], [operators_table(rows, MAX_OPERATORS)], table.notes)
