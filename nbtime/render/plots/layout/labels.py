"""Labels inside a plot, placed when the figure is drawn, since only then is its layout known.

Lengths are in points, from the lower left corner of the Axes.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.transforms import Bbox, TransformedBbox
from numpy.typing import NDArray

from nbtime.render.plots import chart
from nbtime.render.plots.layout.lettering import Lettering, extent
from nbtime.render.plots.layout.surround import MIN_POINTS

#: A label stays this far from what it names, and gets a leader when further than the second.
CLEARANCE, LEADER_FROM = 4.0, 9.0
#: A label would rather move this far than cover a line or a marker.
_COVERING = 60.0
_STEP, _EDGE = 2.5, 1.5
#: In em: how far an exponent is raised.
_RAISE_EM = 0.42
Spot = tuple[float, float]
_Numbers = NDArray[numpy.float64]


@dataclasses.dataclass(frozen=True)
class Label:
    text: str
    #: What it names, in the units of the data.
    spot: Spot
    colour: Any
    exponent: str = ""
    #: With this, it names the middle of the segment from `spot` to here.
    until: Spot | None = None
    #: Takes the text's place where that would span over half of the plot.
    briefly: str = ""


def _raised(ax: Axes, lettering: Lettering) -> Lettering:
    points = max(0.8 * lettering.points, min(lettering.points, MIN_POINTS))
    return Lettering(points, ax.figure.dpi, lettering.ink)


def _readable(ax: Axes, colour: Any) -> Any:
    """A label's colour: in a file, halfway to the text colour, to stay legible in greyscale."""
    if not chart.is_opaque(ax):
        return colour
    return tuple(numpy.mean([to_rgb(colour), to_rgb(chart.ink(ax))], axis=0))


def size(ax: Axes, label: Label) -> tuple[float, float]:
    lettering = Lettering.inside(ax)
    width, height = lettering.width(label.text), lettering.height(label.text)
    if label.exponent:
        return width + _raised(ax, lettering).width(label.exponent) + 0.3, 1.45 * lettering.points
    return width, height


class _Tag:
    """A label's artists."""

    def __init__(self, ax: Axes, label: Label) -> None:
        self._ax, self._type = ax, Lettering.inside(ax)
        if label.briefly and self._type.width(label.text) > extent(ax)[0] / 2:
            label = dataclasses.replace(
                label, text=self._type.wrap(label.briefly, extent(ax)[0] / 2)
            )
        self.label = label
        self.width, self.height = size(ax, label)
        common: dict[str, Any] = {"transform": ax.transAxes, "color": label.colour, "zorder": 4}
        words: dict[str, Any] = common | {"color": _readable(ax, label.colour), "zorder": 5}
        self._text = Text(0, 0, label.text, **(self._type.style | words))
        self._exponent = Text(0, 0, label.exponent, **(_raised(ax, self._type).style | words))
        if chart.is_opaque(ax) and not label.exponent:  # Another label's leader may pass behind.
            self._text.set_bbox({"fc": ax.get_facecolor(), "alpha": 0.7, "lw": 0, "pad": 0})
        self._leader = Line2D([], [], linewidth=0.5, marker="", linestyle="-", **common)
        self._artists: list[Artist] = [self._text, self._leader]
        self._artists += [self._exponent] if label.exponent else []
        for artist in self._artists:
            artist.set_in_layout(False)
            ax.add_artist(artist)

    def hide(self) -> None:
        self._text.set_text("")
        for artist in self._artists:
            artist.set_visible(False)

    def put(self, left: float, bottom: float, named: _Numbers | None = None) -> None:
        room, em = numpy.array(extent(self._ax)), self._type.points
        for artist in self._artists:
            artist.set_visible(True)
        base, end = bottom + 0.25 * em, left + self._type.width(self.label.text)
        x, side = (end, "right") if self.label.exponent else (left, "left")
        self._text.set(text=self.label.text, position=(x, base) / room, ha=side)
        after = end + 0.3
        self._exponent.set(position=(after, base + _RAISE_EM * em) / room)
        self._leader.set_visible(False)
        if named is not None:
            edge = numpy.clip(named, (left, bottom), (left + self.width, bottom + self.height))
            self._leader.set_data(*(numpy.array([edge, named]) / room).T)
            self._leader.set_visible(math.dist(edge, named) > LEADER_FROM)


