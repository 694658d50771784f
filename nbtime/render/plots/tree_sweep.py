"""The plot of a sweep of module trees: each type's share of the time."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from nbtime.analysis.growth import TypeGrowth
from nbtime.render.plots.curves import Curve, Curves, Panel
from nbtime.render.views.blocks import Selection
from nbtime.results import grid
from nbtime.results.base import Value
from nbtime.results.tree_sweep import TreeCell, TreeSweep

#: So many of the largest types are drawn, besides those that grow fastest; the rest are summed.
LARGEST_TYPES = 5


def _curves(line: TypeGrowth, series: Sequence[Sequence[str]], with_findings: bool) -> list[Curve]:
    """A curve for each group of types."""
    curves = []
    for number, names in enumerate(series):
        curve = Curve(number, gaps=line.gaps)
        for x, shares in line.shares.items():
            if known := [shares[name] for name in names if name in shares]:
                curve.bands[x] = (sum(known),) * 3
        if with_findings and line.steepest and [line.steepest.variant] == names:
            curve.findings.append(line.steepest)
        curves.append(curve)
    return curves


def _series(lines: Sequence[TypeGrowth]) -> list[list[str]]:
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
    for others, of_slice in grid.by_slice(sweep.cells, sweep.x).items():
        for cell in of_slice:
            variant, x = (cell.variant, cell.point[sweep.x]) if sweep.x else ("", cell.variant)
            cells[variant, others][x] = cell
    places = [(v, where) for where in grid.slices(sweep, selection.where) for v in variants]
    lines = [TypeGrowth(cells[variant, grid.key(where)], depth) for variant, where in places]
    series = _series(lines) or [[""]]
    panels = []
    for (variant, where), line in zip(places, lines, strict=True):
        title = ", ".join(
            filter(None, (variant if len(variants) > 1 else "", grid.describe(where)))
        )
        panels.append(Panel(title, where, _curves(line, series, selection.findings)))
    return Curves(
        x=sweep.x or "variant",
        values=sweep.axes[sweep.x] if sweep.x else sweep.variants,
        y_title="share of the time" if depth is None else f"share at depth {depth}",
        fmt=lambda share: f"{100 * share:.3g}%",
        series=[names[0] if len(names) == 1 else f"{len(names):,} other types" for names in series],
        panels=panels,
        log=selection.log,
        is_y_linear=True,
        fitted="grows fastest",
        run=len(variants),
    )
