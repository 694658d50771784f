"""A figure as a .png, .svg or .pdf file."""

import io
import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from nbtime import units
from nbtime.render.plots import chart, figures
from nbtime.render.views import blocks
from nbtime.render.views import sweep as sweep_views
from nbtime.render.views.blocks import Selection
from nbtime.results.base import Result
from nbtime.results.sweep import Sweep

PRINT_DPI = 300
#: Keep text as text in the vector formats. matplotlib offers these only as settings.
REAL_TEXT: Any = {"svg.fonttype": "none", "pdf.fonttype": 42}
_CAPTION_POINTS, _CAPTION_LINE_INCHES, _CAPTION_CHARACTERS = 7.5, 0.14, 112


def content(result: Result, selection: Selection, caption: bool, suffix: str) -> bytes:
    remarks = sweep_views.findings(result, selection) if isinstance(result, Sweep) else []
    conditions = list(filter(None, [blocks.caption(result)]))
    return _figure_file(result, selection, remarks + conditions if caption else [], suffix)


def _figure_file(
    result: Result, selection: Selection, caption: Sequence[str], suffix: str
) -> bytes:
    lines = [
        part
        for line in caption
        for part in textwrap.wrap(units.printable(line), _CAPTION_CHARACTERS)
    ]
    below = _CAPTION_LINE_INCHES * len(lines) + 0.1 if lines else 0.0
    height = figures.height_inches(result, selection) + below
    layout = ConstrainedLayoutEngine(
        h_pad=0.08, w_pad=0.08, rect=(0, below / height, 1, 1 - below / height)
    )
    figure = Figure((figures.WIDTH_INCHES, height), layout=layout)
    figures.fill(figure, result, selection)
    if lines:
        style: dict[str, Any] = {
            "fontsize": _CAPTION_POINTS,
            "alpha": 0.75,
            "va": "bottom",
            "linespacing": 1.3,
        }
        figure.text(0.01, 0.05 / height, "\n".join(lines), **style, **chart.PLAIN)
    file = io.BytesIO()
    with matplotlib.rc_context(REAL_TEXT):
        figure.savefig(file, format=suffix[1:], dpi=PRINT_DPI)
    return file.getvalue()
