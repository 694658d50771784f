"""The plot of a sweep of module trees: each type's share of the time."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from nbtime import units
from nbtime.analysis import folding
from nbtime.render.plots.curves import Curve, Curves, Panel
from nbtime.render.views.blocks import Selection
from nbtime.results import grid
from nbtime.results.base import Value
from nbtime.results.tree_sweep import TreeCell, TreeSweep
from nbtime.stats import scaling
from nbtime.stats.scaling import Finding

#: So many of the largest types are drawn, besides those that grow fastest; the rest are summed.
LARGEST_TYPES = 5
#: An exponent that is not above this by its own error shows no growth.
MIN_GROWTH = 0.1


class _Line:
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

    def curves(self, series: Sequence[Sequence[str]], with_findings: bool) -> list[Curve]:
        """A curve for each group of types."""
        curves = []
        for number, names in enumerate(series):
            curve = Curve(number, gaps=self.gaps)
            for x, shares in self.shares.items():
                if known := [shares[name] for name in names if name in shares]:
                    curve.bands[x] = (sum(known),) * 3
            if with_findings and self.steepest and [self.steepest.variant] == names:
                curve.findings.append(self.steepest)
            curves.append(curve)
        return curves


def _series(lines: Sequence[_Line]) -> list[list[str]]:
    largest: Counter[str] = Counter()
    for shares in (shares for line in lines for shares in line.shares.values()):
        largest |= Counter(shares)
    ranked = [name for name, _ in largest.most_common()]
    named = set(ranked[:LARGEST_TYPES]).union(*(line.growing() for line in lines))
    rest = [name for name in ranked if name not in named]
    return [[name] for name in ranked if name in named] + ([rest] if rest else [])


def share_curves(sweep: TreeSweep, selection: Selection) -> Curves:
    """A panel for each variant in each slice. Without axes, the variants are x."""
    variants, depth = sweep.variants if sweep.x else [""], selection.depth
    cells: dict[object, dict[Value, TreeCell]] = defaultdict(dict)
    for cell in sweep.cells:
        others = grid.key({name: v for name, v in cell.point.items() if name != sweep.x})
        variant, x = (cell.variant, cell.point[sweep.x]) if sweep.x else ("", cell.variant)
        cells[variant, others][x] = cell
    places = [(v, where) for where in grid.slices(sweep, selection.where) for v in variants]
    lines = [_Line(cells[variant, grid.key(where)], depth) for variant, where in places]
    series = _series(lines) or [[""]]
    panels = []
    for (variant, where), line in zip(places, lines, strict=True):
        title = ", ".join(
            filter(None, (variant if len(variants) > 1 else "", grid.describe(where)))
        )
        panels.append(Panel(title, where, line.curves(series, selection.findings)))
    return Curves(
        x=sweep.x or "variant",
        values=sweep.axes[sweep.x] if sweep.x else sweep.variants,
        y_title="share of the time (self)" if depth is None else f"share at depth {depth}",
        fmt=lambda share: f"{100 * share:.3g}%",
        series=[names[0] if len(names) == 1 else f"{len(names):,} other types" for names in series],
        panels=panels,
        log=selection.log,
        is_y_linear=True,
        fitted="steepest fitted growth in time",
        run=len(variants),
    )
