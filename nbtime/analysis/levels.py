"""Condenses an allocation log to the totals from which `fit` predicts the largest size."""

from collections import defaultdict

from nbtime.results.allocations import AllocationLog, Storage, changes

#: A place with more allocations keeps only its highest total.
MAX_PER_PLACE = 1000


def of(log: AllocationLog) -> dict[str, list[int]]:
    """For each place, the main device's total after each allocation there."""
    found: dict[str, list[int]] = defaultdict(list)
    total = 0
    for item, comes in changes(log, log.devices[0].device):
        total += item.nbytes if comes else -item.nbytes
        if comes and isinstance(item, Storage):
            site = log.sites[item.site]
            found[f"{site.model} {site.module} {site.phase} {item.op}"].append(total)
    if max(map(max, found.values()), default=0) != log.total_peak_bytes:
        found["peak"] = [log.total_peak_bytes or 0]
    return {
        place: totals if len(totals) <= MAX_PER_PLACE else [max(totals)]
        for place, totals in found.items()
    }
