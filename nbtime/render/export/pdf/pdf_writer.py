"""A4 pages on which text and tables flow. Lengths are in points, down from the top left corner."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from matplotlib import colors, font_manager, rcParams
from matplotlib.artist import Artist
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.path import Path
from matplotlib.transforms import Bbox, IdentityTransform

from nbtime import units
from nbtime.render.tables import page_fitting
from nbtime.render.views.blocks import TableColumn, rows_of

WIDTH, HEIGHT, MARGIN, TOP = 595.0, 842.0, 52.0, 68.0
LINE_WIDTH, BOTTOM = WIDTH - 2 * MARGIN, HEIGHT - 58
POINTS_PER_INCH = 72
LEADING = 1.5
INK, FAINT_INK, RULE, STRIPE = 0.1, 0.4, 0.55, 0.955


@functools.cache
def _font(family: tuple[str, ...], weight: str, points: float) -> FontProperties:
    return FontProperties(family=list(family), weight=weight, size=points)


@functools.lru_cache(maxsize=4096)
def _drawable(character: str, font: FontProperties) -> str:
    """The character, or its code point if no chosen font has it and it would be an empty box."""
    for family in font.get_family():
        one = font.copy()
        one.set_family(family)
        if font_manager.get_font(font_manager.findfont(one)).get_char_index(ord(character)):
            return character
    return f"[U+{ord(character):04X}]"


def _shade(lightness: float) -> tuple[float, ...]:
    """A colour between the text and the background of the user's style, which figures use too."""
    ink, ground = colors.to_rgb(rcParams["text.color"]), rcParams["figure.facecolor"]
    ends = zip(ink, colors.to_rgb("white" if ground == "none" else ground), strict=True)
    return tuple(start + lightness * (end - start) for start, end in ends)


class Style:
    def __init__(
        self, points: float, bold: bool = False, ink: float = INK, code: bool = False
    ) -> None:
        self.points, self.ink = points, ink
        family = ["monospace"] if code else FontProperties().get_family()
        self.font = _font(tuple(family), "bold" if bold else "normal", points)
        self._advances: dict[str, float] = {}

    def drawable(self, text: str) -> str:
        text = units.printable(text)
        return text if text.isascii() else "".join(_drawable(c, self.font) for c in text)

    def measure(self, text: str) -> float:
        """The text's width in em."""
        for character in set(text) - self._advances.keys():
            self._advances[character] = page_fitting.advance(character, self.font)
        return sum(map(self._advances.__getitem__, text))

    def wrap(self, text: str, width: float) -> list[str]:
        return page_fitting.wrap(self.drawable(text), width / self.points, self.measure)


class _Ink(Artist):
    """All of a page but its figure. An artist for each cell would take several times as long."""

    def __init__(self) -> None:
        super().__init__()
        self.set_in_layout(False)
        self.boxes: list[tuple[Bbox, float]] = []
        self.texts: list[tuple[float, float, str, Style]] = []

    def draw(self, renderer: Any) -> None:
        pen = renderer.new_gc()
        pen.set_linewidth(0)
        for box, grey in self.boxes:
            corners = [box.p0, (box.x1, box.y0), box.p1, (box.x0, box.y1), box.p0]
            renderer.draw_path(pen, Path(corners, closed=True), IdentityTransform(), _shade(grey))
        for x, y, text, style in self.texts:
            pen.set_foreground(_shade(style.ink))
            renderer.draw_text(pen, x, y, text, style.font, 0)
        pen.restore()


@dataclass
class _Cell:
    lines: list[str]
    left: float
    width: float
    #: The share of the spare room that lies to its left.
    align: float


