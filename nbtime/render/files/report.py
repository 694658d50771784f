"""Several results in one HTML or PDF file."""

import io
import textwrap
from collections.abc import Iterable, Iterator, Mapping

import matplotlib
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from nbtime import units
from nbtime.errors import UsageError
from nbtime.render import text
from nbtime.render.files import figure_files, pages, targets
from nbtime.render.plots import chart, figures
from nbtime.render.views import blocks
from nbtime.render.views.blocks import Selection
from nbtime.render.views.timeline import timeline_in
from nbtime.results.base import PathLike, Result
from nbtime.results.timeline import Timeline

#: An A4 page on its side, for the wide tables; in inches.
WIDTH, HEIGHT, MARGIN = 11.69, 8.27, 0.7
#: The size of monospaced text, which shrinks to fit a wide table; and a character's width in em.
LARGEST_POINTS, SMALLEST_POINTS, CHARACTER_EM = 8.5, 6.0, 0.603


def write(
    results: Result | Iterable[Result] | Mapping[str, Result], path: PathLike, title: str
) -> None:
    target = targets.check(path, (".html", ".pdf"))
    if isinstance(results, Mapping):
        named = [(str(name), result) for name, result in results.items()]
    else:
        listed = list(results) if isinstance(results, Iterable) else [results]
        named = [(f"{i}. {pages.kind_name(result)}", result) for i, result in enumerate(listed, 1)]
    for _, result in named:
        if not isinstance(result, Result):
            raise UsageError(f"A report holds nbtime results, not {type(result).__name__}.")
    if not named:
        raise UsageError("A report needs at least one result.")
    if target.suffix.lower() == ".html":
        targets.write(target, pages.html_page([pages.section(*pair) for pair in named], title))
        return
    file = io.BytesIO()
    with (
        matplotlib.rc_context(figure_files.REAL_TEXT),
        PdfPages(file, metadata={"Title": title}) as pdf,
    ):
        sheets = (sheet for heading, result in named for sheet in _sheets(heading, result))
        for number, sheet in enumerate(sheets, 1):
            _write(sheet, 0.45, chart.short(title, 90), fontsize=8, alpha=0.7)
            sheet.text(0.5, 0.03, str(number), fontsize=8, alpha=0.7, ha="center")
            pdf.savefig(sheet, bbox_inches=sheet.bbox_inches)
    targets.write(target, file.getvalue())


def _write(sheet: Figure, inches_down: float, words: str, **style: object) -> None:
    sheet.text(
        MARGIN / WIDTH, 1 - inches_down / HEIGHT, words, None, va="top", **(chart.PLAIN | style)
    )


def _is_tabular(line: str) -> bool:
    return "  " in line


def _figure_sheet(heading: str, result: Result) -> tuple[Figure, float]:
    """A page that starts with the result's figure, and that figure's height in inches."""
    scale = 1.0 if isinstance(result, Timeline) else 0.85
    tall = min(figures.height_inches(result, Selection()) * scale, 6.0)
    area = (MARGIN / WIDTH, 1 - (1.2 + tall) / HEIGHT, 8.0 / WIDTH, tall / HEIGHT)
    sheet = Figure((WIDTH, HEIGHT), layout=ConstrainedLayoutEngine(rect=area))
    _write(sheet, 0.72, chart.short(heading, 55), fontsize=14, fontweight="bold")
    _write(sheet, 1.0, chart.short(blocks.caption(result), 150), fontsize=8, alpha=0.7)
    figures.fill(sheet, result, Selection())
    return sheet, tall


def _sheets(heading: str, result: Result) -> Iterator[Figure]:
    """The result's figure, then its text form and code over as many pages as they need.

    The figure of a timeline inside it follows on a page of its own.
    """
    lines = text.render(result).splitlines()
    across = (WIDTH - 2 * MARGIN) * 72 / CHARACTER_EM
    widest = max(map(len, filter(_is_tabular, lines)), default=1)
    points = min(LARGEST_POINTS, max(SMALLEST_POINTS, across / widest))
    if result.source:
        lines += [
            "",
            "Code:",
            *(f"    {units.printable(line)}" for line in result.source.splitlines()),
        ]
    wrap = textwrap.TextWrapper(int(across / points), subsequent_indent="  ").wrap
    lines = [part for line in lines for part in wrap(line) or [""]]
    sheet, tall = _figure_sheet(heading, result)
    down, step = 1.45 + tall, 1.4 * points / 72
    for line in lines:
        if down > HEIGHT - MARGIN:
            yield sheet
            sheet, down = Figure((WIDTH, HEIGHT)), 0.85
        _write(sheet, down, line, fontsize=points, family="DejaVu Sans Mono")
        down += step
    yield sheet
    timeline = timeline_in(result)
    if timeline and timeline is not result:
        yield _figure_sheet(f"{heading}: timeline", timeline)[0]
