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

from nbtime.capture.runtime import private
from nbtime.capture.tracing.accounts import BACKWARD, Account
from nbtime.capture.tracing.lane import Marks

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
    leaf, owners = private.LEAF_NUMBER, marks.owners
    numbers = [*marks.numbers, leaf]
    found, lowest = Borders(), leaf
    seen: set[int] = set()
    # Nodes reached from another stretch, by number. A root counts as one.
    entered = {number_of(root): root for root in roots}
    todo = list(entered.items())
    while todo:
        number, node = todo.pop()
        if number == leaf:
            continue
        stretch = bisect_right(numbers, number) - 1
        if stretch < 0:
            found.older.append(node)
            continue
        low, owner = numbers[stretch], owners[stretch]
        if owner and owner.node:
            found.starts.append((node, owner.node.accounts[BACKWARD]))
        inside = [] if number in seen else [(number, node)]
        seen.add(number)
        high = numbers[stretch + 1]
        for number, node in inside:
            if number < lowest:
                lowest, found.last = number, node
            for child, _ in node.next_functions:
                if child is None:
                    continue
                number = number_of(child)
                if low <= number < high:
                    if number not in seen:
                        seen.add(number)
                        inside.append((number, child))
                elif number not in entered:
                    entered[number] = child
                    todo.append((number, child))
    return found
