"""What a tree's graph breaks say."""

from nbtime import units
from nbtime.render.views import blocks
from nbtime.render.views.blocks import Table
from nbtime.results.graph_breaks import GraphBreak

MAX_BREAKS = 20


def breaks_fact(breaks: list[GraphBreak]) -> str:
    return units.plural(len(breaks), "graph break") if breaks else "no graph breaks"


def breaks_table(breaks: list[GraphBreak]) -> Table:
    rows = [{"line": one.place, "code": one.code, "reason": one.reason} for one in breaks]
    table = blocks.table(rows, "line,code,reason", "Graph breaks", MAX_BREAKS)
    table.full_listing = ".graph_breaks"
    table.widths = {"code": 36, "reason": 100}
    return table
