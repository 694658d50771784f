"""A figure of any result, and its .png, .svg or .pdf file."""

import dataclasses
import io
import math
from collections.abc import Sequence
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
from nbtime.render.plots.layout.sheet import Look, Sheet, SideBySide, in_axes, looks
from nbtime.render.plots.layout.surround import MIN_POINTS, Host
from nbtime.render.views import blocks
from nbtime.render.views.blocks import Selection
from nbtime.results.base import Result
from nbtime.results.sweep import Sweep

WIDTH_INCHES = 6.8
#: The width of each of several kinds, by choice and at the least.
KIND_INCHES, LEAST_KIND_INCHES = 2.25, 1.5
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
        bare.heading = f"{plot.heading} There is no room to label growth and jumps.".strip()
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


def _sheet(
    host: Host, area: Bbox, plots: Sequence[Plot], look: Look, **settings: Any
) -> Sheet | SideBySide:
    if len(plots) > 1:
        return SideBySide(host, area, plots, look, **settings)
    return Sheet(host, area, plots[0], look, **settings)


def _grown(
    plots: Sequence[Plot], width: float, caption: str = ""
) -> tuple[Figure, Sheet | SideBySide]:
    figure = blank(width, width)
    look = looks(72 * width)[0]
    return figure, _sheet(figure, Bbox.unit(), plots, look, is_height_fixed=False, caption=caption)


def _ever_briefer(plots: Sequence[Plot]) -> list[list[Plot]]:
    forms = [[plot, *plot.briefer] for plot in plots]
    return [[own[min(i, len(own) - 1)] for own in forms] for i in range(1, max(map(len, forms)))]


def _fitted(
    host: Host, area: Bbox, plots: Sequence[Plot], least: float, caption: str = ""
) -> Sheet | SideBySide:
    """Lays plots out with the largest font and most rows that fit, or else the least of both."""
    scale = 72 / host.figure.dpi
    sizes = looks(scale * area.width * host.bbox.width, least)
    legible = [look for look in sizes if look.points >= MIN_POINTS] or sizes[:1]
    ways = [(plots, look) for look in legible]
    ways += [(brief, legible[-1]) for brief in _ever_briefer(plots)]
    ways += [(ways[-1][0], look) for look in sizes[len(legible) :]]
    for number, (shown, look) in enumerate(ways, 1):
        sheet = _sheet(host, area, shown, look, is_height_fixed=True, caption=caption)
        sheet.place()
        if sheet.least_height <= scale * area.height * host.bbox.height or number == len(ways):
            break
        sheet.remove()
    return sheet


def _too_small(
    result: Result, selection: Selection, plots: Sequence[Plot], caption: str
) -> UsageError:
    width, height = selection.size or (0, 0)
    needed = _grown(plots, width, caption)[1].usual_height / 72
    ways = [f"size=({width:g}, {math.ceil(10 * max(needed, height + 0.1)) / 10:g})"]
    if len(plots[0].titles) > 1 and (where := kinds.where_example(result)):
        ways.append(f"fewer panels with {where}")
    if isinstance(result, Sweep) and selection.findings and result.findings:
        ways.append("findings=False")
    return UsageError(
        f"This figure's names and labels do not fit {width:g} by {height:g} inches in "
        f"{MIN_POINTS} pt type. Try {', or '.join(ways)}."
    )


def _check_width(inches: float, selection: Selection, remedy: str) -> None:
    if inches < (least := LEAST_KIND_INCHES * len(selection.kinds)):
        raise UsageError(
            f"{len(selection.kinds)} kinds side by side need a width of {least:g} inches, not "
            f"{inches:.2g}. Give {remedy}, or fewer kinds."
        )


