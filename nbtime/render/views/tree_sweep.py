"""The view of a sweep of module trees."""

from nbtime.analysis.compare import compare
from nbtime.render.views import blocks
from nbtime.render.views import ranks as rank_views
from nbtime.render.views.blocks import Selection, Sentences, View
from nbtime.render.views.comparison import MAX_CHANGES, comparison_table
from nbtime.render.views.tree import tree_view
from nbtime.results import grid, ranks
from nbtime.results.base import Point
from nbtime.results.tree_sweep import TreeCell, TreeSweep, exponents


def _point_to_show(sweep: TreeSweep, cells: list[TreeCell]) -> Point:
    """The point of the worst straggler among the cells, or else the last that has a tree."""
    points = [cell.point for cell in cells]
    slow = [finding for finding in sweep.findings if finding.where in points]
    if slow:
        return max(slow, key=lambda finding: finding.value).where
    return next((cell for cell in reversed(cells) if cell.tree), cells[-1]).point


def tree_sweep_view(sweep: TreeSweep, selection: Selection, as_text: bool) -> View:
    names = [*sweep.axes, "variant"] if len(sweep.variants) > 1 or not sweep.axes else sweep.axes
    title = "Module trees by " + ", ".join(names)
    what = (
        "Work and waiting by rank" if sweep.is_by_rank else "Each module type's share of the time"
    )
    picture = blocks.Picture(sweep, selection, what)
    shown = View(title, blocks.conditions(sweep), [picture], sweep.notes)
    rank_views.lead_with_stragglers(sweep, shown)
    cells = [cell for cell in sweep.cells if grid.within(cell.point, selection.where)]
    if sweep.x and selection.at is not None:
        cells = [cell for cell in cells if cell.point[sweep.x] == selection.at]
    if not cells:
        shown.blocks.append(Sentences(["This point is not measured."]))
        return shown
    point = _point_to_show(sweep, cells)
    cells = [cell for cell in cells if cell.point == point]
    forests = [
        forest
        for forest in sweep.forests
        if len(forest.cells) > 1
        if grid.within(point, ranks.without_rank(sweep, forest.cells[0].point))
    ]
    shown.blocks += [rank_views.summary_view(sweep, forest, len(forests)) for forest in forests]
    for cell in cells:
        label = " at ".join(
            filter(None, (cell.variant if len(sweep.variants) > 1 else "", grid.describe(point)))
        )
        if cell.tree is None:
            shown.blocks.append(Sentences([f"{label}: {cell.error}"]))
            continue
        fitted = exponents(sweep, cell) if selection.findings else {}
        part = tree_view(cell.tree, as_text, fitted, len(cells) + len(forests))
        part.title = f"{label}: {part.title}" if label else part.title
        part.facts, part.notes = part.facts[len(blocks.conditions(cell.tree)) :], []
        if cell is not next(c for c in reversed(sweep.cells) if c.tree):
            blocks.unlist_parts(part)
        shown.blocks.append(part)
    for cell in cells[1:]:
        if cell.tree and cells[0].tree:
            changes = comparison_table(compare(cells[0].tree, cell.tree), MAX_CHANGES // 2)
            changes.full_listing = None
            shown.blocks.append(View(f"{cell.variant} against {cells[0].variant}", [], [changes]))
    return shown
