"""Matching two results and judging what changed."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median
from typing import Any

from nbtime import units
from nbtime.analysis import folding, matching
from nbtime.analysis.fusion import Sharing
from nbtime.errors import UsageError
from nbtime.notes import Code, Note, code_of
from nbtime.results import grid
from nbtime.results.base import Result, Value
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
    return Change(
        key=key,
        before_s=before.median,
        after_s=after.median,
        ratio=ratio.value,
        verdict=ratio.verdict,
    )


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


@dataclass(frozen=True)
class _Timed:
    """A timed row's figures, per run (or per call, for a decorated model)."""

    row: Row
    total: float
    own: float
    calls: float
    summary: Summary
    #: The kernels that it shares with other rows, and the summary of its runs with all of those.
    shared: float
    at_most: Summary


def _scale(tree: ModuleTree) -> float:
    return 1 / max(tree.runs, 1) if tree.accumulated else 1.0


def _timed_rows(tree: ModuleTree) -> dict[RowKey, _Timed]:
    scale, samples = _scale(tree), folding.total_samples(tree.rows)
    sharing, timed = Sharing(tree), {}
    for row in tree.rows:
        if row.total_s is not None:
            runs = [time * scale for time in samples[row.key] or [row.total_s]]
            summary, shared = summarize(runs), sharing.seconds([row.key])
            timed[row.key] = _Timed(
                row,
                total=row.total_s * scale,
                own=(row.self_s or 0.0) * scale,
                calls=(row.calls or 1) * scale,
                summary=summary,
                shared=shared,
                at_most=summarize([time + shared for time in runs]) if shared else summary,
            )
    return timed


def _hidden_rows(tree: ModuleTree) -> dict[RowKey, float]:
    """The modules that compiled code runs with no time of their own, with their shared time."""
    sharing = Sharing(tree)
    shared = {row.key: sharing.seconds([row.key]) for row in tree.rows if row.total_s is None}
    may_run_eagerly = {r.key for r in tree.rows if r.status == "no kernel" and tree.graph_breaks}
    return {key: time for key, time in shared.items() if time or key in may_run_eagerly}


def _common_drift(pairs: list[tuple[_Timed, _Timed]], after: ModuleTree) -> float:
    """The change that most leaves share, which may be the machine's doing."""
    parents = {row.parent_key for row in after.rows if row.total_s is not None}
    ratios = [
        new.own / old.own
        for old, new in pairs
        if new.row.key not in parents and old.own > 0 and old.row.type == new.row.type
    ]
    return min(max(median(ratios), 1 / MAX_DRIFT), MAX_DRIFT) if len(ratios) >= 3 else 1.0


def _tree_notes(before: ModuleTree, after: ModuleTree) -> Iterator[Note]:
    if before.accumulated or after.accumulated:
        yield Note(Code.PER_CALL, "A decorated model's times are compared per call of the model.")
    had, has = (any(row.backward_s is not None for row in tree.rows) for tree in (before, after))
    if had != has:
        yield Note(
            Code.BACKWARD_DIFFERS,
            f"Only the {'earlier' if had else 'later'} tree includes a backward pass, so the two "
            "did not time the same work.",
        )
    if any(row.kind == "shared" for tree in (before, after) for row in tree.rows):
        yield Note(
            Code.SHARED_KERNELS,
            "A module's time and ratio leave out the kernels that it shares with others, which "
            "have rows of their own. It is called faster only if it would be with all of them.",
        )
    closed = [Code.COMPILED_ROW in map(code_of, tree.notes) for tree in (before, after)]
    if closed[0] != closed[1]:
        yield Note(
            Code.COMPILED_ROW,
            f"In the {'earlier' if closed[0] else 'later'} tree a compiled module is one row, so "
            f"the modules in it show as {'added' if closed[0] else 'removed'}. See --compiled.",
        )


def _identity(row: Row) -> dict[str, Value | None]:
    return {name: getattr(row, name) for name in ("kind", "model", "path", "parent", "type")}


def _row_change(old: _Timed, new: _Timed, drift: float, whole: float) -> Change:
    ratio = new.total / old.total if old.total else None
    verdict = verdicts.unpaired(old.summary, new.summary, drift).verdict
    if old.shared or new.shared:  # A verdict must hold however the shared kernels divide.
        extremes = ((old.summary, new.at_most), (old.at_most, new.summary))
        if any(verdicts.unpaired(*pair, drift).verdict != verdict for pair in extremes):
            verdict = "unclear"
    floor = max(MIN_SHARE * whole, MIN_SECONDS_PER_CALL * new.calls)
    if verdict in ("faster", "slower") and abs(new.total - old.total) < floor:
        verdict = "unclear"
    # The ratio shown is of means, which a few runs can move outside the quartiles.
    if verdict == "same" and not verdicts.is_same(ratio or 0.0):
        verdict = "unclear"
    return Change(
        key=_identity(new.row),
        before_s=old.total,
        after_s=new.total,
        ratio=ratio,
        verdict=verdict,
        self_change_s=new.own - old.own,
        before_path=old.row.path if old.row.path != new.row.path else None,
        before_type=old.row.type if old.row.type != new.row.type else None,
        before_shared_s=old.shared or None,
        after_shared_s=new.shared or None,
    )


def _tree_changes(before: ModuleTree, after: ModuleTree, notes: list[str]) -> list[Change]:
    notes += _tree_notes(before, after)
    removed, added = _timed_rows(before), _timed_rows(after)
    matches, renamed = matching.match(before, after), matching.renamed_models(before, after)
    pairs = [
        (removed.pop(key), added.pop(matches[key]))
        for key in list(removed)
        if matches.get(key) in added
    ]
    drift = _common_drift(pairs, after)
    whole = max(tree.total_s * _scale(tree) for tree in (before, after))
    rows = [_row_change(old, new, drift, whole) for old, new in pairs]
    hidden_before, hidden_after = _hidden_rows(before), _hidden_rows(after)
    went_hidden = {old: hidden_after[new] for old, new in matches.items() if new in hidden_after}
    were_hidden = {new: hidden_before[old] for old, new in matches.items() if old in hidden_before}
    rows += [
        Change(
            key=_identity(old.row) | {"model": matching.later_model(old.row, renamed)},
            before_s=old.total,
            after_s=None,
            verdict="unclear" if old.row.key in went_hidden else "removed",
            self_change_s=-old.own,
            before_shared_s=old.shared or None,
            after_shared_s=went_hidden.get(old.row.key) or None,
        )
        for old in removed.values()
    ]
    rows += [
        Change(
            key=_identity(new.row),
            before_s=None,
            after_s=new.total,
            verdict="unclear" if new.row.key in were_hidden else "added",
            self_change_s=new.own,
            before_shared_s=were_hidden.get(new.row.key) or None,
            after_shared_s=new.shared or None,
        )
        for new in added.values()
    ]
    return sorted(rows, key=lambda change: -abs(change.self_change_s or 0.0))
