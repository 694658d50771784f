"""Which row of an earlier module tree is which row of a later one."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from nbtime.results.operators import row_key
from nbtime.results.tree import ModuleTree, Row, RowKey, calls_in
from nbtime.stats.verdicts import DRIFT_MARGIN

#: What speaks for two modules of one type being the same. Each outweighs all that follow it.
_TYPE, _PARAMETERS, _CHILDREN, _OUTPUT, _TIME = 16, 8, 4, 2, 1
_ALIKE = _TYPE + _PARAMETERS + _CHILDREN + _OUTPUT + _TIME


@dataclass
class _Node:
    row: Row
    #: The path below the parent.
    name: str
    seconds_per_call: float
    children: list["_Node"]


def _roots(tree: ModuleTree) -> list[_Node]:
    children: dict[RowKey | None, list[_Node]] = defaultdict(list)
    runs = calls_in(tree)
    for row in tree.rows:
        name = (row.path or "").removeprefix(f"{row.parent}." if row.parent else "")
        node = _Node(row, name, (row.total_s or 0.0) / runs, children[row.key])
        children[row.parent_key].append(node)
    return children[None]


def _likeness(old: _Node, new: _Node) -> int:
    if old.row.type != new.row.type:
        return 0
    shorter, longer = sorted((old.seconds_per_call, new.seconds_per_call))
    evidence = {
        _PARAMETERS: old.row.parameters == new.row.parameters,
        _CHILDREN: [c.row.type for c in old.children] == [c.row.type for c in new.children],
        _OUTPUT: old.row.output == new.row.output,
        _TIME: longer <= shorter * DRIFT_MARGIN,
    }
    return _TYPE + sum(weight for weight, holds in evidence.items() if holds)


def _likeliest(old: Sequence[_Node], new: Sequence[_Node]) -> Iterator[tuple[int, int]]:
    """The positions of the pairs, in order, whose likeness adds up to the most."""
    start = 0
    while start < min(len(old), len(new)) and _likeness(old[start], new[start]) == _ALIKE:
        yield start, start
        start += 1
    best = [[0] * (len(new) + 1) for _ in range(len(old) + 1)]
    for i in reversed(range(start, len(old))):
        for j in reversed(range(start, len(new))):
            paired = best[i + 1][j + 1] + _likeness(old[i], new[j])
            best[i][j] = max(paired, best[i + 1][j], best[i][j + 1])
    i = j = start
    while i < len(old) and j < len(new):
        likeness = _likeness(old[i], new[j])
        if likeness and best[i][j] == best[i + 1][j + 1] + likeness:
            yield i, j
            i, j = i + 1, j + 1
        elif best[i][j] == best[i + 1][j]:
            i += 1
        else:
            j += 1


def _align(old: Sequence[_Node], new: Sequence[_Node]) -> Iterator[tuple[_Node, _Node]]:
    """Pair the members of a list, whose numbers change when one is inserted or removed."""
    has_same_types = [node.row.type for node in old] == [node.row.type for node in new]
    anchors = [] if has_same_types else list(_likeliest(old, new))
    if len(old) == len(new):
        # Replacing a member in place is a simpler explanation than one that shifts its neighbours.
        replaced = sum(a.row.type != b.row.type for a, b in zip(old, new, strict=True))
        if replaced <= len(old) - len(anchors):
            yield from zip(old, new, strict=True)
            return
    yield from ((old[i], new[j]) for i, j in anchors)
    for (i0, j0), (i1, j1) in pairwise([(-1, -1), *anchors, (len(old), len(new))]):
        if i1 - i0 == j1 - j0:  # As many came as went, so each took another's place.
            yield from zip(old[i0 + 1 : i1], new[j0 + 1 : j1], strict=True)


def _list_members(parent: _Node) -> list[_Node]:
    """The children numbered from 0 with no gap. Other numbers are names that the user chose."""
    numbered = [child for child in parent.children if child.name.isdigit()]
    return numbered if all(child.name == str(i) for i, child in enumerate(numbered)) else []


def _child_pairs(old: _Node, new: _Node) -> Iterator[tuple[_Node, _Node]]:
    named = {child.name: child for child in old.children}
    old_members, new_members = _list_members(old), _list_members(new)
    if old_members and new_members:
        yield from _align(old_members, new_members)
        for member in old_members:
            del named[member.name]
    yield from ((named[child.name], child) for child in new.children if child.name in named)


def renamed_models(before: ModuleTree, after: ModuleTree) -> dict[str | None, str | None]:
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


def later_model(row: Row, renamed: dict[str | None, str | None]) -> str | None:
    """A phase or region keeps its name, whatever becomes of a variable with the same one."""
    has_variable = row.path is not None or row.kind == "optimizer"
    return renamed.get(row.model, row.model) if has_variable else row.model


def match(before: ModuleTree, after: ModuleTree) -> dict[RowKey, RowKey]:
    """For each row that both trees have, its later key by its earlier one."""
    renamed = renamed_models(before, after)
    earlier = {
        row_key(later_model(node.row, renamed), node.row.path, node.row.kind == "region"): node
        for node in _roots(before)
    }
    pending = [(earlier[node.row.key], node) for node in _roots(after) if node.row.key in earlier]
    matches = {}
    while pending:
        old, new = pending.pop()
        matches[old.row.key] = new.row.key
        pending += _child_pairs(old, new)
    return matches
