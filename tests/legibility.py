"""Where a figure's texts land when it is drawn, and which of them a reader could not read."""

import contextlib
import itertools
from typing import NamedTuple
from unittest import mock

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text
from matplotlib.transforms import Bbox


class Drawn(NamedTuple):
    text: str
    box: Bbox
    points: float
    page: Bbox


@contextlib.contextmanager
def recording():
    """Gives a list that takes each text as it is drawn, with the extent its renderer gives it."""
    found, draw = [], Text.draw

    def record(text, renderer):
        draw(text, renderer)
        if text.get_visible() and text.get_text().strip():
            box = Text.get_window_extent(text, renderer).frozen()
            page = text.figure.figure.bbox.frozen()
            found.append(Drawn(text.get_text(), box, text.get_fontsize(), page))

    with mock.patch.object(Text, "draw", record):
        yield found


def texts(figure):
    with recording() as found:
        FigureCanvasAgg(figure).draw()
    return found


def faults(drawn):
    """Texts that leave the figure, and pairs that overlap."""
    assert drawn, "no text was drawn"
    inside = [all(map(one.page.contains, one.box.intervalx, one.box.intervaly)) for one in drawn]
    clipped = [("clipped", one.text) for one, fits in zip(drawn, inside, strict=True) if not fits]
    pairs = itertools.combinations(drawn, 2)
    return clipped + [("overlap", a.text, b.text) for a, b in pairs if a.box.fully_overlaps(b.box)]


def holds(drawn, name):
    """Whether one text has the whole name, on one line or wrapped."""
    return any("".join(name.split()) in "".join(one.text.split()) for one in drawn)
