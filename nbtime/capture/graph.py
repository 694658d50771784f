"""Finding the autograd nodes at which backward time passes from one module to another.

The engine runs nodes in falling order of their numbers, so the nodes made between two marks run
together. Only a node that is reached from another stretch can be the first of its own to run, and
only those need a hook. The graph itself is not changed, so gradients stay bit-identical.
"""

import operator
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from nbtime.capture import private
from nbtime.capture.accounts import BACKWARD, Account
from nbtime.capture.timeline import Marks

number_of = operator.methodcaller(private.NODE_NUMBER)


@dataclass
class Borders:
    #: Nodes that start a stretch, each with the backward account of its maker.
    starts: list[tuple[Any, Account]] = field(default_factory=list)
    #: Nodes made before the first mark that marked nodes lead to.
    older: list[Any] = field(default_factory=list)
    #: The marked node that runs last.
    last: Any = None


def borders(roots: Iterable[Any], marks: Marks) -> Borders:
    numbers, owners, leaf = [*marks.numbers, private.LEAF_NUMBER], marks.owners, private.LEAF_NUMBER
    found, lowest = Borders(), leaf
    seen: set[int] = set()
    started: set[int] = set()
    # A root counts as reached from an empty stretch.
    todo: list[tuple[Any, int, int]] = [(root, 0, 0) for root in roots]
    while todo:
        node, low, high = todo.pop()
        number = number_of(node)
        if not low <= number < high:
            if number == leaf or number in started:
                continue
            started.add(number)
            stretch = bisect_right(numbers, number) - 1
            if stretch < 0:
                found.older.append(node)
                continue
            low, high, owner = numbers[stretch], numbers[stretch + 1], owners[stretch]
            if owner and owner.node:
                found.starts.append((node, owner.node.accounts[BACKWARD]))
        if number not in seen:
            seen.add(number)
            if number < lowest:
                lowest, found.last = number, node
            for child, _ in node.next_functions:
                if child is not None:
                    todo.append((child, low, high))
    return found
