"""Who made the autograd nodes of other threads. Each thread numbers its nodes by itself."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from typing import Any

from nbtime.capture.runtime import objects, private
from nbtime.capture.state import tensors
from nbtime.capture.tracing.accounts import BACKWARD, Account
from nbtime.capture.tracing.backward import number_of
from nbtime.capture.tracing.lane import Marks

_KEY = "nbtime"


def _roots(value: object) -> set[Any]:
    return {tensor.grad_fn for _, tensor in objects.tensors_in(value)} - {None}


def tag(inputs: object, outputs: object, marks: Marks) -> bool:
    """Put their owners on the nodes that one call made. Says whether it made any."""
    seen, todo, has_tagged = _roots(inputs), list(_roots(outputs)), False
    while todo:
        node = todo.pop()
        after = bisect_right(marks.numbers, number_of(node))
        if node not in seen and 0 < after < len(marks.numbers):
            seen.add(node)
            node.metadata.setdefault(_KEY, marks.owners[after - 1])
            todo += [child for child, _ in node.next_functions if child is not None]
            has_tagged = True
    return has_tagged


def owners(
    roots: list[Any], maker_of: Callable[[int], Account | None], rest: Account
) -> Iterator[tuple[Any, Account]]:
    """Every node of a graph with its backward account, by its tag or else by its number."""
    for node in tensors.graph_nodes(roots):
        if (number := number_of(node)) != private.LEAF_NUMBER:
            owner = node.metadata.get(_KEY) or maker_of(number)
            yield node, owner.node.accounts[BACKWARD] if owner and owner.node else rest
