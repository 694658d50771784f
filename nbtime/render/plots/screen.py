"""Plots for a notebook: quick to draw, transparent, and readable on light and dark themes.

A sweep's slices share one drawing of the empty axes. Each line is also drawn alone, and each
point's position is kept, so that a page can hide a line and answer the mouse with no kernel.
"""

import base64
import dataclasses
import functools
import io
import math
from collections.abc import Sequence
from typing import Any

import numpy
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.transforms import Bbox
from PIL import Image

from nbtime import units
from nbtime.render.plots import figures, kinds
from nbtime.render.plots.chart import Plot
from nbtime.render.plots.curves import Curve, Curves, Panel
from nbtime.render.plots.layout.sheet import Look, Sheet
from nbtime.render.views.blocks import PICTURE_PIXELS, Selection
from nbtime.results import grid
from nbtime.results.base import Grid, Result, Value
from nbtime.results.sweep import Sweep
from nbtime.results.tree_sweep import TreeSweep

#: The image has two pixels for each one on the page. Its type is 15 px, and 9 px at 350 px wide.
DPI, POINTS = 250, 8.7
WIDTH_INCHES = 2 * PICTURE_PIXELS / DPI
#: A grey with a contrast of over 4 to 1 against both white and JupyterLab's dark theme.
INK = "#7a7a7a"
MAX_PANELS = 24
#: One panel makes a plot no taller than this, unless its labels need more.
_USUAL_INCHES = 2.5
_MARK_PIXELS, _LEGEND_SAMPLE_EM = 20, 2.9
#: Left, top, width and height, in percent of the image.
Box = list[float]


