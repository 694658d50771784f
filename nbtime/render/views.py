"""The view and the full table of any result."""

from nbtime.render import inside_views, sweep_views, tree_views
from nbtime.render.blocks import Selection, Table, View
from nbtime.results.allocations import AllocationLog
from nbtime.results.base import Result
from nbtime.results.comparison import Comparison
from nbtime.results.operators import OpTable
from nbtime.results.sweep import Sweep
from nbtime.results.timing import Timing
from nbtime.results.tree import ModuleTree
from nbtime.results.tree_sweep import TreeSweep


def view(result: Result, selection: Selection | None = None, as_text: bool = False) -> View:
    selection = selection or Selection()
    match result:
        case Timing():
            shown = sweep_views.timing_view(result)
        case Sweep():
            shown = sweep_views.sweep_view(result, selection)
        case ModuleTree():
            return tree_views.tree_view(result, as_text)
        case TreeSweep():
            return tree_views.tree_sweep_view(result, selection, as_text)
        case Comparison():
            return tree_views.comparison_view(result)
        case OpTable():
            return inside_views.operators_view(result)
        case AllocationLog():
            return inside_views.allocations_view(result)
        case _:
            raise TypeError(f"{type(result).__name__} is not an nbtime result")
    if result.operators:
        shown.blocks.append(inside_views.operators_view(result.operators, selection, is_part=True))
    if result.allocations:
        # A sweep shows one plot, so its log goes without the timeline.
        with_plot = isinstance(result, Timing)
        shown.blocks.append(inside_views.allocations_view(result.allocations, True, with_plot))
    return shown


def full_table(result: Result) -> Table:
    """Every row of the result, in readable units."""
    match result:
        case Timing():
            return sweep_views.timing_table(result)
        case Sweep():
            return sweep_views.sweep_table(result, result.cells)
        case ModuleTree() | TreeSweep():
            return tree_views.flat_table(result)
        case Comparison():
            return tree_views.comparison_table(result)
        case OpTable():
            return inside_views.operators_table(result.rows)
        case AllocationLog():
            return inside_views.lines_table(result)
    raise TypeError(f"{type(result).__name__} is not an nbtime result")
