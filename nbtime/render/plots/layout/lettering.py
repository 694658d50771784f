"""How much room text takes, and breaking it into lines. All lengths are in points."""

import functools
import re
from collections.abc import Iterator
from typing import Any

from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.font_manager import FontProperties

from nbtime import units
from nbtime.errors import without_warnings

#: For any text that holds a name of the user's: no mathtext and no TeX.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
LINE_EM = 1.28
#: Labels inside a plot are smaller than its axis titles, but not where that goes below this.
SMALL_POINTS = 8.5
#: At this resolution letters have the widths that they have in a vector file.
_FINE_DPI = 1200
_SLACK = 1.02
#: Where a line may end, from the best place to the worst.
_BREAKS = [
    re.compile(pattern)
    for pattern in (r"(?<=, )|(?<=· )", r"(?<= )", r"(?<=[_./:=(,-])|(?<=[a-z])(?=[A-Z])", r"")
]


class _Advances(dict[str, float]):
    """Each character's width, measured when it is first asked for."""

    def __init__(self, font: FontProperties, dpi: float) -> None:
        super().__init__()
        self._font, self._dpi, self._renderer = font, dpi, RendererAgg(1, 1, dpi)

    @without_warnings  # Drawing warns of a missing glyph, if it comes to that.
    def __missing__(self, character: str) -> float:
        between, without = (
            self._renderer.get_text_width_height_descent(text, self._font, False)[0]
            for text in (f"|{character}|", "||")
        )
        self[character] = (between - without) * 72 / self._dpi
        return self[character]


_advances = functools.lru_cache(64)(_Advances)


class Lettering:
    """A font size and colour, with text widths that hold on the screen and in a file alike."""

    def __init__(self, points: float, dpi: float, ink: Any, family: str | None = None) -> None:
        self.points, self.ink, self.line = points, ink, LINE_EM * points
        self.style: dict[str, Any] = {"fontsize": points, "color": ink, **PLAIN}
        if family:
            self.style["family"] = family
        font = FontProperties(family=[family] if family else None, size=points)
        self._tables = _advances(font, dpi), _advances(font, _FINE_DPI)

    @classmethod
    def inside(cls, ax: Axes, family: str | None = None) -> "Lettering":
        """The font for labels inside a plot, which follows its axis titles."""
        points = float(ax.xaxis.label.get_fontsize())
        smaller = max(points / 1.2, min(points, SMALL_POINTS))
        return cls(smaller, ax.figure.dpi, ax.xaxis.label.get_color(), family)

    def width(self, text: str) -> float:
        lines = text.split("\n")
        return _SLACK * max(sum(map(t.__getitem__, line)) for t in self._tables for line in lines)

    def height(self, text: str) -> float:
        return self.line * (text.count("\n") + 1) if text else 0.0

    def longest_word(self, text: str) -> float:
        """The least width to which the text wraps with no break inside a word."""
        words = (w for part in units.printable(text).split() for w in _BREAKS[-2].split(part))
        return max(map(self.width, words), default=0.0)

    def wrap(self, text: str, width: float) -> str:
        """The whole text, in lines no wider than this."""
        lines = [""]
        for segment in self._segments(units.printable(text), width, 0):
            if lines[-1] and self.width((lines[-1] + segment).rstrip()) > width:
                lines.append("")
            lines[-1] += segment
        return "\n".join(line.rstrip() for line in lines)

    def _segments(self, text: str, width: float, level: int) -> Iterator[str]:
        if level == len(_BREAKS) or self.width(text.rstrip()) <= width:
            yield text
            return
        for part in _BREAKS[level].split(text):
            yield from self._segments(part, width, level + 1)


def extent(ax: Axes) -> tuple[float, float]:
    """The width and height of the area inside the axes."""
    scale = 72 / ax.figure.dpi
    return ax.bbox.width * scale, ax.bbox.height * scale
