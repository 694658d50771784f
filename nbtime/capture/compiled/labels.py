"""Labels a tree's rows with what compilation made of each module: fused, no kernel, or opaque."""

from collections.abc import Iterable, Mapping

from nbtime.analysis.folding import Sharing
from nbtime.capture.compiled.placement import full_name
from nbtime.capture.tracing.nodes import TreeNode
from nbtime.results.tree import ModuleTree, Row, RowKey


def _key(node: TreeNode) -> RowKey:
    return node.root.name, node.path


def _under(rows: Iterable[Row], tops: set[RowKey]) -> set[RowKey]:
    found: set[RowKey] = set()
    for row in rows:
        if row.parent_key in tops or row.parent_key in found:
            found.add(row.key)
    return found


def _close_unseen(tree: ModuleTree, seen: set[RowKey]) -> list[str]:
    """Collapse each compiled module in which nothing was seen to one row. Returns their names."""
    has_data = set(seen)
    for row in reversed(tree.rows):
        if row.parent_key and (row.key in has_data or row.total_s is not None):
            has_data.add(row.parent_key)
    closed = {row.key for row in tree.rows if row.status == "compiled"} - has_data
    hidden = _under(tree.rows, closed)
    tree.rows = [row for row in tree.rows if row.key not in hidden]
    return [row.name for row in tree.rows if row.key in closed]


def _without_times(row: Row) -> Row:
    kept = "kind model path parent type parameters trainable_parameters shared_as".split()
    return Row(**{name: getattr(row, name) for name in kept}, calls=row.calls or None)


def finish(
    tree: ModuleTree, seen: set[TreeNode], owners: Mapping[TreeNode, list[TreeNode]]
) -> list[str]:
    """Label the rows, and return the names of the compiled modules that stay one row.

    `seen` holds the nodes that ran in an instrumented graph, or eagerly between graphs.
    """
    in_graphs = {_key(node) for node in seen if node.kind != "outside"}
    closed = _close_unseen(tree, in_graphs)
    names = {_key(node): list(map(full_name, nodes)) for node, nodes in owners.items()}
    for row in tree.rows:
        row.owners = names.get(row.key, [])
    opened = in_graphs | {row.key for row in tree.rows if row.status == "compiled"}
    below, sharing = _under(tree.rows, opened), Sharing(tree)
    inside = in_graphs | below | set(names)
    # The allocation log is of a run without compiling, in which torch 2.6 may hide the modules.
    is_logged = any(row.allocated_bytes for row in tree.rows if row.key in below)
    for position, row in enumerate(tree.rows):
        if row.key not in inside:
            continue
        if row.owners or (row.key in below and not is_logged):
            row.allocated_bytes = row.kept_bytes = row.saved_bytes = None
        # A graph does not say how often a kernel, or a function that breaks, was called.
        row.calls = row.calls or None
        if not row.forward_s:  # Its forward work is all in shared kernels: unknown, not zero.
            row.forward_s = row.forward_self_s = row.first_call_s = row.later_call_s = None
        if not row.total_s:
            row = tree.rows[position] = _without_times(row)
            row.status = "fused" if sharing.seconds([row.key]) else "no kernel"
    return closed
