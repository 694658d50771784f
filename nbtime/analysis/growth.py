"""How each module type's time grows along the first axis of a sweep of trees."""

from collections import defaultdict

from nbtime import units
from nbtime.analysis import folding
from nbtime.results import grid
from nbtime.results.base import Value
from nbtime.results.tree_sweep import TreeCell
from nbtime.stats import scaling
from nbtime.stats.scaling import Finding

#: An exponent that is not above this by its own error shows no growth.
MIN_GROWTH = 0.1


class TypeGrowth:
    """The trees along x, for one variant in one slice."""

    def __init__(self, cells: dict[Value, TreeCell], depth: int | None) -> None:
        self.gaps = {
            x: "skipped" if c.skipped else "failed" for x, c in cells.items() if not c.tree
        }
        self.shares: dict[Value, dict[str, float]] = {}
        self._readings: dict[str, list[scaling.Reading]] = defaultdict(list)
        for x, cell in cells.items():
            if cell.tree is None:
                continue
            times: dict[str, float] = defaultdict(float)
            for row, seconds, _ in folding.own_times(cell.tree, depth):
                times[folding.type_name(row)] += seconds
            self.shares[x] = {name: s / (cell.tree.total_s or 1.0) for name, s in times.items()}
            for name, seconds in times.items():
                if units.is_number(x):
                    time = scaling.centred(seconds, None)
                    self._readings[name].append(scaling.Reading(x, time, grid.regime(cell.tree)))
        fits = {name: scaling.exponent(curve) for name, curve in self._readings.items()}
        # By the least that each may be, since a tiny type's noise can give it any exponent.
        slopes = {
            least: Finding("slope", name, fit[1], fit[0])
            for name, fit in fits.items()
            if fit and (least := fit[0] - fit[0].error) > MIN_GROWTH
        }
        self.steepest = slopes[max(slopes)] if slopes else None

    def growing(self) -> set[str]:
        """The types that grow fastest: by exponent, by share gained, and by that share's factor."""
        found = {self.steepest.variant} if self.steepest else set()
        sizes = sorted(x for x in self.shares if units.is_number(x))
        if len(sizes) > 1 and (last := self.shares[sizes[-1]]):
            first, before = self.shares[sizes[0]], self.shares[sizes[(len(sizes) - 1) // 2]]
            found.add(max(last, key=lambda name: last[name] - first.get(name, 0.0)))
            found.add(max(last, key=lambda name: last[name] / (before.get(name) or 1e-12)))
        return found
