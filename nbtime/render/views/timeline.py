"""The view of a timeline."""

import dataclasses
from collections import Counter, defaultdict
from dataclasses import dataclass

from nbtime import units
from nbtime.render.views import blocks
from nbtime.render.views.blocks import Picture, Selection, Table, View
from nbtime.render.views.timeline_layout import track_name
from nbtime.results import grid
from nbtime.results.base import Result
from nbtime.results.columns import SPAN, Column
from nbtime.results.comparison import Comparison
from nbtime.results.sweep import Sweep
from nbtime.results.timeline import HOST, Interval, Timeline, by_track
from nbtime.results.timing import Timing
from nbtime.results.tree import ModuleTree
from nbtime.results.tree_sweep import TreeSweep

MAX_NAMES = 8


@dataclass(frozen=True)
class ZoomablePicture(Picture):
    """A timeline's picture, which a zoomable canvas replaces where scripts run."""

    result: Timeline


def timeline_in(result: Result) -> Timeline | None:
    """The timeline that a result is or has. A comparison's is that of its later result."""
    if isinstance(result, Comparison):
        return timeline_in(result.after)
    if isinstance(result, Timing | ModuleTree | Sweep | TreeSweep):
        return result.timeline
    return result if isinstance(result, Timeline) else None


def _headline(timeline: Timeline, has_device: bool) -> str:
    """The run's time, and the outermost name that has most of it on the CPU."""
    text = f"One profiled run takes {units.seconds(timeline.total_s)}"
    rows = [r for r in timeline.rows if r.track == HOST and r.kind not in ("run", "overhead")]
    outermost = min((row.depth for row in rows), default=0)
    times: Counter[str] = Counter()
    for row in rows:
        if row.depth == outermost:
            is_backward = row.phase == "backward" and row.kind != "backward"
            times.update({row.name + (" (backward)" if is_backward else ""): row.duration_s})
    for name, seconds in times.most_common(1):
        text += f"; {'on the CPU, ' if has_device else ''}{units.clip(name, 60)} takes the most, "
        text += f"{units.seconds(seconds)} in all"
    return text + "."


def timeline_view(timeline: Timeline, is_part: bool = False) -> View:
    tracks = by_track(timeline)
    facts = [units.plural(len(timeline.rows), "span")]
    facts += [] if is_part else blocks.conditions(timeline)
    answer = _headline(timeline, has_device=len(tracks) > 1)
    shown = View("Timeline", facts, [], list(timeline.notes), headline=answer)
    if all(row.kind in ("run", "overhead") for row in timeline.rows):
        nothing = "The run called no module, optimizer or backward pass that nbtime can see."
        shown.blocks.append(blocks.Sentences([nothing]))
        return shown
    names = units.listing(list(map(track_name, tracks)))
    description = f"The spans of one run over time, on {names}"
    shown.blocks += [ZoomablePicture(timeline, Selection(), description), _longest(timeline)]
    if any(track != HOST and rows[0].kind == "run" for track, rows in tracks.items()):
        facts.append("a span on a device includes any time that the device was idle")
    return shown


def sweep_timeline(sweep: Sweep, selection: Selection) -> list[View]:
    """The timeline measured last among the cells shown, if there is one."""
    where = dict(selection.where)
    if sweep.x and selection.at is not None:
        where[sweep.x] = selection.at
    for cell in reversed(sweep.cells):
        if cell.timing and cell.timing.timeline and grid.within(cell.point, where):
            shown = timeline_view(cell.timing.timeline, is_part=True)
            shown.title += f" of {cell.variant}" if len(sweep.variants) > 1 else ""
            shown.title += f" at {grid.describe(cell.point)}" if cell.point else ""
            return [shown]
    return []


def _longest(timeline: Timeline) -> Table:
    """The names with the most time on any track, in the order in which they first run."""
    groups: dict[tuple[str, str | None], dict[str, list[Interval]]] = {}
    for row in timeline.rows:
        if row.kind != "run":
            alike = groups.setdefault((row.name, row.phase), defaultdict(list))[row.track]
            is_nested = alike and row.depth > alike[-1].depth and row.start_s < alike[-1].end_s
            if not is_nested:
                alike.append(row)
    totals = {
        key: {track: sum(row.duration_s for row in rows) for track, rows in tracks.items()}
        for key, tracks in groups.items()
    }
    longest = set(sorted(totals, key=lambda key: -max(totals[key].values()))[:MAX_NAMES])
    lines = []
    for (name, phase), tracks in groups.items():
        if (name, phase) in longest:
            rows = next(iter(tracks.values()))
            times = {_track_column(track): s for track, s in totals[name, phase].items()}
            first = {"name": name, "phase": phase, "spans": len(rows), "first_at": rows[0].start_s}
            lines.append(first | times)
    return blocks.table(SPAN, lines, "What takes the most time", is_folded=True)


def _track_column(track: str) -> Column:
    return dataclasses.replace(SPAN["duration_s"], title=f"on {track_name(track)}")
