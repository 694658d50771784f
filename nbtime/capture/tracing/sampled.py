"""Timing one call of a decorated model in so many, and estimating the totals of all.

Calls are counted in series: one for each way into the model, with and without gradients, in
training and in eval mode. So a rank that alone evaluates still times the same training steps as
the others. A series' first call is timed on the model's own accounts, and counts once. The later
ones that are timed go in the series' book, and stand for all its later calls.
"""

from __future__ import annotations

import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from nbtime.capture.runtime import private
from nbtime.capture.tracing import gaps, schedule
from nbtime.capture.tracing.accounts import BACKWARD, FIRST, LATER, Account, Node, Routes
from nbtime.capture.tracing.attachments import Switchboard
from nbtime.capture.tracing.books import Book
from nbtime.capture.tracing.decorated import ModelTracer
from nbtime.capture.tracing.gaps import Gap
from nbtime.capture.tracing.lane import NEVER_READY, Call, Lane, Pages

#: One for each measurement under way. Between calls, these must find every model unchanged.
measurements: set[object] = set()
#: Names a series: the way in, and whether it recomputes, records gradients and is in training mode.
_Key = tuple[Routes, bool, bool, object]


@dataclass(frozen=True)
class Tally:
    """What sampling adds to the accounts' own story."""

    #: Calls that the totals include although they were not timed: all, and those of the root.
    estimated: int = 0
    estimated_runs: int = 0
    #: Calls of a series in which only the first was timed.
    left_out: int = 0
    between: Gap = Gap()
    #: The paths of submodules that were first seen called on their own after untimed calls.
    seen_late: tuple[str, ...] = ()

    def __add__(self, other: Tally) -> Tally:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Tally(*(mine + theirs for mine, theirs in pairs))


@dataclass
class _Series:
    book: Book
    #: The numbers of the coming call, and of the next that is due. A reset changes neither.
    number: int
    due: int
    #: Since the last reset: all its calls, and those in the book.
    calls: int = 0
    timed: int = 0
    #: The time from the first call to the next, and likewise summed over `gap_count` later calls.
    first_gap: Gap = Gap()
    later_gaps: Gap = Gap()
    gap_count: int = 0

    @property
    def weight(self) -> float:
        return (self.calls - 1) / self.timed if self.timed else 0.0

    def add_gap(self, is_first: bool, gap: Gap) -> None:
        if is_first:
            self.first_gap += gap
        else:
            self.later_gaps += gap
            self.gap_count += 1

    def all_gaps(self, later: int) -> Gap:
        """An estimate for the first gap and so many later ones."""
        if not later:
            return self.first_gap
        if not self.gap_count:
            return gaps.UNKNOWN
        return self.first_gap + self.later_gaps * (later / self.gap_count)


class _Pages(Pages):
    """One module's accounts in each book, by the book's root."""

    def __init__(self, routes: Routes, books: dict[Node, Book]) -> None:
        self._routes, self._books = routes, books

    def __missing__(self, root: Node | None) -> tuple[Account, ...]:
        first, *others = self._routes.nodes
        node = self._books[root].twin(first) if root in self._books else first
        self[root] = NEVER_READY if others else node.accounts
        return self[root]


