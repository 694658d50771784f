"""The view of a line table: annotated source by function, with cheap lines folded away."""

import itertools
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence

from nbtime import units
from nbtime.render.views import blocks
from nbtime.render.views.blocks import CodeLine, Passage, Selection, Source, View
from nbtime.results import grid
from nbtime.results.columns import LINE
from nbtime.results.lines import LineTable, Listing, SourceLine
from nbtime.results.sweep import Sweep

MAX_VARIANTS = 4
#: A line or function with less than this share of the run is cheap.
CHEAP_SHARE = 0.01
MAX_PASSAGES, MAX_COSTLY_LINES = 12, 16
#: Cheap lines are shown this near to a costly one, and in runs up to this long.
CONTEXT, SHORT_RUN = 1, 3
#: The lines that may be shown before more functions stay closed.
HEIGHT = 48
MAX_CHARACTERS = 200


def short_file(file: str) -> str:
    return re.split(r"[/\\]", file)[-1]


def place(row: SourceLine) -> str:
    return f"{short_file(row.file)}:{row.line}"


def function_name(table: LineTable, row: SourceLine) -> str:
    """The function that a line is in; empty for a cell's own lines."""
    if row.listing is not None:
        return table.listings[row.listing].name
    return "" if row.function == "<module>" else row.function


def by_self_time(rows: Sequence[SourceLine]) -> list[SourceLine]:
    return sorted(rows, key=lambda row: -row.self_s)


def _self_s(rows: Sequence[SourceLine]) -> float:
    return sum(row.self_s for row in rows)


def _texts(rows: Sequence[SourceLine], listing: Listing | None) -> dict[int, str]:
    """The code by line number, without the indentation that all lines share."""
    texts = {row.line: row.code for row in rows}
    if listing:
        code = (units.printable(line.expandtabs(4)) for line in listing.code)
        dedented = textwrap.dedent("\n".join(code)).split("\n")
        texts.update(pair for pair in enumerate(dedented, listing.first_line) if pair[1])
    return {number: units.cut(texts[number], MAX_CHARACTERS) for number in sorted(texts)}


class _PassageWriter:
    def __init__(self, table: LineTable) -> None:
        self._table, self._total_s = table, table.total_s or 1.0
        self._costliest = by_self_time(table.rows)[0]
        self._longest_s = max(row.total_s for row in table.rows) or 1.0
        has_backward = any(row.backward_s is not None for row in table.rows)
        self.columns = [c for c in LINE.viewed() if has_backward or c.name != "backward_s"]

    def is_cheap(self, seconds: float) -> bool:
        return seconds < CHEAP_SHARE * self._total_s

    def spent(self, rows: Sequence[SourceLine]) -> str:
        return f"{units.percent(_self_s(rows) / self._total_s)} of the time"

    def passage(self, rows: list[SourceLine]) -> Passage:
        first = rows[0]
        name, file = function_name(self._table, first), short_file(first.file)
        detail = f"{file} · {self.spent(rows)}" if name else self.spent(rows)
        return Passage(name or file, detail, file, list(self._lines(rows)), is_open=False)

    def _lines(self, rows: list[SourceLine]) -> Iterator[CodeLine]:
        listing = None if rows[0].listing is None else self._table.listings[rows[0].listing]
        texts, ran = _texts(rows, listing), {row.line: row for row in rows}
        numbers, costly = list(texts), self._costly(rows)
        near = {
            neighbour
            for i, number in enumerate(numbers)
            if number in costly
            for neighbour in numbers[max(i - CONTEXT, 0) : i + CONTEXT + 1]
        }
        for is_near, group in itertools.groupby(numbers, near.__contains__):
            run = list(group)
            if is_near or len(run) <= SHORT_RUN:
                yield from (self._line(n, texts[n], ran.get(n)) for n in run)
            else:
                yield self._skipped(run, [ran[n] for n in run if n in ran])

    def _costly(self, rows: list[SourceLine]) -> set[int]:
        """The numbers of the lines that take the time or call those that do; at least one."""
        by_total = sorted(rows, key=lambda row: -row.total_s)[:MAX_COSTLY_LINES]
        costly = {by_total[0].line, by_self_time(rows)[0].line}
        return costly | {row.line for row in by_total if not self.is_cheap(row.total_s)}

    def _line(self, number: int, code: str, row: SourceLine | None) -> CodeLine:
        if row is None:
            return CodeLine(number, code, is_muted=True)
        values = ((column, getattr(row, column.name)) for column in self.columns)
        cells = ["" if v == 0 and c.name == "backward_s" else c.text(v) for c, v in values]
        parts = (row.forward_self_s, row.backward_self_s or 0.0, row.total_s - row.self_s)
        forward, backward, deeper = (min(max(s / self._longest_s, 0.0), 1.0) for s in parts)
        return CodeLine(
            number,
            code,
            cells,
            (forward, backward, deeper),
            is_muted=self.is_cheap(row.total_s),
            is_costliest=row is self._costliest,
        )

    def _skipped(self, numbers: list[int], rows: list[SourceLine]) -> CodeLine:
        spent = f", {self.spent(rows)}" if rows else ""
        return CodeLine(None, f"… lines {numbers[0]} to {numbers[-1]}{spent}", is_muted=True)


