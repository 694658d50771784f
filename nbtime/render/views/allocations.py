"""What an allocation log says."""

from collections import defaultdict
from collections.abc import Callable

from nbtime import units
from nbtime.render.views import blocks
from nbtime.render.views.blocks import Selection, Table, View
from nbtime.render.views.operators import module_name
from nbtime.results.allocations import AllocationLog, Site, Storage, alive_at_peak

MAX_SITES = 8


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
    if with_plot:
        shown.blocks.append(blocks.Picture(log, Selection(), "Bytes alive over time"))
    shown.blocks.append(lines_table(log, MAX_SITES))
    if any(site.model for site in log.sites):
        modules = _sites_table(log, "module", _module, MAX_SITES)
        modules.is_folded = True
        shown.blocks.append(modules)
    shown.blocks.append(_storages_table(log, alive_at_peak(log), "Alive at the peak"))
    survivors = [storage for storage in log.storages if storage.destroyed is None]
    shown.blocks.append(_storages_table(log, survivors, "Alive at the end"))
    return shown
