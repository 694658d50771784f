"""The stragglers of either kind of sweep, without the cost of its other findings."""

from nbtime.results.sweep import Sweep, slow_ranks
from nbtime.results.tree_sweep import TreeSweep
from nbtime.stats.scaling import Finding


def worst_first(sweep: Sweep | TreeSweep) -> list[Finding]:
    found = slow_ranks(sweep) if isinstance(sweep, Sweep) else sweep.findings
    return sorted(found, key=lambda finding: -finding.value)
