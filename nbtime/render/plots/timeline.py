"""The plot of the timeline."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgba
from matplotlib.patches import Patch, Rectangle
from matplotlib.transforms import Bbox

from nbtime import units
from nbtime.render.plots import chart
from nbtime.render.plots.chart import PlotArea
from nbtime.render.plots.layout import labels, ticks
from nbtime.render.plots.layout.lettering import Lettering, extent
from nbtime.render.views import timeline_layout as layout
from nbtime.render.views.blocks import OTHER, PALETTE, Selection
from nbtime.results.timeline import Interval, Timeline

#: The levels of all tracks together, of which each has at least `MIN_LEVELS`.
MAX_LEVELS, MIN_LEVELS = 16, 2
#: A level's height in lines of text, by choice and at the least.
LEVEL_LINES, LEAST_LEVEL_LINES = 1.3, 1.05
#: In levels: the room for a track's title, and the height of a box.
TITLE_HEIGHT, BOX_HEIGHT = 1.15, 0.92
#: Spans too thin to be told apart are added up in this many columns.
COLUMNS = 400
LABEL_POINTS = 7.5
#: A span with less of the run than this has no room for a label.
LABELLED_SHARE = 0.02
#: A track whose longest span has less than this gets a label for each level instead.
CROWDED_SHARE = 0.06


class _Box(NamedTuple):
    left: float
    right: float
    category: str
    opacity: float


def _label(ax: Axes, row: Interval, top: float, lettering: Lettering, fmt: ticks.Formatter) -> None:
    """Labels a span with the longest of its names that fits its box."""
    names = [units.printable(name) for name in layout.labels(row)]
    cuts = reversed(range(3, min(len(names[-1]), 60)))
    timed = f"{names[0]}  {fmt(row.duration_s)}"
    choices = [timed, *names, *(names[-1][:cut] + "…" for cut in cuts)]
    box = Bbox.from_bounds(row.start_s, top, row.duration_s, BOX_HEIGHT)
    ax.add_artist(labels.Boxed(ax, box, choices, lettering))


def _bands(timeline: Timeline, most: int) -> list[layout.Band]:
    tracks = len({row.track for row in timeline.rows})
    return layout.bands(timeline, max(most // max(tracks, 1), MIN_LEVELS))


def _styles(ax: Axes) -> dict[str, dict[str, Any]]:
    """Each category's style: its colour in every view, made pale."""
    return {
        name: chart.filled(ax, layout.pale(PALETTE[i]), pattern)
        for pattern, (name, i) in enumerate(layout.CATEGORIES.items())
    }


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


def _draw_boxes(ax: Axes, boxes: Sequence[_Box], top: float, style: Mapping[str, Any]) -> None:
    bottom = top + BOX_HEIGHT
    corners = [[(b.left, top), (b.right, top), (b.right, bottom), (b.left, bottom)] for b in boxes]
    shades = {"facecolor": [to_rgba(style["facecolor"], box.opacity) for box in boxes]}
    # Smoothed edges would show as seams between the columns.
    ax.add_collection(PolyCollection(corners, antialiaseds=False, **{**style, **shades}))


def _name_crowd(
    ax: Axes, level: Sequence[Interval], top: float, total_s: float, lettering: Lettering
) -> None:
    """Say what a level holds where its spans are too narrow to say it themselves."""
    seconds: dict[str, float] = defaultdict(float)
    for row in level:
        seconds[row.name] += row.duration_s
    examples = {row.name: row for row in level}
    longest = sorted(seconds, key=seconds.__getitem__, reverse=True)
    names = list(dict.fromkeys(units.printable(layout.labels(examples[n])[-1]) for n in longest))
    count = units.plural(len(level), "span")
    choices = [*(f"{count}: {units.listing(names, most)}" for most in (3, 2, 1)), count]
    box, background = (
        Bbox.from_bounds(0, top, total_s, BOX_HEIGHT),
        {"fc": "white", "lw": 0, "pad": 0.6},
    )
    ax.add_artist(labels.Boxed(ax, box, choices, lettering, ha="center", bbox=background))


def draw_timeline(
    ax: Axes, timeline: Timeline, selection: Selection, most: int = MAX_LEVELS
) -> PlotArea:
    total_s, bands, styles = timeline.total_s, _bands(timeline, most), _styles(ax)
    if not total_s:
        return chart.nothing(ax, "nothing recorded")
    fmt, titling = ticks.seconds(selection.unit), Lettering.inside(ax)
    lettering = Lettering(min(LABEL_POINTS, titling.points), ax.figure.dpi, layout.BOX_INK)
    top, used = 0.0, set[str]()
    for band in bands:
        title = band.title.replace(units.seconds(band.end_s), fmt(band.end_s))
        title = titling.wrap(title, 0.92 * extent(ax)[0])
        top += TITLE_HEIGHT + title.count("\n")
        ax.text(0, top - 0.1, title, va="bottom", **titling.style)
        depth = len(band.levels) - 1 + BOX_HEIGHT
        ax.add_patch(Rectangle((0, top), band.end_s, depth, color=OTHER, alpha=0.1, linewidth=0))
        longest_s = max((row.duration_s for row in band.levels[0]), default=0.0)
        is_crowded = longest_s < CROWDED_SHARE * total_s
        for level in band.levels:
            boxes = list(_boxes(level, total_s))
            for category in dict.fromkeys(box.category for box in boxes):
                used.add(category)
                _draw_boxes(ax, [b for b in boxes if b.category == category], top, styles[category])
            if level and (is_crowded or len(level) > COLUMNS):
                _name_crowd(ax, level, top, total_s, lettering)
            else:
                for row in level:
                    if row.duration_s >= LABELLED_SHARE * total_s:
                        _label(ax, row, top, lettering, fmt)
            if not level:
                box = Bbox.from_bounds(0, top, total_s, BOX_HEIGHT)
                choices = ["no module or marked region ran", "nothing ran"]
                ax.add_artist(labels.Boxed(ax, box, choices, titling, ha="center"))
            top += 1
    ax.set(xlim=(0, 1.015 * total_s), ylim=(top + 0.2, 0), yticks=[])
    ax.grid(False)
    ax.spines["left"].set_visible(False)
    ticks.with_units(ax.xaxis, fmt)
    return PlotArea(
        "time from the start of the run",
        entries=[(Patch(**style), name) for name, style in styles.items() if name in used],
        height=LEVEL_LINES * titling.line * (top + 0.2),
        least_height=LEAST_LEVEL_LINES * titling.line * (top + 0.2),
    )
