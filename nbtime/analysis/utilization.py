"""Whether a device is busy and, if not, what it waits for."""

from nbtime import units
from nbtime.results.activity import Activity, IdleCause, Stall

#: A device is busy from this share on.
BUSY = 0.8
#: A stall that is not the main cause is named from this share of the run on.
NOTABLE_STALL = 0.05


def call_name(stall: Stall) -> str:
    return stall.call.removeprefix("aten::")


def line_name(stall: Stall) -> str:
    return f"{stall.line.file}:{stall.line.line}" if stall.line else ""


def _describe(stall: Stall) -> str:
    where = f" in {stall.name}" if stall.model else ""
    where += " (backward)" if stall.phase == "backward" else ""
    return call_name(stall) + where + (f", at {line_name(stall)}" if stall.line else "")


def main_cause(activity: Activity, idle_s: float) -> IdleCause:
    """The main cause of idle time.

    The profiler slows the host but not data loading, so that is compared with `idle_s`.
    """
    causes = activity.idle_by_cause
    if causes.get("data", 0.0) >= idle_s / 2:
        return "data"
    return max(causes, key=causes.__getitem__, default="launch")


def sentences(activity: Activity, unobserved_s: float | None) -> list[str]:
    """Says whether the device is busy and, if not, why.

    `unobserved_s` is a run without the profiler, which would add idle time of its own.
    """
    profiled_s = activity.kernel_s + activity.idle_s
    run_s = unobserved_s or profiled_s
    if not run_s:
        return []
    if not activity.kernel_s:
        return ["The device ran no kernel."]
    kernels = f"kernels run for {units.seconds(activity.kernel_s)}"
    if activity.kernel_s <= run_s:
        kernels += f", {units.percent(activity.kernel_s / run_s)} of the time"
    else:
        kernels += f" under the profiler, and a run takes {units.seconds(run_s)} without it"
    is_busy = activity.kernel_s >= BUSY * run_s
    cause = None if is_busy else main_cause(activity, run_s - activity.kernel_s)
    worst = activity.stalls[0] if activity.stalls else None
    if cause == "sync" and worst:
        return [f"The device is stalled by {_describe(worst)}: {kernels}."]
    verdict = {
        None: "is busy",
        "data": "waits for data",
        "queued": "pauses between kernels that are already launched",
    }.get(cause, "waits for the CPU to launch kernels")
    found = [f"The device {verdict}: {kernels}."]
    if worst and worst.idle_s >= NOTABLE_STALL * profiled_s:
        found.append(f"It is also stalled by {_describe(worst)}.")
    return found
