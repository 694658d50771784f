"""Where a plot's panels, titles, legend and caption go. All lengths are in points.

matplotlib's layout engines neither wrap text nor say how tall a figure has to be.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.text import Text
from matplotlib.transforms import Bbox, BboxTransformTo, TransformedBbox

from nbtime.render.plots import chart
from nbtime.render.plots.chart import Plot
from nbtime.render.plots.layout import legends, ticks
from nbtime.render.plots.layout.lettering import PLAIN, Lettering, extent
from nbtime.render.plots.layout.surround import MIN_POINTS, PAD, Host, Surround, box_in

TICK, TICK_PAD = 2.5, 3.0
#: In em: the width that a panel would like and the least that it takes, and the room for y's ticks.
_PANEL_EM, _LEAST_PANEL_EM, _TICKS_EM = 12.5, 8.0, 6.0
#: A panel's height over its width, and its least and greatest heights in lines of text.
_ASPECT, _LEAST_LINES, _MOST_LINES = 0.68, 3.0, 17.0


class Look(NamedTuple):
    points: float
    #: With an ink of its own, a plot is transparent. Otherwise it follows the user's style.
    ink: str | None = None


class _Margins(NamedTuple):
    left: float = 0.0
    between: float = 0.0
    right: float = 0.0


def _style(ax: Axes, look: Look) -> None:
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[:].set_linewidth(0.6)
    ax.set_axisbelow(True)
    ax.grid(True, color="#888888", alpha=0.2, linewidth=0.5)
    ax.tick_params(labelsize=look.points, length=TICK, pad=TICK_PAD, width=0.6, direction="out")
    for axis in (ax.xaxis, ax.yaxis):
        axis.label.set_fontsize(look.points)
    if look.ink:
        ax.set_facecolor("none")
        ax.spines[:].set_color(look.ink)
        ax.tick_params(colors=look.ink, grid_color=look.ink)
        for axis in (ax.xaxis, ax.yaxis):
            axis.label.set_color(look.ink)


def _balanced(count: int, most: int) -> int:
    """The fewest columns that take no more rows than `most` do."""
    return math.ceil(count / math.ceil(count / most))


def _columns(plot: Plot, width: float, height: float | None, em: float) -> int:
    """The number of columns: for full rows of like panels, or the largest panels in a height."""
    count, room = len(plot.titles), width - _TICKS_EM * em

    def is_tidy(columns: int) -> bool:
        return count % columns == 0 and (plot.run % columns == 0 or columns % plot.run == 0)

    def largeness(columns: int) -> float:
        tall = ((height or 0.0) - 7 * em) / math.ceil(count / columns) - 3.5 * em
        return min(_ASPECT * room / columns, tall) + (0.5 * em if is_tidy(columns) else 0.0)

    if height is not None:
        most = min(max(int(room / (_LEAST_PANEL_EM * em)), 1), count)
        return max(range(1, most + 1), key=largeness)
    most = min(max(int(room / (_PANEL_EM * em)), 1), count)
    if count == 4:
        most = min(most, 2)
    tidy = [columns for columns in range(2, most + 1) if is_tidy(columns)]
    if tidy and 2 * max(tidy) > most:
        return max(tidy)
    return _balanced(count, most)


def _shown_ticks(ax: Axes, name: str) -> list[tuple[float, str]]:
    axis = getattr(ax, f"{name}axis")
    places = list(axis.get_majorticklocs())
    return list(zip(places, axis.major.formatter.format_ticks(places), strict=True))


class Sheet:
    """A plot drawn on part of a figure or of an Axes, for `place` to lay out at some height."""

    def __init__(
        self,
        host: Host,
        area: Bbox,
        plot: Plot,
        look: Look,
        *,
        is_height_fixed: bool,
        caption: str = "",
        other_titles: Sequence[str] = (),
        with_legend: bool = True,
    ) -> None:
        """`area` is in shares of the host. Room is kept for any of `other_titles` as well."""
        self._host, self._area, self._plot, self._other_titles = host, area, plot, other_titles
        self._figure = host.figure.figure
        self._box = box_in(host, area)
        self._transform = BboxTransformTo(self._box)
        self._width = self._size()[0]
        given = self._size()[1] if is_height_fixed else None
        self._columns = _columns(plot, self._width, given, look.points)
        self.axes: list[Axes] = []
        for _ in plot.titles:
            self.axes.append(self._new_axes(look))
        self._frame = plot.draw(self.axes)
        self._type = Lettering(look.points, self._figure.dpi, chart.ink(self.axes[0]))
        self.entries = self._frame.entries
        entries = self.entries if with_legend else ()
        self._surround = Surround(host, area, self.axes[0], plot.heading, entries, caption)
        y_room = 0.6 * given if given else (self._frame.height or 12 * self._type.line) * self._rows
        self._y_title = self._type.wrap(self._frame.y_title, max(y_room, 7 * self._type.line))
        while True:
            self._margins = _Margins()
            self._measure(self._usual_height(self._width / self._columns))
            if self._wide >= self._frame.least_width or self._columns == 1:
                break
            self._columns = _balanced(len(plot.titles), self._columns - 1)

    @property
    def _rows(self) -> int:
        return math.ceil(len(self._plot.titles) / self._columns)

    def _size(self) -> tuple[float, float]:
        scale = 72 / self._figure.dpi
        return self._box.width * scale, self._box.height * scale

    def _new_axes(self, look: Look) -> Axes:
        shared: dict[str, Any] = dict.fromkeys(("sharex", "sharey"), next(iter(self.axes), None))
        bounds = (0, 0, (1 - 2 * PAD / self._width) * self._area.width / self._columns, 1)
        if isinstance(self._host, Axes):
            ax = self._host.inset_axes(bounds, **shared)
        else:
            ax = self._host.add_axes(bounds, **shared)
        _style(ax, look)
        return ax

    def share(self, surround: Surround) -> None:
        """Leaves room for a heading, legend and caption that also serve other sheets."""
        self._surround = surround
        self._measure(self._usual_height(self._wide))

    def _put(self, ax: Axes, left: float, bottom: float, wide: float, tall: float) -> None:
        width, height = self._size()
        share = Bbox.from_bounds(left / width, bottom / height, wide / width, tall / height)
        if isinstance(self._host, Axes):
            box = TransformedBbox(share, self._transform)
            ax.set_axes_locator(lambda *_: box.transformed(ax.figure.transSubfigure.inverted()))
            ax.set_position(box.transformed(ax.figure.transSubfigure.inverted()))
        else:
            ax.set_position(share.transformed(BboxTransformTo(self._area)))

    def _usual_height(self, wide: float) -> float:
        return self._frame.height or min(_ASPECT * wide, _MOST_LINES * self._type.line)

    @property
    def _wide(self) -> float:
        left, between, right = self._margins
        return max((self._width - left - right + between) / self._columns - between, 10.0)

    def _needed_margins(self) -> _Margins:
        ax, lettering = self.axes[0], self._type
        names = [lettering.width(label) for _, label in _shown_ticks(ax, "y")]
        left = max(names) + TICK + TICK_PAD if names else 0.0
        left += lettering.height(self._y_title) + PAD if self._y_title else 0.0
        before = after = 0.0
        to_share = (ax.get_xaxis_transform() - ax.transAxes).transform
        for place, label in _shown_ticks(ax, "x"):
            half = (lettering.height if self._is_turned else lettering.width)(label) / 2
            middle = to_share((place, 0))[0] * self._wide
            before, after = max(before, half - middle), max(after, middle + half - self._wide)
        between = max(before + after + 0.6 * lettering.points, lettering.points)
        return _Margins(PAD + max(left, before), between, PAD + after)

    @property
    def _is_turned(self) -> bool:
        return bool(self.axes[0].xaxis.get_major_ticks(1)[0].label1.get_rotation())

    def _measure(self, tall: float) -> None:
        """Widen the margins until they hold the ticks, which depend on the room left to them."""
        frame, lettering, least = self._frame, self._type, 0.0
        for _ in range(6):
            for ax in self.axes:
                self._put(ax, self._margins.left, 0, self._wide, tall)
            least = max(map(frame.fit, self.axes))
            needed = self._needed_margins()
            if all(need <= has for need, has in zip(needed, self._margins, strict=True)):
                break
            self._margins = _Margins(*map(max, (math.ceil(n) for n in needed), self._margins))
        self._least = max(least, frame.least_height, _LEAST_LINES * lettering.line)
        self._x_title = lettering.wrap(frame.x_title, self._width - 2 * PAD)
        along = lettering.width if self._is_turned else lettering.height
        labels = [along(label) for _, label in _shown_ticks(self.axes[0], "x")]
        self._below = TICK + TICK_PAD + max(labels, default=0.0) + lettering.height(self._x_title)
        self._top, self._bottom = self._surround.top, self._surround.bottom + self._below
        titles, columns = self._plot.titles, self._columns
        rows = (
            [*titles[i : i + columns], *self._other_titles] for i in range(0, len(titles), columns)
        )
        self._above = [
            max(lettering.height(self._wrapped(title)) for title in row) + lettering.line / 2
            for row in rows
        ]
        self._above[1:] = [above + TICK for above in self._above[1:]]

    def _wrapped(self, title: str) -> str:
        return self._type.wrap(title, self._wide)

    def _height_with(self, tall: float) -> float:
        grid = self._rows * tall + sum(self._above[1:])
        spare = self._type.width(self._y_title) - self._below - self._above[0]
        return self._top + self._above[0] + max(grid, spare) + self._bottom

    @property
    def least_height(self) -> float:
        """The height below which texts would touch."""
        return self._height_with(self._least)

    @property
    def has_own_height(self) -> bool:
        """Whether the height follows from rows of text, and not from the width."""
        return self._frame.height is not None

    @property
    def usual_height(self) -> float:
        return self._height_with(max(self._usual_height(self._wide), 1.1 * self._least))

    def set_title(self, ax: Axes, title: str) -> Text:
        style = {"fontweight": "normal", "va": "bottom", **self._type.style}
        return ax.set_title(self._wrapped(title), loc="left", y=1, pad=2, **style)

    def _tall(self) -> float:
        room = self._size()[1] - self._top - self._bottom - sum(self._above)
        return max(room / self._rows, self._type.line)

    def place(self) -> None:
        """Lay everything out in the height that the area now has."""
        for _ in range(2):
            self._measure(self._tall())
        (width, height), tall, wide = self._size(), self._tall(), self._wide
        left, between, _ = self._margins
        for number, (ax, title) in enumerate(zip(self.axes, self._plot.titles, strict=True)):
            row, column = divmod(number, self._columns)
            bottom = height - self._top - sum(self._above[: row + 1]) - (row + 1) * tall
            self._put(ax, left + column * (wide + between), bottom, wide, tall)
            is_lowest = number + self._columns >= len(self.axes)
            ax.tick_params(labelleft=column == 0, labelbottom=is_lowest)
            self.set_title(ax, title)
        self._place_axis_titles(width, height)
        self._surround.place(left)

    def _place_axis_titles(self, width: float, height: float) -> None:
        """Centres each axis title on the panels, as far as that keeps it on the sheet."""

        def middle(title: str, start: float, end: float, low: float, high: float) -> float:
            half = self._type.width(title) / 2
            return max(min((start + end) / 2, high - half), low + half)

        ax, (left, _, right) = self.axes[0], self._margins
        floor, ceiling = self._bottom - self._below, height - self._top
        across = middle(self._x_title, left, width - right, PAD, width - PAD)
        up = middle(self._y_title, self._bottom, ceiling - self._above[0], floor, ceiling)
        style = {"fontweight": "normal", **self._type.style}
        ax.set_xlabel(self._x_title, loc="center", va="bottom", **style)
        ax.set_ylabel(self._y_title, loc="center", va="top", **style)
        ax.xaxis.set_label_coords(across / width, floor / height, self._transform)
        ax.yaxis.set_label_coords(PAD / width, up / height, self._transform)

    def remove(self) -> None:
        self._surround.remove()
        for ax in self.axes:
            ax.remove()


class SideBySide:
    """Sheets of equal width in a row, each with its own scales, under one legend."""

    def __init__(
        self,
        host: Host,
        area: Bbox,
        plots: Sequence[Plot],
        look: Look,
        *,
        is_height_fixed: bool,
        caption: str = "",
    ) -> None:
        self._sheets, width = [], area.width / len(plots)
        for number, plot in enumerate(plots):
            part = Bbox.from_bounds(area.x0 + number * width, area.y0, width, area.height)
            bare = dataclasses.replace(plot, heading="")
            self._sheets.append(
                Sheet(host, part, bare, look, is_height_fixed=is_height_fixed, with_legend=False)
            )
        entries = {entry[1]: entry for sheet in self._sheets for entry in sheet.entries}
        heading, first = max((plot.heading for plot in plots), key=len), self._sheets[0].axes[0]
        surround = Surround(host, area, first, heading, list(entries.values()), caption)
        for sheet in self._sheets:
            sheet.share(surround)

    @property
    def least_height(self) -> float:
        return max(sheet.least_height for sheet in self._sheets)

    @property
    def usual_height(self) -> float:
        return max(sheet.usual_height for sheet in self._sheets)

    def place(self) -> None:
        for sheet in reversed(self._sheets):  # The legend lines up with the one placed last.
            sheet.place()

    def remove(self) -> None:
        for sheet in self._sheets:
            sheet.remove()


def looks(width: float, least: float = MIN_POINTS) -> list[Look]:
    """The sizes of type to try on a sheet this wide. A size that the user's style sets leads."""
    points = matplotlib.rcParams["font.size"]
    if points == matplotlib.rcParamsDefault["font.size"]:
        points = 8.5 if width >= 5 * 72 else 7.0
    smaller = [size for size in (7.0, MIN_POINTS, 5.0, 4.0, 3.0) if least <= size < points]
    return [Look(size) for size in (points, *smaller)]


