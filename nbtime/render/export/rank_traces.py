"""The timelines of a gathered result: as one trace, and as a folder for Holistic Trace Analysis."""

import itertools
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from nbtime.errors import UsageError
from nbtime.render.export import targets, trace
from nbtime.results.base import PathLike, Result
from nbtime.results.sweep import Sweep, SweepCell
from nbtime.results.timeline import HOST, Timeline
from nbtime.results.tree_sweep import TreeCell, TreeSweep

#: Each rank's process and its threads have their numbers within a range of this size.
_NUMBERS_PER_RANK = 1000
_ALIGNMENT = "The ranks are aligned by their machines' system clocks, which may differ."


def timelines(result: Result) -> dict[int, Timeline]:
    """For each rank of a gathered result, the timeline that it measured last."""
    if not isinstance(result, Sweep | TreeSweep) or result.rank_axis is None:
        return {}
    cells: Sequence[SweepCell | TreeCell] = result.cells
    return {
        int(cell.point[result.rank_axis]): cell.result.timeline
        for cell in cells
        if cell.result and cell.result.timeline
    }


def _events(by_rank: dict[int, Timeline]) -> Iterator[tuple[int, list[trace.Event]]]:
    first = min((t.started_s for t in by_rank.values() if t.started_s is not None), default=0.0)
    for rank, timeline in by_rank.items():
        after_s = 0.0 if timeline.started_s is None else timeline.started_s - first
        process = (rank + 1) * _NUMBERS_PER_RANK
        order = trace.metadata("process_sort_index", process, 0, sort_index=rank)
        yield rank, [*trace.events(timeline, process, f"rank {rank}", after_s), order]


def dumps(result: Result) -> str:
    every = [event for _, events in _events(timelines(result)) for event in events]
    about = {**result.environment, "source": result.source, "notes": [*result.notes, _ALIGNMENT]}
    return trace.document(every, about)


def _as_kineto(events: list[trace.Event]) -> Iterator[trace.Event]:
    """The events with the categories and streams of Kineto, which Holistic Trace Analysis needs."""
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    correlations = itertools.count(1)
    for event in events:
        if event["ph"] != "X":
            yield event
        elif event["cat"] == "kernel":
            stream = int(tracks[event["tid"]].rpartition(" ")[2])
            known = {**event["args"], "stream": stream, "correlation": next(correlations)}
            yield {**event, "args": known}
        elif tracks[event["tid"]] != HOST:
            yield {**event, "cat": "gpu_user_annotation"}
        else:
            name = "ProfilerStep#0" if event["cat"] == "run" else event["name"]
            yield {**event, "cat": "user_annotation", "name": name}


def is_folder(result: Result, path: PathLike) -> bool:
    """Whether the path asks for a folder of traces, as one with no suffix does."""
    is_gathered = isinstance(result, Sweep | TreeSweep) and result.rank_axis is not None
    if not (is_gathered and isinstance(path, str | os.PathLike)):
        return False
    return os.fspath(path).endswith(("/", os.sep)) or not Path(path).suffix


def write_folder(result: Result, path: PathLike) -> None:
    by_rank, folder = timelines(result), Path(path).expanduser()
    refusal = f"Cannot save to {os.fspath(path)!r}"
    if not by_rank:
        problem = "a name with no suffix is a folder of timelines, and this result has none"
        raise UsageError(f"{refusal}: {problem}. Measure with --timeline (timeline=True).")
    names = {rank: f"rank-{rank}.json" for rank in by_rank}
    if folder.is_file() or not folder.absolute().parent.is_dir():
        problem = "it is a file" if folder.is_file() else f"{folder.parent} does not exist"
        raise UsageError(f"{refusal}: {problem}.")
    present = {file.name for ending in ("*.json", "*.gz") for file in folder.glob(ending)}
    if others := sorted(present - set(names.values())):
        problem = f"it already holds {others[0]}, which would be mistaken for a rank's trace"
        raise UsageError(f"{refusal}: {problem}. Name a new folder.")
    folder.mkdir(exist_ok=True)
    for rank, events in _events(by_rank):
        # It looks for the rank as text, with the usual spaces.
        whole = {"distributedInfo": {"rank": rank}, "traceEvents": list(_as_kineto(events))}
        targets.write(targets.check(folder / names[rank]), json.dumps(whole) + "\n")
