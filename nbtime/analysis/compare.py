"""Matching two results and judging what changed."""

from statistics import median
from typing import Any

from nbtime import units
from nbtime.analysis import folding
from nbtime.errors import UsageError
from nbtime.notes import Code, Note
from nbtime.results import grid
from nbtime.results.base import Result
from nbtime.results.comparison import Change, Comparison
from nbtime.results.sweep import Sweep
from nbtime.results.timing import Timing
from nbtime.results.tree import ModuleTree, Row, RowKey
from nbtime.stats import verdicts
from nbtime.stats.summary import Summary, summarize

#: A module is not called faster or slower for a change below this share of the whole tree, nor
#: below this time per call: its neighbours' effect on the caches moves it by as much.
MIN_SHARE = 0.01
MIN_SECONDS_PER_CALL = 20e-6
#: The most that a change common to all modules is put down to the machine.
MAX_DRIFT = 1.6
_CONDITIONS = {
    "device": "device",
    "device_name": "hardware",
    "threads": "thread count",
    "torch": "torch version",
}


def compare(before: Result, after: Result) -> Comparison:
    """What changed between two timings, two sweeps or two module trees.

    The runs were not interleaved, so a verdict needs a margin for the machine's own drift.

    Args:
        before: the earlier result
        after: a later one of the same type
    """
    notes: list[str] = []
    if isinstance(before, Timing) and isinstance(after, Timing):
        rows = [_change({"variant": after.variant}, before.summary, after.summary)]
    elif isinstance(before, Sweep) and isinstance(after, Sweep):
        rows = _sweep_changes(before, after, notes)
    elif isinstance(before, ModuleTree) and isinstance(after, ModuleTree):
        rows = _tree_changes(before, after, notes)
    else:
        raise UsageError(
            "compare needs two timings, two sweeps or two module trees, "
            f"not a {type(before).__name__} and a {type(after).__name__}."
        )
    for name, words in _CONDITIONS.items():
        old, new = before.environment.get(name), after.environment.get(name)
        if old != new and None not in (old, new):
            notes.append(
                Note(Code.CONDITIONS_DIFFER, f"The {words} differs: {old} before, {new} after.")
            )
    if any(row.verdict == "unclear" for row in rows):
        notes.append(
            Note(
                Code.NOT_INTERLEAVED,
                "These runs were not interleaved, so a change is called only beyond their spread "
                f"and a {units.ratio(verdicts.DRIFT_MARGIN)} margin for drift. "
                "Variants in one %%optime cell resolve smaller differences.",
            )
        )
    conditions: dict[str, Any] = {"environment": dict(after.environment), "source": after.source}
    return Comparison(rows=rows, before=before, after=after, notes=notes, **conditions)


def _change(key: dict[str, Any], before: Summary, after: Summary) -> Change:
    ratio = verdicts.unpaired(before, after)
    times = {"before_s": before.median, "after_s": after.median}
    return Change(key=key, ratio=ratio.value, verdict=ratio.verdict, **times)


def _sweep_changes(before: Sweep, after: Sweep, notes: list[str]) -> list[Change]:
    lone = len(before.variants) == len(after.variants) == 1
    earlier = {
        (grid.key(cell.point), lone or cell.variant): summary
        for cell in before.cells
        if (summary := cell.summary)
    }
    rows = [
        _change({**cell.point, "variant": cell.variant}, old, new)
        for cell in after.cells
        if (new := cell.summary)
        and (old := earlier.get((grid.key(cell.point), lone or cell.variant)))
    ]
    if not rows:
        raise UsageError("The two sweeps have no measured point and variant in common.")
    if unmatched := len(earlier) + sum(c.summary is not None for c in after.cells) - 2 * len(rows):
        notes.append(
            Note(
                Code.UNMATCHED_POINTS,
                f"Left out: {units.plural(unmatched, 'point')} measured in one sweep only.",
            )
        )
    return rows


class _Side:
    """One tree's timed rows, per run (or per call, for a decorated model)."""

    def __init__(self, tree: ModuleTree, renamed: dict[str | None, str | None]) -> None:
        self.scale = 1 / max(tree.runs, 1) if tree.accumulated else 1.0
        self.total = tree.total_s * self.scale
        samples = folding.total_samples(tree.rows)
        self.rows: dict[RowKey, Row] = {}
        self.summaries: dict[RowKey, Summary] = {}
        for row in tree.rows:
            if row.total_s is not None:
                key = renamed.get(row.model, row.model), row.path
                self.rows[key] = row
                runs = samples.get(row.key) or [row.total_s]
                self.summaries[key] = summarize([time * self.scale for time in runs])

    def time(self, key: RowKey) -> float | None:
        return (self.rows[key].total_s or 0.0) * self.scale if key in self.rows else None

    def own(self, key: RowKey) -> float:
        return (self.rows[key].self_s or 0.0) * self.scale if key in self.rows else 0.0


def _renamed_roots(before: ModuleTree, after: ModuleTree) -> dict[str | None, str | None]:
    """Pair up, in order, the models and optimizers whose variable has another name afterwards."""
    pairs: dict[str | None, str | None] = {}
    for kind in ("module", "optimizer"):
        old, new = (
            [row.model for row in tree.rows if row.kind == kind and row.parent is None]
            for tree in (before, after)
        )
        gone, come = [n for n in old if n not in new], [n for n in new if n not in old]
        pairs.update(zip(gone, come, strict=False))
    return pairs


def _common_drift(old: _Side, new: _Side) -> float:
    """The change that most leaves share, which may be the machine's doing."""
    parents = {row.parent_key for row in new.rows.values()}
    leaves = [key for key in new.rows if key in old.rows and key not in parents]
    ratios = [new.own(key) / old.own(key) for key in leaves if old.own(key) > 0]
    return min(max(median(ratios), 1 / MAX_DRIFT), MAX_DRIFT) if len(ratios) >= 3 else 1.0


def _tree_changes(before: ModuleTree, after: ModuleTree, notes: list[str]) -> list[Change]:
    old, new = _Side(before, _renamed_roots(before, after)), _Side(after, {})
    if before.accumulated or after.accumulated:
        notes.append(
            Note(Code.PER_CALL, "A decorated model's times are compared per call of the model.")
        )
    drift = _common_drift(old, new)
    rows = []
    for key, row in (old.rows | new.rows).items():
        was, now = old.time(key), new.time(key)
        ratio = None
        verdict: verdicts.Verdict = "added" if was is None else "removed"
        if was is not None and now is not None:
            ratio = now / was if was else None
            verdict = verdicts.unpaired(old.summaries[key], new.summaries[key], drift).verdict
            calls = (row.calls or 1) * new.scale
            floor = max(MIN_SHARE * max(old.total, new.total), MIN_SECONDS_PER_CALL * calls)
            if verdict in ("faster", "slower") and abs(now - was) < floor:
                verdict = "unclear"
            # The ratio shown is of means, which a few runs can move outside the quartiles.
            if verdict == "same" and not verdicts.is_same(ratio or 0.0):
                verdict = "unclear"
        columns = {"kind": row.kind, "model": key[0], "path": row.path, "parent": row.parent}
        rows.append(
            Change(
                key={**columns, "type": row.type},
                before_s=was,
                after_s=now,
                ratio=ratio,
                verdict=verdict,
                self_change_s=new.own(key) - old.own(key),
            )
        )
    return sorted(rows, key=lambda change: -abs(change.self_change_s or 0.0))
