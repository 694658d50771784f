"""One legend above a plot, in even rows that read from left to right."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.legend import Legend
from matplotlib.lines import Line2D

from nbtime.render.plots.chart import Entry
from nbtime.render.plots.lettering import Lettering

#: In em: the samples of a line and of an area, the gap after one, and that between columns.
_LINE_EM, _AREA_EM, _PAD_EM, _COLUMN_EM = 2.4, 1.3, 0.45, 1.2


def _has_line(entry: Entry) -> bool:
    return isinstance(entry[0], Line2D) and entry[0].get_linestyle() != "None"


def _arranged(
    names: Sequence[str], lettering: Lettering, width: float, sample: float
) -> tuple[int, list[str]]:
    """The number of columns, and the names wrapped for them, that take the least height."""
    gap, ways = _COLUMN_EM * lettering.points, []
    for share in (1.0, 0.66, 0.5):
        labels = [lettering.wrap(name, share * width - sample) for name in names]
        wrapped = sum("\n" in label for label in labels)
        for count in range(1, len(names) + 1):
            columns = [labels[i::count] for i in range(count)]
            needed = sum(sample + max(map(lettering.width, column)) + gap for column in columns)
            if needed - gap <= width or (count == 1 and share == 1):
                height = max(sum(map(lettering.height, column)) for column in columns)
                ways.append((round(height / lettering.line) + wrapped / 2, count, labels))
    return min(ways, key=lambda way: way[:2])[1:]


def add(ax: Axes, entries: Sequence[Entry], width: float, **place: Any) -> Legend:
    lettering = Lettering.inside(ax)
    sample_em = _LINE_EM if any(map(_has_line, entries)) else _AREA_EM
    sample = (sample_em + _PAD_EM) * lettering.points
    count, labels = _arranged([name for _, name in entries], lettering, width, sample)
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
