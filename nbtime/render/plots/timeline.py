"""The plot of the timeline."""

import typing
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_hex, to_rgba
from matplotlib.patches import Patch, Rectangle
from matplotlib.text import Text
from matplotlib.transforms import Bbox, TransformedBbox, offset_copy

from nbtime import units
from nbtime.render.plots import chart
from nbtime.render.plots.chart import PLAIN
from nbtime.render.views import timeline_layout as layout
from nbtime.render.views.blocks import OTHER, PALETTE
from nbtime.results.timeline import Interval, Timeline

#: The levels of all tracks together, of which each has at least `MIN_LEVELS`.
MAX_LEVELS, MIN_LEVELS = 16, 2
LEVEL_INCHES, MARGIN_INCHES = 0.21, 0.85
#: In levels: the room for a track's title, and the height of a box.
TITLE_HEIGHT, BOX_HEIGHT = 1.15, 0.92
#: Spans too thin to be told apart are added up in this many columns.
COLUMNS = 400
LABEL_POINTS, LABEL_PAD_POINTS, NARROW_CHARACTER_EM = 7.0, 1.8, 0.4
#: A span with less of the run than this has no room for a label.
LABELLED_SHARE = 0.02
#: A track whose longest span has less than this gets a label for each level instead.
CROWDED_SHARE = 0.06


class _Box(NamedTuple):
    left: float
    right: float
    category: str
    opacity: float


class _Label(Text):
    """The longest name of a span that fits its box, whose size only the final layout tells."""

    def __init__(self, ax: Axes, row: Interval, top: float) -> None:
        place = offset_copy(ax.transData, ax.figure.figure, LABEL_PAD_POINTS, units="points")
        super().__init__(row.start_s, top + BOX_HEIGHT / 2, color=layout.BOX_INK, **PLAIN)
        self.set(transform=place, fontsize=LABEL_POINTS, va="center_baseline", in_layout=False)
        self._box = TransformedBbox(
            Bbox.from_bounds(row.start_s, top, row.duration_s, 1), ax.transData
        )
        names = layout.labels(row)
        cuts = reversed(range(3, min(len(names[-1]), 60)))
        timed = f"{names[0]}  {units.seconds(row.duration_s)}"
        self._choices = [timed, *names, *(names[-1][:cut] + "…" for cut in cuts)]

    def draw(self, renderer: RendererBase) -> None:
        point = typing.cast(float, renderer.points_to_pixels(1.0))
        room = self._box.width - 2 * LABEL_PAD_POINTS * point

        def fits(text: str) -> bool:
            if len(text) * NARROW_CHARACTER_EM * LABEL_POINTS * point > room:
                return False
            font = self.get_fontproperties()
            return renderer.get_text_width_height_descent(text, font, False)[0] <= room

        is_tall_enough = abs(self._box.height) >= LABEL_POINTS * point
        self.set_text(next(filter(fits, self._choices), "") if is_tall_enough else "")
        super().draw(renderer)


