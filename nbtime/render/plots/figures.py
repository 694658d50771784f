"""A figure of any result."""

import dataclasses
import io
import math

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nbtime.errors import UsageError
from nbtime.render.plots import chart, lines, steps, timeline
from nbtime.render.plots.allocations import draw_allocations
from nbtime.render.plots.comparison import draw_comparison
from nbtime.render.plots.operators import draw_operators
from nbtime.render.plots.roofline import draw_roofline
from nbtime.render.plots.sweep import MAX_LINES, draw_sweep
from nbtime.render.plots.timing import draw_timing
from nbtime.render.plots.tree import draw_icicle, draw_top
from nbtime.render.plots.tree_sweep import draw_shares
from nbtime.render.views.blocks import Selection
from nbtime.results import grid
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

WIDTH_INCHES = 6.8
ROOFLINE_HEIGHT_INCHES = 4.2
MAX_PANELS = 8


class NotebookFigure(Figure):
    """A figure that pyplot does not know of, and that a notebook can show all the same."""

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format="png", dpi=110)
        return file.getvalue()


def _part(result: Result, selection: Selection) -> tuple[Result, Selection]:
    """The kinds `lines`, `timeline`, `memory` and `roofline` are the plots of a result's parts."""
    kind = selection.kind
    if kind == "roofline" and not isinstance(result, OpTable):
        if (operators := getattr(result, "operators", None)) is None:
            raise UsageError(
                f"This {type(result).__name__} has no operators for a roofline: measure with --ops."
            )
        return operators, selection
    if kind == "memory" and isinstance(result, Timing | ModuleTree | AllocationLog):
        log = result if isinstance(result, AllocationLog) else result.allocations
        if log is None:
            raise UsageError(f"This {type(result).__name__} has no log: measure with --memory.")
        return log, Selection()
    if kind not in ("lines", "timeline") or not hasattr(result, kind):
        return result, selection
    if (part := getattr(result, kind)) is None:
        raise UsageError(f"This {type(result).__name__} has no {kind}: measure with --{kind}.")
    return part, Selection()


def draw(ax: Axes, result: Result, selection: Selection) -> None:
    result, selection = _part(result, selection)
    kind = selection.kind
    match result:
        case Sweep():
            draw_sweep(ax, result, selection)
        case ModuleTree() if kind in (None, "icicle"):
            draw_icicle(ax, result)
        case ModuleTree() if kind == "top":
            draw_top(ax, result)
        case ModuleTree() if kind == "steps":
            steps.draw_steps(ax, result)
        case OpTable() if kind == "roofline":
            draw_roofline(ax, result, selection)
        case OpTable() if kind is not None:
            raise UsageError(f"An OpTable plots its times, or roofline; not {kind!r}.")
        case _ if kind is not None:
            choice = "icicle, top or steps" if isinstance(result, ModuleTree) else "one way only"
            raise UsageError(f"A {type(result).__name__} plots {choice}; not {kind!r}.")
        case Timing():
            draw_timing(ax, result)
        case TreeSweep():
            draw_shares(ax, result, selection)
        case Comparison():
            draw_comparison(ax, result)
        case OpTable():
            draw_operators(ax, result)
        case AllocationLog():
            draw_allocations(ax, result)
        case LineTable():
            lines.draw_lines(ax, result)
        case Timeline():
            timeline.draw_timeline(ax, result)


def _panels(result: Result, selection: Selection) -> list[Selection]:
    """One selection for each panel: several where a sweep has too many lines for one."""
    if not isinstance(result, Sweep):
        return [selection]
    places = grid.slices(result, selection.where)
    if len(places) * len(result.variants) <= MAX_LINES or len(places) > MAX_PANELS:
        return [selection]
    return [dataclasses.replace(selection, where=where) for where in places]


def height_inches(result: Result, selection: Selection) -> float:
    result, selection = _part(result, selection)
    if selection.kind == "steps":
        return steps.HEIGHT_INCHES
    if selection.kind == "roofline":
        return ROOFLINE_HEIGHT_INCHES
    if (panels := len(_panels(result, selection))) > 1:
        return 2.8 * math.ceil(panels / 2)
    if isinstance(result, Sweep) and result.x is None:
        return 0.9 + 0.32 * min(len(result.cells), 30)
    if isinstance(result, LineTable):
        return lines.height_inches(result)
    if isinstance(result, Timeline):
        return timeline.height_inches(result)
    if isinstance(result, Comparison):
        return 1.0 + 0.24 * min(len(result.rows), chart.MAX_BARS)
    if isinstance(result, AllocationLog):
        return 2.9
    return 2.4 if isinstance(result, Timing) else 3.6


def fill(figure: Figure, result: Result, selection: Selection) -> None:
    """Draw a result on a figure of nbtime's own."""
    result, selection = _part(result, selection)
    panels = _panels(result, selection)
    columns = min(len(panels), 2)
    for number, panel in enumerate(panels, 1):
        ax = figure.add_subplot(math.ceil(len(panels) / columns), columns, number)
        ax.spines[["top", "right"]].set_visible(False)
        ax.set_axisbelow(True)
        ax.grid(color="#888888", alpha=0.2, linewidth=0.6)
        draw(ax, result, panel)


def plot(result: Result, ax: Axes | None, selection: Selection) -> Figure:
    if ax is None:
        figure = NotebookFigure(
            (WIDTH_INCHES, height_inches(result, selection)), layout="constrained"
        )
        fill(figure, result, selection)
        return figure
    if not isinstance(ax, Axes):
        raise UsageError(f"ax must be one matplotlib Axes, not {type(ax).__name__}.")
    draw(ax, result, selection)
    return ax.figure.figure
