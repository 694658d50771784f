"""Maps a graph's kernels to rows of the tree, for the modules that one call of it runs on."""

import collections
from collections.abc import Callable, Sequence

import torch

from nbtime import units
from nbtime.capture.compiled.owners import Owners, Stack
from nbtime.capture.tracing.nodes import BACKWARD, LATER, OUTSIDE, TimeCounter, TreeNode
from nbtime.capture.tracing.roots import Roots
from nbtime.capture.tracing.statement import StatementTracer
from nbtime.capture.tracing.thread_clock import ThreadClock

#: A shared row's name lists at most this many owners.
NAMED_OWNERS = 3


def full_name(node: TreeNode) -> str:
    """A node's name as its row shows it."""
    return ".".join(filter(None, (node.root.name, node.path))) or "outside modules"


def _common_parent(nodes: Sequence[TreeNode]) -> TreeNode | None:
    above = set.intersection(*(set(node.lineage()) for node in nodes))
    return next((n for n in nodes[0].lineage() if n in above and n.kind == "module"), None)


def _name_under(parent: TreeNode | None, node: TreeNode) -> str:
    if parent is None:
        return full_name(node)
    return "self" if node is parent else full_name(node).removeprefix(f"{full_name(parent)}.")


class SharedRows:
    """The rows of fused kernels: one for each set of owners, under their nearest common parent."""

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
    """The rows for one graph, as called on one set of modules.

    `base` is the row of the compiled function's own code. `rows` has that of each module stack.
    """

    def __init__(
        self, base: TreeNode, rows: dict[Stack, TreeNode], calls: list[Stack], shared: SharedRows
    ) -> None:
        self.base, self._rows, self._shared = base, rows, shared
        # A wrapper and the module in it have one row, and a module with none has its caller's.
        self.calls = collections.Counter(
            rows[stack] for stack in calls if rows[stack] is not rows[stack[:-1]]
        )
        #: The row of each marker, as far as resolved.
        self.kernel_rows: list[TreeNode] = []

    def _row_at(self, stack: Stack) -> TreeNode:
        while stack not in self._rows:
            stack = stack[:-1]
        return self._rows[stack]

    def resolve_markers(self, table: Sequence[Owners]) -> None:
        """Extend `kernel_rows` to the markers that were added to `table` since the last call."""
        for owners in table[len(self.kernel_rows) :]:
            rows = frozenset(map(self._row_at, owners or [()]))
            self.kernel_rows.append(self._shared.row_of(rows))

    def path_to(self, row: TreeNode) -> list[TreeNode]:
        """The calls that lead from the base to a row."""
        above = set(self.base.lineage())
        between = [n for n in row.lineage() if n is not row and n in self.calls and n not in above]
        return [] if row is self.base else [*reversed(between), row]


def row_of(tracer: StatementTracer, module: torch.nn.Module | None, caller: TreeNode) -> TreeNode:
    """A module's row. One that has none, such as one made on the fly, uses its caller's."""
    if module is None:
        return caller
    candidates = tracer.roots.wrapped.get(module) or tracer.places_of(module, caller)
    if candidates is None or caller in candidates.nodes:
        return caller
    return candidates.pick(caller.counters[LATER])


def counter_of(node: TreeNode, stage: int) -> TimeCounter:
    is_in_model = node.root.kind in ("module", "shared")
    return node.counters[stage if is_in_model or stage == BACKWARD else OUTSIDE]


def marker_callback(
    thread_clock: ThreadClock, placement: Placement, stage: int
) -> Callable[[int], None]:
    """The function that switches the thread clock at each marker of one pass."""
    start, rows = thread_clock.counter, placement.kernel_rows
    path: list[TreeNode] = []

    def directly(marker: int) -> None:
        counter = counter_of(rows[marker], stage)
        if counter is not thread_clock.counter:
            thread_clock.switch(counter)

    def through_callers(marker: int) -> None:
        """Switch through the calling modules, as a timeline nests spans by the switches' order."""
        wanted = placement.path_to(rows[marker])
        if wanted[: len(path)] != path:
            while wanted[: len(path)] != path:
                path.pop()
            thread_clock.switch(counter_of(path[-1], stage) if path else start)
        for node in wanted[len(path) :]:
            path.append(node)
            thread_clock.switch(counter_of(node, stage))

    return through_callers if thread_clock.observers and stage != BACKWARD else directly
