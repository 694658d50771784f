"""The view of a tuning: the speed-up, the kept changes, and their code."""

import collections

from nbtime import units
from nbtime.render.views import blocks
from nbtime.render.views.blocks import Block, Snippet, View
from nbtime.results.columns import TUNING
from nbtime.results.tuning import SLOWER, ChangeRow, Tuning

#: A smaller one-time cost is lost in the noise of a first call.
MIN_ONE_TIME_S = 0.1
MAX_TITLE, MAX_NAMED = 60, 3
_ORDER = ("no gain", "inexact", "failed", "not tried", "not applicable")
_COUNTED = {"not applicable": "that do not apply", "not tried": "not tried"}


def headline(tuning: Tuning) -> str:
    gain = f"{units.ratio(tuning.speedup)} faster"
    if not tuning.code:
        was_tried = any(row.title for row in tuning.rows if row.status in _ORDER[:3])
        what = "No change was kept" if was_tried else "No change was tried"
        return f"{what}: {units.seconds(tuning.before_s)} per call" if tuning.before_s else what
    if tuning.after_s is None:
        return f"About {gain} so far"
    return f"{units.seconds(tuning.before_s)} → {units.seconds(tuning.after_s)}, {gain}"


def _one_time(row: ChangeRow) -> str:
    if (row.one_time_s or 0.0) < max(MIN_ONE_TIME_S, row.time_s or 0.0):
        return ""
    repaid = f", repaid in {units.plural(row.repaid_after, 'call')}" if row.repaid_after else ""
    return units.seconds(row.one_time_s) + repaid


def _kept(tuning: Tuning) -> Block:
    rows: list[dict[str, object]] = [{"kept": "as written", "time_s": tuning.before_s}]
    for row in tuning.applied:
        figures = {name: getattr(row, name) for name in ("time_s", "speedup", "error")}
        rows.append({"kept": f"+ {row.title}", **figures, "one_time": _one_time(row)})
    return blocks.table(TUNING, rows)


def _others(tuning: Tuning, as_text: bool) -> list[Block]:
    others = sorted(
        (r for r in tuning.rows if r.status != "kept"), key=lambda r: _ORDER.index(r.status)
    )
    tried = [row for row in others if row.status not in _COUNTED]
    parts = [f"{row.title or row.change} ({_briefly(row)})" for row in tried[:MAX_NAMED]]
    parts += [f"{len(tried) - MAX_NAMED} more"] if tried[MAX_NAMED:] else []
    late = [row.change for row in others if row.status == "not tried" and "budget" in row.reason]
    parts += [f"{units.listing(late)} (out of time)"] if late else []
    counts = collections.Counter(
        r.status for r in others if r not in tried and r.change not in late
    )
    parts += [f"{count} {_COUNTED[status]}" for status, count in counts.items()]
    rows = [
        {"change": row.change, "title": row.title, "status": row.status, "reason": row.reason}
        for row in others
    ]
    title = f"Not kept: {', '.join(parts)}".replace(
        "1 that do not", "1 that does not", counts["not applicable"] == 1
    )
    table = blocks.table(TUNING, rows, title, is_folded=bool(tuning.code))
    if as_text and tuning.code:
        table.title, table.is_in_text = f"{title}; .to_records() has the reasons", False
    elif not tuning.code:
        table.title = ""
    return [table] if rows else []


def _briefly(row: ChangeRow) -> str:
    if row.status == "inexact" and row.speedup and row.speedup < SLOWER:
        return f"{units.ratio(1 / row.speedup)} slower"
    if row.status == "inexact":
        gain = f"{units.ratio(row.speedup)} faster, but " if "faster" in row.reason else ""
        return gain + (f"error {units.relative_error(row.error)}" if row.error else "wrong results")
    return row.reason if row.reason.endswith("× slower") else row.status


def tuning_view(tuning: Tuning, as_text: bool = False) -> View:
    facts = blocks.conditions(tuning)
    if tuning.code and tuning.error is not None:
        facts.append(f"error {units.relative_error(tuning.error)}")
    source = tuning.source or ""
    is_statement = "\n" not in source and "lambda" not in source  # A lambda's is its whole line.
    title = source if is_statement and len(source) <= MAX_TITLE else ""
    shown = View(title, facts, [], tuning.notes, bool(tuning.code), headline(tuning))
    shown.blocks += [_kept(tuning)] if tuning.code else []
    shown.blocks += _others(tuning, as_text)
    if tuning.code:
        caption = "Paste this above your loop, or call .apply() on the result."
        shown.blocks.append(Snippet(caption, tuning.code.rstrip()))
    return shown