def _bands(timeline: Timeline) -> list[layout.Band]:
    tracks = len({row.track for row in timeline.rows})
    return layout.bands(timeline, max(MAX_LEVELS // max(tracks, 1), MIN_LEVELS))


def _height_in_levels(bands: Sequence[layout.Band]) -> float:
    return sum(TITLE_HEIGHT + len(band.levels) for band in bands) + 0.2


def height_inches(timeline: Timeline) -> float:
    return MARGIN_INCHES + LEVEL_INCHES * max(_height_in_levels(_bands(timeline)), 2)


def _colours() -> dict[str, str]:
    """The user's colours as far as they go, made pale."""
    cycle = list(chart.colours())
    palette = [*cycle, *PALETTE[len(cycle) :]]
    palette[PALETTE.index(OTHER)] = OTHER
    return {name: layout.pale(to_hex(palette[i])) for name, i in layout.CATEGORIES.items()}


def _boxes(level: Sequence[Interval], total_s: float) -> Iterator[_Box]:
    """A box for each wide span, and for each column a shade as deep as its thin spans fill it."""
    column_s = total_s / COLUMNS
    filled: dict[tuple[int, str], float] = defaultdict(float)
    wide = []
    for row in level:
        if row.duration_s >= column_s:
            wide.append(row)
            continue
        column = min(int(row.start_s / column_s), COLUMNS - 1)
        beyond = max(row.end_s - (column + 1) * column_s, 0.0)
        filled[column, layout.category(row)] += row.duration_s - beyond
        if beyond:
            filled[column + 1, layout.category(row)] += beyond
    for (column, name), seconds in filled.items():
        opacity = min(0.15 + 0.85 * seconds / column_s, 1.0)
        yield _Box(column * column_s, (column + 1) * column_s, name, opacity)
    for row in wide:
        gap = min(0.6 * column_s, row.duration_s / 4)
        yield _Box(row.start_s, row.end_s - gap, layout.category(row), 1.0)


def _draw_boxes(ax: Axes, boxes: Sequence[_Box], top: float, colours: Mapping[str, str]) -> None:
    bottom = top + BOX_HEIGHT
    corners = [[(b.left, top), (b.right, top), (b.right, bottom), (b.left, bottom)] for b in boxes]
    shades = [to_rgba(colours[box.category], box.opacity) for box in boxes]
    # Smoothed edges would show as seams between the columns.
    ax.add_collection(PolyCollection(corners, facecolors=shades, linewidths=0, antialiaseds=False))


def _name_crowd(ax: Axes, level: Sequence[Interval], top: float) -> None:
    """Say what a level holds where its spans are too narrow to say it themselves."""
    seconds: dict[str, float] = defaultdict(float)
    for row in level:
        seconds[row.name] += row.duration_s
    examples = {row.name: row for row in level}
    longest = sorted(seconds, key=seconds.__getitem__, reverse=True)
    names = dict.fromkeys(chart.short(layout.labels(examples[name])[-1], 20) for name in longest)
    ax.text(
        0.975,
        top + BOX_HEIGHT / 2,
        f"{units.plural(len(level), 'span')}: {units.listing(list(names))}",
        transform=ax.get_yaxis_transform(),
        ha="right",
        va="center_baseline",
        fontsize=LABEL_POINTS,
        color=layout.BOX_INK,
        bbox={"facecolor": "white", "linewidth": 0, "pad": 1.2},
        **PLAIN,
    )


def _legend(ax: Axes, colours: Mapping[str, str]) -> None:
    """In one row, for which `chart.legend` is too loose."""
    if colours:
        ax.legend(
            handles=[Patch(color=colour, label=name) for name, colour in colours.items()],
            ncols=len(colours),
            loc="lower left",
            bbox_to_anchor=(0, 1.01),
            borderaxespad=0,
            borderpad=0,
            columnspacing=1.2,
            handlelength=0.7,
            handletextpad=0.5,
            frameon=False,
            fontsize="small",
            labelcolor=chart.ink(ax),
        )


def draw_timeline(ax: Axes, timeline: Timeline) -> None:
    total_s, bands, colours = timeline.total_s, _bands(timeline), _colours()
    if not total_s:
        return chart.nothing(ax, "nothing recorded")
    top, used = 0.0, set[str]()
    for band in bands:
        top += TITLE_HEIGHT
        ax.text(0, top - 0.3, band.title, fontsize="small", color=chart.ink(ax), **PLAIN)
        extent = len(band.levels) - 1 + BOX_HEIGHT
        ax.add_patch(Rectangle((0, top), band.end_s, extent, color=OTHER, alpha=0.1, linewidth=0))
        longest_s = max((row.duration_s for row in band.levels[0]), default=0.0)
        is_crowded = longest_s < CROWDED_SHARE * total_s
        for level in band.levels:
            boxes = list(_boxes(level, total_s))
            used.update(box.category for box in boxes)
            _draw_boxes(ax, boxes, top, colours)
            for row in level:
                if row.duration_s >= LABELLED_SHARE * total_s and not is_crowded:
                    ax.add_artist(_Label(ax, row, top))
            if level and (is_crowded or len(level) > COLUMNS):
                _name_crowd(ax, level, top)
            top += 1
    ax.set(xlim=(0, 1.015 * total_s), ylim=(_height_in_levels(bands), 0), yticks=[])
    ax.set_xlabel("time from the start of the run")
    ax.grid(False)
    ax.spines["left"].set_visible(False)
    chart.unit_ticks(ax.xaxis, units.seconds)
    _legend(ax, {name: colour for name, colour in colours.items() if name in used})
