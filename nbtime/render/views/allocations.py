"""The view of a memory profile."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Callable

from nbtime import units
from nbtime.notes import Code, code_of
from nbtime.render.views import blocks
from nbtime.render.views.blocks import Selection, Sentences, Table, View
from nbtime.render.views.operators import module_name
from nbtime.results.allocations import AllocationLog, DeviceTotal, Site, Storage, alive_at_peak
from nbtime.results.base import Record
from nbtime.results.columns import ALLOCATION

MAX_SITES = 8
_PHASES = {"forward": "forward", "backward": "backward", "optimizer": "the optimizer's step"}


def site_place(site: Site) -> str:
    if site.line:
        return site.line.place
    return "the backward pass" if site.phase == "backward" else "no line of yours"


def _line(site: Site) -> str:
    return site_place(site) + (f" · {site.line.code}" if site.line else "")


def _module(site: Site) -> str:
    name = module_name(site.model, site.module) or "outside modules"
    return name + (" (backward)" if site.phase == "backward" else "")


def site_totals(sites: list[Site]) -> Record:
    return {
        "tensors": sum(site.count for site in sites),
        "allocated_bytes": sum(site.nbytes for site in sites),
        "alive_bytes": sum(site.kept_bytes for site in sites),
    }


def _sites_table(log: AllocationLog, column: str, name_of: Callable[[Site], str]) -> Table:
    groups: dict[str, list[Site]] = defaultdict(list)
    for site in log.sites:
        groups[name_of(site)].append(site)
    ranked = sorted(groups.items(), key=lambda pair: -sum(site.nbytes for site in pair[1]))
    rows = [{column: name, **site_totals(sites)} for name, sites in ranked]
    return blocks.table(ALLOCATION, rows, f"The {column}s that allocate most", MAX_SITES)


def _storages_table(log: AllocationLog, storages: list[Storage], title: str) -> Table:
    largest = sorted(storages, key=lambda storage: -storage.nbytes)[:MAX_SITES]
    has_modules = any(site.model for site in log.sites)
    rows = [
        {
            "nbytes": storage.nbytes,
            "tensor": f"{units.shape(storage.shape)} {storage.dtype}",
            "device": "" if storage.device == "cpu" else storage.device,
            "role": storage.role,
            "op": storage.op.removeprefix("aten::"),
            "module": _module(log.sites[storage.site]) if has_modules else "",
            "line": _line(log.sites[storage.site]),
        }
        for storage in largest
    ]
    shown = blocks.table(ALLOCATION, rows, title, is_folded=True)
    shown.more = len(storages) - len(largest)
    return shown


def _holder_group(storage: Storage) -> str:
    """The name that a surviving storage is listed under: one for a list, or a model's gradients."""
    holder = storage.holder or "nothing that nbtime can see"
    if storage.role == "gradients" and holder.endswith(".grad"):
        return "the gradients of " + re.split(r"[.\[]", holder)[0]
    return re.sub(r"\[\d+\]", "[…]", holder)


def _holders_table(log: AllocationLog) -> Table:
    groups: dict[str, list[Storage]] = defaultdict(list)
    for storage in log.storages:
        if storage.destroyed is None:
            groups[_holder_group(storage)].append(storage)
    rows = []
    for name, held in sorted(groups.items(), key=lambda pair: -sum(s.nbytes for s in pair[1])):
        largest = max(held, key=lambda storage: storage.nbytes)
        is_one_holder = len({storage.holder for storage in held}) == 1
        rows.append(
            {
                "held_by": (is_one_holder and largest.holder) or name,
                "nbytes": sum(storage.nbytes for storage in held),
                "tensors": len(held),
                "largest": f"{units.shape(largest.shape)} {largest.dtype}",
                "made_at": _line(log.sites[largest.site]),
            }
        )
    return blocks.table(ALLOCATION, rows, "Still alive at the end", MAX_SITES)


def _peak_phase(log: AllocationLog) -> str | None:
    peak_s = log.devices[0].peak_s
    return next(
        (_PHASES[one.phase] for one in log.passes if one.start_s <= peak_s <= one.end_s), None
    )


def _device_sentence(total: DeviceTotal, is_named: bool) -> str:
    held = sorted(((n, role) for role, n in total.roles.items() if n), reverse=True)
    parts = ", ".join(f"{role} {units.size(nbytes)}" for nbytes, role in held)
    text = f"On {total.device}, {units.size(total.peak_bytes)}" if is_named else "At the peak"
    text += f": {parts or 'nothing'}."
    if total.reserved_bytes is not None:
        text += f" The allocator has reserved {units.size(total.reserved_bytes)}."
    return text


def _headline(log: AllocationLog) -> str:
    if not log.devices:
        return f"Memory use rises by {units.size(log.peak_bytes)} at its peak."
    device, phase = log.devices[0].device, _peak_phase(log)
    text = "Memory" + ("" if device == "cpu" else f" on {device}")
    text += f" peaks at {units.size(log.total_peak_bytes)}" + (f" in {phase}" if phase else "")
    text += " when not compiled" if Code.RAN_UNCOMPILED in map(code_of, log.notes) else ""
    return f"{text}, from {units.size(log.resident_bytes)} before the code ran."


def _facts(log: AllocationLog) -> list[str]:
    tensors = units.plural(sum(site.count for site in log.sites), "tensor")
    allocated = f"{units.size(log.total_bytes)} allocated in {tensors}"
    return [allocated, f"{units.size(log.alive_bytes)} still alive at the end"]


def allocations_view(log: AllocationLog, is_part: bool = False, with_plot: bool = True) -> View:
    shown = View("Memory", _facts(log) + ([] if is_part else blocks.conditions(log)), [], log.notes)
    shown.headline = _headline(log)
    if log.total_peak_bytes:
        is_named = len(log.devices) > 1
        shown.blocks.append(Sentences([_device_sentence(one, is_named) for one in log.devices]))
    if not log.storages:
        return shown
    if with_plot:
        shown.blocks.append(blocks.Picture(log, Selection(), "Memory in use over time, by role"))
    if log.alive_bytes:
        shown.blocks.append(_holders_table(log))
    folded = [_sites_table(log, "line", _line)]
    if any(site.model for site in log.sites):
        folded.append(_sites_table(log, "module", _module))
    folded.append(_storages_table(log, alive_at_peak(log), "The largest new tensors at the peak"))
    shown.blocks += [dataclasses.replace(table, is_folded=True) for table in folded if table.rows]
    if is_part:
        blocks.listed_by(shown, ".allocations.to_dataframe()")
    return shown