def _spread(wanted: Sequence[float], pitch: float, high: float) -> list[float]:
    """Rising places at least `pitch` apart, from 0 to `high`, as near to those wanted as may be."""
    runs: list[list[float]] = []
    for number, place in enumerate(wanted):
        runs.append([place - number * pitch])
        while len(runs) > 1 and numpy.mean(runs[-2]) > numpy.mean(runs[-1]):
            runs[-2:] = [runs[-2] + runs[-1]]
    highest = high - (len(wanted) - 1) * pitch
    starts = [max(min(float(numpy.mean(run)), highest), 0.0) for run in runs for _ in run]
    return [start + number * pitch for number, start in enumerate(starts)]


def _holding(points: _Numbers, lefts: _Numbers, bottoms: _Numbers, tag: _Tag, pad: float) -> Any:
    """For each left and each bottom, how many of the points the label there would hold."""
    across = abs(points[:, 0] - (lefts[:, None] + tag.width / 2)) < tag.width / 2 + pad
    up = abs(points[:, 1] - (bottoms[:, None] + tag.height / 2)) < tag.height / 2 + pad
    return numpy.einsum("ip,jp->ij", across.astype(numpy.float32), up.astype(numpy.float32))


class _Placer(Artist):
    """An artist that is drawn before the labels, and moves each to the nearest free place."""

    def __init__(
        self,
        ax: Axes,
        labels: Sequence[Label],
        at_ends: Sequence[Label],
        spots: Sequence[Spot],
        lines: Sequence[Line2D],
        may_drop: bool,
    ) -> None:
        super().__init__()
        self._ax, self._spots, self._lines, self._may_drop = ax, spots, lines, may_drop
        self._tags, self._ends = ([_Tag(ax, one) for one in some] for some in (labels, at_ends))
        self.set(zorder=0, in_layout=False)

    def _points(self, data: Any, transform: Any = None) -> _Numbers:
        pixels = (transform or self._ax.transData).transform(numpy.reshape(data, (-1, 2)))
        return numpy.asarray((pixels - self._ax.bbox.p0) * 72 / self._ax.figure.dpi)

    def _named(self, tag: _Tag) -> _Numbers:
        start, end = self._points([tag.label.spot, tag.label.until or tag.label.spot])
        return numpy.asarray((start + end) / 2)

    def draw(self, renderer: Any) -> None:
        width, height = extent(self._ax)
        width -= max((tag.width + _EDGE for tag in self._ends), default=0.0)
        self._place_ends(width, height)
        if self._tags and not self._place_freely(width, height):
            self._place_in_rows(width, height)

    def _place_ends(self, left: float, height: float) -> None:
        pitch = max((tag.height for tag in self._ends), default=1.0)
        tags = sorted(self._ends[: int(height / pitch)], key=lambda tag: tag.label.spot[1])
        for tag in self._ends[len(tags) :]:
            tag.hide()
        wanted = [self._named(tag)[1] - 0.4 * pitch for tag in tags]
        for tag, bottom in zip(tags, _spread(wanted, pitch, height - pitch), strict=True):
            tag.put(left, bottom)

    def _along_lines(self) -> _Numbers:
        found = [numpy.empty((0, 2))]
        for line in self._lines:
            corners = self._points(line.get_xydata(), line.get_transform())
            found.append(corners)
            if line.get_linestyle() != "None":
                steps = max(2, 160 // max(len(corners), 1))
                found.append(numpy.linspace(corners[:-1], corners[1:], steps).reshape(-1, 2))
        return numpy.concatenate(found)

    def _place_freely(self, width: float, height: float) -> bool:
        lines, spots = self._along_lines(), self._points(self._spots)
        taken: list[tuple[float, float, _Tag]] = []
        for tag in self._tags:
            lefts = numpy.arange(_EDGE, width - tag.width, _STEP)
            bottoms = numpy.arange(_EDGE, height - tag.height, _STEP)
            x, y = named = self._named(tag)
            across, up = lefts + tag.width / 2 - x, bottoms + tag.height / 2 - y
            gaps = numpy.maximum(abs(across) - tag.width / 2, 0)[:, None]
            cost = numpy.hypot(gaps, numpy.maximum(abs(up) - tag.height / 2, 0)) + 0.1 * abs(up)
            covers = _holding(lines, lefts, bottoms, tag, 1.5)
            covers += 4 * _holding(spots, lefts, bottoms, tag, CLEARANCE)
            cost += _COVERING * numpy.sqrt(covers)
            for left, bottom, other in taken:
                beside = (lefts < left + other.width + 3) & (lefts + tag.width + 3 > left)
                level = (bottoms < bottom + other.height) & (bottoms + tag.height > bottom)
                cost[numpy.ix_(beside, level)] = numpy.inf
            if cost.size and cost.min() < (_COVERING if self._may_drop else numpy.inf):
                column, row = numpy.unravel_index(cost.argmin(), cost.shape)
                left, bottom = float(lefts[column]), float(bottoms[row])
                taken.append((left, bottom, tag))
                tag.put(left, bottom, named)
                middle = left + tag.width / 2, bottom + tag.height / 2
                lines = numpy.concatenate([lines, numpy.linspace(middle, named, 20)])
            elif self._may_drop:
                tag.hide()
            else:
                return False
        return True

    def _place_in_rows(self, width: float, height: float) -> None:
        """Packs the labels in rows, the tightest layout, which `least_height` leaves room for."""
        wide, tall = numpy.max([(tag.width + 3, tag.height) for tag in self._tags], axis=0)
        for number, tag in enumerate(sorted(self._tags, key=lambda tag: -tag.label.spot[1])):
            row, column = divmod(number, max(int(width / wide), 1))
            bottom = height - (row + 1) * tall
            if bottom < 0 or wide > width:
                tag.hide()
            else:
                tag.put(_EDGE + column * wide, bottom, self._named(tag))


def gutter(ax: Axes, at_ends: Sequence[Label]) -> float:
    """The width to keep free for labels at the ends of lines."""
    return max((size(ax, label)[0] + _EDGE for label in at_ends), default=0.0)


def least_width(ax: Axes, labels: Sequence[Label]) -> float:
    """The least width that the labels need, besides the gutter."""
    return max((size(ax, label)[0] + 2 * _EDGE + _STEP for label in labels), default=0.0)


def least_height(ax: Axes, labels: Sequence[Label], at_ends: Sequence[Label]) -> float:
    """The least height in which all labels find a place, at the present width."""
    column = sum(size(ax, label)[1] for label in at_ends)
    if not labels:
        return column + 0.1
    wide, tall = numpy.max([size(ax, label) for label in labels], axis=0)
    in_a_row = max(int((extent(ax)[0] - gutter(ax, at_ends)) / (wide + 3)), 1)
    return float(max(column, tall * math.ceil(len(labels) / in_a_row))) + 0.1


def add(
    ax: Axes,
    labels: Sequence[Label],
    spots: Sequence[Spot],
    lines: Sequence[Line2D],
    at_ends: Sequence[Label] = (),
    may_drop: bool = False,
) -> None:
    """Adds labels to the Axes. The first get the best places, and none covers another.

    With `may_drop`, one that has no place near its spot, clear of spots and lines, is left out.
    `at_ends` go in a column at the right edge.
    """
    if labels or at_ends:
        ax.add_artist(_Placer(ax, labels, at_ends, spots, lines, may_drop))


class Boxed(Text):
    """The first of some texts that fits a box, which is in the units of the data."""

    def __init__(
        self, ax: Axes, box: Bbox, choices: Sequence[str], lettering: Lettering, **style: Any
    ) -> None:
        super().__init__(0, 0, **lettering.style)
        self.set(va="center_baseline", in_layout=False, transform=ax.transData, **style)
        self._box, self._choices, self._type = box, choices, lettering
        self._ax = ax

    def draw(self, renderer: Any) -> None:
        pixels, scale = TransformedBbox(self._box, self._ax.transData), 72 / self._ax.figure.dpi
        width, height = abs(pixels.width) * scale, abs(pixels.height) * scale
        fitting = (text for text in self._choices if self._type.width(text) <= width - 2 * _EDGE)
        self.set_text(next(fitting, "") if height >= self._type.points else "")
        share = 0.5 if self.get_horizontalalignment() == "center" else _EDGE / (width or 1.0)
        self.set_position(
            (self._box.x0 + share * self._box.width, self._box.y0 + self._box.height / 2)
        )
        super().draw(renderer)
