"""From a lane's switches to nested spans.

A call's span lasts until time returns to an account that was open before it. Backward has no
calls, only stretches of autograd nodes, so those are nested as their modules are.
"""

import enum
from array import array
from collections.abc import Iterable
from typing import NamedTuple

from nbtime.capture.tracing.accounts import BACKWARD, Account, Node


class Role(enum.Enum):
    RUN = enum.auto()
    CALL = enum.auto()
    PASS = enum.auto()
    STRETCH = enum.auto()
    PAUSE = enum.auto()


class _Open(NamedTuple):
    role: Role
    account: Account
    span: int


class Nesting:
    """The spans of one run in the order they start. Their ends are positions among the switches."""

    def __init__(self, switches: Iterable[tuple[Account, bool]]) -> None:
        self.starts, self.ends, self.depths = array("I"), array("I"), array("I")
        self.roles: list[Role] = []
        self.accounts: list[Account] = []
        self._stack: list[_Open] = []
        self._called: set[Node | None] = set()
        self._position = 0
        for position, (account, is_call) in enumerate(switches):
            self._position = position
            self._switch(account, is_call)
        self._close_to(0)

    def _open(self, role: Role, account: Account) -> None:
        self.starts.append(self._position)
        self.ends.append(self._position)
        self.depths.append(len(self._stack))
        self._stack.append(_Open(role, account, len(self.roles)))
        self.roles.append(role)
        self.accounts.append(account)

    def _close_to(self, height: int) -> None:
        while len(self._stack) > height:
            self.ends[self._stack.pop().span] = self._position

    def _switch(self, account: Account, is_call: bool) -> None:
        stack = self._stack
        if not stack:
            return self._open(Role.RUN, account)
        if stack[-1].role is Role.PAUSE:
            self._close_to(len(stack) - 1)
            if account is stack[-1].account and not is_call:
                return None
        if account.node is None:
            self._open(Role.PAUSE, account)
        elif is_call:
            # The wait for gradients follows the last stretch, and is no part of its module.
            while account.node.kind == "phase" and stack[-1].role is Role.STRETCH:
                self._close_to(len(stack) - 1)
            self._called.add(account.node)
            self._open(Role.CALL, account)
        elif account.phase == BACKWARD:
            self._switch_in_backward(account, account.node)
        elif not self._return_to(account) and account is not stack[-1].account:
            self._open(Role.CALL, account)
        return None

    def _return_to(self, account: Account) -> bool:
        """The innermost span does not count, since a module may call itself."""
        for height in reversed(range(1, len(self._stack))):
            if self._stack[height - 1].account is account:
                self._close_to(height)
                return True
        return False

    def _switch_in_backward(self, account: Account, node: Node) -> None:
        stack = self._stack
        innermost = stack[-1]
        if innermost.role in (Role.PASS, Role.STRETCH):
            self._stretch(node)
        elif len(stack) > 1 and stack[-2].account is account:
            self._close_to(len(stack) - 1)
        elif innermost.account.phase != BACKWARD:  # A pass in a recomputed call is part of that.
            self._open(Role.PASS, account)
            self._stretch(node)

    def _stretch(self, node: Node) -> None:
        """Make the stretches of the current pass those of `node` and the called modules above."""
        stack = self._stack
        height = len(stack)
        while stack[height - 1].role is Role.STRETCH:
            height -= 1
        lineage = [] if node.kind == "outside" else list(node.lineage())
        for member in reversed(lineage):
            if member is node or member in self._called:
                account = member.accounts[BACKWARD]
                if height == len(stack) or stack[height].account is not account:
                    self._close_to(height)
                    self._open(Role.STRETCH, account)
                height += 1
        self._close_to(height)
