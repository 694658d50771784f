"""Timing one in `every` calls of a decorated model, and estimating the totals of all.

Calls are counted in series: one for each entry point, with and without gradients, in training and
in eval mode. So a rank that alone evaluates still times the same training steps as the others. A
series' first call is timed on the model's own counters, and counts once. The later timed calls go
to the series' `SampledCounters`, and stand for all its later calls.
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

from nbtime.capture.decorate.active import measurements
from nbtime.capture.decorate.model_steps import UNKNOWN_GAP, Gap
from nbtime.capture.decorate.model_tracer import ModelTracer
from nbtime.capture.decorate.wrappers import WrapperSet
from nbtime.capture.torch_private import private
from nbtime.capture.tracing.nodes import BACKWARD, FIRST, LATER, ModuleNodes, TimeCounter, TreeNode
from nbtime.capture.tracing.thread_clock import NEVER_READY, Call, CountersByRoot, ThreadClock

#: Names a series: its entry point, and whether it recomputes, records gradients and is training.
_Key = tuple[ModuleNodes, bool, bool, object]


@dataclass(frozen=True)
class SamplingTotals:
    """What a tree reports about sampling, besides the times in its counters."""

    #: Calls that the totals include although they were not timed: all, and those of the root.
    estimated: int = 0
    estimated_runs: int = 0
    #: Calls of a series in which only the first was timed.
    left_out: int = 0
    between: Gap = Gap()
    #: The paths of submodules that were first seen called on their own after untimed calls.
    seen_late: tuple[str, ...] = ()

    def __add__(self, other: SamplingTotals) -> SamplingTotals:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return SamplingTotals(*(mine + theirs for mine, theirs in pairs))


@dataclass
class _Series:
    sampled: SampledCounters
    #: The numbers of the coming call, and of the next that is due. A reset changes neither.
    number: int
    due: int
    #: Since the last reset: all its calls, and the timed ones after the first.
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
        """An estimate for the first gap and `later` more."""
        if not later:
            return self.first_gap
        if not self.gap_count:
            return UNKNOWN_GAP
        return self.first_gap + self.later_gaps * (later / self.gap_count)


class _LazyCounters(CountersByRoot):
    """One module's counters in each `SampledCounters`, by that one's root."""

    def __init__(self, places: ModuleNodes, sampled: dict[TreeNode, SampledCounters]) -> None:
        self._places, self._sampled = places, sampled

    def __missing__(self, root: TreeNode) -> tuple[TimeCounter, ...]:
        first, *others = self._places.nodes
        node = self._sampled[root].clone(first) if root in self._sampled else first
        self[root] = NEVER_READY if others else node.counters
        return self[root]


class CallSampler:
    """Chooses which calls to time, and passes only those to the model's tracer.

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
        self._sampled: dict[TreeNode, SampledCounters] = {}
        self._latest: _Series | None = None
        #: The timed calls and backward passes under way.
        self._users: set[object] = set()
        self._is_watching = True
        self._has_skipped = False
        self._seen_late: tuple[str, ...] = ()
        #: The entry points that a reentrant checkpoint calls. Only its recomputation has a graph.
        self._checkpointed: set[ModuleNodes] = set()
        #: Takes the time from the latest call to the next, if that call was timed.
        self._gap: Callable[[Gap], None] | None = None
        #: Set once a backward pass has come after another call, so that gaps may hold passes.
        self._calls_overlap = False

    def counters_by_root(self, places: ModuleNodes) -> CountersByRoot:
        return _LazyCounters(places, self._sampled)

    def call(self, places: ModuleNodes, call: Call, args: Any, kwargs: Any) -> Any:
        clock = self._tracer.local.thread_clock
        if clock.is_skipping:
            return call(*args, **kwargs)
        is_training = getattr(self._model(), "training", None)
        is_recomputing = private.backward_pass_id() != -1
        key = places, is_recomputing, torch.is_grad_enabled(), is_training
        series = self._series.get(key)
        is_quiet = not (self._users or self._is_watching or private.is_making_graph())
        is_new_work = not is_recomputing or places in self._checkpointed
        # The common case comes first: with the caches cold, each extra step takes microseconds.
        if is_quiet and series and series.calls and series.number < series.due:
            series.number += 1
            series.calls += 1
            self._latest = series
        elif root := self._root_in_use(clock):
            return self._time(root, places, call, args, kwargs)
        elif is_new_work and self._tracer.can_time(args, kwargs):
            user = object()
            try:
                if root := self._choose(clock, key, user):
                    return self._time(root, places, call, args, kwargs)
            finally:
                self._leave(user)
        try:
            clock.is_skipping = True
            return call(*args, **kwargs)
        finally:
            clock.is_skipping = False

    def _root_in_use(self, clock: ThreadClock) -> TreeNode | None:
        """The root of the counters in use, within a timed call or its backward pass."""
        if clock.pass_id != -1:
            self._end_failed_pass()
        counter, pass_id = clock.counter, private.backward_pass_id()
        is_current = clock.is_inside or counter.stage != BACKWARD or pass_id == clock.pass_id
        return counter.node.root if counter.node and is_current else None

    def _time(self, root: TreeNode, places: ModuleNodes, call: Call, args: Any, kwargs: Any) -> Any:
        clock, sampled = self._tracer.local.thread_clock, self._sampled.get(root)
        places, outer = sampled.places(places) if sampled else places, clock.counter_root
        try:
            clock.counter_root = root
            return self._tracer.call(places, call, args, kwargs)
        finally:
            clock.counter_root = outer

    def _choose(self, clock: ThreadClock, key: _Key, user: object) -> TreeNode | None:
        """Count a call from outside. If it is to be timed, the root of its counters."""
        places = key[0]
        with self._lock:
            if self._gap:
                self._tracer.steps.end_gap(clock.now(), clock.device_timer, self._gap)
                self._gap = None
            if private.is_in_function_forward():
                self._checkpointed.add(places)
            series = self._latest = self._series.get(key) or self._start_series(key, places)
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
        return series.sampled.root if is_due else None

    def _start_series(self, key: _Key, places: ModuleNodes) -> _Series:
        if self.wrapper_set.keep_on(places) and self._has_skipped:
            self._seen_late += (places.nodes[0].path or "",)
        sampled = SampledCounters(self._root)
        self._sampled[sampled.root] = sampled
        self._series[key] = _Series(sampled, number=0, due=timed_call(0, self._every))
        return self._series[key]

    def skip_gap(self) -> None:
        self._gap = None

    def pass_starts(self, clock: ThreadClock, is_nested: bool) -> None:
        with self._lock:
            self._calls_overlap |= self._latest is not None and not self._is_watching
            self._users.add((clock, is_nested))
            self.update_wrappers()

    def pass_ended(self, clock: ThreadClock, is_nested: bool) -> None:
        self._leave((clock, is_nested))

    def _end_failed_pass(self) -> None:
        if private.backward_pass_id() != -1:
            return
        clock = self._tracer.local.thread_clock
        if clock.counter.stage == BACKWARD:
            clock.abandon()
        clock.pass_id = -1
        for is_nested in (False, True):
            self.pass_ended(clock, is_nested)

    def _leave(self, user: object) -> None:
        with self._lock:
            self._users.discard(user)
            self.update_wrappers()

    def update_wrappers(self) -> None:
        with self._lock:
            is_watching = self._is_watching and not measurements
            self.wrapper_set.set_enabled(bool(self._users) or is_watching)

    def clones(self) -> list[tuple[TreeNode, TreeNode]]:
        """Each node that has sampled counters, with each of its clones."""
        return [pair for one in list(self._sampled.values()) for pair in one.clones.copy().items()]

    def add_estimates(self, nodes: dict[TreeNode, TreeNode]) -> SamplingTotals:
        """Add the estimates for all calls to `nodes[each node]`."""
        self._tracer.steps.read()
        total = SamplingTotals(seen_late=self._seen_late)
        with self._lock:
            for series in self._series.values():
                series.sampled.add_to(nodes, series.weight)
                total += self._tally(series)
        return total

    def _tally(self, series: _Series) -> SamplingTotals:
        later = max(series.calls - 1, 0)
        if not series.timed:
            return SamplingTotals(left_out=later, between=series.all_gaps(later))
        runs = sum(series.sampled.root.counters[stage].calls for stage in (FIRST, LATER))
        between = series.all_gaps(later - (series is self._latest))
        return SamplingTotals(
            estimated=later - series.timed,
            estimated_runs=round(runs * series.weight) - runs,
            between=UNKNOWN_GAP if self._calls_overlap else between,
        )

    def reset(self) -> None:
        """Clear the counts but not the schedule, or regular resets would time the same calls."""
        with self._lock:
            for key, old in self._series.items():
                self._series[key] = _Series(old.sampled, old.number, old.due)
            self._latest, self._gap, self._seen_late = None, None, ()
            self._has_skipped, self._calls_overlap, self._is_watching = False, False, True
            self.update_wrappers()

    def checkpoint(self) -> Callable[[], None]:
        """A function that restores the present state, apart from the times in the counters."""
        series = {key: dataclasses.replace(one) for key, one in self._series.items()}
        latest = next((key for key, one in self._series.items() if one is self._latest), None)
        flags = self._is_watching, self._has_skipped, self._calls_overlap, self._seen_late
        sampled, kept = self._sampled.copy(), self.wrapper_set.kept.copy()
        self._end_failed_pass()

        def restore() -> None:
            with self._lock:
                self._series = {key: dataclasses.replace(one) for key, one in series.items()}
                self._latest, self._gap = self._series[latest] if latest else None, None
                self._is_watching, self._has_skipped, self._calls_overlap, self._seen_late = flags
                for root in self._sampled.keys() - sampled.keys():
                    del self._sampled[root]
                self.wrapper_set.reset(kept)
                self.wrapper_set.is_released = False
                self._end_failed_pass()

        return restore