def source(table: LineTable) -> Source:
    """The annotated source: the timed code, then the costliest functions. The table needs a row."""
    groups: dict[object, list[SourceLine]] = defaultdict(list)
    for row in table.rows:
        groups[(row.file, row.function) if row.listing is None else row.listing].append(row)
    first, *others = groups.values()
    ranked = [first, *sorted(others, key=lambda rows: -_self_s(rows))]
    writer, costliest = _PassageWriter(table), by_self_time(table.rows)[0]
    hottest = next(rows for rows in ranked if any(row is costliest for row in rows))
    listed = [rows for i, rows in enumerate(ranked) if i < MAX_PASSAGES or rows is hottest]
    shown, room = Source(writer.columns, []), HEIGHT
    for rows in listed:
        passage = writer.passage(rows)
        fits = len(passage.lines) <= room and not writer.is_cheap(_self_s(rows))
        passage.is_open = fits or rows is first or rows is hottest
        room -= len(passage.lines) if passage.is_open else 0
        shown.passages.append(passage)
    if rest := [rows for rows in ranked[MAX_PASSAGES:] if rows is not hottest]:
        spent = writer.spent([row for rows in rest for row in rows])
        more = units.plural(len(rest), "more function")
        shown.left_out = f"… and {more}, {spent}"
    return shown


def _headline(table: LineTable) -> str:
    if not (table.rows and table.total_s):
        return "No time was recorded in a line of yours."
    row = by_self_time(table.rows)[0]
    function = function_name(table, row)
    text = f"Costliest line: {place(row)}" + (f" in {function}" if function else "")
    text += f", {units.percent(row.self_s / table.total_s)} of the time"
    if row.total_s - row.self_s >= CHEAP_SHARE * table.total_s:
        text += ", not counting the lines that it calls"
    if row.backward_self_s and row.backward_self_s > row.forward_self_s:
        text += ", most of it backward"
    if row.calls > 1:
        text += f", over {units.count(row.calls)} calls"
    return text + "."


def _facts(table: LineTable) -> list[str]:
    time = blocks.time_per_run(table.unobserved_s, table.total_s)
    facts = [units.plural(table.runs, "run"), time]
    facts += ["lines timed on the device"] if table.device_times else []
    if table.total_s and table.outside_s >= CHEAP_SHARE * table.total_s:
        facts.append(f"{units.percent(table.outside_s / table.total_s)} is in no line of yours")
    return facts


def lines_view(table: LineTable, is_part: bool = False) -> View:
    facts = [] if is_part else blocks.conditions(table)
    shown = View("Lines", facts + _facts(table), [], table.notes, headline=_headline(table))
    if table.rows:
        shown.blocks.append(source(table))
    if is_part:
        blocks.listed_by(shown, ".lines.to_dataframe()")
    return shown


def sweep_lines(sweep: Sweep, selection: Selection) -> list[View]:
    """Each variant's lines at the point that is selected, or else at the last."""
    at = {sweep.x: selection.at} if sweep.x and selection.at is not None else {}
    tables = [
        (cell, cell.timing.lines)
        for cell in sweep.cells
        if cell.timing and cell.timing.lines and grid.within(cell.point, selection.where | at)
    ]
    parts: list[View] = []
    for cell, table in tables:
        if cell.point == tables[-1][0].point and len(parts) < MAX_VARIANTS:
            part = lines_view(table, is_part=True)
            part.title += f" of {cell.variant}" if len(sweep.variants) > 1 else ""
            part.title += f" at {grid.describe(cell.point)}" if cell.point else ""
            if table is not sweep.lines:
                blocks.listed_by(part, None)
            parts.append(part)
    return parts
