"""A figure of any result, and its .png, .svg or .pdf file."""

import dataclasses
import io
import math
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.transforms import Bbox

from nbtime.errors import UsageError
from nbtime.render.plots import kinds
from nbtime.render.plots.chart import Plot
from nbtime.render.plots.curves import Curves
from nbtime.render.plots.layout import ticks
from nbtime.render.plots.layout.lettering import extent
from nbtime.render.plots.layout.sheet import MIN_POINTS, Host, Sheet, in_axes, looks
from nbtime.render.views import blocks
from nbtime.render.views.blocks import Selection
from nbtime.results.base import Result
from nbtime.results.sweep import Sweep

WIDTH_INCHES = 6.8
MAX_PANELS = 48
#: Up to so many lines of several slices share the user's Axes. More get panels inside them.
MAX_OVERLAID = 4
PRINT_DPI = 300
#: Keep text as text in the vector formats. matplotlib offers these only as settings.
REAL_TEXT: Any = {"svg.fonttype": "none", "pdf.fonttype": 42}
#: A style that crops saved figures would change their size.
_UNCROPPED: Any = {"savefig.bbox": "standard"}


class NotebookFigure(Figure):
    """A figure that pyplot does not know of, and that a notebook can show all the same."""

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format="png", dpi=110)
        return file.getvalue()


def blank(width: float, height: float, **settings: Any) -> Figure:
    """An empty figure, without the layout engine that the user's style may ask for."""
    figure = NotebookFigure((width, height), **settings)
    figure.set_layout_engine("none")
    return figure


def first_panels(drawing: Plot | Curves, most: int) -> Plot:
    """A plot of at most `most` panels that says what it leaves out, instead of raising."""
    if isinstance(drawing, Plot):
        return drawing
    shown = dataclasses.replace(drawing, panels=drawing.panels[:most])
    plot, bare = shown.plot(), shown.without_findings().plot()
    if len(drawing.panels) > most:
        plot.heading = f"The first {most} of {len(drawing.panels):,} panels; where= chooses others."
    if any(curve.findings for panel in shown.panels for curve in panel.curves):
        bare.heading = f"{plot.heading} There is no room to mark the findings.".strip()
        plot.briefer = [bare]
    return plot


def _whole(result: Result, selection: Selection) -> Plot:
    if (count := kinds.panel_count(result, selection)) > MAX_PANELS:
        raise UsageError(
            f"This figure would have {count:,} panels, and holds at most {MAX_PANELS}. "
            f"Choose some with {kinds.where_example(result) or 'where='}."
        )
    drawing = kinds.drawing(result, selection)
    return drawing if isinstance(drawing, Plot) else drawing.plot()


def _grown(plot: Plot, width: float, caption: str = "") -> tuple[Figure, Sheet]:
    figure = blank(width, width)
    look = looks(72 * width)[0]
    return figure, Sheet(figure, Bbox.unit(), plot, look, is_height_fixed=False, caption=caption)


def _fitted(host: Host, area: Bbox, plot: Plot, least: float, caption: str = "") -> Sheet:
    """Lays a plot out with the largest font and most rows that fit, or else the least of both."""
    scale = 72 / host.figure.dpi
    sizes = looks(scale * area.width * host.bbox.width, least)
    legible = [look for look in sizes if look.points >= MIN_POINTS] or sizes[:1]
    ways = [(plot, look) for look in legible] + [(brief, legible[-1]) for brief in plot.briefer]
    ways += [(ways[-1][0], look) for look in sizes[len(legible) :]]
    for number, (shown, look) in enumerate(ways, 1):
        sheet = Sheet(host, area, shown, look, is_height_fixed=True, caption=caption)
        sheet.place()
        if sheet.least_height <= scale * area.height * host.bbox.height or number == len(ways):
            break
        sheet.remove()
    return sheet


def _too_small(result: Result, selection: Selection, plot: Plot, caption: str) -> UsageError:
    width, height = selection.size or (0, 0)
    needed = _grown(plot, width, caption)[1].usual_height / 72
    ways = [f"size=({width:g}, {math.ceil(10 * max(needed, height + 0.1)) / 10:g})"]
    if len(plot.titles) > 1 and (where := kinds.where_example(result)):
        ways.append(f"fewer panels with {where}")
    if isinstance(result, Sweep) and selection.findings and result.findings:
        ways.append("findings=False")
    return UsageError(
        f"This figure's names and labels do not fit {width:g} by {height:g} inches in "
        f"{MIN_POINTS} pt type. Try {', or '.join(ways)}."
    )


