"""Timelines made by hand, and a short way to write one down."""

from nbtime.results.timeline import Interval, Timeline
from tests.zoo import MS

HOSTILE = "</script><b>'x\"</b> $a_b$ 50%"


def _in_ms(seconds):
    return f"{round(seconds / MS, 2):g}"


def outline(timeline, track="host", with_overhead=False):
    """A line for each span: its name, indented by depth, then start+duration in milliseconds."""
    return [
        f"{'  ' * row.depth}{row.name} {_in_ms(row.start_s)}+{_in_ms(row.duration_s)}"
        for row in timeline.rows
        if row.track == track and (with_overhead or row.kind != "overhead")
    ]


def span(name, start_ms, ms, depth, kind="module", track="host", **fields):
    times = {"start_s": start_ms * MS, "duration_s": ms * MS}
    return Interval(name=name, kind=kind, track=track, depth=depth, **times, **fields)


def step():
    """100 ms on the host and a device."""
    forward = {"model": "model", "phase": "forward"}
    rows = [
        span("run", 0, 80, 0, "run"),
        span(HOSTILE, 0, 40, 1, "region"),
        span("model", 40, 20, 1, module="", type="Net", **forward),
        span("model.layers.0", 45, 10, 2, module="layers.0", type="Linear", **forward),
        span("backward", 60, 20, 1, "backward", phase="backward"),
        span("run", 0, 100, 0, "run", "cuda:0"),
        span("model", 40, 60, 1, track="cuda:0", module="", type="Net", **forward),
    ]
    return Timeline(rows=rows, environment={"device": "cuda:0", "torch": "2"})


def generation(tokens, layers=9):
    """Each token takes 1 ms, and its layer number i takes i + 1 hundredths of that."""
    rows = [span("run", 0, tokens, 0, "run")]
    for token in range(tokens):
        rows.append(span("model", token, 1, 1))
        rows += [span(f"model.{i}", token + i / 10, (i + 1) / 100, 2) for i in range(layers)]
    return Timeline(rows=rows)
