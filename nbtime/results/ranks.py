"""The ranks of a gathered result, side by side, and the stragglers among them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy

from nbtime.notes import Code, code_of
from nbtime.results import grid
from nbtime.results.base import Grid, Point
from nbtime.results.timing import Timing
from nbtime.results.tree import ModuleTree, Row, RowKey, calls_in
from nbtime.stats import stragglers
from nbtime.stats.scaling import Finding

RANK_AXIS = "dist_rank"
#: A row is named for a straggler's excess if it holds this share of it.
MAJORITY = 0.6
#: Starting a collective wakes other threads, which can hold a row up for about this long.
MIN_EXCESS_S = 1.5e-3
#: Where a process's memory lies moves a short call by a large share, but by less than this.
MIN_TIMING_EXCESS_S = 50e-6
#: Numbers of calls within this share of each other count as the same.
SAME_CALLS = 0.02
#: The name of the row that a forest of decorated models has for the time outside them.
BETWEEN_CALLS = "between calls"
_Cell = TypeVar("_Cell", bound=grid.GridCell)


def peers(sweep: Grid, cells: Sequence[_Cell]) -> list[list[_Cell]]:
    """Groups of cells that differ only in their rank; no groups if the sweep was not gathered."""
    groups: dict[object, list[_Cell]] = defaultdict(list)
    for cell in cells if sweep.rank_axis else ():
        groups[cell.variant, grid.key(without_rank(sweep, cell.point))].append(cell)
    return list(groups.values())


def without_rank(sweep: Grid, point: Point) -> Point:
    return {name: value for name, value in point.items() if name != sweep.rank_axis}


def _finding(sweep: Grid, cell: grid.GridCell, excess_s: float, module: str | None) -> Finding:
    rank = int(cell.point[sweep.rank_axis or ""])
    where = dict(cell.point)
    return Finding("straggler", cell.variant, (rank, rank), excess_s, where=where, module=module)


def communicates(timing: Timing) -> bool:
    return "ranks" in timing.environment


def slow_timings(sweep: Grid, timed: Sequence[tuple[grid.GridCell, Timing]]) -> Iterator[Finding]:
    """The stragglers among timings. Code that communicates has none: waiting looks like work."""
    if len(timed) < 2 or any(communicates(timing) for _, timing in timed):
        return
    medians = numpy.array([timing.median for _, timing in timed])
    usual_s = float(stragglers.usual(medians))
    for position in stragglers.may_stand_out(medians, usual_s):
        cell, timing = timed[position]
        is_clear = stragglers.is_clear(timing.median, usual_s, timing.samples, [], usual_s)
        if is_clear and timing.median - usual_s >= MIN_TIMING_EXCESS_S:
            yield _finding(sweep, cell, timing.median - usual_s, module=None)


@dataclass
class RankTrees:
    """The trees of several ranks as tables, with a line for each rank and a column for each row.

    Times are per run or per call. They are NaN where a rank has no time for a row.
    """

    cells: list[grid.GridCell]
    trees: list[ModuleTree]
    #: The rows of all the trees, each from the first that has it, parents first.
    rows: list[Row]
    #: Each row's time with the rows under it: its work, and its time in collectives.
    work: stragglers.Times
    waiting: stragglers.Times
    #: The columns under each column, and under None those at the top.
    children: dict[int | None, list[int]]
    #: The column of the time between calls, which is the last, if all the trees know that time.
    between: int | None

    @classmethod
    def of(cls, cells: Sequence[grid.GridCell], trees: Sequence[ModuleTree]) -> "RankTrees":
        keys = [[row.key for row in tree.rows] for tree in trees]
        firsts: dict[RowKey, Row] = {}
        for tree, own in zip(trees, keys, strict=True):
            for key, row in zip(own, tree.rows, strict=True):
                firsts.setdefault(key, row)
        rows = list(firsts.values())
        columns = {key: column for column, key in enumerate(firsts)}
        places = [[columns[key] for key in own] for own in keys]
        between = len(rows) if all(tree.between_samples for tree in trees) else None
        if between is not None:
            rows.append(Row(kind="phase", model=BETWEEN_CALLS))
        totals, waiting = numpy.full((2, len(trees), len(rows)), numpy.nan)
        for line, (tree, place) in enumerate(zip(trees, places, strict=True)):
            totals[line, place] = numpy.array([row.total_s for row in tree.rows], float)
            waiting[line, place] = [row.wait_s or 0.0 for row in tree.rows]
            if between is not None:
                totals[line, between] = tree.between_s or 0.0
                waiting[line, between] = tree.between_wait_s or 0.0
        calls = numpy.array([[calls_in(tree)] for tree in trees])
        children: dict[int | None, list[int]] = defaultdict(list)
        for column, row in enumerate(rows):
            children[columns[row.parent_key] if row.parent_key else None].append(column)
        work = numpy.maximum(totals - waiting, 0.0) / calls
        waiting = numpy.where(numpy.isnan(totals), numpy.nan, waiting) / calls
        return cls(list(cells), list(trees), rows, work, waiting, children, between)

    def whole(self, times: stragglers.Times) -> stragglers.Times:
        """For each rank, the sum of its top-level rows."""
        return numpy.asarray(numpy.nansum(times[:, self.children[None]], axis=1))

    @property
    def _tops(self) -> list[int]:
        """The top-level columns of the trees' own rows."""
        return [column for column in self.children[None] if column != self.between]

    def _runs(self, position: int, column: int | None) -> list[float]:
        """One rank's work in each run, in a row and under it."""
        tree, keys, todo = self.trees[position], set[RowKey](), [column]
        while todo:
            keys.update(self.rows[inner].key for inner in todo if inner is not None)
            todo = [child for inner in todo for child in self.children.get(inner, ())]
        inside = [row for row in tree.rows if row.self_samples and row.key in keys]
        spent = numpy.sum([row.self_samples for row in inside], axis=0)
        waited = numpy.sum([row.wait_samples for row in inside if row.wait_samples], axis=0)
        return list((spent - waited) / calls_in(tree)) if inside else []

    def _holder(self, excess: stragglers.Times, whole_s: float) -> int | None:
        """The deepest row that holds most of a rank's excess."""
        holder, held_s = None, whole_s
        while below := self._tops if holder is None else self.children.get(holder):
            largest = max(below, key=excess.__getitem__)
            if excess[largest] < MAJORITY * held_s:
                break
            holder, held_s = largest, excess[largest]
        return holder

    def comparable(self) -> list[int]:
        """The positions of the ranks with the usual number of calls.

        Extra calls of a decorated model, as when one rank evaluates, are other work.
        """
        calls = numpy.array(list(map(calls_in, self.trees)), float)
        usual = stragglers.usual(calls)
        return list(map(int, numpy.flatnonzero(abs(calls - usual) <= SAME_CALLS * usual)))

    def slow_ranks(self, sweep: Grid) -> list[Finding]:
        has_unseen_waiting = any(Code.WAITING_UNKNOWN in map(code_of, t.notes) for t in self.trees)
        in_rows = () if has_unseen_waiting else self._slow_in_rows(sweep)
        found = [*in_rows, *self._slow_between_calls(sweep)]
        return sorted(found, key=lambda finding: -finding.value)

    def _slow_between_calls(self, sweep: Grid) -> Iterator[Finding]:
        """The ranks that are slow between a decorated model's calls.

        An unseen wait looks like work there, so the rank's total work must stand out too.
        """
        if self.between is None:
            return
        positions = self.comparable()
        times, wholes = self.work[positions, self.between], self.whole(self.work)[positions]
        usual_s, usual_whole = float(stragglers.usual(times)), float(stragglers.usual(wholes))
        step_s = float(stragglers.usual(wholes + self.whole(self.waiting)[positions]))
        peer = self.trees[positions[stragglers.usual_position(times)]]
        for line in stragglers.may_stand_out(times, step_s):
            cell, tree = self.cells[positions[line]], self.trees[positions[line]]
            time, runs = float(times[line]), tree.between_samples
            excess_s = time - usual_s
            is_clear = stragglers.is_clear(time, usual_s, runs, peer.between_samples, usual_whole)
            if is_clear and excess_s >= MIN_EXCESS_S and wholes[line] - usual_whole > excess_s / 2:
                yield _finding(sweep, cell, excess_s * calls_in(tree), BETWEEN_CALLS)

    def _slow_in_rows(self, sweep: Grid) -> Iterator[Finding]:
        positions = self.comparable()
        work, waiting = (numpy.nan_to_num(t[positions]) for t in (self.work, self.waiting))
        wholes = work[:, self._tops].sum(axis=1)
        usual, usual_whole = stragglers.usual(work), float(stragglers.usual(wholes))
        step_s = float(stragglers.usual(wholes + waiting[:, self._tops].sum(axis=1)))
        for line in stragglers.may_stand_out(wholes, step_s):
            position, whole_excess_s = positions[line], wholes[line] - usual_whole
            column = self._holder(work[line] - usual, whole_excess_s)
            times = wholes if column is None else work[:, column]
            time, peer = times[line], stragglers.usual_position(times)
            usual_s = times[peer]
            # A row that the others lack, as in a pipeline, may stand in for rows of theirs.
            excess_s = time - usual_s if usual_s else min(time, whole_excess_s)
            runs = self._runs(position, column), self._runs(positions[peer], column)
            if excess_s >= MIN_EXCESS_S and stragglers.is_clear(time, usual_s, *runs, usual_whole):
                module = None if column is None else self.rows[column].name
                calls = calls_in(self.trees[position])
                yield _finding(sweep, self.cells[position], float(excess_s) * calls, module)