def data_uri(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()


class _Canvas:
    """A plot laid out and drawn."""

    def __init__(self, plot: Plot, other_titles: Sequence[str] = ()) -> None:
        self._figure = figure = figures.blank(WIDTH_INCHES, WIDTH_INCHES, dpi=DPI, facecolor="none")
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
        self._drawn = self._canvas.copy_from_bbox(figure.bbox)

    @functools.cached_property
    def png(self) -> bytes:
        self._canvas.restore_region(self._drawn)
        return self._encoded()

    def _encoded(self) -> bytes:
        """With a palette, the file is a quarter of the size."""
        image, file = Image.fromarray(numpy.asarray(self._canvas.buffer_rgba())), io.BytesIO()
        image.quantize(method=Image.Quantize.FASTOCTREE).save(file, "png")
        return file.getvalue()

    def png_with(self, curves: Curves, panels: Sequence[Panel], on_axes: bool) -> bytes:
        """These panels' lines and labels, on a copy of the empty axes or on nothing."""
        if on_axes:
            self._canvas.restore_region(self._drawn)
        else:
            self._canvas.get_renderer().clear()
        for ax, panel in zip(self.sheet.axes, panels, strict=True):
            before = set(ax.get_children())
            try:
                curves.draw(ax, panel, says_if_empty=on_axes)
                added = [artist for artist in ax.get_children() if artist not in before]
                for artist in sorted(added, key=lambda artist: artist.get_zorder()):
                    ax.draw_artist(artist)
                ax.draw_artist(self.sheet.set_title(ax, panel.title if panels[1:] else ""))
            finally:
                for artist in set(ax.get_children()) - before:
                    artist.remove()
        return self._encoded()

    def box(self, left: float, top: float, width: float = 0.0, height: float = 0.0) -> Box:
        """From matplotlib's pixels, which count upward."""
        wide, tall = self._figure.bbox.size
        shares = left / wide, 1 - top / tall, width / wide, height / tall
        return [round(100 * float(share), 2) for share in shares]

    def mark(self, place: float) -> list[Box]:
        """A band over each panel, at one size."""
        middles = (ax.get_xaxis_transform().transform((place, 0))[0] for ax in self.sheet.axes)
        return [
            self.box(middle - _MARK_PIXELS / 2, ax.bbox.y1, _MARK_PIXELS, ax.bbox.height)
            for ax, middle in zip(self.sheet.axes, middles, strict=True)
        ]

    @functools.cached_property
    def legend(self) -> list[Box]:
        """Each entry, with the sample of its line."""
        legend, sample = self.sheet.axes[0].get_legend(), _LEGEND_SAMPLE_EM * POINTS * DPI / 72
        extents = [text.get_window_extent() for text in legend.get_texts()] if legend else []
        return [self.box(e.x0 - sample, e.y1, e.width + sample, e.height) for e in extents]


class Drawing:
    """One picture. For a sweep's lines, `panels` are drawn on the empty axes of `canvas`."""

    def __init__(
        self, canvas: _Canvas, curves: Curves | None = None, panels: Sequence[Panel] = ()
    ) -> None:
        self._canvas, self._curves, self._panels = canvas, curves, panels
        self.png = canvas.png_with(curves, panels, on_axes=True) if curves else canvas.png

    @property
    def axes_uri(self) -> str:
        return data_uri(self._canvas.png)

    @functools.cached_property
    def marks(self) -> dict[str, list[Box]]:
        places = self._curves.places if self._curves else {}
        return {units.label(size): self._canvas.mark(place) for size, place in places.items()}

    def mark(self, place: float) -> list[Box]:
        return self._canvas.mark(place)

    @functools.cached_property
    def series(self) -> list[dict[str, Any]]:
        """Each line's name, and its points with their positions and values."""
        curves = self._curves
        if curves is None:
            return []
        found: list[dict[str, Any]] = [{"name": name, "points": []} for name in curves.series]
        for ax, panel in zip(self._canvas.sheet.axes, self._panels, strict=True):
            for curve, shift in zip(panel.curves, curves.shifts(panel), strict=True):
                for size, (value, low, high) in curve.bands.items():
                    pixels = ax.transData.transform((curves.places[size] + shift, value))
                    where = [curves.series[curve.series], grid.describe({curves.x: size})]
                    text = f"{', '.join(filter(None, where))}: {curves.fmt(value)}"
                    if curves.fmt(low) != curves.fmt(high):
                        text += f" ({curves.fmt(low)} to {curves.fmt(high)})"
                    if numpy.isfinite(pixels).all():
                        found[curve.series]["points"].append([*self._canvas.box(*pixels)[:2], text])
        return found

    @functools.cached_property
    def layers(self) -> list[dict[str, Any]]:
        """For each of several lines, its entry in the legend and a picture of it alone."""
        curves = self._curves
        if curves is None or len(curves.series) < 2:
            return []
        return [
            {"legend": box, "layer": data_uri(self._alone(curves, number))}
            for number, box in enumerate(self._canvas.legend[: len(curves.series)])
        ]

    @functools.cached_property
    def shared_layer(self) -> str | None:
        """What belongs to no single line: the panels' titles, and failures of all lines at once."""
        panels = [
            dataclasses.replace(p, curves=[Curve(c.series, gaps=_shared_gaps(p)) for c in p.curves])
            for p in self._panels
        ]
        if not (self._curves and (panels[1:] or any(map(_shared_gaps, self._panels)))):
            return None
        return data_uri(self._canvas.png_with(self._curves, panels, on_axes=False))

    def _alone(self, curves: Curves, series: int) -> bytes:
        def kept(panel: Panel, curve: Curve) -> Curve:
            if curve.series != series:
                return Curve(curve.series)
            # Where two labelled lines can show together, their labels could cover one another.
            is_clear = len(curves.series) == 2 or sum(bool(c.findings) for c in panel.curves) == 1
            findings = [f for f in curve.findings if is_clear and f.kind != "crossover"]
            gaps = {x: why for x, why in curve.gaps.items() if x not in _shared_gaps(panel)}
            return dataclasses.replace(curve, findings=findings, gaps=gaps)

        panels = [Panel("", p.where, [kept(p, curve) for curve in p.curves]) for p in self._panels]
        return self._canvas.png_with(curves, panels, on_axes=False)


def _shared_gaps(panel: Panel) -> dict[Value, str]:
    first, *others = (curve.gaps for curve in panel.curves)
    return {x: why for x, why in first.items() if all(gaps.get(x) == why for gaps in others)}


class _Slices:
    """A result drawn one way, at any choice of slices, on scales that suit them all."""

    def __init__(self, result: Result, selection: Selection) -> None:
        self._result = result
        is_swept = isinstance(result, Grid) and result.x is not None
        is_swept = is_swept and selection.kind not in ("roofline", "lines", "timeline")
        whole = kinds.drawing(result, selection) if is_swept else None
        self._curves = whole if isinstance(whole, Curves) else None
        self._is_same_at_any_size = self._curves or (isinstance(result, Grid) and result.is_by_rank)
        #: Empty axes, for each number of panels.
        self._axes: dict[int, _Canvas] = {}
        self._drawings: dict[object, Drawing] = {}

    def drawing(self, selection: Selection) -> Drawing:
        key = grid.key(selection.where), None if self._is_same_at_any_size else selection.at
        if key not in self._drawings:
            if not self._curves:  # Each of these has a canvas of its own.
                self._drawings.clear()
            self._drawings[key] = self._draw(selection)
        return self._drawings[key]

    def _draw(self, selection: Selection) -> Drawing:
        curves = self._curves
        panels = curves.panels if curves else []
        shown = [panel for panel in panels if grid.within(panel.where, selection.where)]
        if not curves or not 0 < len(shown) <= MAX_PANELS:
            whole = kinds.drawing(self._result, selection)
            return Drawing(_Canvas(figures.first_panels(whole, MAX_PANELS)))
        if len(shown) not in self._axes:
            empty = Plot(curves.frame, [""] * len(shown), run=curves.run)
            titles = [panel.title for panel in panels] if shown[1:] else []
            self._axes[len(shown)] = _Canvas(empty, titles)
        return Drawing(self._axes[len(shown)], curves, shown)


class Screen:
    """The pictures of one result, which may gain or replace cells between them."""

    def __init__(self, result: Result) -> None:
        self._result = result
        self._state: object = None
        self._ways: list[tuple[Selection, _Slices]] = []

    def drawing(self, selection: Selection) -> Drawing:
        if self._state != (state := contents(self._result)):
            self._state, self._ways = state, []
        way = dataclasses.replace(selection, where={}, at=None)
        slices = next((known for its, known in self._ways if its == way), None)
        if slices is None:
            slices = _Slices(self._result, way)
            self._ways = [*self._ways[-3:], (way, slices)]
        return slices.drawing(selection)


def contents(result: Result) -> object:
    """A value that changes with a sweep. It is quick: lists compare by identity first."""
    if not isinstance(result, Sweep | TreeSweep):
        return None
    cells = [(cell, cell.result, cell.error) for cell in result.cells]
    return cells, [list(values) for values in result.axes.values()], list(result.notes)


def png(result: Result, selection: Selection) -> bytes:
    return Screen(result).drawing(selection).png
