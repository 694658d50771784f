"""Plots for a notebook: quick to draw, transparent, and readable on light and dark themes."""

import dataclasses
import io
import math
import zlib
from collections.abc import Sequence

import numpy
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.transforms import Bbox
from PIL import Image

from nbtime.render.plots import figures, kinds
from nbtime.render.plots.chart import Plot
from nbtime.render.plots.curves import Curves, Panel
from nbtime.render.plots.layout.sheet import Look, Sheet
from nbtime.render.views.blocks import Selection
from nbtime.results import grid
from nbtime.results.base import Grid, Result
from nbtime.results.sweep import Sweep
from nbtime.results.tree_sweep import TreeSweep

#: The image is shown 680 px wide, where its type is 15 px; in 430 px that is still over 9.
WIDTH_INCHES, DPI, POINTS = 5.44, 175, 8.5
#: A grey with a contrast of over 4 to 1 against both white and JupyterLab's dark theme.
INK = "#7a7a7a"
MAX_PANELS = 24
#: One panel makes a plot no taller than this, unless its labels need more.
_USUAL_INCHES = 2.7
_BAND_PIXELS, _BAND_COLOUR = 14, (128, 128, 128, 56)


class _Canvas:
    """A plot laid out and drawn."""

    def __init__(self, plot: Plot, other_titles: Sequence[str] = ()) -> None:
        figure = figures.blank(WIDTH_INCHES, WIDTH_INCHES, dpi=DPI, facecolor="none")
        self._canvas = FigureCanvasAgg(figure)
        look = Look(POINTS, INK)
        self.sheet = sheet = Sheet(
            figure, Bbox.unit(), plot, look, is_height_fixed=False, other_titles=other_titles
        )
        points = sheet.usual_height
        if len(plot.titles) == 1 and not sheet.has_own_height:
            points = min(points, max(72 * _USUAL_INCHES, 1.2 * sheet.least_height))
        figure.set_figheight(math.ceil(points / 72 * DPI) / DPI)
        sheet.place()
        self._canvas.draw()
        self._ground = self._canvas.copy_from_bbox(figure.bbox)

    def pixels(self) -> Image.Image:
        return Image.fromarray(numpy.array(self._canvas.buffer_rgba()))

    def pixels_with(self, curves: Curves, panels: Sequence[Panel]) -> Image.Image:
        """The image with these panels' lines and labels drawn on a copy of the empty axes."""
        self._canvas.restore_region(self._ground)
        for ax, panel in zip(self.sheet.axes, panels, strict=True):
            before = set(ax.get_children())
            try:
                curves.draw(ax, panel)
                added = [artist for artist in ax.get_children() if artist not in before]
                for artist in sorted(added, key=lambda artist: artist.get_zorder()):
                    ax.draw_artist(artist)
                ax.draw_artist(self.sheet.set_title(ax, panel.title))
            finally:
                for artist in set(ax.get_children()) - before:
                    artist.remove()
        return self.pixels()

    def mark(self, image: Image.Image, place: float) -> None:
        for ax in self.sheet.axes:
            middle = round(ax.get_xaxis_transform().transform((place, 0))[0])
            band = Image.new("RGBA", (_BAND_PIXELS, round(ax.bbox.height)), _BAND_COLOUR)
            corner = max(middle - _BAND_PIXELS // 2, 0), round(image.height - ax.bbox.y1)
            image.alpha_composite(band, corner)


class _Slices:
    """A result drawn one way, at any choice of slices, on scales that suit them all."""

    def __init__(self, result: Result, selection: Selection) -> None:
        self._result = result
        is_swept = (
            isinstance(result, Grid)
            and result.x
            and selection.kind not in ("roofline", "lines", "timeline")
        )
        whole = kinds.drawing(result, selection) if is_swept else None
        self._curves = whole if isinstance(whole, Curves) else None
        #: Empty axes, for each number of panels.
        self._grounds: dict[int, _Canvas] = {}
        self._last: tuple[object, _Canvas, Image.Image] | None = None

    def _draw(self, selection: Selection) -> tuple[_Canvas, Image.Image]:
        curves = self._curves
        shown = (
            [p for p in curves.panels if grid.within(p.where, selection.where)] if curves else []
        )
        if not curves or not selection.where or not 0 < len(shown) <= MAX_PANELS:
            drawing = (
                curves if curves and not selection.where else kinds.drawing(self._result, selection)
            )
            canvas = _Canvas(figures.first_panels(drawing, MAX_PANELS))
            return canvas, canvas.pixels()
        if len(shown) not in self._grounds:
            empty = Plot(curves.frame, [""] * len(shown), run=curves.run)
            self._grounds[len(shown)] = _Canvas(empty, [panel.title for panel in curves.panels])
        canvas = self._grounds[len(shown)]
        return canvas, canvas.pixels_with(curves, shown)

    def image(self, selection: Selection) -> Image.Image:
        is_same_at_any_x = self._curves or (
            isinstance(self._result, Grid) and self._result.is_by_rank
        )
        shown = selection.where, None if is_same_at_any_x else selection.at
        if self._last is None or self._last[0] != shown:
            self._last = (dict(shown[0]), shown[1]), *self._draw(selection)
        _, canvas, image = self._last
        if self._curves and selection.at is not None and selection.at in self._curves.places:
            image = image.copy()
            canvas.mark(image, self._curves.places[selection.at])
        elif is_same_at_any_x and not self._curves and selection.at is not None:
            image = image.copy()
            canvas.mark(image, float(selection.at))
        return image


class Screen:
    """The pictures of one result, which may gain or replace cells between them."""

    def __init__(self, result: Result) -> None:
        self._result = result
        self._state: object = None
        self._ways: list[tuple[Selection, _Slices]] = []

    def png(self, selection: Selection) -> bytes:
        if self._state != (state := self._contents()):
            self._state, self._ways = state, []
        way = dataclasses.replace(selection, where={}, at=None)
        slices = next((known for its, known in self._ways if its == way), None)
        if slices is None:
            slices = _Slices(self._result, way)
            self._ways = [*self._ways[-3:], (way, slices)]
        file = io.BytesIO()
        slices.image(selection).save(file, "png", compress_level=1, compress_type=zlib.Z_RLE)
        return file.getvalue()

    def _contents(self) -> object:
        """A value that changes with the result. It is quick: lists compare by identity first."""
        if not isinstance(self._result, Sweep | TreeSweep):
            return None
        cells = [(cell, cell.result, cell.error) for cell in self._result.cells]
        return cells, [list(values) for values in self._result.axes.values()]


def png(result: Result, selection: Selection) -> bytes:
    return Screen(result).png(selection)
