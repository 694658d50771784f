"""The pictures of one HTML output, with the data that lets a sweep's plot answer the mouse."""

from typing import Any, NamedTuple

from nbtime import units
from nbtime.render.plots import screen
from nbtime.render.views.all_slices import MAX_POINTS
from nbtime.render.views.blocks import Picture
from nbtime.results.base import Grid

#: An output holds so many pictures of single lines. In later slices the legend does not answer.
MAX_LAYERS = 72


class Drawn(NamedTuple):
    uri: str
    #: For `assets/sweep.js`.
    data: dict[str, Any] | None = None


class Pictures:
    """Draws each picture of one output, in order. `screens` may outlive it, as a cache."""

    def __init__(self, screens: dict[int, screen.Screen] | None = None) -> None:
        self._screens = {} if screens is None else screens
        self._axes_uri, self._layers = "", 0

    def drawing(self, picture: Picture) -> screen.Drawing:
        result = picture.result
        if not isinstance(result, Grid):
            return screen.Screen(result).drawing(picture.selection)
        return self._screens.setdefault(id(result), screen.Screen(result)).drawing(
            picture.selection
        )

    def __call__(self, picture: Picture) -> Drawn:
        drawing, result, at = self.drawing(picture), picture.result, picture.selection.at
        uri, marks, series = screen.data_uri(drawing.png), drawing.marks, drawing.series
        if isinstance(result, Grid) and result.is_by_rank and not marks and at is not None:
            ranks = result.axes[result.x or ""]
            ranks = ranks if len(ranks) <= MAX_POINTS else [at]
            marks = {units.label(rank): drawing.mark(float(rank)) for rank in ranks}
        data: dict[str, Any] = {"marks": marks, "at": None if at is None else units.label(at)}
        if self._layers + len(series) <= MAX_LAYERS and (layers := drawing.layers):
            series = [one | layer for one, layer in zip(series, layers, strict=True)]
            self._layers += len(layers)
            data["shared"] = drawing.shared_layer
            if drawing.axes_uri != self._axes_uri:
                data["axes"] = self._axes_uri = drawing.axes_uri
        return Drawn(uri, data | {"series": series} if marks else None)
