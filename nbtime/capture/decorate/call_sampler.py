"""Timing one call of a decorated model in so many, and estimating the totals of all.

Calls are counted in series: one for each way into the model, with and without gradients, in
training and in eval mode. So a rank that alone evaluates still times the same training steps as
the others. A series' first call is timed on the model's own accounts, and counts once. The later
ones that are timed go in the series' book, and stand for all its later calls.
"""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
import hashlib
import math
import threading
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from nbtime.capture.decorate.model_tracer import ModelTracer
from nbtime.capture.decorate.wrappers import WrapperSet
from nbtime.capture.torch_private import private
from nbtime.capture.tracing.nodes import (
    BACKWARD,
    FIRST,
    LATER,
    OUTSIDE,
    ModuleNodes,
    TimeCounter,
    TreeNode,
)
from nbtime.capture.tracing.steps import gaps
from nbtime.capture.tracing.steps.gaps import Gap
from nbtime.capture.tracing.thread_clock import NEVER_READY, Call, Pages, ThreadClock

#: One for each measurement under way. Between calls, these must find every model unchanged.
measurements: set[object] = set()
#: Names a series: the way in, and whether it recomputes, records gradients and is in training mode.
_Key = tuple[ModuleNodes, bool, bool, object]


@dataclass(frozen=True)
class CallSeries:
    """What sampling adds to the accounts' own story."""

    #: Calls that the totals include although they were not timed: all, and those of the root.
    estimated: int = 0
    estimated_runs: int = 0
    #: Calls of a series in which only the first was timed.
    left_out: int = 0
    between: Gap = Gap()
    #: The paths of submodules that were first seen called on their own after untimed calls.
    seen_late: tuple[str, ...] = ()

    def __add__(self, other: CallSeries) -> CallSeries:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return CallSeries(*(mine + theirs for mine, theirs in pairs))


@dataclass
class _Series:
    book: SampledCounters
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

    def __init__(self, routes: ModuleNodes, books: dict[TreeNode, SampledCounters]) -> None:
        self._routes, self._books = routes, books

    def __missing__(self, root: TreeNode | None) -> tuple[TimeCounter, ...]:
        first, *others = self._routes.nodes
        node = self._books[root].twin(first) if root in self._books else first
        self[root] = NEVER_READY if others else node.counters
        return self[root]


