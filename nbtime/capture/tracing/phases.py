"""Charging the phases of a step, such as loading data or clipping, to rows of their own."""

import collections
import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from nbtime import units
from nbtime.capture.runtime import detours, devices, private
from nbtime.capture.runtime.detours import Call, Route
from nbtime.capture.runtime.session import Undo
from nbtime.capture.tracing import phase_calls, waiting
from nbtime.capture.tracing.accounts import OUTSIDE, Account, Node
from nbtime.capture.tracing.lane import Lane
from nbtime.capture.tracing.roots import Roots
from nbtime.capture.tracing.steps import RunSteps

_Args = tuple[Any, ...]
_Keywords = dict[str, Any]


class Phases:
    """A call is a phase only outside every module, optimizer and other phase.

    `sampling` is the exception: it is what `generate` does besides, so anything may be inside it.
    """

    def __init__(
        self,
        lane: Lane,
        roots: Roots,
        is_tracing_thread: Callable[[], bool],
        may_switch: Callable[[], bool],
    ) -> None:
        """`may_switch` is also true on the threads that run its backward pass."""
        self._may_switch = may_switch
        self._lane, self._roots, self._is_tracing_thread = lane, roots, is_tracing_thread
        #: Whether a phase is running, so that the modules it calls are part of it.
        self.is_inside = False
        #: How many batches DataLoaders have given.
        self.batches = 0
        #: Set on another thread while it reads a DataLoader, whose modules are no models.
        self.elsewhere = threading.local()
        self._labels: dict[Node, list[str]] = collections.defaultdict(list)
        #: The time spent waiting for batches, by whether their loader has workers.
        self._waited_s = {True: 0.0, False: 0.0}
        self._methods = {(c, name): self._method_route(name) for c, name in phase_calls.methods()}

    def routes(self, models: Iterable[torch.nn.Module]) -> Iterator[tuple[Any, Route]]:
        for phase, functions in phase_calls.functions(models).items():
            for function, label in functions:
                yield function, functools.partial(self._charge, phase, label)
        yield from ((function, self._next_batch) for function in phase_calls.batches())
        yield from ((function, self._upkeep) for function in phase_calls.loader_upkeep())
        yield from ((function, self._wait) for function in phase_calls.waits())
        yield from ((function, self._collective) for function in phase_calls.collective_methods())

    def patch_methods(self, undo: Undo) -> None:
        detours.take_methods(undo, self._methods)

    def account(self, phase: str, label: str) -> Account:
        node = self._roots.phase(phase)
        if label and label not in (labels := self._labels[node]):
            labels.append(label)
            node.type = units.listing(labels, 2)
        return node.accounts[OUTSIDE]

    def may_start(self) -> bool:
        account = self._lane.account
        if account.phase != OUTSIDE or self.is_inside or account.node is None:
            return False
        return account.node.kind != "optimizer" and self._is_tracing_thread()

    def _charge(
        self, phase: str, label: str | None, call: Call, args: _Args, kwargs: _Keywords
    ) -> Any:
        if not self.may_start():
            if phase == "communication":
                return self._collective(call, args, kwargs)
            return call(*args, **kwargs)
        lane, outer = self._lane, self._lane.account
        account = self.account(phase, type(args[0]).__name__ if label is None else label)
        if account is outer and phase == "sampling":  # One `generate` calls another.
            return call(*args, **kwargs)
        account.calls += 1
        try:
            self.is_inside = phase != "sampling"
            lane.switch(account)
            value = call(*args, **kwargs)
        finally:
            lane.switch(outer)
            self.is_inside = False
        if phase == "sampling":
            self._roots.phase(phase).new_tokens = phase_calls.new_tokens(args, kwargs, value)
        return value

    def _collective(self, call: Call, args: _Args, kwargs: _Keywords) -> Any:
        """One that is no phase, since it is made inside another row."""
        if self._may_switch():
            return waiting.timed(self._lane, call, args, kwargs)
        return call(*args, **kwargs)

    def _next_batch(self, call: Call, args: _Args, kwargs: _Keywords) -> Any:
        if not self.may_start():
            try:
                self.elsewhere.is_loading = True
                return call(*args, **kwargs)
            finally:
                self.elsewhere.is_loading = False
        start = self._lane.clock()
        batch = self._upkeep(call, args, kwargs)
        self.batches += 1
        node = self._roots.phase("data")
        node.accounts[OUTSIDE].uncounted -= 1
        self._waited_s[private.has_workers(args[0])] += self._lane.clock() - start
        node.evidence = "no workers" if self._waited_s[False] > self._waited_s[True] else None
        return batch

    def _batch_starts(self) -> None:
        if isinstance(steps := self._lane.steps, RunSteps):
            self._lane.turn()
            steps.batch_starts()

    def next_batch_of(self, iterator: Iterator[Any], label: str) -> Any:
        """From a loader of any other kind. Modules that it calls keep their own rows."""
        lane, outer, batches = self._lane, self._lane.account, self.batches
        self._batch_starts()
        try:
            lane.switch(self.account("data", ""))
            batch = next(iterator)
        finally:
            lane.switch(outer)
        if self.batches == batches:
            self.account("data", label).calls += 1
        return batch

    def seconds_outside(self) -> float:
        """On the current account, up to now."""
        self._lane.switch(account := self._lane.account)
        return account.host_s

    def move_to_data(self, seconds: float, batches: int, label: str) -> None:
        """The first items of a loop have turned out to be batches."""
        data = self.account("data", label if batches else "")
        data.calls += batches
        if not self._lane.stopwatch:  # A device's time between events cannot be divided.
            seconds = min(seconds, self.seconds_outside())
            self._lane.account.host_s -= seconds
            data.host_s += seconds
            if isinstance(steps := self._lane.steps, RunSteps):
                self._lane.turn()
                steps.move_to_data(seconds)

    def _upkeep(self, call: Call, args: _Args, kwargs: _Keywords) -> Any:
        """The row's calls are its batches."""
        if self.may_start():
            self._batch_starts()
            self._roots.phase("data").accounts[OUTSIDE].uncounted += 1
        return self._charge("data", "DataLoader", call, args, kwargs)

    def _wait(self, call: Call, args: _Args, kwargs: _Keywords) -> Any:
        if sys._getframe(detours.FRAMES + 1).f_globals is vars(devices):  # nbtime itself waits.
            return call(*args, **kwargs)
        return self._charge("sync", "synchronize", call, args, kwargs)

    def _method_route(self, name: str) -> Route:
        if name in phase_calls.MOVES:
            return functools.partial(self._move, name)
        if name in phase_calls.READS:
            return functools.partial(self._read, name.strip("_"))
        return functools.partial(self._charge, "communication", name)

    def _move(self, name: str, call: Call, args: _Args, kwargs: _Keywords) -> Any:
        if self.may_start() and phase_calls.changes_device(name, args, kwargs):
            return self._charge("transfer", name, call, args, kwargs)
        return call(*args, **kwargs)

    def _read(self, name: str, call: Call, args: _Args, kwargs: _Keywords) -> Any:
        if self.may_start() and not args[0].is_cpu:
            return self._charge("sync", name, call, args, kwargs)
        return call(*args, **kwargs)
