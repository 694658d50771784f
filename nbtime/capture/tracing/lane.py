"""The passing of time from one account to the next, on the host and on a device."""

import weakref
from collections.abc import Callable
from sys import _getframe, getrefcount
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from nbtime.capture.runtime import private, values
from nbtime.capture.runtime.private import CALL_SLOT, PLAIN_CALL, next_node_number
from nbtime.capture.tracing import attachments
from nbtime.capture.tracing.accounts import BACKWARD, FIRST, LATER, OUTSIDE, Account, Node, Routes
from nbtime.capture.tracing.steps import StepLog
from nbtime.capture.tracing.stopwatch import Stopwatch

Call = Callable[..., Any]
Pages = dict[Node | None, tuple[Account, ...]]
_OWN_1, _OWN_2, _OWN_3, _OWN_4 = private.HOOKS
_GLOBAL_1, _GLOBAL_2, _GLOBAL_3, _GLOBAL_4 = private.GLOBAL_HOOKS
#: Stands in for the accounts of a module with several places, whose calls must be routed.
NEVER_READY = (Account(None, OUTSIDE),) * 4
#: A slot is held by its `__dict__`, its TimedCall and its caller, a `__dict__` by its module and
#: a variable, and each by `getrefcount`. From Python 3.14 on, that would not hold of a variable
#: given to it, so it is given attributes.
_OWN_REFERENCES = 7
_NO_ATTRIBUTES: dict[str, Any] = {}


class Marks:
    """Which account made which autograd nodes. Autograd numbers its nodes as it makes them."""

    __slots__ = ("numbers", "owners")

    def __init__(self) -> None:
        self.numbers: list[int] = []
        self.owners: list[Account | None] = []

    def add(self, owner: Account | None) -> None:
        self.numbers.append(next_node_number())
        self.owners.append(owner)


class Lane:
    """One timeline: the account on which time is running, and since when."""

    __slots__ = (
        *("clock", "idle", "account", "since", "marks", "is_quick", "is_inside"),
        *("stopwatch", "event", "observers", "pass_id", "resume", "describes_outputs", "steps"),
        *("entered", "page", "is_skipping"),
    )

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.account = self.idle = Account(None, OUTSIDE)
        self.since = 0.0
        self.marks: Marks | None = None
        #: Whether a nested call needs no more than a switch between accounts that are ready.
        self.is_quick = False
        self.is_inside = False
        self.describes_outputs = True
        self.stopwatch: Stopwatch | None = None
        self.event: Any = None
        self.steps: StepLog | None = None
        #: Told of each account before time starts to run on it.
        self.observers: list[Callable[[Account], None]] = []
        #: For a decorated model: the backward pass under way, and the account to return to.
        self.pass_id, self.resume = -1, self.idle
        #: Stands for the model call whose outputs that pass reached last.
        self.entered: object = None
        #: Where only some calls are timed: the root of the accounts in use, and whether the call
        #: under way is one of the others.
        self.page: Node | None = None
        self.is_skipping = False

    @property
    def is_plain(self) -> bool:
        """Whether a switch of accounts needs only the clocks."""
        return not (self.observers or private.is_script_tracing())

    def switch(self, account: Account) -> None:
        for observer in self.observers:
            observer(account)
        now, left = self.clock(), self.account
        spent = now - self.since
        left.host_s += spent
        self.since, self.account = now, account
        if self.marks:
            self.marks.add(account)
        if account.part is not left.part and self.steps:
            self.steps.turn(account.part, now, self.stopwatch)
        if self.stopwatch:
            if self.event is not None:
                self.event = self.stopwatch.lap(left, spent, self.event, account is self.idle)
            elif account is not self.idle:
                self.event = self.stopwatch.event()

    def turn(self) -> None:
        """Bring the log of steps up to now."""
        if self.steps:
            self.steps.turn(self.account.part, self.clock(), self.stopwatch)

    def abandon(self) -> None:
        """Stop, without charging an account that an error left running."""
        self.account, self.event, self.pass_id = self.idle, None, -1
        if self.steps:
            self.steps.skip()

    def account_for(self, node: Node) -> Account:
        """The account for a call of `node` that starts now."""
        phase = self.account.phase
        if phase == OUTSIDE and node.kind == "module":
            phase = LATER if node.accounts[FIRST].calls else FIRST
        return node.accounts[phase]

    def run(self, account: Account, call: Call, args: Any, kwargs: Any) -> Any:
        """Charge one call to `account`."""
        outer, node = self.account, account.node
        account.calls += 1
        self.switch(account)
        try:
            value = call(*args, **kwargs)
        finally:
            self.switch(outer)
        wants_output = self.describes_outputs and account.phase != BACKWARD
        # Under torch.jit.trace, reading a shape would add to the graph.
        if node and node.output is None and wants_output and not private.is_script_tracing():
            node.output = values.output_label(value)
        account.is_ready = True
        return value


