"""Tables as CSV, Markdown and LaTeX, in which the user's names stay text."""

import csv
import io
import re
from collections.abc import Sequence

from nbtime import units
from nbtime.render import text
from nbtime.render.views.blocks import Table
from nbtime.results.base import Record

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"},
    # After a row's end these would be read as its options.
    **{"[": "{[}", "]": "{]}", "*": "{*}"},
    **{"µ": r"$\mu$", "×": r"$\times$", "–": "--", "−": "$-$", "…": r"\ldots{}", "·": r"$\cdot$"},
}


def _csv_cell(value: object) -> object:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    risky = isinstance(value, str) and value.lstrip(" ").startswith(
        ("=", "+", "-", "@", "\t", "\r")
    )
    return f"'{value}" if risky else value


def to_csv(records: Sequence[Record]) -> str:
    columns = list(dict.fromkeys(name for record in records for name in record))
    file = io.StringIO()
    writer = csv.writer(file)
    writer.writerow(map(_csv_cell, columns))
    writer.writerows([_csv_cell(record.get(name)) for name in columns] for record in records)
    return file.getvalue()


def _markdown_text(cell: str) -> str:
    cell = re.sub(r"([\\`*_\[\]|$~])", r"\\\1", units.printable(cell))
    return cell.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def to_markdown(table: Table, remarks: Sequence[str]) -> str:
    left = [column in table.words for column in table.columns]
    rows = [[_markdown_text(cell.strip()) for cell in row] for row in [table.columns, *table.rows]]
    rows.insert(1, [":--" if is_left else "--:" for is_left in left])
    lines = [f"| {line} |" for line in text.aligned(rows, left, " | ")] if table.columns else []
    return "\n\n".join(["\n".join(lines), *map(_markdown_text, remarks)]).strip() + "\n"


def to_latex(table: Table, remarks: Sequence[str]) -> str:
    """A `tabular` that needs no package; the remarks go above it as comments."""

    def row(cells: Sequence[str]) -> str:
        escaped = (
            "".join(_LATEX.get(c, c) for c in units.printable(cell).strip()) for cell in cells
        )
        return " & ".join(escaped) + r" \\"

    layout = "".join("l" if column in table.words else "r" for column in table.columns) or "l"
    comments = ["% " + "".join(_LATEX.get(c, c) for c in units.printable(line)) for line in remarks]
    body = [r"\hline", row(table.columns), r"\hline", *map(row, table.rows), r"\hline"]
    return "\n".join([*comments, rf"\begin{{tabular}}{{{layout}}}", *body, r"\end{tabular}", ""])
