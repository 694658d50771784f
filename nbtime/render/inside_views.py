"""What operator tables and allocation logs say."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence

from nbtime import units
from nbtime.render import blocks
from nbtime.render.blocks import Selection, Table, View
from nbtime.results import grid
from nbtime.results.allocations import AllocationLog, Site, Storage, alive_at_peak
from nbtime.results.operators import Operator, OpTable

MAX_OPERATORS, MAX_SITES = 20, 8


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


def operators_table(rows: Sequence[Operator], limit: int | None = None) -> Table:
    total = sum(row.time_s for row in rows)
    places = {grid.key(row.where) for row in rows}
    lines = [
        {
            "at": grid.describe(row.where) if len(places) > 1 else "",
            "operator": operator_name(row) + (" (in place)" if row.inplace else ""),
            "time": units.seconds(row.time_s),
            "share": units.percent(row.time_s / total if total else None),
            "calls": units.count(row.calls),
            "FLOPs": units.count(row.flops),
            "rate": units.rate(row.flops_per_s, "flops"),
            "operands": operands(row),
            "dtype": row.dtype or "",
            "axis": ", ".join(map(str, row.axis or ())),
            "module": module_name(row.model, row.module),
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
    rows = [row for row in table.rows if not selection or grid.within(row.where, selection.where)]
    facts = [] if is_part else blocks.conditions(table)
    if rows and len(rows[0].where) > 1:  # A sweep: show the size that is read out, or the last.
        x = next(iter(rows[0].where))
        at = rows[-1].where.get(x) if selection is None or selection.at is None else selection.at
        rows = [row for row in rows if row.where.get(x) == at]
        facts.append(f"at {x}={units.label(at)}")
    rows.sort(key=lambda row: -row.time_s)
    kind = "of kernel time" if table.kernel_times else "under the profiler"
    total = f"{units.seconds(sum(row.time_s for row in rows))} {kind}" if rows else "none seen"
    return View("Operators", [*facts, total], [operators_table(rows, MAX_OPERATORS)], table.notes)


def _line(site: Site) -> str:
    line = site.line
    if line is None:
        return "the backward pass" if site.phase == "backward" else "no line of yours"
    return f"{line.place} · {units.clip(line.code, 60)}"


def _module(site: Site) -> str:
    name = module_name(site.model, site.module) or "outside modules"
    return name + (" (backward)" if site.phase == "backward" else "")


def _sites_table(
    log: AllocationLog, column: str, name_of: Callable[[Site], str], limit: int | None
) -> Table:
    groups: dict[str, list[Site]] = defaultdict(list)
    for site in log.sites:
        groups[name_of(site)].append(site)
    ranked = sorted(groups.items(), key=lambda pair: -sum(site.nbytes for site in pair[1]))
    rows = [
        {
            column: name,
            "tensors": f"{sum(site.count for site in sites):,}",
            "allocated": units.size(sum(site.nbytes for site in sites)),
            "still alive": units.size(sum(site.kept_bytes for site in sites)),
        }
        for name, sites in ranked
    ]
    return blocks.table(rows, column, f"The {column}s that allocate most", limit)


def lines_table(log: AllocationLog, limit: int | None = None) -> Table:
    return _sites_table(log, "line", _line, limit)


def _storages_table(log: AllocationLog, storages: list[Storage], title: str) -> Table:
    largest = sorted(storages, key=lambda storage: -storage.nbytes)[:MAX_SITES]
    has_modules = any(site.model for site in log.sites)
    rows = [
        {
            "size": units.size(storage.nbytes),
            "tensor": f"{units.shape(storage.shape)} {storage.dtype}",
            "device": "" if storage.device == "cpu" else storage.device,
            "held by": units.clip(storage.holder or "", 50),
            "operator": storage.op.removeprefix("aten::"),
            "module": _module(log.sites[storage.site]) if has_modules else "",
            "line": _line(log.sites[storage.site]),
        }
        for storage in largest
    ]
    shown = blocks.table(rows, "tensor,device,held by,operator,module,line", title, is_folded=True)
    shown.more = len(storages) - len(largest)
    return shown


def allocations_view(log: AllocationLog, is_part: bool = False, with_plot: bool = True) -> View:
    tensors = units.plural(sum(site.count for site in log.sites), "tensor")
    facts = [
        f"peak {units.size(log.peak_bytes)}",
        f"{units.size(log.total_bytes)} allocated in {tensors}",
        f"{units.size(log.alive_bytes)} still alive",
    ]
    shown = View("Memory", facts + ([] if is_part else blocks.conditions(log)), [], log.notes)
    if not log.storages:
        return shown
    shown.blocks += [blocks.picture(log, Selection(), "Bytes alive over time")] * with_plot
    shown.blocks.append(lines_table(log, MAX_SITES))
    if any(site.model for site in log.sites):
        modules = _sites_table(log, "module", _module, MAX_SITES)
        modules.is_folded = True
        shown.blocks.append(modules)
    shown.blocks.append(_storages_table(log, alive_at_peak(log), "Alive at the peak"))
    survivors = [storage for storage in log.storages if storage.destroyed is None]
    shown.blocks.append(_storages_table(log, survivors, "Alive at the end"))
    return shown