class TimedCall:
    """`call` stands in for one module's call. `inner` is what stood in its call slot before.

    The common case is written out in full, since every function call and every further object
    shows in the overhead. Anything else goes to `slow`. The module is held weakly, so that deleting
    it frees it at once. `slot` is what holds it in the module's `__dict__`, if anything does; a
    module that takes over that `__dict__` calls it too. `pages` gives its accounts for each
    `Lane.page`.
    """

    __slots__ = (
        *("_local", "_pages", "_find", "_may_skip_hooks", "_inner", "_routes", "_slow"),
        "_slot",
    )

    def __init__(
        self,
        find: weakref.ref[torch.nn.Module],
        inner: Call | None,
        routes: Routes,
        local: Any,
        slow: Callable[[Routes, Call, Any, Any], Any],
        slot: object = None,
        pages: Pages | None = None,
    ) -> None:
        self._find: Any = find
        self._slot = slot
        self._inner, self._routes, self._local, self._slow = inner, routes, local, slow
        self._may_skip_hooks = inner is None and private.may_skip_hooks(find())
        accounts = NEVER_READY if routes.nodes[1:] else routes.nodes[0].accounts
        self._pages: Pages = {None: accounts} if pages is None else pages

    @private.never_compiled
    def _unhurried(self, args: Any, kwargs: Any) -> Any:
        call = self._inner or getattr(self._find(), PLAIN_CALL)
        if not is_dynamo_compiling():
            if (compiler := private.swap_frame_compiler(None)) is None:
                return self._slow(self._routes, call, args, kwargs)
            private.swap_frame_compiler(compiler)
        return call(*args, **kwargs)

    @private.never_compiled
    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self._unhurried(args, kwargs)
        module = self._find()
        own = _NO_ATTRIBUTES if module is None else module.__dict__
        if (
            self._slot is not None
            # Counting references rules out other holders faster than reading the caller's frame.
            and (
                own.get(CALL_SLOT) is not self._slot
                or getrefcount(self._slot) + getrefcount(module.__dict__) > _OWN_REFERENCES
            )
            and _getframe(1).f_locals.get("self", self) is not module
            and (borrowed := attachments.borrowers_call(self._find))
        ):
            return borrowed(*args, **kwargs)
        lane = self._local.lane
        outer = lane.account
        account = self._pages[lane.page][outer.phase]
        if not (lane.is_quick and account.is_ready):
            return self._unhurried(args, kwargs)
        if (
            not self._may_skip_hooks
            or (own[_OWN_1] or own[_OWN_2] or own[_OWN_3] or own[_OWN_4])
            or (_GLOBAL_1 or _GLOBAL_2 or _GLOBAL_3 or _GLOBAL_4)
        ):
            call = self._inner or getattr(module, PLAIN_CALL)
        else:  # torch would go straight to `forward` too. Doing so here saves a call.
            call = module.forward
        account.calls += 1
        if lane.stopwatch:
            lane.switch(account)
            try:
                return call(*args, **kwargs)
            finally:
                lane.switch(outer)
        marks = lane.marks
        if marks:
            marks.numbers.append(next_node_number())
            marks.owners.append(account)
        now = lane.clock()
        outer.host_s += now - lane.since
        lane.since = now
        lane.account = account
        try:
            return call(*args, **kwargs)
        finally:
            now = lane.clock()
            account.host_s += now - lane.since
            lane.since = now
            lane.account = outer
            if marks:
                marks.numbers.append(next_node_number())
                marks.owners.append(outer)
