"""Labels for points, placed when the figure is drawn, since only then is its layout known."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.text import Annotation
from matplotlib.transforms import Bbox

from nbtime.render.plots import chart

#: In points: half the width of the largest marker, and the distances at which a label is tried.
MARKER_RADIUS, DISTANCES = 5, (7, 13, 20, 28)
_DIRECTIONS = ((1, 0), (-1, 0), (0, -1), (0, 1), (1, -1), (-1, -1), (1, 1), (-1, 1))
Spot = tuple[float, float]


class Label(NamedTuple):
    text: str
    spot: Spot
    colour: Any


class _Placer(Artist):
    """Is drawn before the labels, and moves each to the nearest free place or blanks it."""

    def __init__(
        self, ax: Axes, labels: Sequence[Label], spots: Sequence[Spot], lines: Sequence[Line2D]
    ) -> None:
        super().__init__()
        self._ax, self._spots, self._lines = ax, spots, lines
        style = {
            "textcoords": "offset points",
            "fontsize": "small",
            "in_layout": False,
            **chart.PLAIN,
        }
        self._annotations = [
            (text, ax.annotate(text, spot, (0, 0), color=colour, **style))
            for text, spot, colour in labels
        ]
        self.set(zorder=0, in_layout=False)

    def draw(self, renderer: Any) -> None:
        radius = renderer.points_to_pixels(MARKER_RADIUS)
        centres = self._ax.transData.transform(self._spots)
        taken = [Bbox([centre - radius, centre + radius]) for centre in centres]
        for text, annotation in self._annotations:
            annotation.set_text(text)
            if box := self._place(annotation, taken, renderer):
                taken.append(box.padded(radius / 3))
            else:
                annotation.set_text("")

    def _place(self, annotation: Annotation, taken: Sequence[Bbox], renderer: Any) -> Bbox | None:
        room = self._ax.bbox
        paths = [line.get_transform().transform_path(line.get_path()) for line in self._lines]
        for distance in DISTANCES:
            for across, up in _DIRECTIONS:
                annotation.xyann = (across * distance, up * distance)
                sides = ("center", "left", "right")[across], ("center", "bottom", "top")[up]
                annotation.set(ha=sides[0], va=sides[1])
                box = annotation.get_window_extent(renderer)
                is_inside = room.contains(*box.p0) and room.contains(*box.p1)
                is_crossed = any(path.intersects_bbox(box, filled=False) for path in paths)
                if is_inside and not is_crossed and not box.count_overlaps(taken):
                    return box
        return None


def add(ax: Axes, labels: Sequence[Label], spots: Sequence[Spot], lines: Sequence[Line2D]) -> None:
    """The first labels get the best places. None covers another, a spot or a line."""
    ax.add_artist(_Placer(ax, labels, spots, lines))
