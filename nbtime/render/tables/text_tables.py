"""Tables as CSV and Markdown, in which the user's names stay text."""

import csv
import io
import re
from collections.abc import Collection, Sequence

from nbtime import units
from nbtime.render import text
from nbtime.render.tables import printed
from nbtime.render.tables.printed import Printed
from nbtime.results import csv_text
from nbtime.results.base import Record


def to_csv(records: Sequence[Record], labels: Collection[str] = ()) -> str:
    """In the columns that are `labels`, text is also kept from being read back as a number."""

    def cell(value: object, is_label: bool) -> object:
        return csv_text.escaped(value, is_label) if isinstance(value, str) else value

    columns = list(dict.fromkeys(name for record in records for name in record))
    file = io.StringIO()
    writer = csv.writer(file)
    writer.writerow(cell(name, False) for name in columns)
    writer.writerows([cell(r.get(name), name in labels) for name in columns] for r in records)
    return file.getvalue()


def for_spreadsheets(records: Sequence[Record], labels: Collection[str]) -> str:
    """Excel takes a file for UTF-8 only if it starts with a byte order mark."""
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
    """A name at its start must not make it a heading or a list."""
    return re.sub(r"^(\d+(?=[.)])|(?=[-+#]))", r"\1\\", _markdown_text(line))


def to_markdown(table: Printed) -> str:
    left = [column.is_words for column in table.columns]
    headings = [f"{column.heading} {column.group}" for column in table.columns]
    cells = zip(*(column.cells for column in table.columns), strict=True)
    rows = [list(map(_markdown_text, row)) for row in [headings, *cells]]
    rows.insert(1, [":--" if is_left else "--:" for is_left in left])
    lines = [f"| {line} |" for line in text.aligned(rows, left, " | ")] if table.columns else []
    remarks = [*printed.legend(table.columns), *table.findings, *table.notes, table.conditions]
    parts = [_paragraph(table.title), "\n".join(lines), *map(_paragraph, remarks)]
    return "\n\n".join(filter(None, parts)) + "\n"