class SampledCounters:
    """The counters for one series' timed calls: a clone of each node, made on first use."""

    def __init__(self, root: TreeNode) -> None:
        self.clones: dict[TreeNode, TreeNode] = {}
        self._places: dict[ModuleNodes, ModuleNodes] = {}
        self.root = self.clone(root)

    def clone(self, node: TreeNode) -> TreeNode:
        if node not in self.clones:
            for lacking in reversed([n for n in node.lineage() if n not in self.clones]):
                self._add(lacking)
        return self.clones[node]

    def _add(self, node: TreeNode) -> None:
        clone = copy.copy(node)
        clone.parent = self.clones[node.parent] if node.parent else None
        clone.root = clone.parent.root if clone.parent else clone
        clone.children = []
        clone.counters = tuple(TimeCounter(clone, counter.stage) for counter in node.counters)
        clone.inclusive = TimeCounter(clone, node.inclusive.stage)
        clone.waiting = TimeCounter(clone, node.waiting.stage)
        if self.clones.setdefault(node, clone) is clone and clone.parent:
            clone.parent.children.append(clone)

    def places(self, places: ModuleNodes) -> ModuleNodes:
        if places not in self._places:
            clones = ModuleNodes()
            for node in places.nodes:
                clones.add(self.clone(node))
            self._places.setdefault(places, clones)
        return self._places[places]

    def add_to(self, nodes: dict[TreeNode, TreeNode], weight: float) -> None:
        """Add each clone's times to `nodes[its original]`, as later calls than the first."""
        for node, clone in list(self.clones.items()):
            total = nodes[node]
            total.output = total.output or clone.output
            targets = list(total.all_counters)
            targets[FIRST] = targets[LATER]
            calls = dict.fromkeys(targets, 0)
            for counter, target in zip(clone.all_counters, targets, strict=True):
                calls[target] += counter.calls
                target.host_s += counter.host_s * weight
                target.lag_s += counter.lag_s * weight
            for target, count in calls.items():
                target.calls += round(count * weight)


def clone_tree(nodes: list[TreeNode]) -> dict[TreeNode, TreeNode]:
    """A clone of each node of a tree, with the times in its counters."""
    sampled = SampledCounters(nodes[0])
    for node in nodes:
        clone = sampled.clone(node)
        for counter, same in zip(node.all_counters, clone.all_counters, strict=True):
            same.calls, same.host_s, same.lag_s = counter.calls, counter.host_s, counter.lag_s
        clone.first_place = sampled.clone(node.first_place)
    return sampled.clones


#: A stride is judged by how evenly its samples cover these cycles, and these parts of a block.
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