def make(result: Result, selection: Selection, caption: str = "") -> Figure:
    """A figure of the size chosen, or else as tall as what it shows needs."""
    plot = _whole(result, selection)
    if selection.size is None:
        figure, sheet = _grown(plot, WIDTH_INCHES, caption)
        figure.set_figheight(math.ceil(10 * sheet.usual_height / 72) / 10)
        sheet.place()
        return figure
    figure = blank(*selection.size)
    sheet = _fitted(figure, Bbox.unit(), plot, MIN_POINTS, caption)
    if sheet.least_height > 72 * selection.size[1]:
        raise _too_small(result, selection, plot, caption)
    return figure


def height_inches(result: Result, selection: Selection) -> float:
    """The height that suits `fill` at `WIDTH_INCHES`."""
    plot = first_panels(kinds.drawing(result, selection), MAX_PANELS)
    return _grown(plot, WIDTH_INCHES)[1].usual_height / 72


def fill(figure: Figure | SubFigure, result: Result, selection: Selection) -> None:
    """Draw a result on a subfigure, or on the `rect` of a figure's layout engine, which it ends.

    Where the area is too small, the type shrinks.
    """
    area, engine = Bbox.unit(), figure.figure.get_layout_engine()
    if engine and isinstance(figure, Figure):
        area = Bbox.from_bounds(*engine.get().get("rect", area.bounds))
        figure.set_layout_engine("none")
    plot = first_panels(kinds.drawing(result, selection), MAX_PANELS)
    scale = 72 / figure.dpi
    look = looks(scale * area.width * figure.bbox.width)[0]
    sheet = Sheet(figure, area, plot, look, is_height_fixed=False)
    if round(sheet.usual_height) <= round(scale * area.height * figure.bbox.height) + 1:
        sheet.place()
    else:
        sheet.remove()
        _fitted(figure, area, plot, least=0)


def _in_one_panel(drawing: Plot | Curves) -> list[Plot]:
    """The ways to draw it straight into the user's Axes, from the fullest to the briefest."""
    if isinstance(drawing, Plot):
        return [drawing, *drawing.briefer]
    if len(drawing.panels) == 1:
        return [drawing.plot()]
    is_few = len(drawing.panels) * len(drawing.series) <= MAX_OVERLAID
    return [drawing.overlaid().plot()] if is_few else []


def _fits(ax: Axes, plot: Plot) -> bool:
    """Whether the plot fits in `ax`. It is tried on like Axes, since `ax` may hold a drawing."""
    width, height = extent(ax)
    trial = blank(width / 72, height / 72, dpi=ax.figure.dpi).add_axes((0, 0, 1, 1))
    for axis, theirs in ((trial.xaxis, ax.xaxis), (trial.yaxis, ax.yaxis)):
        axis.label.set_fontsize(theirs.label.get_fontsize())
        axis.set_tick_params(labelsize=ticks.lettering_of(theirs).points)
    return in_axes(trial, plot) <= height


def plot(result: Result, ax: Axes | None, selection: Selection) -> Figure:
    if ax is None:
        return make(result, selection)
    if not isinstance(ax, Axes):
        raise UsageError(f"ax must be one matplotlib Axes, not {type(ax).__name__}.")
    if selection.size:
        raise UsageError("size is for a new figure; with ax, give it to the figure that holds ax.")
    drawing = kinds.drawing(result, selection)
    if direct := next((way for way in _in_one_panel(drawing) if _fits(ax, way)), None):
        in_axes(ax, direct)
    else:
        ax.set_axis_off()
        _fitted(ax, Bbox.unit(), first_panels(drawing, MAX_PANELS), least=0)
    return ax.figure.figure


def file_content(result: Result, selection: Selection, caption: bool, suffix: str) -> bytes:
    figure = make(result, selection, blocks.caption(result) if caption else "")
    file = io.BytesIO()
    with matplotlib.rc_context(REAL_TEXT | _UNCROPPED):
        figure.savefig(file, format=suffix[1:], dpi=PRINT_DPI)
    return file.getvalue()
