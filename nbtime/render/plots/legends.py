"""One legend above a plot, in even rows that read from left to right."""

import math
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.legend import Legend
from matplotlib.lines import Line2D

from nbtime import units
from nbtime.render.plots.chart import Entry
from nbtime.render.plots.lettering import Lettering

#: In em: the samples of a line and of an area, the gap after one, and that between columns.
_LINE_EM, _AREA_EM, _PAD_EM, _COLUMN_EM = 2.4, 1.3, 0.45, 1.2


def _has_line(entry: Entry) -> bool:
    return isinstance(entry[0], Line2D) and entry[0].get_linestyle() != "None"


def _columns(widths: Sequence[float], room: float, gap: float) -> int:
    """As few as give the least number of rows that fits."""
    for rows in range(1, len(widths)):
        count = math.ceil(len(widths) / rows)
        if sum(max(widths[i::count]) + gap for i in range(count)) - gap <= room:
            return count
    return 1


def add(ax: Axes, entries: Sequence[Entry], width: float, **place: Any) -> Legend:
    lettering = Lettering.inside(ax)
    sample_em = _LINE_EM if any(map(_has_line, entries)) else _AREA_EM
    sample = (sample_em + _PAD_EM) * lettering.points
    labels = [lettering.wrap(units.printable(label), width - sample) for _, label in entries]
    widths = [sample + lettering.width(label) for label in labels]
    count = _columns(widths, width, _COLUMN_EM * lettering.points)
    order = [i for column in range(count) for i in range(column, len(entries), count)]
    # Placeholders first, since matplotlib drops a label that starts with an underscore.
    legend = ax.legend(
        [entries[i][0] for i in order],
        ["-"] * len(entries),
        ncols=count,
        borderaxespad=0,
        borderpad=0,
        columnspacing=_COLUMN_EM,
        handlelength=sample_em,
        handleheight=0.9,
        handletextpad=_PAD_EM,
        labelspacing=0.3,
        frameon=False,
        fontsize=lettering.points,
        **place,
    )
    for text, i in zip(legend.get_texts(), order, strict=True):
        text.set(text=labels[i], **lettering.style)
    return legend
