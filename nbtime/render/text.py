"""Views as aligned plain text."""

import unicodedata
from collections.abc import Iterator, Sequence

from nbtime import units
from nbtime.render.views import kinds
from nbtime.render.views.blocks import (
    MAX_ROWS,
    CodeLine,
    Histogram,
    Outline,
    Selection,
    Sentences,
    Source,
    Table,
    Tree,
    TreeLine,
    View,
    more_text,
    walk,
)
from nbtime.results.base import Result
from nbtime.units import printable

BAR_WIDTH = 10
CODE_WIDTH = 72
LABEL_WIDTH = 48


def render(result: Result, selection: Selection | None = None) -> str:
    return "\n".join(lines_of(kinds.view(result, selection, as_text=True)))


def lines_of(view: View) -> Iterator[str]:
    if view.headline:
        yield printable(view.headline)
    yield from (f"Note: {printable(note)}" for note in view.leading_notes)
    yield printable(" · ".join([view.title, *view.facts]))
    for block in view.blocks:
        match block:
            case Sentences():
                yield from map(printable, block.lines)
            case Histogram():
                top = max(block.counts)
                bars = (" ▁▂▃▄▅▆▇█"[-(-8 * count // top)] for count in block.counts)
                yield f"{block.low} {''.join(bars)} {block.high}"
            case Table() if block.rows:
                yield from _table(block)
            case Outline():
                yield from _outline(block) if block.lines else ()
            case Tree():
                yield from _tree(block)
            case Source():
                yield from _source(block)
    yield from (f"Note: {printable(note)}" for note in view.closing_notes)
    for part in view.blocks:
        if isinstance(part, View):
            yield from ("", *lines_of(part))


def _width(text: str) -> int:
    """The columns that a terminal gives the text."""
    wide = sum(unicodedata.east_asian_width(character) in "WF" for character in text)
    return len(text) + wide - sum(unicodedata.combining(character) > 0 for character in text)


def aligned(rows: Sequence[Sequence[str]], left: Sequence[bool], gap: str = "  ") -> Iterator[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        pads = (" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True))
        parts = zip(row, pads, left, strict=True)
        yield gap.join(
            cell + pad if is_left else pad + cell for cell, pad, is_left in parts
        ).rstrip()


def _table(table: Table) -> Iterator[str]:
    if table.title and table.title != "All points":
        yield f"{table.title}:"
    columns, rows = table.columns, table.rows
    cells = [
        [c.shortened(cell) for c, cell in zip(columns, row, strict=True)] for row in rows[:MAX_ROWS]
    ]
    yield from aligned([[c.heading for c in columns], *cells], [c.is_words for c in columns])
    if more := table.more + len(rows[MAX_ROWS:]):
        yield f"… {more_text(more, table.full_listing)}"


def _outline(outline: Outline) -> Iterator[str]:
    def row(indent: str, line: TreeLine) -> list[str]:
        label = "  ".join(filter(None, line.label(LABEL_WIDTH - len(indent))))
        return [indent + label, *line.texts(outline.columns)]

    rows, is_cut = [[f"  {outline.heading}", *(c.heading for c in outline.columns)]], False
    for line, shown, hidden in outline.in_text():
        rows.append(row("▾ " if shown else "▸ " if line.children else "  ", line))
        rows += [row("    ", part) for part in shown]
        if hidden:
            is_cut = True
            rows.append([f"    … and {hidden:,} more", *("" for _ in outline.columns)])
    if outline.title:
        yield f"{outline.title}:"
    yield from aligned(rows, [True, *(column.is_words for column in outline.columns)])
    if outline.more:
        yield f"… {more_text(outline.more, outline.full_listing)}"
    elif is_cut and outline.full_listing:
        yield f"{outline.full_listing} has them all"


def _bar(line: TreeLine) -> str:
    forward, backward, other = line.bar
    shares = (min(max(share, 0), 1) for share in (forward, forward + backward + other))
    first, whole = (round(share * BAR_WIDTH) for share in shares)
    return ("█" * first).ljust(whole, "░" if other else "▒")


def _tree(tree: Tree) -> Iterator[str]:
    rows = [["", "", *(column.heading for column in tree.columns)]]
    for line, level in walk(tree.lines):
        mark = "▾" if line.is_open else "▸" if line.children else " "
        name = f"{'  ' * level}{mark} {units.clip(line.name, 40)}  {units.clip(line.detail, 40)}"
        rows.append([name, _bar(line), *line.texts(tree.columns)])
    yield from aligned(rows, [True, True, *(column.is_words for column in tree.columns)])
    if tree.left_out:
        yield tree.left_out


def _heat(line: CodeLine) -> str:
    forward, backward, deeper = (share * BAR_WIDTH for share in line.bar)
    own = ("█" * round(forward)).ljust(round(forward + backward), "▒")
    return own.ljust(round(forward + backward + deeper), "·")


def _source(source: Source) -> Iterator[str]:
    """Annotated source.

    The figures come first, so that a long line of code pushes none of them out of sight.
    """

    def row(line: CodeLine) -> list[str]:
        cells = line.cells or [""] * len(source.columns)
        return [*cells, _heat(line), str(line.number or ""), units.cut(line.code, CODE_WIDTH)]

    lines = (line for passage in source.passages if passage.is_open for line in passage.lines)
    left = [*(False for _ in source.columns), True, False, True]
    rows = aligned([[*source.headings, "", "line", ""], *map(row, lines)], left)
    yield next(rows)
    for passage in source.passages:
        yield printable(f"{'▾' if passage.is_open else '▸'} {passage.name}  {passage.detail}")
        if passage.is_open:
            yield from (next(rows) for _ in passage.lines)
    if source.left_out:
        yield source.closing
