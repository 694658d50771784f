"""A figure as a .png, .svg or .pdf file."""

import io
from typing import Any

import matplotlib

from nbtime.render.plots import figures
from nbtime.render.views import blocks
from nbtime.render.views.blocks import Selection
from nbtime.results.base import Result

PRINT_DPI = 300
#: Keep text as text in the vector formats. matplotlib offers these only as settings.
REAL_TEXT: Any = {"svg.fonttype": "none", "pdf.fonttype": 42}
#: A style that crops saved figures would change their size.
_UNCROPPED: Any = {"savefig.bbox": "standard"}


def content(result: Result, selection: Selection, caption: bool, suffix: str) -> bytes:
    figure = figures.make(result, selection, blocks.caption(result) if caption else "")
    file = io.BytesIO()
    with matplotlib.rc_context(REAL_TEXT | _UNCROPPED):
        figure.savefig(file, format=suffix[1:], dpi=PRINT_DPI)
    return file.getvalue()
