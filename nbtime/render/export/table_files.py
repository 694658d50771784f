"""A table as a .csv, .md or .tex file, in which the user's names stay text."""

import csv
import io
import re
from collections.abc import Collection, Sequence

from nbtime import units
from nbtime.render import text
from nbtime.render.export.latex import latex_table
from nbtime.render.tables import listings, tabulation
from nbtime.render.views.blocks import Selection, Table, legend
from nbtime.render.views.comparison import revisions_view
from nbtime.results.base import Grid, Record, Result
from nbtime.results.columns import TIME_UNITS, Column
from nbtime.results.comparison import Comparison
from nbtime.results.records import escaped, time_column
from nbtime.results.sweep import Sweep


def to_csv(records: Sequence[Record], labels: Collection[str] = ()) -> str:
    """The records as CSV. Text in the `labels` columns is kept from being read back as a number."""

    def cell(value: object, is_label: bool) -> object:
        return escaped(value, is_label) if isinstance(value, str) else value

    columns = list(dict.fromkeys(name for record in records for name in record))
    file = io.StringIO()
    writer = csv.writer(file)
    writer.writerow(cell(name, False) for name in columns)
    writer.writerows([cell(r.get(name), name in labels) for name in columns] for r in records)
    return file.getvalue()


def _for_spreadsheets(records: Sequence[Record], labels: Collection[str]) -> str:
    """CSV with a byte order mark if it needs one, without which Excel would not read UTF-8."""
    content = to_csv(records, labels)
    if content.isascii():
        return content
    if content.startswith('"'):  # After the mark, a reader of plain UTF-8 would miss the quote.
        content = to_csv([{"": None, **record} for record in records], labels)
    return "\ufeff" + content


def _markdown_text(cell: str) -> str:
    cell = re.sub(r"([\\`*_\[\]|$~])", r"\\\1", units.printable(cell).strip())
    return cell.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _paragraph(line: str) -> str:
    """A line as Markdown, escaped so that a name at its start makes no heading or list."""
    return re.sub(r"^(\d+(?=[.)](?!\d))|(?=[-+#]))", r"\1\\", _markdown_text(line))


def _markdown(table: Table) -> str:
    left = [column.is_words for column in table.columns]
    headings = [f"{column.heading} {column.group}" for column in table.columns]
    rows = [list(map(_markdown_text, row)) for row in [headings, *table.rows]]
    rows.insert(1, [":--" if is_left else "--:" for is_left in left])
    lines = [f"| {line} |" for line in text.aligned(rows, left, " | ")] if table.columns else []
    footer = [*legend(table.columns), *map(str, table.findings), *table.notes, table.caption]
    parts = [_paragraph(table.title), "\n".join(lines), *map(_paragraph, footer)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _for_a_pull_request(comparison: Comparison, caption: bool) -> str:
    view = revisions_view(comparison)
    parts = [f"**{_markdown_text(view.headline)}**"]
    parts += [_markdown(block).rstrip() for block in view.blocks if isinstance(block, Table)]
    parts += [f"> {_paragraph(note)}" for note in view.notes]
    versions = [f"{name} {comparison.environment.get(name)}" for name in ("torch", "nbtime")]
    footer = _markdown_text(" · ".join([view.byline, *versions]))
    return "\n\n".join([*parts, *[f"<sub>{footer}</sub>"] * caption]) + "\n"


def _in_unit(record: Record, times: set[str], unit: str) -> Record:
    converted = {}
    for key, value in record.items():
        if key in times:
            key = time_column(key, unit)
            value = None if value is None else value / units.TIME_UNITS[unit]
        converted[key] = value
    return converted


def _picked(row: listings.ListedRow, named: list[Column]) -> Record:
    return {c.name: row.record.get(c.name, row.shown.get(c.name)) for c in named}


def _csv(result: Result, selection: Selection) -> str:
    depth = selection.depth
    listing, named = listings.chosen(result, selection, depth, for_people=False)
    if named:
        named = tabulation.for_records(result, listing, named, selection)
    records = [_picked(row, named) if named else row.record for row in listing.rows]
    if selection.unit not in (None, "s"):
        times = {column.name for column in listing.columns() if column.unit in TIME_UNITS}
        records = [_in_unit(record, times, selection.unit or "s") for record in records]
    labels = [*result.axes, "variant", "error"] if isinstance(result, Sweep) else []
    return _for_spreadsheets(records, labels)


def content(result: Result, selection: Selection, caption: bool, suffix: str) -> str:
    if suffix == ".csv":
        return _csv(result, selection)
    is_as_shown = not (selection.columns or selection.unit)
    if (
        suffix == ".md"
        and isinstance(result, Comparison)
        and result.is_of_revisions
        and is_as_shown
    ):
        return _for_a_pull_request(result, caption)
    table = tabulation.table_of(result, selection, caption)
    if isinstance(result, Grid) and len(result.variants) == 1 < len(selection.all_variants):
        table.title = ", ".join(filter(None, (result.variants[0], table.title)))
    if suffix == ".md":
        return _markdown(table)
    return latex_table.to_latex(table, selection.size[0] if selection.size else None)
