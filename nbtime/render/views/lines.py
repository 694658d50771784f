"""What the line table says."""

from nbtime import units
from nbtime.render.views import blocks, passages
from nbtime.render.views.blocks import Selection, Sentences, View
from nbtime.results import grid
from nbtime.results.lines import LineTable
from nbtime.results.sweep import Sweep

MAX_VARIANTS = 4


def _headline(table: LineTable) -> list[str]:
    if not table.total_s:
        return []
    row = passages.by_self_time(table.rows)[0]
    function = passages.function_name(table, row)
    text = f"Costliest line: {passages.place(row)}" + (f" in {function}" if function else "")
    text += f", {units.percent(row.self_s / table.total_s)} in self time"
    if row.backward_self_s and row.backward_self_s > row.forward_self_s:
        text += ", most of it backward"
    if row.calls > 1:
        text += f", over {units.count(row.calls)} calls"
    if table.outside_s >= passages.CHEAP_SHARE * table.total_s:
        text += f"; {units.percent(table.outside_s / table.total_s)} belongs to no line of yours"
    return [text + "."]


def _facts(table: LineTable) -> list[str]:
    clock = " on the device" if table.device_times else ""
    facts = [units.plural(table.runs, "run"), f"{units.seconds(table.total_s)} charged{clock}"]
    runs = {"observed": table.observed_s, "unobserved": table.unobserved_s}
    known = [f"{units.seconds(s)} {word}" for word, s in runs.items() if s is not None]
    return [*facts, ", ".join(known)] if known else facts


def lines_view(table: LineTable, is_part: bool = False) -> View:
    facts = [] if is_part else blocks.conditions(table)
    shown = View("Lines", facts + _facts(table), [], table.notes)
    if table.rows:
        shown.blocks += [Sentences(_headline(table)), passages.source(table)]
    if is_part:
        blocks.listed_by(shown, ".lines.to_dataframe()")
    return shown


def sweep_lines(sweep: Sweep, selection: Selection) -> list[View]:
    """Each variant's lines at the point that is read out, or else at the last."""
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
