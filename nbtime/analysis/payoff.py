"""After how many calls a sweep's compiled variant has won back the time that compiling took."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from nbtime import units
from nbtime.notes import Code, code_of
from nbtime.results import grid
from nbtime.results.sweep import Sweep, SweepCell
from nbtime.stats.verdicts import Verdict


@dataclass(frozen=True)
class Payoff:
    cell: SweepCell
    verdict: Verdict
    #: Beyond the baseline's own compiling; None if it was done before the first call.
    cost_s: float | None
    #: Per call.
    saving_s: float

    @property
    def calls(self) -> int | None:
        """The calls after which compiling pays, or None unless it is known to.

        It has two digits, since both inputs are rough.
        """
        if self.verdict != "faster" or self.cost_s is None or self.saving_s <= 0:
            return None
        calls = max(math.ceil(self.cost_s / self.saving_s - 1e-6), 1)
        return round(calls, 2 - len(str(calls)))


def _costs(sweep: Sweep) -> Iterator[tuple[SweepCell, float | None]]:
    """Each compiled cell with its compile time, in the order of measuring.

    A cell that compiled nothing runs what its variant compiled last.
    """
    latest: dict[str, float] = {}
    for cell in sweep.cells:
        if cell.timing and cell.timing.compile_s is not None:
            if cell.timing.compile_s:
                latest[cell.variant] = cell.timing.compile_s
            if Code.FELL_BACK not in map(code_of, cell.timing.notes):
                yield cell, latest.get(cell.variant)


def payoffs(sweep: Sweep) -> list[Payoff]:
    """One for each point of each compiled variant, against the first variant."""
    first = sweep.variants[0]
    baselines = {grid.key(cell.point): cell for cell in sweep.cells if cell.variant == first}
    costs = list(_costs(sweep))
    baseline_costs = {grid.key(cell.point): cost for cell, cost in costs if cell.variant == first}
    found = []
    for cell, cost in costs:
        key = grid.key(cell.point)
        baseline = baselines.get(key)
        if cell.variant == first or not (baseline and baseline.timing and cell.timing):
            continue
        if cost is None and key in baseline_costs:
            continue  # Both only reach compiled code, which says nothing of either.
        if ratio := cell.ratio_to(baseline):
            extra = None if cost is None else max(cost - (baseline_costs.get(key) or 0.0), 0.0)
            saving = baseline.timing.median - cell.timing.median
            found.append(Payoff(cell, ratio.verdict, extra, saving))
    return found


def briefly(payoff: Payoff) -> str:
    if payoff.calls is not None:
        return units.plural(payoff.calls, "call")
    return "never" if payoff.verdict in ("slower", "same") else "unclear"


def sentence(payoff: Payoff, baseline: str) -> str:
    name = payoff.cell.variant
    at = f" at {grid.describe(payoff.cell.point)}" if payoff.cell.point else ""
    if payoff.verdict in ("slower", "same"):
        how = "slower" if payoff.verdict == "slower" else "no faster"
        return f"Compiling {name} never pays{at}: it is {how} than {baseline}."
    if payoff.verdict != "faster" or payoff.saving_s <= 0:
        return f"Whether compiling {name} pays{at} is unclear: it may not beat {baseline}."
    saves = f"saves {units.seconds(payoff.saving_s)} per call over {baseline}"
    if payoff.cost_s is None:
        return (
            f"{name} {saves}{at}. It was compiled before this measurement, so the time that "
            "compiling took is unknown."
        )
    return (
        f"Compiling {name} pays after about {briefly(payoff)}{at}: it adds "
        f"{units.seconds(payoff.cost_s)} once, and {saves}."
    )
