"""Plots for a notebook: quick to draw, transparent, and readable on light and dark themes."""

import dataclasses
import io
import zlib
from typing import Any

import numpy
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from nbtime.render.plots import chart, figures
from nbtime.render.views.blocks import Selection
from nbtime.results.base import Grid, Result
from nbtime.results.timeline import Timeline

DPI = 140
#: A grey with a contrast of over 4 to 1 against both white and JupyterLab's dark theme.
INK = "#7a7a7a"
_PAD_INCHES = 0.06
#: Taller plots are squeezed to this, except a timeline, whose rows must hold their labels.
_MAX_HEIGHT_INCHES = 3.3


class Drawing:
    """One view's pixels, on which the marker of a size slider can be moved without redrawing."""

    def __init__(self, result: Result, selection: Selection) -> None:
        selection = dataclasses.replace(selection, at=None)
        inches = figures.height_inches(result, selection)
        if not isinstance(result, Timeline):
            inches = min(inches, _MAX_HEIGHT_INCHES)
        figure = Figure((figures.WIDTH_INCHES, inches), DPI, facecolor="none")
        figure.set_layout_engine("none")
        canvas = FigureCanvasAgg(figure)
        ax = figure.add_axes((0.11, 0.15, 0.87, 0.75), facecolor="none")
        ax.spines[["top", "right"]].set_visible(False)
        ax.spines[:].set_color(INK)
        ax.tick_params(colors=INK, labelsize=9, grid_color=INK, grid_alpha=0.2, grid_linewidth=0.6)
        ax.set_axisbelow(True)
        ax.grid(True)
        for axis in (ax.xaxis, ax.yaxis):
            axis.label.set(color=INK, fontsize=9)
        figures.draw(ax, result, selection)
        _fit(figure, ax, canvas.get_renderer())
        canvas.draw()
        self._pixels = numpy.array(canvas.buffer_rgba())
        box, height = ax.get_window_extent(), len(self._pixels)
        self._rows = slice(round(height - box.y1), round(height - box.y0))
        values = result.axes[result.x] if isinstance(result, Grid) and result.x else []
        to_pixels = ax.get_xaxis_transform().transform
        self._columns = {v: round(to_pixels((x, 0))[0]) for v, x in chart.positions(values).items()}

    def png(self, at: Any = None) -> bytes:
        image = Image.fromarray(self._pixels)
        if at in self._columns:
            image = image.copy()
            band = Image.new("RGBA", (14, self._rows.stop - self._rows.start), (128, 128, 128, 56))
            image.alpha_composite(band, (max(self._columns[at] - 7, 0), self._rows.start))
        file = io.BytesIO()
        image.save(file, "png", compress_level=1, compress_type=zlib.Z_RLE)
        return file.getvalue()


def _fit(figure: Figure, ax: Any, renderer: Any) -> None:
    """Leave just enough room for the labels. A layout engine would draw everything twice more."""
    width, height = figure.get_size_inches()

    def extent(texts: list[Any]) -> tuple[float, float]:
        longest = max(texts, key=lambda text: len(text.get_text()), default=None)
        if longest is None or not longest.get_text():
            return 0.0, 0.0
        box = longest.get_window_extent(renderer)
        return box.width / DPI, box.height / DPI

    left = extent(ax.get_yticklabels())[0] + 0.18 + (0.2 if ax.get_ylabel() else 0)
    bottom = extent(ax.get_xticklabels())[1] + 0.14 + (0.2 if ax.get_xlabel() else 0)
    legend = ax.get_legend()
    top = _PAD_INCHES + (legend.get_window_extent(renderer).height / DPI if legend else 0.04)
    top, left = min(top, height / 2), min(left, width / 2)
    across, up = 0.97 * width - left, height - bottom - top
    ax.set_position((left / width, bottom / height, across / width, up / height))
    # Placing these by hand spares matplotlib from measuring every tick label again.
    ax.xaxis.set_label_coords(0.5, (0.2 - bottom) / up)
    ax.yaxis.set_label_coords((0.2 - left) / across, 0.5)
    ax.set_title("", y=1)


def png(result: Result, selection: Selection) -> bytes:
    return Drawing(result, selection).png(selection.at)
