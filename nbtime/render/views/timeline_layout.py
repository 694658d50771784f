"""Where a timeline's spans go, and their colours and labels, for the figure and the canvas."""

import json
import re
from dataclasses import dataclass
from typing import Any

from nbtime import units
from nbtime.render.views.blocks import PALETTE
from nbtime.results.timeline import HOST, Interval, Timeline, by_track

#: What the colours stand for, in the legend's order, each with its place in the palette.
CATEGORIES = {
    "forward": 0,
    "backward": 1,
    "optimizer": 2,
    "data, loss, etc.": 3,
    "region": 7,
    "other": 5,
    "profiling": 6,
}
_BY_KIND = {
    "module": "forward",
    "method": "forward",
    "shared": "forward",
    "optimizer": "optimizer",
    "phase": "data, loss, etc.",
    "region": "region",
    "overhead": "profiling",
}
#: Boxes are opaque and pale, so that one dark ink reads on them under any theme.
WHITE_SHARE, BOX_INK = 0.45, "#16191d"
#: What a canvas is given. The bytes are roughly those of 20,000 spans.
CANVAS_LEVELS, CANVAS_BYTES, _SPAN_BYTES = 32, 400_000, 20


@dataclass
class Band:
    """One track's part of the picture."""

    title: str
    end_s: float
    #: The spans at each depth, outermost first.
    levels: list[list[Interval]]


def track_name(track: str) -> str:
    return "CPU" if track == HOST else track


def bands(timeline: Timeline, max_levels: int) -> list[Band]:
    found = []
    for track, rows in by_track(timeline).items():
        by_depth: dict[int, list[Interval]] = {}
        for row in rows:
            if row.kind != "run":
                by_depth.setdefault(row.depth, []).append(row)
        levels = [by_depth[depth] for depth in sorted(by_depth)]
        end_s = max(row.end_s for row in rows)
        title = f"{units.clip(units.printable(track_name(track)), 40)} · {units.seconds(end_s)}"
        if hidden := len(levels[max_levels:]):
            title += f" · {units.plural(hidden, 'deeper level')} not drawn"
        found.append(Band(title, end_s, levels[:max_levels] or [[]]))
    return found


def category(row: Interval) -> str:
    if row.kind == "kernel":
        return row.phase or "other"
    return "backward" if row.phase == "backward" else _BY_KIND.get(row.kind, "other")


def labels(row: Interval) -> list[str]:
    """Ways to name a span on its box, longest first."""
    name = units.clip(units.printable(row.name), 160)
    if row.kind == "kernel":
        function = re.split(r"[<(]", name)[0].rpartition("::")[2].strip()
        return list(dict.fromkeys([name, function or name]))
    parts = name.split(".") if row.module else [name]
    # A number alone says little, so it keeps the name of its list.
    is_numbered = parts[-1].partition(" ")[0].isdigit()
    short = ".".join(parts[-2:] if is_numbered else parts[-1:])
    kind = units.clip(units.printable(row.type or ""), 60)
    return list(dict.fromkeys([f"{name}  {kind}".rstrip(), f"{short}  {kind}".rstrip(), short]))


def pale(colour: str) -> str:
    channels = (round(c + (255 - c) * WHITE_SHARE) for c in bytes.fromhex(colour[1:]))
    return "#" + bytes(channels).hex()


def _style(row: Interval) -> list[Any]:
    """All that the canvas knows of a span but its times: category, name, details and labels."""
    kind = {"phase": "", "shared": "shared kernel"}.get(row.kind, row.kind)
    details = dict.fromkeys(filter(None, (row.type, kind, row.phase)))
    name, detail = (units.clip(units.printable(t), 160) for t in (row.name, " · ".join(details)))
    return [category(row), name, detail, labels(row)]


def _identity(row: Interval) -> tuple[str | None, ...]:
    return row.name, row.kind, row.phase, row.type


def canvas_data(timeline: Timeline) -> dict[str, Any]:
    """The longest spans that fit in `CANVAS_BYTES`, as timeline.js reads them."""
    laid_out = bands(timeline, CANVAS_LEVELS)
    rows = [row for band in laid_out for level in band.levels for row in level]
    rows.sort(key=lambda row: (-row.duration_s, row.depth))
    styles: list[list[Any]] = []
    numbers: dict[tuple[str | None, ...], int] = {}
    chosen: set[int] = set()
    size = 0
    for row in rows:
        if size >= CANVAS_BYTES:
            break
        if _identity(row) not in numbers:
            numbers[_identity(row)] = len(styles)
            styles.append(_style(row))
            size += len(json.dumps(styles[-1]))
        size += _SPAN_BYTES
        chosen.add(id(row))

    def packed(level: list[Interval]) -> list[int]:
        """For each span: nanoseconds since the one before it ended, its own, and its style."""
        found, last_end = [], 0
        for row in level:
            if id(row) in chosen:
                start, end = round(row.start_s * 1e9), round(row.end_s * 1e9)
                found += [start - last_end, end - start, numbers[_identity(row)]]
                last_end = end
        return found

    left_out, used = rows[len(chosen) :], {style[0] for style in styles}
    return {
        "total": max(round(timeline.total_s * 1e9), 1),
        "ink": BOX_INK,
        "colours": [[name, pale(PALETTE[i])] for name, i in CATEGORIES.items() if name in used],
        "styles": styles,
        "bands": [
            {"title": b.title, "end": round(b.end_s * 1e9), "levels": list(map(packed, b.levels))}
            for b in laid_out
        ],
        "omission": _omission(left_out) if left_out else "",
    }


def _omission(left_out: list[Interval]) -> str:
    return (
        f"Not drawn here: {units.plural(len(left_out), 'span')} of "
        f"{units.seconds(left_out[0].duration_s)} or less. Save a .trace.json file to see them "
        "in Perfetto."
    )
