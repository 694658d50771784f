"""What the line table says."""

from nbtime.render.views.blocks import Table, View
from nbtime.results.lines import LineTable


def lines_view(table: LineTable, is_part: bool = False) -> View:
    raise NotImplementedError


def source_table(table: LineTable) -> Table:
    raise NotImplementedError
