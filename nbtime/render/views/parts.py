"""Parts that several views share: device activity, graph breaks, lines and the timeline."""

from nbtime import units
from nbtime.analysis import folding, utilization
from nbtime.render.views import blocks
from nbtime.render.views.blocks import Sentences, Table, View
from nbtime.render.views.lines import lines_view
from nbtime.render.views.timeline import timeline_view
from nbtime.results.activity import Activity, Use
from nbtime.results.base import Record
from nbtime.results.columns import ACTIVITY, GRAPH_BREAK
from nbtime.results.graph_breaks import GraphBreak
from nbtime.results.operators import RowKey
from nbtime.results.timing import Timing
from nbtime.results.tree import ModuleTree

MAX_PLACES, MAX_STALLS = 20, 5
_CAUSES = {
    "launch": "for launches",
    "data": "for data",
    "sync": "after synchronizing",
    "queued": "between queued kernels",
}
MAX_BREAKS = 20


def _stalls(activity: Activity) -> Table:
    rows = [
        {
            "call": utilization.call_name(stall),
            "module": stall.name + (" (backward)" if stall.phase == "backward" else ""),
            "line": utilization.line_name(stall),
            "code": stall.line and stall.line.code,
            "calls": stall.calls,
            "waited_s": stall.waited_s,
            "stall_idle_s": stall.idle_s,
        }
        for stall in activity.stalls
    ]
    return blocks.table(ACTIVITY, rows, "Synchronizing calls", MAX_STALLS, is_folded=True)


def _places(activity: Activity) -> Table:
    by_row: dict[RowKey, list[Use]] = {}
    for use in activity.uses:
        by_row.setdefault(use.row_key, []).append(use)
    rows = []
    for uses in sorted(by_row.values(), key=lambda uses: -sum(u.kernel_s + u.idle_s for u in uses)):
        row: Record = {"module": uses[0].name}
        backward = [use for use in uses if use.phase == "backward"]
        for name in ("kernel_s", "idle_s"):
            row[name] = sum(getattr(use, name) for use in uses)
            row[f"backward_{name}"] = folding.add(getattr(use, name) for use in backward)
        rows.append(row)
    return blocks.table(ACTIVITY, rows, "Busy and idle, by self time", MAX_PLACES, is_folded=True)


def _activity_view(activity: Activity) -> View:
    causes = [
        f"{units.seconds(seconds)} {_CAUSES[cause]}"
        for cause, seconds in activity.idle_by_cause.items()
    ]
    whole = units.seconds(activity.kernel_s + activity.idle_s)
    facts = [
        f"{whole} under the profiler, which slows the host",
        f"{units.seconds(activity.kernel_s)} busy",
        f"{units.seconds(activity.idle_s)} idle",
    ]
    shown = View(
        "Device", facts, [blocks.Sentences([f"Idle {', '.join(causes)}."])] if causes else []
    )
    shown.blocks += [table for table in (_stalls(activity), _places(activity)) if table.rows]
    return shown


def breaks_fact(breaks: list[GraphBreak]) -> str:
    return units.plural(len(breaks), "graph break") if breaks else "no graph breaks"


def breaks_table(breaks: list[GraphBreak]) -> Table:
    rows = [{"line": one.place, "code": one.code, "reason": one.reason} for one in breaks]
    table = blocks.table(GRAPH_BREAK, rows, "Graph breaks", MAX_BREAKS)
    table.full_listing = ".graph_breaks"
    return table


def profiler_parts(result: Timing | ModuleTree) -> list[View]:
    parts = [_activity_view(result.activity)] if result.activity else []
    for part in parts:
        blocks.listed_by(part, None)
    if result.activity and isinstance(result, Timing):  # A tree has this in its headline.
        parts[0].blocks.insert(0, Sentences(utilization.sentences(result.activity, result.median)))
    if result.lines:
        parts.append(lines_view(result.lines, is_part=True))
    if result.timeline:
        parts.append(timeline_view(result.timeline, is_part=True))
    return parts
