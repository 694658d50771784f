"""A report's sections, set on paper."""

import io
from collections.abc import Iterator, Sequence

import matplotlib
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

from nbtime.render.export import figure_files
from nbtime.render.export.pdf import pdf_writer
from nbtime.render.export.pdf.pdf_writer import FAINT_INK, PdfWriter, Style
from nbtime.render.export.sections import Section
from nbtime.render.plots import figures
from nbtime.render.tables.printed import Column
from nbtime.render.views import blocks
from nbtime.render.views.blocks import (
    Outline,
    Selection,
    Sentences,
    Source,
    Table,
    Tree,
    TreeLine,
    View,
)
from nbtime.render.views.timeline import ZoomablePicture
from nbtime.results.base import Result

TEXT_POINTS, TABLE_POINTS = 8.5, 7.0
MAX_FIGURE_INCHES = 7.0
#: A heading stays with so many points of what follows it.
KEPT_TOGETHER = 80
#: Spaces at which a line does not break.
INDENT = "\u00a0" * 3


def _next_figure(page: PdfWriter, result: Result, selection: Selection) -> Figure:
    """The figure, with room on the page for it and for its headings."""
    inches = min(figures.height_inches(result, selection), MAX_FIGURE_INCHES)
    page.make_room(inches * pdf_writer.POINTS_PER_INCH + KEPT_TOGETHER, for_figure=True)
    figure = Figure((figures.WIDTH_INCHES, inches), layout="constrained")
    figures.fill(figure, result, selection)
    return figure


def _columns(
    headings: Sequence[str], rows: Sequence[Sequence[str]], words: frozenset[str], keys: int = 1
) -> list[Column]:
    return [
        Column(heading.strip(), [row[i] for row in rows], heading in words, is_key=i < keys)
        for i, heading in enumerate(headings)
    ]


def _table_columns(table: Table) -> list[Column]:
    """A sweep's axes, whose names end in a space, say with its variant which row is which."""
    keys = sum(column.endswith(" ") or column == "variant" for column in table.columns)
    return _columns(table.columns, table.rows, table.words, max(keys, 1))


def _tree_columns(tree: Tree) -> list[Column]:
    def rows(lines: Sequence[TreeLine], level: int) -> Iterator[list[str]]:
        for line in lines:
            folded = " ▸" if line.children and not line.is_open else ""
            cells = (line.cells.get(column, ("",))[0] for column in tree.columns)
            yield [INDENT * level + line.name + folded, line.detail, *cells]
            if line.is_open:
                yield from rows(line.children, level + 1)

    words = frozenset({"module", "type", "output"})
    return _columns(["module", "type", *tree.columns], list(rows(tree.lines, 0)), words)


def _outline_columns(outline: Outline) -> list[Column]:
    rows = []
    for entry in outline.entries:
        shown = entry.parts[: entry.parts_in_text]
        for indent, one in [("", entry), *((INDENT, part) for part in shown)]:
            label = " · ".join(filter(None, (one.name, one.detail)))
            rows.append([indent + label, *(one.cells.get(name, "") for name in outline.columns)])
        if shown and (hidden := entry.more + len(entry.parts) - len(shown)):
            rows.append([f"{INDENT}and {hidden:,} more", *("" for _ in outline.columns)])
    return _columns([outline.heading, *outline.columns], rows, outline.words | {outline.heading})


def _passage_columns(source: Source, passage: blocks.Passage) -> list[Column]:
    rows = []
    for line in passage.lines:
        code = line.code.lstrip(" ")
        indented = "\u00a0" * (len(line.code) - len(code)) + code
        rows.append([str(line.number or ""), indented, *(line.cells or [""] * len(source.columns))])
    return _columns(["line", "code", *source.columns], rows, frozenset({"code"}))


def _heading(page: PdfWriter, text: str | None, points: float) -> None:
    if text:
        page.skip(0.6 * points)
        page.make_room(KEPT_TOGETHER)
        page.write(text, Style(points, bold=True))


def _aside(page: PdfWriter, text: str) -> None:
    if text:
        page.write(text, Style(TEXT_POINTS - 1, ink=FAINT_INK))


def _notes(page: PdfWriter, notes: Sequence[str]) -> None:
    for note in notes:
        page.skip(3)
        page.write(note, Style(TEXT_POINTS - 1), indent=8, is_marked=True)


def _block(page: PdfWriter, block: object) -> None:
    match block:
        case Sentences():
            for line in block.lines:
                page.write(line, Style(TEXT_POINTS))
            page.skip(4)
        case Table() if block.rows:
            _heading(page, block.title, TEXT_POINTS)
            page.table(_table_columns(block), TABLE_POINTS)
            _aside(page, f"and {block.more:,} more" if block.more else "")
        case Outline() if block.entries:
            _heading(page, block.title, TEXT_POINTS)
            page.table(_outline_columns(block), TABLE_POINTS)
            _aside(page, f"and {block.more:,} more" if block.more else "")
        case Tree() if block.lines:
            page.table(_tree_columns(block), TABLE_POINTS)
            _aside(page, block.left_out)
        case Source():
            for passage in block.passages:
                _heading(page, f"{passage.name}  {passage.detail}", TEXT_POINTS - 1)
                page.table(_passage_columns(block, passage), TABLE_POINTS)
            _aside(page, block.left_out)


def _view(page: PdfWriter, view: View, figure: Figure | None) -> None:
    _notes(page, view.leading_notes)
    _heading(page, view.title, 10)
    _aside(page, " · ".join(view.facts))
    page.skip(4)
    if figure:
        page.figure(figure)
        page.skip(4)
    for block in view.blocks:
        _block(page, block)
    _notes(page, view.closing_notes)
    for part in view.blocks:
        if isinstance(part, View):
            drawn = next((b for b in part.blocks if isinstance(b, ZoomablePicture)), None)
            page.skip(6)
            figure = _next_figure(page, drawn.result, drawn.selection) if drawn else None
            _view(page, part, figure)


def _section(page: PdfWriter, section: Section) -> None:
    _heading(page, section.heading, 14)
    _aside(page, blocks.caption(section.result))
    _notes(page, section.notes)
    for part in section.slices:
        figure = _next_figure(page, section.result, part.selection)
        _heading(page, part.name, 12)
        said = blocks.conditions(section.result)
        part.view.facts = [fact for fact in part.view.facts if fact not in said]
        _view(page, part.view, figure)
    if section.result.source:
        _heading(page, "Code", TEXT_POINTS)
        for line in section.result.source.expandtabs(4).splitlines():
            page.write(line, Style(TABLE_POINTS, code=True))


def document(sections: Sequence[Section], title: str) -> bytes:
    file = io.BytesIO()
    with (
        matplotlib.rc_context(figure_files.REAL_TEXT),
        PdfPages(file, metadata={"Title": title}) as pdf,
    ):
        page = PdfWriter(pdf, title)
        _heading(page, title, 19)
        for section in sections:
            _section(page, section)
            page.turn()
    return file.getvalue()
