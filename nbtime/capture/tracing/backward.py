"""Finding the autograd nodes at which backward time passes from one module to another.

A mark is autograd's sequence number at a switch between modules in forward. The engine runs nodes
in falling order of that number, so the segment of nodes between two marks runs together. Only a
node that is reached from another segment can be the first of its own to run, and only those need a
hook. The graph itself is not changed, so gradients stay bit-identical.
"""

import operator
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from nbtime.capture.core import autograd_graph, objects
from nbtime.capture.torch_private import private
from nbtime.capture.tracing.nodes import BACKWARD, TimeCounter
from nbtime.capture.tracing.thread_clock import NodeOwners

#: Fewer marks than the first are never trimmed, and at most the second outlast a trim.
FEW_MARKS, MAX_MARKS = 20_000, 200_000
_KEY = "nbtime"
number_of = operator.methodcaller(private.NODE_NUMBER)


@dataclass
class Borders:
    #: Nodes that start a segment, each with the backward counter of its maker.
    starts: list[tuple[Any, TimeCounter]] = field(default_factory=list)
    #: How many of them, at the front, are roots.
    roots: int = 0
    #: Nodes made before the first mark that marked nodes lead to.
    older: list[Any] = field(default_factory=list)
    #: The marked nodes, by number.
    walked: dict[int, Any] = field(default_factory=dict)
    #: The marked node that runs last.
    last: Any = None


def _number_reader(node: Any) -> Callable[[Any], int] | None:
    """The method that gives the numbers of nodes of this type; None for a leaf, or for no node."""
    is_end = node is None or number_of(node) == private.LEAF_NUMBER
    return None if is_end else getattr(type(node), private.NODE_NUMBER)


def borders(roots: Iterable[Any], marks: NodeOwners) -> Borders:
    """The nodes at which backward enters a segment. A hot path, so it walks the graph itself."""
    found, numbers, owners, count = Borders(), marks.numbers, marks.owners, len(marks.numbers)
    readers: dict[type, Callable[[Any], int] | None] = {}
    # By number: the nodes reached from another segment, as a root is, and the marked ones so far.
    entered = {number_of(root): root for root in roots}
    entered.pop(private.LEAF_NUMBER, None)
    walked, starts, todo, root_numbers = found.walked, found.starts, list(entered), set(entered)
    inside: list[Any] = []
    for start in todo:
        node, after = entered[start], bisect_right(numbers, start)
        if not after:
            found.older.append(node)
            continue
        if (owner := owners[after - 1]) and (row := owner.node):
            starts.append((node, row.counters[BACKWARD]))
        if start in walked:
            continue
        walked[start] = node
        low, high = numbers[after - 1], numbers[after] if after < count else private.LEAF_NUMBER
        while True:
            for child, _ in node.next_functions:
                try:
                    read = readers[type(child)]
                except KeyError:
                    read = readers[type(child)] = _number_reader(child)
                if read is None:
                    continue
                if low <= (number := read(child)) < high:
                    if number not in walked:
                        walked[number] = child
                        inside.append(child)
                elif number not in entered:
                    entered[number] = child
                    todo.append(number)
            if not inside:
                break
            node = inside.pop()
    found.roots = sum(number_of(node) in root_numbers for node, _ in starts[: len(root_numbers)])
    found.last = walked[min(walked)] if walked else None
    return found


class SharedHooks:
    """One hook for each counter, on any number of nodes. They are cheap, but cannot be removed.

    A hook switches `holder.thread_clock` itself while that `is_in_plain_pass`, and otherwise calls
    `enter`. Between two nodes the caches are cold, and each extra call takes about a microsecond.
    """

    def __init__(self, holder: Any, enter: Callable[[TimeCounter], None]) -> None:
        self._holder, self._enter = holder, enter
        self._carriers: dict[TimeCounter, torch.Tensor] = {}

    def add(self, starts: Iterable[tuple[Any, TimeCounter]]) -> None:
        carriers, share = self._carriers, private.SHARE_HOOKS
        for node, counter in starts:
            if (carrier := carriers.get(counter)) is None:
                carrier = carriers[counter] = private.hook_carrier(self._hook(counter))
            getattr(node, share)(carrier)

    def _hook(self, counter: TimeCounter) -> Callable[[object], None]:
        holder, enter = self._holder, self._enter

        def hook(gradient: object) -> None:
            clock = holder.thread_clock
            if clock.is_in_plain_pass:
                now = clock.now()
                clock.counter.host_s += now - clock.since
                clock.since, clock.counter = now, counter
            else:
                enter(counter)

        return hook

    def clear(self) -> None:
        """Switch the hooks off, on nodes that are still alive."""
        while self._carriers:
            private.clear_hooks(self._carriers.popitem()[1])


class Trimmer:
    """Keeps the marks of a long run few, by forgetting those that no pass is likely to need."""

    def __init__(self, marks: NodeOwners) -> None:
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
        # A segment in which no node was made owns nothing.
        kept = [i for i in range(len(numbers) - 1) if numbers[i] < numbers[i + 1]]
        kept.append(len(numbers) - 1)
        in_use = bisect_right(kept, self._oldest_in_use, key=numbers.__getitem__) - 1
        kept = kept[max(0, min(in_use, len(kept) - FEW_MARKS // 2), len(kept) - MAX_MARKS) :]
        numbers[:], owners[:] = [numbers[i] for i in kept], [owners[i] for i in kept]
        self._limit = max(FEW_MARKS, 2 * len(kept))


def _roots(value: object) -> set[Any]:
    return {tensor.grad_fn for _, tensor in objects.tensors_in(value)} - {None}


def tag(inputs: object, outputs: object, marks: NodeOwners) -> bool:
    """Tag the nodes that one call made with their owners. Returns whether it made any."""

    def is_marked(node: Any) -> bool:
        return 0 < bisect_right(marks.numbers, number_of(node)) < len(marks.numbers)

    made = list(autograd_graph.nodes(_roots(outputs), seen=_roots(inputs), where=is_marked))
    for node in made:
        node.metadata.setdefault(_KEY, marks.owner_of(number_of(node)))
    return bool(made)


def owners(
    roots: list[Any], maker_of: Callable[[int], TimeCounter | None], rest: TimeCounter
) -> Iterator[tuple[Any, TimeCounter]]:
    """Every node of a graph with its backward counter, by its tag or else by its number."""
    for node in autograd_graph.nodes(roots):
        if (number := number_of(node)) != private.LEAF_NUMBER:
            owner = node.metadata.get(_KEY) or maker_of(number)
            yield node, owner.node.counters[BACKWARD] if owner and owner.node else rest
