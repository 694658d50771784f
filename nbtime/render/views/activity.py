"""What a device's busy and idle times say."""

from nbtime import units
from nbtime.analysis import utilization
from nbtime.render.views import blocks
from nbtime.render.views.blocks import Table, View
from nbtime.results.activity import Activity, Use
from nbtime.results.operators import RowKey

MAX_PLACES, MAX_STALLS = 20, 5
_CAUSES = {
    "launch": "for launches",
    "data": "for data",
    "sync": "after synchronizing",
    "queued": "between queued kernels",
}


def _stalls(activity: Activity) -> Table:
    rows = [
        {
            "call": utilization.call_name(stall),
            "module": stall.name + (" (backward)" if stall.phase == "backward" else ""),
            "line": utilization.line_name(stall),
            "code": stall.line.code if stall.line else "",
            "calls": units.count(stall.calls),
            "host waited": units.seconds(stall.waited_s),
            "device idle": units.seconds(stall.idle_s),
        }
        for stall in activity.stalls
    ]
    shown = blocks.table(rows, "call,module,line,code", "Synchronizing calls", MAX_STALLS, True)
    shown.widths = {"code": 44}
    return shown


def _places(activity: Activity) -> Table:
    by_row: dict[RowKey, list[Use]] = {}
    for use in activity.uses:
        by_row.setdefault(use.row_key, []).append(use)
    has_backward = any(use.phase == "backward" for use in activity.uses)
    rows = []
    for uses in sorted(by_row.values(), key=lambda uses: -sum(u.kernel_s + u.idle_s for u in uses)):
        row = {"module": uses[0].name}
        for title, column in (("kernels", "kernel_s"), ("idle", "idle_s")):
            row[title] = units.seconds(sum(getattr(use, column) for use in uses))
            backward = [getattr(use, column) for use in uses if use.phase == "backward"]
            if has_backward:
                row[f"{title} in backward"] = units.seconds(sum(backward) if backward else None)
        rows.append(row)
    return blocks.table(rows, "module", "Busy and idle, by self time", MAX_PLACES, is_folded=True)


def activity_view(activity: Activity) -> View:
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
