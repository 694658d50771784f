"""The parts of a view that compare the ranks of a gathered result."""

import numpy

from nbtime import units
from nbtime.analysis import folding, trimming
from nbtime.analysis.folding import Branch
from nbtime.notes import Code, code_of
from nbtime.render.views.blocks import Sentences, Tree, TreeLine, View
from nbtime.results import ranks
from nbtime.results.base import Grid
from nbtime.results.columns import RANKS
from nbtime.results.tree import Row, RowKey
from nbtime.results.tree_sweep import TreeSweep

MAX_LINES = 330
#: A model with no straggler in it starts open if it has at most so many children.
MAX_OPEN = 8
_NO_VERDICT = {Code.WAITING_UNKNOWN, Code.NOTHING_RECORDED}


def lead_with_stragglers(sweep: Grid, view: View) -> None:
    """Makes the notes that name stragglers the headline, and the sentences after it."""
    if sweep.rank_axis is None:
        return
    count = len(sweep.axes[sweep.rank_axis])
    view.facts.insert(0, units.plural(count, "rank"))
    named = [note for note in view.notes if code_of(note) is Code.STRAGGLER]
    view.notes = [note for note in view.notes if code_of(note) is not Code.STRAGGLER]
    if lines := named or _all_clear(sweep):
        first, stop, rest = lines[0].partition(". ")
        view.headline = first + stop.strip()
        if more := [line for line in (rest, *lines[1:]) if line]:
            view.blocks.insert(0, Sentences(more))


def _all_clear(sweep: Grid) -> list[str]:
    """A sentence that no straggler was found, which claims no more than was checked."""
    codes = set(map(code_of, sweep.notes))
    if len(sweep.axes[sweep.rank_axis or ""]) < 2 or codes & _NO_VERDICT:
        return []
    forests = sweep.forests if isinstance(sweep, TreeSweep) else []
    if any(len(forest.comparable()) < 2 for forest in forests):
        return ["Too few ranks did the same work to compare them."]
    if any(forest.trees[0].accumulated and forest.between is None for forest in forests):
        return [
            "No rank's model is clearly slower than the others'. The time between its calls, such "
            "as the loader's, is not compared: nbtime.profile of a whole step does that."
        ]
    return ["No rank is clearly slower than the others."]


class _Summary:
    def __init__(self, sweep: TreeSweep, forest: ranks.RankTrees) -> None:
        self._forest = forest
        self._ranks = [int(cell.point[sweep.rank_axis or ""]) for cell in forest.cells]
        self._columns: dict[RowKey, int] = {row.key: i for i, row in enumerate(forest.rows)}
        self._named = {finding.module for finding in forest.slow_ranks(sweep)}

    def _cells(self, column: int) -> dict[str, tuple[str, float | None]]:
        work, waiting = self._forest.work[:, column], self._forest.waiting[:, column]
        if numpy.isnan(work).all():
            return {}
        values: dict[str, float] = {
            "median_s": numpy.nanmedian(work),
            "slowest_s": numpy.nanmax(work),
            "fastest_s": numpy.nanmin(work),
            "wait_s": numpy.nanmedian(waiting),
        }
        if numpy.nanmax(work):
            values["slowest_rank"] = self._ranks[int(numpy.nanargmax(work))]
        return {name: (RANKS[name].text(value), float(value)) for name, value in values.items()}

    def _open_to_stragglers(self, branch: Branch) -> bool:
        branch.is_open = any(list(map(self._open_to_stragglers, branch.children)))
        return branch.is_open or branch.row.name in self._named

    def _line(self, branch: Branch) -> TreeLine:
        children = list(map(self._line, branch.children))
        if not branch.keys:
            return TreeLine(branch.name, branch.detail or "", is_muted=True)
        row, cells = branch.row, self._cells(self._columns[branch.keys[0]])
        full_name = " · ".join(filter(None, (row.name, row.type)))
        return TreeLine(
            branch.name, row.type or "", cells, children=children, is_open=branch.is_open,
            is_muted=not cells, full_name=full_name,
        )  # fmt: skip

    def headline(self, each: str) -> str:
        top = [i for i, row in enumerate(self._forest.rows) if row.parent is None]
        work = numpy.nansum(self._forest.work[:, top], axis=1)
        least, most = (units.seconds(float(seconds)) for seconds in (work.min(), work.max()))
        if least == most:
            return f"Every rank works for {most} per {each}."
        return (
            f"The ranks work for between {least} (rank {self._ranks[int(work.argmin())]}) and "
            f"{most} (rank {self._ranks[int(work.argmax())]}) per {each}."
        )

    def tree(self, limit: int) -> Tree:
        forest = self._forest
        slowest = numpy.nan_to_num(forest.work).max(axis=0).tolist()
        names = ("kind", "model", "path", "parent", "type")
        rows = [
            Row(**{name: getattr(row, name) for name in names}, total_s=time)
            for row, time in zip(forest.rows, slowest, strict=True)
        ]
        top = folding.nest(rows, forest.trees[0].depth)
        for branch in top:
            self._open_to_stragglers(branch)
            branch.is_open |= 0 < len(branch.children) <= MAX_OPEN
        count = trimming.trim(top, limit)
        left_out = trimming.left_out(count, ".to_dataframe() has") if count else ""
        has_waits = bool(numpy.nan_to_num(forest.waiting).any())
        columns = [column for column in RANKS.values() if has_waits or column.name != "wait_s"]
        return Tree(columns, list(map(self._line, top)), left_out=left_out)


def summary_view(sweep: TreeSweep, forest: ranks.RankTrees, among: int) -> View:
    """One tree for all ranks. `among` is the number of trees that share the output."""
    each = "call" if forest.trees[0].accumulated else "run"
    facts = ["not counting the time in collectives"]
    title = "Over the ranks" + (f", {forest.cells[0].variant}" if len(sweep.variants) > 1 else "")
    summary = _Summary(sweep, forest)
    return View(title, facts, [summary.tree(MAX_LINES // among)], headline=summary.headline(each))