def make(result: Result, selection: Selection, caption: str = "") -> Figure:
    """A figure of the size chosen, or else as tall as what it shows needs."""
    plots = [_whole(result, one) for one in kinds.each_kind(selection)]
    if selection.size is None:
        figure, sheet = _grown(plots, max(WIDTH_INCHES, KIND_INCHES * len(plots)), caption)
        figure.set_figheight(math.ceil(10 * sheet.usual_height / 72) / 10)
        sheet.place()
        return figure
    _check_width(selection.size[0], selection, "a wider size=")
    figure = blank(*selection.size)
    sheet = _fitted(figure, Bbox.unit(), plots, MIN_POINTS, caption)
    if sheet.least_height > 72 * selection.size[1]:
        raise _too_small(result, selection, plots, caption)
    return figure


def height_inches(result: Result, selection: Selection) -> float:
    """The height that suits `fill` at `WIDTH_INCHES`."""
    plot = first_panels(kinds.drawing(result, selection), MAX_PANELS)
    return _grown([plot], WIDTH_INCHES)[1].usual_height / 72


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
        _fitted(figure, area, [plot], least=0)


def _in_one_panel(drawing: Plot | Curves) -> list[Plot]:
    """The ways to draw it straight into the user's Axes, from the fullest to the briefest."""
    if isinstance(drawing, Plot):
        return [drawing, *drawing.briefer]
    if len(drawing.panels) == 1:
        return [drawing.plot()]
    is_few = sum(len(panel.curves) for panel in drawing.panels) <= MAX_OVERLAID
    return [drawing.overlaid().plot()] if is_few else []


def _fits(ax: Axes, plot: Plot) -> bool:
    """Whether the plot fits in `ax`. It is tried on like Axes, since `ax` may hold a drawing."""
    width, height = extent(ax)
    trial = blank(width / 72, height / 72, dpi=ax.figure.dpi).add_axes((0, 0, 1, 1))
    for axis, theirs in ((trial.xaxis, ax.xaxis), (trial.yaxis, ax.yaxis)):
        axis.label.set_fontsize(theirs.label.get_fontsize())
        axis.set_tick_params(labelsize=ticks.lettering_of(theirs).points)
    return in_axes(trial, plot) <= height


def _keep_legend_on_figure(ax: Axes) -> None:
    """Lowers the top of the Axes where their legend would be cut off, and no engine sees to it."""
    legend, figure = ax.get_legend(), ax.figure.figure
    if legend is None or figure.get_layout_engine():
        return
    if 0 < (excess := legend.get_window_extent().y1 + 2 - figure.bbox.y1) < ax.bbox.height / 2:
        box, is_in_layout = ax.get_position(), ax.get_in_layout()
        ax.set_position((box.x0, box.y0, box.width, box.height * (1 - excess / ax.bbox.height)))
        ax.set_in_layout(is_in_layout)


def plot(result: Result, ax: Axes | None, selection: Selection) -> Figure:
    if ax is None:
        return make(result, selection)
    if not isinstance(ax, Axes):
        hint = " To fill several, plot one kind into each." if selection.kinds else ""
        raise UsageError(f"ax must be one matplotlib Axes, not {type(ax).__name__}.{hint}")
    if selection.size:
        raise UsageError("size is for a new figure; with ax, give it to the figure that holds ax.")
    _check_width(extent(ax)[0] / 72, selection, "a wider ax")
    drawings = [kinds.drawing(result, one) for one in kinds.each_kind(selection)]
    ways = [] if selection.kinds else _in_one_panel(drawings[0])
    if direct := next((way for way in ways if _fits(ax, way)), None):
        in_axes(ax, direct)
        _keep_legend_on_figure(ax)
    else:
        ax.set_axis_off()
        _fitted(ax, Bbox.unit(), [first_panels(one, MAX_PANELS) for one in drawings], least=0)
    return ax.figure.figure


def file_content(result: Result, selection: Selection, caption: bool, suffix: str) -> bytes:
    figure = make(result, selection, blocks.caption(result) if caption else "")
    file = io.BytesIO()
    with matplotlib.rc_context(REAL_TEXT | _UNCROPPED):
        figure.savefig(file, format=suffix[1:], dpi=PRINT_DPI)
    return file.getvalue()
