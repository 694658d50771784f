"""One legend above a plot, in even rows that read from left to right."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.offsetbox import HPacker, VPacker

from nbtime.render.plots.chart import Entry
from nbtime.render.plots.layout.lettering import Lettering

#: In em: the samples of a line and of an area, the gap after one, and that between entries.
_LINE_EM, _AREA_EM, _PAD_EM, _GAP_EM = 2.4, 1.3, 0.45, 1.2


def _has_line(entry: Entry) -> bool:
    return isinstance(entry[0], Line2D) and entry[0].get_linestyle() != "None"


def _flowed(widths: Sequence[float], room: float, gap: float) -> list[list[int]]:
    rows: list[list[int]] = [[]]
    for number, width in enumerate(widths):
        if rows[-1] and sum(widths[i] + gap for i in rows[-1]) + width > room:
            rows.append([])
        rows[-1].append(number)
    return rows


def _rows(widths: Sequence[float], room: float, gap: float) -> list[list[int]]:
    """Splits the entries into as few rows as fit, as evenly as possible."""
    ways = (_flowed(widths, room * tenths / 10, gap) for tenths in range(5, 11))
    return min(ways, key=len)


def _repack(legend: Legend, rows: Sequence[Sequence[int]], gap: float) -> None:
    """Rearranges the legend into rows.

    matplotlib offers only columns, which one long name would make as wide as the figure.
    """
    column = next(
        box
        for box in legend.findobj(VPacker)
        if all(isinstance(c, HPacker) for c in box.get_children())
    )
    items = column.get_children()
    packed = [HPacker(0, gap, align="center", children=[items[i] for i in row]) for row in rows]
    for row in packed:
        row.set_figure(legend.figure)
    items[:] = packed


def add(ax: Axes, entries: Sequence[Entry], width: float, **place: Any) -> Legend:
    lettering = Lettering.inside(ax)
    sample_em = _LINE_EM if any(map(_has_line, entries)) else _AREA_EM
    sample = (sample_em + _PAD_EM) * lettering.points
    labels = [lettering.wrap(name, width - sample) for _, name in entries]
    # Placeholders first, since matplotlib drops a label that starts with an underscore.
    legend = ax.legend(
        [handle for handle, _ in entries],
        ["-"] * len(entries),
        borderaxespad=0,
        borderpad=0,
        handlelength=sample_em,
        handleheight=0.9,
        handletextpad=_PAD_EM,
        labelspacing=0.3,
        frameon=False,
        fontsize=lettering.points,
        **place,
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, **lettering.style)
    widths, gap = [sample + lettering.width(label) for label in labels], _GAP_EM * lettering.points
    _repack(legend, _rows(widths, width, gap), gap)
    return legend