class CallSampler:
    """Stands before a model's tracer, and lets the chosen calls through to it.

    The submodules' wrappers are in place during a timed call and its backward pass. They also stay
    until the next untimed call, to see which submodules the user calls directly. Those keep theirs.
    """

    def __init__(self, tracer: ModelTracer, every: int, model: torch.nn.Module, root: Node) -> None:
        self._tracer, self._every, self._root = tracer, every, root
        self._model = weakref.ref(model)
        self.switchboard = Switchboard()
        self._lock = threading.RLock()
        self._series: dict[_Key, _Series] = {}
        self._books: dict[Node, Book] = {}
        self._latest: _Series | None = None
        #: The timed calls and backward passes under way.
        self._users: set[object] = set()
        self._is_watching = True
        self._has_skipped = False
        self._seen_late: tuple[str, ...] = ()
        #: The ways in that a reentrant checkpoint calls. Only its recomputation has a graph.
        self._checkpointed: set[Routes] = set()
        #: Takes the time from the latest call to the next, if that call was timed.
        self._gap: Callable[[Gap], None] | None = None
        #: Set once a backward pass has come after a further call, so that gaps may hold passes.
        self._calls_overlap = False

    def pages(self, routes: Routes) -> Pages:
        return _Pages(routes, self._books)

    def call(self, routes: Routes, call: Call, args: Any, kwargs: Any) -> Any:
        lane = self._tracer.local.lane
        if lane.is_skipping:
            return call(*args, **kwargs)
        is_training = getattr(self._model(), "training", None)
        is_recomputing = private.backward_pass_id() != -1
        key = routes, is_recomputing, torch.is_grad_enabled(), is_training
        series = self._series.get(key)
        is_quiet = not (self._users or self._is_watching or private.is_making_graph())
        is_new_work = not is_recomputing or routes in self._checkpointed
        # The common case comes first: with the caches cold, each further step takes microseconds.
        if is_quiet and series and series.calls and series.number < series.due:
            series.number += 1
            series.calls += 1
            self._latest = series
        elif root := self._root_in_use(lane):
            return self._time(lane, root, routes, call, args, kwargs)
        elif is_new_work and self._tracer.can_time(args, kwargs):
            user = object()
            try:
                if root := self._choose(lane, key, user):
                    return self._time(lane, root, routes, call, args, kwargs)
            finally:
                self._leave(user)
        try:
            lane.is_skipping = True
            return call(*args, **kwargs)
        finally:
            lane.is_skipping = False

    def _root_in_use(self, lane: Lane) -> Node | None:
        """The root of the accounts being charged, within a timed call or its backward pass."""
        pass_id = private.backward_pass_id()
        if pass_id == -1 and lane.pass_id != -1:
            self._end_failed_pass(lane)
        account = lane.account
        is_current = lane.is_inside or account.phase != BACKWARD or pass_id == lane.pass_id
        return account.node.root if account.node and is_current else None

    def _time(
        self, lane: Lane, root: Node, routes: Routes, call: Call, args: Any, kwargs: Any
    ) -> Any:
        book, outer = self._books.get(root), lane.page
        try:
            lane.page = root
            return self._tracer.call(book.routes(routes) if book else routes, call, args, kwargs)
        finally:
            lane.page = outer

    def _choose(self, lane: Lane, key: _Key, user: object) -> Node | None:
        """Count a call from outside. If it is to be timed, the root of the accounts to charge."""
        routes = key[0]
        with self._lock:
            self._end_gap(lane)
            if private.is_in_function_forward():
                self._checkpointed.add(routes)
            series = self._latest = self._series.get(key) or self._start_series(key, routes)
            is_first, is_due = not series.calls, series.number >= series.due
            if is_due:
                block = (series.due - 1) // self._every
                series.due = schedule.timed_call(block + 1, self._every)
            series.number, series.calls = series.number + 1, series.calls + 1
            self._is_watching = is_first or is_due
            if self._is_watching:
                series.timed += not is_first
                self._gap = functools.partial(series.add_gap, is_first)
                self._users.add(user)
            self._has_skipped |= not self._is_watching
            self.update_wrappers()
        if is_first:
            return self._root
        return series.book.root if is_due else None

    def _start_series(self, key: _Key, routes: Routes) -> _Series:
        if self.switchboard.keep_on(routes) and self._has_skipped:
            self._seen_late += (routes.nodes[0].path or "",)
        book = Book(self._root)
        self._books[book.root] = book
        self._series[key] = _Series(book, number=0, due=schedule.timed_call(0, self._every))
        return self._series[key]

    def _end_gap(self, lane: Lane) -> None:
        if self._gap:
            self._tracer.steps.end_gap(lane.clock(), lane.stopwatch, self._gap)
            self._gap = None

    def skip_gap(self) -> None:
        self._gap = None

    def pass_starts(self, lane: Lane, is_nested: bool) -> None:
        with self._lock:
            self._calls_overlap |= self._latest is not None and not self._is_watching
            self._users.add((lane, is_nested))
            self.update_wrappers()

    def pass_ended(self, lane: Lane, is_nested: bool) -> None:
        self._leave((lane, is_nested))

    def _end_failed_pass(self, lane: Lane) -> None:
        if lane.account.phase == BACKWARD:
            lane.abandon()
        lane.pass_id = -1
        for is_nested in (False, True):
            self.pass_ended(lane, is_nested)

    def _leave(self, user: object) -> None:
        with self._lock:
            self._users.discard(user)
            self.update_wrappers()

    def update_wrappers(self) -> None:
        with self._lock:
            self.switchboard.turn(bool(self._users) or (self._is_watching and not measurements))

    def twins(self) -> list[tuple[Node, Node]]:
        """Each node that is in a book, with its twin there."""
        return [pair for book in list(self._books.values()) for pair in book.twins.copy().items()]

    def add_estimates(self, nodes: dict[Node, Node]) -> Tally:
        """Add what the books stand for to `nodes[each node]`."""
        self._tracer.steps.read()
        total = Tally(seen_late=self._seen_late)
        with self._lock:
            for series in self._series.values():
                series.book.add_to(nodes, series.weight)
                total += self._tally(series)
        return total

    def _tally(self, series: _Series) -> Tally:
        later = max(series.calls - 1, 0)
        if not series.timed:
            return Tally(left_out=later, between=series.all_gaps(later))
        runs = sum(series.book.root.accounts[phase].calls for phase in (FIRST, LATER))
        between = series.all_gaps(later - (series is self._latest))
        return Tally(
            estimated=later - series.timed,
            estimated_runs=round(runs * series.weight) - runs,
            between=gaps.UNKNOWN if self._calls_overlap else between,
        )

    def reset(self) -> None:
        """The series keep their places, or regular resets would time the same phases for ever."""
        with self._lock:
            for key, old in self._series.items():
                self._series[key] = _Series(old.book, old.number, old.due)
            self._latest, self._gap, self._seen_late = None, None, ()
            self._has_skipped, self._calls_overlap, self._is_watching = False, False, True
            self.update_wrappers()

    def checkpoint(self) -> Callable[[], None]:
        """A function that puts all back as it is now, apart from what the accounts hold."""
        series = {key: dataclasses.replace(one) for key, one in self._series.items()}
        latest = next((key for key, one in self._series.items() if one is self._latest), None)
        flags = self._is_watching, self._has_skipped, self._calls_overlap, self._seen_late
        books, kept = self._books.copy(), self.switchboard.kept.copy()
        self._end_failed_passes()

        def restore() -> None:
            with self._lock:
                self._series = {key: dataclasses.replace(one) for key, one in series.items()}
                self._latest, self._gap = self._series[latest] if latest else None, None
                self._is_watching, self._has_skipped, self._calls_overlap, self._seen_late = flags
                for root in self._books.keys() - books.keys():
                    del self._books[root]
                self.switchboard.reset(kept)
                self.switchboard.is_released = False
                self._end_failed_passes()

        return restore

    def _end_failed_passes(self) -> None:
        if private.backward_pass_id() == -1:
            self._end_failed_pass(self._tracer.local.lane)
