"""A table as LaTeX that needs only booktabs, and that fits the line."""

import dataclasses
import re
from collections.abc import Iterator, Sequence

from nbtime.notes import Code, code_of, leads
from nbtime.render.export.latex import latex_text
from nbtime.render.export.latex.latex_text import clean, escaped, width
from nbtime.render.tables import page_fitting
from nbtime.render.views import blocks
from nbtime.render.views.blocks import FindingText, Table, TableColumn

#: The text width of the standard article, at any of its sizes, in the em of its \small type.
ARTICLE_EM = 35.5
EM_PER_INCH = 7.8
#: The lines that fit on any page. A table with more is set so that it can break.
PAGE_LINES = 34
#: The footer's words may break if they are longer than this, in em.
LONGEST_WORD = 12.0
#: By this many em a wrapped cell's later lines differ from a new row.
HANG = 0.7
_FIGURE = re.compile(r"[≥<+−]?[\d,]+(\.\d+)?")
#: Without these notes a number would mislead, so they are printed. Most others are comments.
_PRINTED = frozenset(
    {Code.MISMATCH, Code.ESTIMATED, Code.SINGLE_RUN, Code.LAUNCH_TIMES, Code.FELL_BACK}
    | {Code.CONDITIONS_DIFFER, Code.META_BYTES}
)
_OPEN = r"\setbox0\hbox\bgroup"
_CLOSE = (
    r"\egroup\ifdefined\resizebox\ifdim\wd0>\linewidth"
    r"\setbox0\hbox{\resizebox{\linewidth}{!}{\box0}}\fi\fi\noindent\box0\par\smallskip"
)


def _breakable(text: str, room: float) -> str:
    words = (page_fitting.segments(word, room, width) for word in text.split(" "))
    return " ".join(r"\allowbreak{}".join(map(escaped, segments)) for segments in words)


def _boxed(text: str, room: float, align: str, anchor: str, hang: float = 0) -> str:
    """The text as it is if it fits, or else wrapped, with its later lines set in by `hang`."""
    if width(text) <= room + page_fitting.ROUNDING:
        return escaped(text)
    words = _breakable(text, room - hang)
    return rf"\parbox[{anchor}]{{{room:.2f}em}}{{{align}\strut {words}\strut}}"


def _pads(cells: list[str]) -> list[str]:
    """The padding that each figure needs for the decimal points to align. Other cells need none."""
    figures = map(_FIGURE.fullmatch, cells)
    decimals = [figure and re.sub(r"\d", "0", figure[1] or "") for figure in figures]
    longest = max(filter(None, decimals), key=len, default="")
    return ["" if own is None else longest[len(own) :] for own in decimals]


def _padded(column: TableColumn) -> TableColumn:
    """The column with clean text. A cell's padding follows a tab, which no clean text holds."""
    cells = [clean(cell) for cell in column.cells]
    if not (column.is_words or column.is_key):
        cells = [f"{c}\t{pad}" if pad else c for c, pad in zip(cells, _pads(cells), strict=True)]
    heading, group = clean(column.heading), clean(column.group)
    return dataclasses.replace(column, heading=heading, group=group, cells=cells)


def _measure(cell: str) -> float:
    return width(cell.replace("\t", ""))


def _cell(cell: str, room: float) -> str:
    text, _, pad = cell.partition("\t")
    boxed = _boxed(text, room, rf"\raggedright\hangindent{HANG}em", "t", HANG)
    return boxed + (rf"\phantom{{{pad}}}" if pad else "")


def _head(part: list[TableColumn]) -> list[str]:
    lines = [r"\toprule"]
    if any(column.group for column in part):
        cells, rules = [], ""
        for group, start, end in page_fitting.groups(part):
            text = _boxed(group, page_fitting.span(part[start:end]), r"\centering", "b")
            align, trim = ("c@{}", "l") if end == len(part) else ("c", "lr")
            cells.append(rf"\multicolumn{{{end - start}}}{{{align}}}{{{text}}}")
            rules += rf"\cmidrule({trim}){{{start + 1}-{end}}}" if group else ""
        lines.append(" & ".join(cells) + rf" \\ {rules}")
    aligns = {True: r"\raggedright", False: r"\raggedleft"}
    headings = (_boxed(c.heading, c.width, aligns[c.is_words], "b") for c in part)
    return [*lines, " & ".join(headings) + r" \\", r"\midrule"]


def _row(cells: Sequence[str], part: list[TableColumn]) -> str:
    return " & ".join(map(_cell, cells, [column.width for column in part]))


