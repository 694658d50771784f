"""The rows of one graph's kernels, for the modules that one call of it runs on."""

import collections
from collections.abc import Callable, Iterable, Sequence

import torch

from nbtime import units
from nbtime.capture.compiled.owners import Owners, Stack
from nbtime.capture.tracing.nodes import BACKWARD, LATER, OUTSIDE, TimeCounter, TreeNode
from nbtime.capture.tracing.roots import Roots
from nbtime.capture.tracing.statement import StatementTracer
from nbtime.capture.tracing.thread_clock import ThreadClock

#: A shared row's name lists so many owners.
NAMED_OWNERS = 3


def full_name(node: TreeNode) -> str:
    """As its row has it."""
    return ".".join(filter(None, (node.root.name, node.path))) or "outside modules"


def _common_parent(nodes: Sequence[TreeNode]) -> TreeNode | None:
    above = set.intersection(*(set(node.lineage()) for node in nodes))
    return next((n for n in nodes[0].lineage() if n in above and n.kind == "module"), None)


def _name_under(parent: TreeNode | None, node: TreeNode) -> str:
    if parent is None:
        return full_name(node)
    return "self" if node is parent else full_name(node).removeprefix(f"{full_name(parent)}.")


class SharedRows:
    """A row for each set of owners, under their nearest common parent."""

    def __init__(self, roots: Roots) -> None:
        self._roots = roots
        self._rows: dict[frozenset[TreeNode], TreeNode] = {}
        self.owners: dict[TreeNode, list[TreeNode]] = {}

    def row_of(self, owners: frozenset[TreeNode]) -> TreeNode:
        if len(owners) == 1:
            return next(iter(owners))
        if owners not in self._rows:
            in_order = [node for node in self._roots.nodes() if node in owners]
            row = self._rows[owners] = self._new_row(in_order)
            self.owners[row] = in_order
        return self._rows[owners]

    def _new_row(self, owners: list[TreeNode]) -> TreeNode:
        parent = _common_parent(owners)
        names = [_name_under(parent, owner) for owner in owners]
        label = " + ".join(names[:NAMED_OWNERS])
        if len(names) > NAMED_OWNERS:
            label += f" + {units.count(len(names) - NAMED_OWNERS)} more"
        name = f"{parent.path}.({label})" if parent and parent.path else f"({label})"
        return self._roots.add_shared(name, parent)


class Placement:
    """`base` is the row of the compiled function's own code. `rows` has that of each stack."""

    def __init__(
        self,
        base: TreeNode,
        rows: dict[Stack, TreeNode],
        calls: Iterable[Stack],
        shared: SharedRows,
    ) -> None:
        self.base, self._rows, self._shared = base, rows, shared
        # A wrapper and the module in it have one row, and a module with none has its caller's.
        self.calls = collections.Counter(
            rows[stack] for stack in calls if rows[stack] is not rows[stack[:-1]]
        )
        #: By marker, as far as they are known.
        self.kernel_rows: list[TreeNode] = []

    def _row_at(self, stack: Stack) -> TreeNode:
        while stack not in self._rows:
            stack = stack[:-1]
        return self._rows[stack]

    def learn(self, table: Sequence[Owners]) -> None:
        for owners in table[len(self.kernel_rows) :]:
            rows = frozenset(map(self._row_at, owners or [()]))
            self.kernel_rows.append(self._shared.row_of(rows))

    def way_to(self, row: TreeNode) -> list[TreeNode]:
        """The calls that lead from the base to a row."""
        above = set(self.base.lineage())
        between = [n for n in row.lineage() if n is not row and n in self.calls and n not in above]
        return [] if row is self.base else [*reversed(between), row]


def row_of(tracer: StatementTracer, module: torch.nn.Module | None, caller: TreeNode) -> TreeNode:
    """A module that has no row, such as one made on the fly, is part of its caller."""
    if module is None:
        return caller
    routes = tracer.roots.wrapped.get(module) or tracer.places_of(module, caller)
    if routes is None or caller in routes.nodes:
        return caller
    return routes.pick(caller.counters[LATER])


def counter_of(node: TreeNode, phase: int) -> TimeCounter:
    is_in_model = node.root.kind in ("module", "shared")
    return node.counters[phase if is_in_model or phase == BACKWARD else OUTSIDE]


def switcher(thread_clock: ThreadClock, placement: Placement, phase: int) -> Callable[[int], None]:
    """What a marker does during one pass."""
    start, rows = thread_clock.counter, placement.kernel_rows
    way: list[TreeNode] = []

    def straight(marker: int) -> None:
        counter = counter_of(rows[marker], phase)
        if counter is not thread_clock.counter:
            thread_clock.switch(counter)

    def by_way_of_callers(marker: int) -> None:
        """A timeline nests forward spans by the order of the switches."""
        wanted = placement.way_to(rows[marker])
        if wanted[: len(way)] != way:
            while wanted[: len(way)] != way:
                way.pop()
            thread_clock.switch(counter_of(way[-1], phase) if way else start)
        for node in wanted[len(way) :]:
            way.append(node)
            thread_clock.switch(counter_of(node, phase))

    return by_way_of_callers if thread_clock.observers and phase != BACKWARD else straight
