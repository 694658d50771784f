"""Cutting a folded tree down to the rows that an output has room for."""

import heapq
import itertools

from nbtime import units
from nbtime.analysis import folding
from nbtime.analysis.folding import Branch
from nbtime.results.tree import Row

NOT_LISTED = "not listed"


def _worth(branch: Branch) -> float:
    """A branch's priority: its time or, for a fold with no figures, its slowest row's."""
    return max(map(_worth, branch.children), default=0.0) if branch.is_listing else branch.time


def _kept(top: list[Branch], limit: int) -> set[Branch]:
    """The branches to keep: visible ones first, then modules before operators, by their time."""
    order = itertools.count()
    queue = [(False, False, -_worth(branch), next(order), branch) for branch in top]
    heapq.heapify(queue)
    kept: set[Branch] = set()
    room = limit
    while queue and room > 0:
        is_hidden, *_, branch = heapq.heappop(queue)
        kept.add(branch)
        room -= 2 if branch.children else 1  # It may need a row for the rest of its children.
        for child in branch.children:
            rank = is_hidden or not branch.is_open, child.detail is not None, -_worth(child)
            heapq.heappush(queue, (*rank, next(order), child))
    return kept


def _size(branch: Branch) -> int:
    """The rows in a branch, without the sums and folds that only arrange them."""
    is_row = len(branch.keys) <= 1 and not branch.is_listing
    return is_row + sum(map(_size, branch.children))


def _rest(dropped: list[Branch]) -> Branch:
    rows = [branch.row for branch in dropped if not branch.is_listing]
    row = folding.merge(rows) if rows else Row(kind="module")
    name = f"{len(rows):,} more" if rows else dropped[0].name
    return Branch(name, row, detail=NOT_LISTED)


def trim(top: list[Branch], limit: int) -> int:
    """Keep about `limit` branches, in place, and return the number of rows that are left out.

    Siblings that go leave one row with their sum, so that the times still add up.
    """
    kept, left_out = _kept(top, limit), 0
    for siblings in (top, *(branch.children for branch in kept)):
        if dropped := [branch for branch in siblings if branch not in kept]:
            siblings[:] = [*(branch for branch in siblings if branch in kept), _rest(dropped)]
            left_out += sum(map(_size, dropped))
    return left_out


def left_out(count: int, who_has: str) -> str:
    return f"Not listed: the {units.plural(count, 'quickest row')}; {who_has} them all."
