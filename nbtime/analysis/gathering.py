"""Joining the results of a job's ranks into one sweep."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from nbtime import units
from nbtime.errors import UsageError
from nbtime.notes import Code, Note, code_of, leading_first
from nbtime.results import grid, ranks
from nbtime.results.base import Value
from nbtime.results.operators import OpTable
from nbtime.results.sweep import Sweep, SweepCell
from nbtime.results.timing import Timing
from nbtime.results.tree import ModuleTree, calls_in
from nbtime.results.tree_sweep import TreeCell, TreeSweep, worst_first
from nbtime.stats.scaling import Finding

Gatherable = Timing | Sweep | ModuleTree | TreeSweep
MAX_NAMED = 8
#: A gathered result keeps about so many of its rows' single runs, and at least so many runs.
MAX_SAMPLES, MIN_RUNS = 1_500_000, 5


def _thinned_tree(tree: ModuleTree, runs: int) -> ModuleTree:
    """The tree with only `runs` evenly spaced samples. Times and spreads stay those of all runs."""
    count = max((len(row.self_samples) for row in tree.rows), default=0)
    if count <= runs:
        return tree
    kept = [(2 * number + 1) * count // (2 * runs) for number in range(runs)]
    rows = [
        replace(
            row,
            self_samples=[row.self_samples[i] for i in kept if row.self_samples],
            wait_samples=[row.wait_samples[i] for i in kept if row.wait_samples],
        )
        for row in tree.rows
    ]
    return replace(tree, rows=rows)


def as_sweep(result: Gatherable, rank_count: int) -> Sweep | TreeSweep:
    """One rank's result, as it is sent to the others."""
    if isinstance(result, Sweep):
        return result
    about = {name: getattr(result, name) for name in ("notes", "environment", "source")}
    if isinstance(result, Timing):
        bare = replace(result, operators=None, allocations=None)
        cell = SweepCell(point={}, variant=result.variant, timing=bare)
        if log := result.allocations:
            cell.peak_bytes, cell.total_peak_bytes = log.peak_bytes, log.total_peak_bytes
        parts: dict[str, Any] = {"operators": result.operators, "allocations": log}
        return Sweep(axes={}, variants=[result.variant], cells=[cell], **about, **parts)
    if isinstance(result, ModuleTree):
        only = TreeCell(point={}, variant="main", tree=result)
        result = TreeSweep(axes={}, variants=["main"], cells=[only], **about)
    row_count = rank_count * sum(len(cell.tree.rows) for cell in result.cells if cell.tree)
    runs = max(MAX_SAMPLES // max(row_count, 1), MIN_RUNS)
    cells = [replace(c, tree=c.tree and _thinned_tree(c.tree, runs)) for c in result.cells]
    return replace(result, cells=cells)


def _check_alike(by_rank: Mapping[int, Sweep | TreeSweep]) -> None:
    def outline(sweep: Sweep | TreeSweep) -> str:
        what = "timings" if isinstance(sweep, Sweep) else "module trees"
        trees = [cell.tree for cell in sweep.cells] if isinstance(sweep, TreeSweep) else []
        if any(tree and tree.accumulated for tree in trees):
            return "a decorated model's tree"
        return (
            f"{what} by {', '.join(sweep.axes)}" if sweep.axes else f"{what} that are not a sweep"
        )

    (first, ours), *others = by_rank.items()
    for rank, theirs in others:
        if outline(theirs) != outline(ours):
            raise UsageError(
                f"gather needs results of one kind: rank {first} gave {outline(ours)}, but rank "
                f"{rank} gave {outline(theirs)}."
            )


def _ranks_text(numbers: Sequence[int]) -> str:
    noun = "Rank" if len(numbers) == 1 else "Ranks"
    return f"{noun} {units.listing(list(map(str, numbers)))}"


def _shared_notes(by_rank: Mapping[int, Sweep | TreeSweep]) -> Iterator[Note]:
    """The ranks' notes, one for each code and topic, worded as on the first rank that has it."""
    groups: dict[tuple[Code, str, int], dict[int, str]] = defaultdict(dict)
    for rank, sweep in by_rank.items():
        seen: list[tuple[Code, str]] = []
        for note in sweep.notes:
            kind = code_of(note), getattr(note, "topic", note)
            groups[(*kind, seen.count(kind))][rank] = note
            seen.append(kind)
    for (code, topic, _), texts in groups.items():
        (first, text), *others = texts.items()
        if len(set(texts.values())) > 1:
            rest = _ranks_text([rank for rank, _ in others])
            text = f"Rank {first} · {text} ({rest}: a similar note.)"
        elif len(texts) < len(by_rank):
            text = f"{_ranks_text(list(texts))} · {text}"
        yield Note(code, text, topic)


def _environment(sweeps: Sequence[Sweep | TreeSweep]) -> dict[str, Value | None]:
    """What all ranks have in common. Each has a device of its own, but they may share its type."""
    first = sweeps[0].environment
    common = {
        name: value if all(sweep.environment.get(name) == value for sweep in sweeps) else None
        for name, value in first.items()
    }
    kinds = {str(sweep.environment.get("device")).partition(":")[0] for sweep in sweeps}
    if first.get("device") and common["device"] is None and len(kinds) == 1:
        common["device"] = kinds.pop()
    return common


def _operators(by_rank: Mapping[int, Sweep], axis: str) -> OpTable | None:
    tables = {rank: sweep.operators for rank, sweep in by_rank.items() if sweep.operators}

    def placed(attribute: str) -> list[Any]:
        return [
            replace(row, where={**row.where, axis: rank})
            for rank, table in tables.items()
            for row in getattr(table, attribute)
        ]

    first = next(iter(tables.values()), None)
    return first and replace(first, rows=placed("rows"), gaps=placed("gaps"))


def straggler_text(sweep: Sweep | TreeSweep, finding: Finding) -> str:
    cells: Sequence[SweepCell | TreeCell] = sweep.cells
    cell = next(c for c in cells if (c.variant, c.point) == (finding.variant, finding.where))
    excess = f"{units.seconds(finding.value)} more"
    if isinstance(result := cell.result, ModuleTree):
        is_between = finding.module == ranks.BETWEEN_CALLS
        whole_s = result.total_s + (result.between_s or 0.0) if is_between else result.total_s
        share = units.percent(finding.value / whole_s)
        if result.accumulated:
            excess += f" ({units.seconds(finding.value / calls_in(result))} per call)"
        what = (
            f"{finding.module} takes"
            if finding.module
            else "its work, spread over many modules, takes"
        )
        if is_between:
            what = "the work between the model's calls, such as data loading, takes"
        what = f"{what} {excess} than on the others, {share} of its time"
        if result.accumulated and calls_in(result) == 1:
            what += ", in the first call, the only one timed"
    else:
        what = f"a call takes {excess} than on the others"
    point = grid.describe(ranks.without_rank(sweep, finding.where))
    variant = finding.variant if len(sweep.variants) > 1 else ""
    place = " at ".join(filter(None, (variant, point)))
    return f"Rank {finding.between[0]} is a straggler{f' ({place})' if place else ''}: {what}."


def _verdicts(sweep: Sweep | TreeSweep) -> Iterator[Note]:
    found = worst_first(sweep)
    for finding in found[:MAX_NAMED]:
        text = straggler_text(sweep, finding)
        yield Note(Code.STRAGGLER, text, topic=text)
    if more := len(found[MAX_NAMED:]):
        yield Note(Code.STRAGGLER, f"{more:,} more stragglers are in .findings.")
    for forest in sweep.forests if isinstance(sweep, TreeSweep) else ():
        compared = forest.comparable()
        others = sorted(set(range(len(forest.cells))) - set(compared))
        if numbers := [int(forest.cells[i].point[sweep.rank_axis or ""]) for i in others]:
            theirs, usual = (forest.trees[group[0]].runs for group in (others, compared))
            yield Note(
                Code.UNEVEN_CALLS,
                f"{_ranks_text(numbers)} · Not compared with the others: the model had {theirs:,} "
                f"calls there and {usual:,} elsewhere. If evaluation made the difference, call "
                "nbtime.reset(model) on all ranks after it.",
            )
    timings = (cell.timing for cell in sweep.cells) if isinstance(sweep, Sweep) else ()
    if any(ranks.communicates(timing) for timing in timings if timing):
        yield Note(
            Code.WAITING_UNKNOWN,
            "This code communicates, so each rank's time includes waiting for the others. To "
            "find the slow rank, pass the result of nbtime.profile to nbtime.gather.",
        )


def join(by_rank: Mapping[int, Sweep | TreeSweep]) -> Sweep | TreeSweep:
    """Joins the ranks' sweeps. The rank is the last axis, so a sweep keeps its x."""
    _check_alike(by_rank)
    sweeps = list(by_rank.values())
    first = sweeps[0]
    axis = list(grid.beside(dict.fromkeys(first.axes), {ranks.RANK_AXIS: None}))[-1]
    axes: dict[str, list[Value]] = {
        name: list(dict.fromkeys(value for sweep in sweeps for value in sweep.axes[name]))
        for name in first.axes
    }
    fields: dict[str, Any] = {
        "axes": axes | {axis: list(by_rank)},
        "rank_axis": axis,
        "variants": list(dict.fromkeys(name for sweep in sweeps for name in sweep.variants)),
        "environment": _environment(sweeps),
        "cells": [
            replace(cell, point={**cell.point, axis: rank})
            for rank, sweep in by_rank.items()
            for cell in sweep.cells
        ],
    }
    if timed := {rank: sweep for rank, sweep in by_rank.items() if isinstance(sweep, Sweep)}:
        logs = [sweep.allocations for sweep in timed.values() if sweep.allocations]
        fields["allocations"] = max(logs, key=lambda log: log.total_peak_bytes or 0, default=None)
        fields["operators"] = _operators(timed, axis)
    joined = replace(first, **fields)
    joined.notes = leading_first([*_verdicts(joined), *_shared_notes(by_rank)])
    return joined
