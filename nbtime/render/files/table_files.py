"""A table as a .csv, .md or .tex file."""

from nbtime.render.files import tables
from nbtime.render.views import blocks, kinds
from nbtime.render.views import sweep as sweep_views
from nbtime.render.views.blocks import Selection
from nbtime.results.base import Result
from nbtime.results.sweep import Sweep


def content(result: Result, selection: Selection, caption: bool, suffix: str) -> str:
    if suffix == ".csv":
        return tables.to_csv(result.to_records())
    remarks = sweep_views.findings(result, selection) if isinstance(result, Sweep) else []
    conditions = list(filter(None, [blocks.caption(result)])) if caption else []
    write = tables.to_markdown if suffix == ".md" else tables.to_latex
    return write(kinds.full_table(result), [*remarks, *result.notes, *conditions])
