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
    "launch": "waiting for the CPU to launch kernels",
    "data": "waiting for data",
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
    return blocks.table(
        ACTIVITY, rows, "Calls that wait for the device", MAX_STALLS, is_folded=True
    )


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
    return blocks.table(ACTIVITY, rows, "Busy and idle time by module", MAX_PLACES, is_folded=True)


def _activity_view(activity: Activity, verdict: list[str]) -> View:
    causes = [
        f"{units.seconds(seconds)} {_CAUSES[cause]}"
        for cause, seconds in activity.idle_by_cause.items()
    ]
    whole = units.seconds(activity.kernel_s + activity.idle_s)
    times = (
        f"busy for {units.seconds(activity.kernel_s)} and idle for {units.seconds(activity.idle_s)}"
    )
    facts = [f"{whole} under the profiler, which slows the CPU", times]
    answer, *more = verdict or [f"Under the profiler, the device is {facts.pop()}."]
    more += [f"Idle time: {', '.join(causes)}."] if causes else []
    shown = View("Device", facts, [Sentences(more)], headline=answer)
    shown.blocks += [table for table in (_stalls(activity), _places(activity)) if table.rows]
    blocks.listed_by(shown, None)
    return shown


def breaks_fact(breaks: list[GraphBreak]) -> str:
    return units.plural(len(breaks), "graph break") if breaks else "no graph breaks"


def breaks_table(breaks: list[GraphBreak]) -> Table:
    rows = [{"line": one.place, "code": one.code, "reason": one.reason} for one in breaks]
    table = blocks.table(GRAPH_BREAK, rows, "Graph breaks", MAX_BREAKS)
    table.full_listing = ".graph_breaks"
    return table


def profiler_parts(result: Timing | ModuleTree) -> list[View]:
    parts = []
    if activity := result.activity:
        # A tree has the verdict under its own headline.
        verdict = (
            utilization.sentences(activity, result.median) if isinstance(result, Timing) else []
        )
        parts.append(_activity_view(activity, verdict))
    if result.lines:
        parts.append(lines_view(result.lines, is_part=True))
    if result.timeline:
        parts.append(timeline_view(result.timeline, is_part=True))
    return parts
