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

#: So many marks are never trimmed, and no more than so many outlast a trim.
FEW_MARKS, MAX_MARKS = 20_000, 200_000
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
    numbers = marks.numbers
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
        high = numbers[stretch + 1] if stretch + 1 < len(numbers) else leaf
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


class Trimmer:
    """Keeps the marks of a long run few, by forgetting those that no pass is likely to need."""

    def __init__(self, marks: Marks) -> None:
        self._marks, self._limit = marks, FEW_MARKS
        self._first_number = private.next_node_number()
        #: The oldest node that the latest backward pass ran.
        self._oldest_in_use = 0
        #: Whether a pass has reached nodes whose marks were forgotten.
        self.has_missed = False

    def see(self, found: Borders) -> None:
        self.has_missed |= any(number_of(node) >= self._first_number for node in found.older)
        if found.last is not None:
            self._oldest_in_use = number_of(found.last)

    def trim(self) -> None:
        numbers, owners = self._marks.numbers, self._marks.owners
        if len(numbers) < self._limit:
            return
        # A stretch in which no node was made owns nothing.
        kept = [i for i in range(len(numbers) - 1) if numbers[i] < numbers[i + 1]]
        kept.append(len(numbers) - 1)
        in_use = bisect_right(kept, self._oldest_in_use, key=numbers.__getitem__) - 1
        kept = kept[max(0, min(in_use, len(kept) - FEW_MARKS // 2), len(kept) - MAX_MARKS) :]
        numbers[:], owners[:] = [numbers[i] for i in kept], [owners[i] for i in kept]
        self._limit = max(FEW_MARKS, 2 * len(kept))
