"""A timeline in the Chrome trace format, which Perfetto reads."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from nbtime.results.timeline import Interval, Timeline, by_track

#: An eighth of a microsecond is exact both in binary and in nanoseconds. So a slice stays inside
#: its parent however a reader adds `ts` and `dur`.
TICKS_PER_MICROSECOND = 8
Event = dict[str, Any]


def dumps(timeline: Timeline) -> str:
    about = {**timeline.environment, "source": timeline.source, "notes": timeline.notes}
    return document(list(events(timeline, process=1, name="nbtime")), about)


def document(every_event: list[Event], about: dict[str, Any]) -> str:
    whole = {"traceEvents": every_event, "displayTimeUnit": "ms", "otherData": about}
    return json.dumps(whole, separators=(",", ":")) + "\n"


def events(timeline: Timeline, process: int, name: str, after_s: float = 0.0) -> Iterator[Event]:
    """One process, with a thread for each track. Its run starts `after_s` into the trace."""
    yield metadata("process_name", process, 0, name=name)
    offset = _ticks(after_s)
    # Readers take the thread with its process's number for the main one.
    for thread, (track, rows) in enumerate(by_track(timeline).items(), process + 1):
        yield metadata("thread_name", process, thread, name=track)
        yield metadata("thread_sort_index", process, thread, sort_index=thread)
        for row, start, end in _slices(rows):
            known = {"type": row.type, "model": row.model, "module": row.module, "phase": row.phase}
            yield {
                "ph": "X",
                "name": row.name,
                "cat": row.kind,
                "pid": process,
                "tid": thread,
                "ts": (offset + start) / TICKS_PER_MICROSECOND,
                "dur": (end - start) / TICKS_PER_MICROSECOND,
                "args": {name: value for name, value in known.items() if value is not None},
            }


def metadata(about: str, process: int, thread: int, **values: object) -> Event:
    return {"ph": "M", "name": about, "pid": process, "tid": thread, "args": values}


def _slices(rows: Sequence[Interval]) -> Iterator[tuple[Interval, int, int]]:
    """Each span's ends in ticks. Rounding takes none out of its parent or into its neighbour."""
    enclosing: list[tuple[int, int]] = []
    earliest = 0
    for row in rows:
        while enclosing and enclosing[-1][0] >= row.depth:
            earliest = enclosing.pop()[1]
        start = max(_ticks(row.start_s), earliest)
        end = max(_ticks(row.end_s), start)
        if enclosing:
            latest = enclosing[-1][1]
            start, end = min(start, latest), min(end, latest)
        enclosing.append((row.depth, end))
        earliest = start
        yield row, start, end


def _ticks(seconds: float) -> int:
    return round(seconds * 1e6 * TICKS_PER_MICROSECOND)
