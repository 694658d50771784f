"""The view of any result."""

from nbtime.render.views.allocations import allocations_view
from nbtime.render.views.blocks import Selection, View
from nbtime.render.views.comparison import comparison_view
from nbtime.render.views.lines import lines_view, sweep_lines
from nbtime.render.views.operators import operators_view
from nbtime.render.views.parts import profiler_parts
from nbtime.render.views.sweep import sweep_view
from nbtime.render.views.timeline import sweep_timeline, timeline_view
from nbtime.render.views.timing import timing_view
from nbtime.render.views.tree import tree_view
from nbtime.render.views.tree_sweep import tree_sweep_view
from nbtime.results.allocations import AllocationLog
from nbtime.results.base import Result
from nbtime.results.comparison import Comparison
from nbtime.results.lines import LineTable
from nbtime.results.operators import OpTable
from nbtime.results.sweep import Sweep
from nbtime.results.timeline import Timeline
from nbtime.results.timing import Timing
from nbtime.results.tree import ModuleTree
from nbtime.results.tree_sweep import TreeSweep


def view(result: Result, selection: Selection | None = None, as_text: bool = False) -> View:
    selection = selection or Selection()
    match result:
        case Timing():
            shown = timing_view(result)
            shown.blocks += profiler_parts(result)
        case Sweep():
            shown = sweep_view(result, selection)
            shown.blocks += sweep_lines(result, selection)
            shown.blocks += sweep_timeline(result, selection)
        case ModuleTree():
            return tree_view(result, as_text)
        case TreeSweep():
            return tree_sweep_view(result, selection, as_text)
        case Comparison():
            return comparison_view(result)
        case OpTable():
            return operators_view(result)
        case AllocationLog():
            return allocations_view(result)
        case LineTable():
            return lines_view(result)
        case Timeline():
            return timeline_view(result)
        case _:
            raise TypeError(f"{type(result).__name__} is not an nbtime result")
    if result.operators:
        shown.blocks.append(operators_view(result.operators, selection, is_part=True))
    if result.allocations:
        # A sweep shows one plot, so its log goes without the timeline.
        with_plot = isinstance(result, Timing)
        shown.blocks.append(allocations_view(result.allocations, True, with_plot))
    return shown
