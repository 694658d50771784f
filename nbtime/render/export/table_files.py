"""A table as a .csv, .md or .tex file."""

from nbtime import units
from nbtime.render.export.latex import latex_table
from nbtime.render.tables import listings, quantities, tabulation, text_tables
from nbtime.render.tables.fields import Field
from nbtime.render.views.blocks import Selection
from nbtime.results import csv_text
from nbtime.results.base import Record, Result
from nbtime.results.sweep import Sweep


def _in_unit(record: Record, times: set[str], unit: str) -> Record:
    converted = {}
    for key, value in record.items():
        if key in times:
            key = csv_text.time_column(key, unit)
            value = None if value is None else value / units.TIME_UNITS[unit]
        converted[key] = value
    return converted


def _picked(row: listings.ListedRow, named: list[Field]) -> Record:
    return {field.key: row.record.get(field.key, row.shown.get(field.key)) for field in named}


def _csv(result: Result, selection: Selection) -> str:
    depth = selection.depth
    listing, named = listings.chosen(result, selection, depth, for_people=False)
    if named:
        named = tabulation.for_records(result, listing, named, selection)
    records = [_picked(row, named) if named else row.record for row in listing.rows]
    if selection.unit not in (None, "s"):
        times = {field.key for field in listing.fields() if field.quantity in quantities.TIMES}
        records = [_in_unit(record, times, selection.unit or "s") for record in records]
    labels = [*result.axes, "variant", "error"] if isinstance(result, Sweep) else []
    return text_tables.for_spreadsheets(records, labels)


def content(result: Result, selection: Selection, caption: bool, suffix: str) -> str:
    if suffix == ".csv":
        return _csv(result, selection)
    table = tabulation.table_of(result, selection, caption)
    if suffix == ".md":
        return text_tables.to_markdown(table)
    return latex_table.to_latex(table, selection.size[0] if selection.size else None)
