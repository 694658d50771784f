"""Timing the autograd nodes that a backward pass makes under `create_graph=True`.

A decorated model never sees the gradients that such a pass returns, so it cannot walk their graph
as it walks that of its outputs. It hooks each node of the pass instead, and finds the nodes that
this one makes from the gradients that it gives.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from nbtime.capture.core import autograd_graph
from nbtime.capture.torch_private import private
from nbtime.capture.tracing.backward import number_of
from nbtime.capture.tracing.nodes import BACKWARD, TimeCounter
from nbtime.capture.tracing.thread_clock import NodeOwners, ThreadState


class HigherDerivatives:
    """Follows the graph of one model call. It holds no node, and dies with that graph."""

    def __init__(
        self, marks: NodeOwners, local: ThreadState, enter: Callable[[TimeCounter], None]
    ) -> None:
        self._marks, self._local, self._enter = marks, local, enter
        self._followed: set[int] = set()

    def follow(self, root: Any) -> None:
        """Call this as a pass that records a graph reaches one of the call's outputs."""
        numbers = self._marks.numbers
        with self._local.thread_clock.stopped():
            for node in _nodes_within([root], numbers[0], numbers[-1], self._followed):
                owner = self._marks.owner_of(number_of(node))
                if owner and owner.node:
                    self._hook(node, owner.node.counters[BACKWARD], is_made_by_pass=False)

    def _hook(self, node: Any, counter: TimeCounter, is_made_by_pass: bool) -> None:
        """The call's own nodes already have the hooks that switch to their counters."""
        first = private.next_node_number()  # The root's pre-hooks are already running.

        def starts(grad_outputs: object) -> None:
            nonlocal first
            first = private.next_node_number()
            if is_made_by_pass:
                self._enter(counter)

        def ends(grad_inputs: tuple[torch.Tensor | None, ...], grad_outputs: object) -> None:
            clock, end = self._local.thread_clock, private.next_node_number()
            if is_made_by_pass:
                clock.switch(clock.resume)
            if end > first:
                with clock.stopped():
                    roots = [grad.grad_fn for grad in grad_inputs if grad is not None]
                    for made in _nodes_within(roots, first, end, set()):
                        self._hook(made, counter, is_made_by_pass=True)

        node.register_prehook(starts)
        node.register_hook(ends)


def _nodes_within(roots: list[Any], first: int, end: int, seen: set[int]) -> Iterator[Any]:
    """The nodes numbered from `first` up to `end`, less those in `seen`. They are added to it."""

    def is_new(node: Any) -> bool:
        return first <= (number := number_of(node)) < end and number not in seen

    for node in autograd_graph.nodes(roots, where=is_new):
        seen.add(number_of(node))
        yield node