class PdfWriter:
    """Writes PDF pages. Each holds one figure at most, laid out as in a file of its own."""

    def __init__(self, pdf: PdfPages, title: str) -> None:
        self._pdf, self._title, self._number = pdf, title, 0
        self._ink, self._down = _Ink(), TOP
        self._figure: tuple[Figure, float] | None = None

    def finish_page(self) -> None:
        """Finish the page, if anything is on it."""
        if self._down == TOP:
            return
        self._number += 1
        small = Style(7.5, ink=FAINT_INK)
        first, *more = small.wrap(self._title, LINE_WIDTH - small.points)
        self._put(_Cell([first + ("…" if more else "")], MARGIN, LINE_WIDTH, 0), 34, small)
        self._put(_Cell([str(self._number)], MARGIN, LINE_WIDTH, 0.5), HEIGHT - 42, small)
        figure, lower_edge = self._figure or (Figure((1, 1)), HEIGHT)
        figure.add_artist(self._ink)
        left = (WIDTH - figure.get_figwidth() * POINTS_PER_INCH) / 2
        page = (-left, lower_edge - HEIGHT, WIDTH, HEIGHT)
        inches = Bbox.from_bounds(*(length / POINTS_PER_INCH for length in page))
        self._pdf.savefig(figure, bbox_inches=inches)
        self._ink, self._down, self._figure = _Ink(), TOP, None

    def make_room(self, height: float, for_figure: bool = False) -> None:
        if self._down + height > BOTTOM or (for_figure and self._figure):
            self.finish_page()

    def skip(self, height: float) -> None:
        if self._down > TOP:
            self._down += height

    def figure(self, figure: Figure) -> None:
        height = figure.get_figheight() * POINTS_PER_INCH
        self.make_room(height, for_figure=True)
        self._down += height
        self._figure = figure, self._down

    def write(self, text: str, style: Style, indent: float = 0, is_marked: bool = False) -> None:
        step = LEADING * style.points
        for line in style.wrap(text, LINE_WIDTH - indent):
            self.make_room(step)
            if is_marked:
                self._box(MARGIN, 2, step, RULE)
            self._put(_Cell([line], MARGIN + indent, 0, 0), self._down, style)
            self._down += step

    def table(self, columns: Sequence[TableColumn], points: float) -> None:
        """Writes a table, with its header on each page. Columns that do not fit follow below."""
        plain, bold = Style(points), Style(points, bold=True)
        columns = [
            replace(c, heading=bold.drawable(c.heading), cells=list(map(plain.drawable, c.cells)))
            for c in columns
        ]
        headings = {text for c in columns for text in (c.heading, *c.heading.split(" "))}

        def measure(text: str) -> float:
            return (bold if text in headings else plain).measure(text)

        for part in page_fitting.fit(columns, LINE_WIDTH / points - page_fitting.GAP, measure):
            self._part(part, plain, bold)
            self.skip(points)

    def _part(self, part: list[TableColumn], plain: Style, bold: Style) -> None:
        em, step = plain.points, LEADING * plain.points
        width = (page_fitting.span(part) + page_fitting.GAP) * em

        def cells(texts: Sequence[str], style: Style) -> list[_Cell]:
            made, left = [], MARGIN + page_fitting.GAP * em / 2
            for text, column in zip(texts, part, strict=True):
                room = column.width * em
                made.append(_Cell(style.wrap(text, room), left, room, not column.is_words))
                left += (column.width + page_fitting.GAP) * em
            return made

        def height(row: list[_Cell]) -> float:
            return step * max(len(cell.lines) for cell in row)

        head = cells([column.heading for column in part], bold)

        def put_head() -> None:
            self._down += height(head)
            for cell in head:
                self._put(cell, self._down - step * len(cell.lines), bold)
            self._box(MARGIN, width, 0.6, RULE)
            self._down += 1

        rows = [cells(row, plain) for row in rows_of(part)]
        self.make_room(min(sum(map(height, [head, *rows[:3]])) + 1, HEIGHT / 3))
        put_head()
        for number, row in enumerate(rows):
            together = height(row) if height(row) < HEIGHT / 3 else step
            for index in range(round(height(row) / step)):
                if self._down + (step if index else together) > BOTTOM:
                    self.finish_page()
                    put_head()
                if number % 2:
                    self._box(MARGIN, width, step, STRIPE)
                for cell in row:
                    line = _Cell(cell.lines[index : index + 1], cell.left, cell.width, cell.align)
                    self._put(line, self._down, plain)
                self._down += step

    def _box(self, left: float, width: float, height: float, grey: float) -> None:
        box = Bbox.from_bounds(left, HEIGHT - self._down - height, width, height)
        self._ink.boxes.append((box, grey))

    def _put(self, cell: _Cell, down: float, style: Style) -> None:
        for number, line in enumerate(cell.lines):
            x = cell.left + cell.align * (cell.width - style.measure(line) * style.points)
            baseline = down + (LEADING * number + 1.08) * style.points
            if line.strip():
                self._ink.texts.append((x, HEIGHT - baseline, line, style))
