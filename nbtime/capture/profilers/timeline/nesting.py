"""Turns the switches of a thread clock into nested spans.

A call's span lasts until the clock returns to a counter that was open before it. A backward pass
has no calls, only segments of autograd nodes, so those are nested as their modules are.
"""

import enum
from array import array
from collections.abc import Iterable
from typing import NamedTuple

from nbtime.capture.tracing.nodes import BACKWARD, TimeCounter, TreeNode


class Role(enum.Enum):
    """What a span is: the run, a call, a backward pass, a module's segment of one, or a pause."""

    RUN = enum.auto()
    CALL = enum.auto()
    PASS = enum.auto()
    SEGMENT = enum.auto()
    PAUSE = enum.auto()


class _OpenSpan(NamedTuple):
    role: Role
    counter: TimeCounter
    span: int


class Nesting:
    """The spans of one run, in order of their start. Starts and ends are indices of switches."""

    def __init__(self, switches: Iterable[tuple[TimeCounter, bool]]) -> None:
        self.starts, self.ends, self.depths = array("I"), array("I"), array("I")
        self.roles: list[Role] = []
        self.counters: list[TimeCounter] = []
        self._stack: list[_OpenSpan] = []
        self._called: set[TreeNode | None] = set()
        self._position = 0
        for position, (counter, is_call) in enumerate(switches):
            self._position = position
            self._switch(counter, is_call)
        self._close_to(0)

    def _open(self, role: Role, counter: TimeCounter) -> None:
        self.starts.append(self._position)
        self.ends.append(self._position)
        self.depths.append(len(self._stack))
        self._stack.append(_OpenSpan(role, counter, len(self.roles)))
        self.roles.append(role)
        self.counters.append(counter)

    def _close_to(self, height: int) -> None:
        while len(self._stack) > height:
            self.ends[self._stack.pop().span] = self._position

    def _switch(self, counter: TimeCounter, is_call: bool) -> None:
        stack = self._stack
        if not stack:
            return self._open(Role.RUN, counter)
        if stack[-1].role is Role.PAUSE:
            self._close_to(len(stack) - 1)
            if counter is stack[-1].counter and not is_call:
                return None
        if counter.node is None:
            self._open(Role.PAUSE, counter)
        elif is_call:
            # The wait for gradients follows the last segment, and is no part of its module.
            while counter.node.kind == "phase" and stack[-1].role is Role.SEGMENT:
                self._close_to(len(stack) - 1)
            self._called.add(counter.node)
            self._open(Role.CALL, counter)
        elif counter.stage == BACKWARD:
            self._switch_in_backward(counter, counter.node)
        elif not self._return_to(counter) and counter is not stack[-1].counter:
            self._open(Role.CALL, counter)
        return None

    def _return_to(self, counter: TimeCounter) -> bool:
        """Close the spans inside that of `counter`, and return whether it has an open one.

        The innermost span does not count, since a module may call itself.
        """
        for height in reversed(range(1, len(self._stack))):
            if self._stack[height - 1].counter is counter:
                self._close_to(height)
                return True
        return False

    def _switch_in_backward(self, counter: TimeCounter, node: TreeNode) -> None:
        stack = self._stack
        innermost = stack[-1]
        if innermost.role in (Role.PASS, Role.SEGMENT):
            self._open_segments(node)
        elif len(stack) > 1 and stack[-2].counter is counter:
            self._close_to(len(stack) - 1)
        elif innermost.counter.stage != BACKWARD:  # A pass in a recomputed call is part of that.
            self._open(Role.PASS, counter)
            self._open_segments(node)

    def _open_segments(self, node: TreeNode) -> None:
        """Make the open segments of this pass those of `node` and its called ancestors."""
        stack = self._stack
        height = len(stack)
        while stack[height - 1].role is Role.SEGMENT:
            height -= 1
        lineage = [] if node.kind == "outside" else list(node.lineage())
        for member in reversed(lineage):
            if member is node or member in self._called:
                counter = member.counters[BACKWARD]
                if height == len(stack) or stack[height].counter is not counter:
                    self._close_to(height)
                    self._open(Role.SEGMENT, counter)
                height += 1
        self._close_to(height)