class CallSampler:
    """Stands before a model's tracer, and lets the chosen calls through to it.

    The submodules' wrappers are in place during a timed call and its backward pass. They also stay
    until the next untimed call, to see which submodules the user calls directly. Those keep theirs.
    """

    def __init__(
        self, tracer: ModelTracer, every: int, model: torch.nn.Module, root: TreeNode
    ) -> None:
        self._tracer, self._every, self._root = tracer, every, root
        self._model = weakref.ref(model)
        self.wrapper_set = WrapperSet()
        self._lock = threading.RLock()
        self._series: dict[_Key, _Series] = {}
        self._books: dict[TreeNode, SampledCounters] = {}
        self._latest: _Series | None = None
        #: The timed calls and backward passes under way.
        self._users: set[object] = set()
        self._is_watching = True
        self._has_skipped = False
        self._seen_late: tuple[str, ...] = ()
        #: The ways in that a reentrant checkpoint calls. Only its recomputation has a graph.
        self._checkpointed: set[ModuleNodes] = set()
        #: Takes the time from the latest call to the next, if that call was timed.
        self._gap: Callable[[Gap], None] | None = None
        #: Set once a backward pass has come after a further call, so that gaps may hold passes.
        self._calls_overlap = False

    def pages(self, routes: ModuleNodes) -> Pages:
        return _Pages(routes, self._books)

    def call(self, routes: ModuleNodes, call: Call, args: Any, kwargs: Any) -> Any:
        thread_clock = self._tracer.local.thread_clock
        if thread_clock.is_skipping:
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
        elif root := self._root_in_use(thread_clock):
            return self._time(thread_clock, root, routes, call, args, kwargs)
        elif is_new_work and self._tracer.can_time(args, kwargs):
            user = object()
            try:
                if root := self._choose(thread_clock, key, user):
                    return self._time(thread_clock, root, routes, call, args, kwargs)
            finally:
                self._leave(user)
        try:
            thread_clock.is_skipping = True
            return call(*args, **kwargs)
        finally:
            thread_clock.is_skipping = False

    def _root_in_use(self, thread_clock: ThreadClock) -> TreeNode | None:
        """The root of the accounts being charged, within a timed call or its backward pass."""
        pass_id = private.backward_pass_id()
        if pass_id == -1 and thread_clock.pass_id != -1:
            self._end_failed_pass(thread_clock)
        counter = thread_clock.counter
        is_current = (
            thread_clock.is_inside or counter.phase != BACKWARD or pass_id == thread_clock.pass_id
        )
        return counter.node.root if counter.node and is_current else None

    def _time(
        self,
        thread_clock: ThreadClock,
        root: TreeNode,
        routes: ModuleNodes,
        call: Call,
        args: Any,
        kwargs: Any,
    ) -> Any:
        book, outer = self._books.get(root), thread_clock.page
        try:
            thread_clock.page = root
            return self._tracer.call(book.routes(routes) if book else routes, call, args, kwargs)
        finally:
            thread_clock.page = outer

    def _choose(self, thread_clock: ThreadClock, key: _Key, user: object) -> TreeNode | None:
        """Count a call from outside. If it is to be timed, the root of the accounts to charge."""
        routes = key[0]
        with self._lock:
            self._end_gap(thread_clock)
            if private.is_in_function_forward():
                self._checkpointed.add(routes)
            series = self._latest = self._series.get(key) or self._start_series(key, routes)
            is_first, is_due = not series.calls, series.number >= series.due
            if is_due:
                block = (series.due - 1) // self._every
                series.due = timed_call(block + 1, self._every)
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

    def _start_series(self, key: _Key, routes: ModuleNodes) -> _Series:
        if self.wrapper_set.keep_on(routes) and self._has_skipped:
            self._seen_late += (routes.nodes[0].path or "",)
        book = SampledCounters(self._root)
        self._books[book.root] = book
        self._series[key] = _Series(book, number=0, due=timed_call(0, self._every))
        return self._series[key]

    def _end_gap(self, thread_clock: ThreadClock) -> None:
        if self._gap:
            self._tracer.steps.end_gap(thread_clock.clock(), thread_clock.device_timer, self._gap)
            self._gap = None

    def skip_gap(self) -> None:
        self._gap = None

    def pass_starts(self, thread_clock: ThreadClock, is_nested: bool) -> None:
        with self._lock:
            self._calls_overlap |= self._latest is not None and not self._is_watching
            self._users.add((thread_clock, is_nested))
            self.update_wrappers()

    def pass_ended(self, thread_clock: ThreadClock, is_nested: bool) -> None:
        self._leave((thread_clock, is_nested))

    def _end_failed_pass(self, thread_clock: ThreadClock) -> None:
        if thread_clock.counter.phase == BACKWARD:
            thread_clock.abandon()
        thread_clock.pass_id = -1
        for is_nested in (False, True):
            self.pass_ended(thread_clock, is_nested)

    def _leave(self, user: object) -> None:
        with self._lock:
            self._users.discard(user)
            self.update_wrappers()

    def update_wrappers(self) -> None:
        with self._lock:
            self.wrapper_set.turn(bool(self._users) or (self._is_watching and not measurements))

    def twins(self) -> list[tuple[TreeNode, TreeNode]]:
        """Each node that is in a book, with its twin there."""
        return [pair for book in list(self._books.values()) for pair in book.twins.copy().items()]

    def add_estimates(self, nodes: dict[TreeNode, TreeNode]) -> CallSeries:
        """Add what the books stand for to `nodes[each node]`."""
        self._tracer.steps.read()
        total = CallSeries(seen_late=self._seen_late)
        with self._lock:
            for series in self._series.values():
                series.book.add_to(nodes, series.weight)
                total += self._tally(series)
        return total

    def _tally(self, series: _Series) -> CallSeries:
        later = max(series.calls - 1, 0)
        if not series.timed:
            return CallSeries(left_out=later, between=series.all_gaps(later))
        runs = sum(series.book.root.counters[phase].calls for phase in (FIRST, LATER))
        between = series.all_gaps(later - (series is self._latest))
        return CallSeries(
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
        books, kept = self._books.copy(), self.wrapper_set.kept.copy()
        self._end_failed_passes()

        def restore() -> None:
            with self._lock:
                self._series = {key: dataclasses.replace(one) for key, one in series.items()}
                self._latest, self._gap = self._series[latest] if latest else None, None
                self._is_watching, self._has_skipped, self._calls_overlap, self._seen_late = flags
                for root in self._books.keys() - books.keys():
                    del self._books[root]
                self.wrapper_set.reset(kept)
                self.wrapper_set.is_released = False
                self._end_failed_passes()

        return restore

    def _end_failed_passes(self) -> None:
        if private.backward_pass_id() == -1:
            self._end_failed_pass(self._tracer.local.thread_clock)


def counters_of(node: TreeNode) -> tuple[TimeCounter, ...]:
    return *node.counters, node.inclusive, node.waiting


class SampledCounters:
    """A twin, with accounts of its own, of each node that is asked for."""

    def __init__(self, root: TreeNode) -> None:
        self.twins: dict[TreeNode, TreeNode] = {}
        self._routes: dict[ModuleNodes, ModuleNodes] = {}
        self.root = self.twin(root)

    def twin(self, node: TreeNode) -> TreeNode:
        if node not in self.twins:
            for lacking in reversed([n for n in node.lineage() if n not in self.twins]):
                self._add(lacking)
        return self.twins[node]

    def _add(self, node: TreeNode) -> None:
        twin = copy.copy(node)
        twin.parent = self.twins[node.parent] if node.parent else None
        twin.root = twin.parent.root if twin.parent else twin
        twin.children = []
        twin.counters = tuple(TimeCounter(twin, counter.phase) for counter in node.counters)
        twin.inclusive, twin.waiting = TimeCounter(twin, OUTSIDE), TimeCounter(twin, OUTSIDE)
        if self.twins.setdefault(node, twin) is twin and twin.parent:
            twin.parent.children.append(twin)

    def routes(self, routes: ModuleNodes) -> ModuleNodes:
        if routes not in self._routes:
            twins = ModuleNodes()
            for node in routes.nodes:
                twins.add(self.twin(node))
            self._routes.setdefault(routes, twins)
        return self._routes[routes]

    def add_to(self, nodes: dict[TreeNode, TreeNode], weight: float) -> None:
        """Add each twin's times to `nodes[its original]`, as later calls than the first."""
        for node, twin in list(self.twins.items()):
            total = nodes[node]
            total.output = total.output or twin.output
            targets = list(counters_of(total))
            targets[FIRST] = targets[LATER]
            calls = dict.fromkeys(targets, 0)
            for counter, target in zip(counters_of(twin), targets, strict=True):
                calls[target] += counter.calls
                target.host_s += counter.host_s * weight
                target.lag_s += counter.lag_s * weight
            for target, count in calls.items():
                target.calls += round(count * weight)


def copies(nodes: list[TreeNode]) -> dict[TreeNode, TreeNode]:
    """A whole outline again, with what its accounts hold."""
    book = SampledCounters(nodes[0])
    for node in nodes:
        twin = book.twin(node)
        for counter, same in zip(counters_of(node), counters_of(twin), strict=True):
            same.calls, same.host_s, same.lag_s = counter.calls, counter.host_s, counter.lag_s
    for node in nodes:
        book.twins[node].first_place = book.twins[node.first_place]
    return {node: book.twins[node] for node in nodes}


#: A stride is judged by how evenly so many samples cover these cycles, and these parts of a block.
_SAMPLES, _CYCLES, _PARTS = 40, (*range(2, 13), 16, 32), (2, 4, 8)
_MAX_STRIDES_TRIED = 100


def _crowding(bins: Iterable[int], count: int) -> int:
    """Least when all of the `count` bins are equally full."""
    return count * sum(size * size for size in collections.Counter(bins).values())


@functools.cache
def _stride(every: int) -> int:
    def unevenness(stride: int) -> int:
        places = [block * stride % every for block in range(min(every, _SAMPLES))]
        calls = [block * every + place for block, place in enumerate(places)]
        in_cycles = (_crowding((call % cycle for call in calls), cycle) for cycle in _CYCLES)
        in_parts = (_crowding((place * n // every for place in places), n) for n in _PARTS)
        return sum(in_cycles) + sum(in_parts)

    tried = {1} | {every * i // _MAX_STRIDES_TRIED + 1 for i in range(_MAX_STRIDES_TRIED)}
    return min(sorted(s for s in tried if math.gcd(s, every) == 1), key=unevenness)


def timed_call(block: int, every: int) -> int:
    """The number of the call to time in a block. The first block starts at call 1, after call 0."""
    digest = hashlib.blake2b(b"%d" % (block // every), digest_size=8).digest()
    start = int.from_bytes(digest, "little")
    return 1 + block * every + (start + block * _stride(every)) % every