def _height(cells: Sequence[str], part: list[TableColumn]) -> int:
    pairs = zip(cells, [column.width for column in part], strict=True)
    wrapped = ((c, room - HANG) for c, room in pairs if _measure(c) > room + page_fitting.ROUNDING)
    return max((len(page_fitting.wrap(cell, room, _measure)) for cell, room in wrapped), default=1)


def _pages(part: list[TableColumn]) -> list[list[str]]:
    """The rows, in runs that each fit on a page."""
    room = PAGE_LINES - _height([column.heading for column in part], part)
    pages: list[list[str]] = [[]]
    used = 0
    for cells in blocks.rows_of(part):
        used += (height := _height(cells, part))
        if used > room and pages[-1]:
            pages.append([])
            used = height
        pages[-1].append(_row(cells, part) + r" \\")
    return pages


def _tabular(part: list[TableColumn], pages: list[list[str]]) -> Iterator[str]:
    layout = "@{}" + "".join("l" if column.is_words else "r" for column in part) + "@{}"
    begin = rf"\begin{{tabular}}{{{layout}}}"
    if len(pages) == 1:
        yield from (_OPEN + "%", begin, *_head(part), *pages[0], r"\bottomrule")
        yield from (r"\end{tabular}%", _CLOSE)
        return
    # The row that is killed gives the header its widths on the first run.
    widest = _row([max(column.cells, key=_measure) for column in part], part)
    yield from (r"\def\nbtimehead{%", *_head(part), "}%")
    yield rf"\def\nbtimebegin{{{_OPEN}{begin}\nbtimehead}}%"
    yield rf"\def\nbtimeend{{\bottomrule\end{{tabular}}{_CLOSE}}}%"
    yield r"\def\nbtimebreak{\nbtimeend\nbtimebegin}%"
    yield r"\ifdefined\longtable\ifdim\linewidth=\textwidth"
    yield rf"\def\nbtimebegin{{\begin{{longtable}}[l]{{{layout}}}{widest}\kill"
    yield r"\nbtimehead\endhead\bottomrule\endfoot}%"
    yield r"\def\nbtimeend{\end{longtable}}\def\nbtimebreak{}%"
    yield r"\fi\fi"
    for number, rows in enumerate(pages):
        yield from (r"\nbtimebreak" if number else r"\nbtimebegin", *rows)
    yield r"\nbtimeend"


def _paragraph(text: str) -> str:
    return _breakable(clean(text), LONGEST_WORD) + r"\par"


def _finding(finding: FindingText) -> str:
    if not finding.exponent:
        return _paragraph(str(finding))
    before, after = (_breakable(t, LONGEST_WORD) for t in (clean(finding.before), finding.after))
    return rf"{before}$^{{{finding.exponent}}}${after}\par"


def _is_printed(note: str) -> bool:
    return leads(note) or code_of(note) in _PRINTED


def _left_out(table: Table, parts: list[list[TableColumn]]) -> list[str]:
    kept = {(column.rank, column.spare) for part in parts for column in part}
    left_out = [c for c in table.columns if (c.rank, c.spare) not in kept]
    names = ", ".join(dict.fromkeys(column.group or column.heading for column in left_out))
    return [f"Left out for lack of room, unless named in columns=: {names}"] if left_out else []


def to_latex(table: Table, inches: float | None = None) -> str:
    """The table as LaTeX. `inches` is the width of the line, where that is not an article's."""
    room = ARTICLE_EM if inches is None else inches * EM_PER_INCH
    parts = page_fitting.fit(list(map(_padded, table.columns)), room, _measure)
    paged = [(part, _pages(part)) for part in parts]
    body = [_paragraph(table.title) + r"\nobreak\smallskip"] if table.title else []
    body += [line for part, pages in paged for line in _tabular(part, pages)]
    legend = blocks.legend([column for part in parts for column in part])
    footer = [*map(_paragraph, [*filter(_is_printed, table.notes), *legend])]
    footer += [*map(_finding, table.findings), *map(_paragraph, filter(None, [table.caption]))]
    body += [r"\footnotesize", *footer] if footer else []
    needs = r"Needs \usepackage{booktabs}. With graphicx it shrinks to fit a narrower line."
    if any(len(pages) > 1 for _, pages in paged):
        needs += " With longtable it fills each page."
    comments = [needs, *_left_out(table, parts), *(n for n in table.notes if not _is_printed(n))]
    padding = page_fitting.GAP / 2
    start = [rf"\par\begingroup\small\raggedright\setlength{{\tabcolsep}}{{{padding}em}}%"]
    if any(latex_text.MISSING in line for line in body):
        start.append(latex_text.MISSING_DEFINITION + "%")
    return "\n".join([*(f"% {clean(line)}" for line in comments), *start, *body, "\\endgroup\n"])