def in_axes(ax: Axes, plot: Plot) -> float:
    """One panel in Axes of the user's, whose style, title and layout stay theirs.

    Gives the height that it needs. Their layout engine may take the legend's from the Axes.
    """
    frame = plot.draw([ax])
    needed = max(frame.fit(ax), frame.least_height, _LEAST_LINES * Lettering.inside(ax).line)
    lettering = Lettering(float(ax.xaxis.label.get_fontsize()), ax.figure.dpi, None)
    width, height = extent(ax)
    # A layout engine takes the room for y's ticks from the Axes.
    naming = ticks.lettering_of(ax.yaxis)
    taken = min(max((naming.width(n) for _, n in _shown_ticks(ax, "y")), default=0.0), width / 2)
    width -= taken
    if frame.height:
        ticks.keep_inside(ax.xaxis)
    if frame.has_end_labels:
        low, high = ax.get_xlim()
        ax.set_xlim(low, high + (high - low) * taken / (2 * width))
    remarks = [f"({words})" for words in (plot.heading, *plot.titles) if words]
    remarks = [] if plot.has_given_x_title else remarks
    ax.set_xlabel(lettering.wrap("   ".join([frame.x_title, *remarks]), width), **PLAIN)
    ax.set_ylabel(lettering.wrap(frame.y_title, height), **PLAIN)
    if frame.entries:
        legend = legends.add(ax, frame.entries, width, loc="lower left", bbox_to_anchor=(0, 1.02))
        needed += legend.get_window_extent().height * 72 / ax.figure.dpi
    return needed + lettering.height(ax.get_xlabel()) - lettering.line
