"""The pieces that all plots share. Nothing here touches pyplot or matplotlib's settings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.patches import Patch

from nbtime import units
from nbtime.render.plots.layout.lettering import PLAIN as PLAIN
from nbtime.render.plots.layout.lettering import Lettering, extent
from nbtime.render.views.blocks import BACKWARD, FORWARD, OTHER, Selection

#: For variants, module types and whatever else has no colour of its own. Blue and orange mean
#: forward and backward, and green and red are verdicts. All read on white and on black.
SERIES_COLOURS = ("#9061d9", "#96901e", "#b83a6b", "#22adb5", "#447733", "#96489f", "#ff5577")
MARKERS = "osD^vPX*<>"
DASHES: tuple[Any, ...] = (
    *("-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.2, 1, 1.2))),
    *((0, (2, 1.2)), (0, (8, 2)), (0, (4, 1, 1, 1, 1, 1))),
)
#: These tell filled areas apart in greyscale.
HATCHES = ("", "/////", "...", "\\\\\\\\\\", "xxxx", "||||", "----")
#: Each with its colour and its hatch.
_PHASES = {"forward": (FORWARD, 0), "backward": (BACKWARD, 1)}
Entry = tuple[Artist, str]


@dataclass
class PlotArea:
    """A drawing's axis titles and legend, and how much room it needs. Lengths are in points."""

    x_title: str = ""
    y_title: str = ""
    entries: Sequence[Entry] = ()
    #: The height that suits it. None lets its width decide.
    height: float | None = None
    least_height: float = 0.0
    least_width: float = 0.0
    #: Whether x's range holds room for labels, which take more of it in narrower Axes.
    has_end_labels: bool = False
    #: Adapts the Axes to the width that they end up with, and gives the height that then takes.
    fit: Callable[[Axes], float] = field(default=lambda ax: 0.0)


@dataclass
class Plot:
    """One panel for each title. `draw` fills them, and they share their scales and one frame."""

    draw: Callable[[Sequence[Axes]], PlotArea]
    titles: Sequence[str] = ("",)
    #: Says what is shown, where the titles do not.
    heading: str = ""
    #: So many panels in a row belong together.
    run: int = 1
    #: The same with ever fewer of its rows, for where there is no room for all.
    briefer: Sequence["Plot"] = ()
    #: Whether x's title is the user's, to which nothing may be added.
    has_given_x_title: bool = False


def colours() -> Sequence[Any]:
    """The user's colour cycle if their style sets one, else a colour-blind-safe one."""
    cycle = matplotlib.rcParams["axes.prop_cycle"]
    is_default = cycle == matplotlib.rcParamsDefault["axes.prop_cycle"]
    return SERIES_COLOURS if is_default else cycle.by_key().get("color", SERIES_COLOURS)


def colour(number: int) -> Any:
    palette = colours()
    return palette[number % len(palette)]


def every_variant(shown: Sequence[str], selection: Selection) -> list[str]:
    """The variants with those left out. A variant's place here gives its colour and marker."""
    return list(dict.fromkeys([*selection.all_variants, *shown]))


def variant_names(shown: Sequence[str], selection: Selection) -> list[str]:
    """The legend's text for each of `every_variant`: none for one left out, or the only one."""
    every = every_variant(shown, selection)
    return [name if name in shown and len(every) > 1 else "" for name in every]


def ink(ax: Axes) -> Any:
    return ax.xaxis.label.get_color()


def is_opaque(ax: Axes) -> bool:
    """Whether the Axes have a background, as in a file. A notebook's plot is transparent."""
    return to_rgba(ax.get_facecolor())[3] > 0


def filled(ax: Axes, face: Any, pattern: int) -> dict[str, Any]:
    """The style of an area. Hatches take the background's colour, so they need an opaque one."""
    hatch = HATCHES[pattern % len(HATCHES)] if is_opaque(ax) else ""
    background = to_rgba(ax.get_facecolor(), 0.65)
    return {"facecolor": face, "edgecolor": background, "hatch": hatch or None, "linewidth": 0}


def phase(ax: Axes, name: str) -> dict[str, Any]:
    return filled(ax, *_PHASES[name])


def phase_entries(ax: Axes, forward: str = "forward") -> list[Entry]:
    return [(Patch(**phase(ax, "forward")), forward), (Patch(**phase(ax, "backward")), "backward")]


def not_a_module(ax: Axes) -> dict[str, Any]:
    return filled(ax, OTHER, 2)


def self_time(depth: int | None) -> str:
    if depth is None:
        return "time, not counting submodules"
    return f"time, with submodules below depth {depth} counted in their parents"


def short(name: str, width: int = 36) -> str:
    return units.clip(units.printable(name), width)


def nothing(ax: Axes, why: str) -> PlotArea:
    lettering = Lettering.inside(ax)
    words = lettering.wrap(why, 0.8 * extent(ax)[0])
    ax.text(0.5, 0.5, words, transform=ax.transAxes, ha="center", va="center", **lettering.style)
    ax.set(xticks=[], yticks=[])
    return PlotArea(height=6 * lettering.line, least_height=lettering.height(words))
