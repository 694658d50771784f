"""Models that accumulate their own times during the user's training loop."""

import collections
import gc
import inspect
import math
import operator
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy
import torch
from numpy.typing import NDArray

from nbtime import units
from nbtime.analysis import diagnosis
from nbtime.capture.runtime import environment, objects, private, session
from nbtime.capture.tracing import (
    accounts,
    attachments,
    books,
    classes,
    members,
    parameters,
    rows,
    sampled,
    waiting,
)
from nbtime.capture.tracing.accounts import FIRST, LATER, Account, Node, Routes
from nbtime.capture.tracing.decorated import ModelTracer, Trained
from nbtime.capture.tracing.lane import Call, TimedCall
from nbtime.capture.tracing.sampled import CallSampler, Tally
from nbtime.errors import UsageError
from nbtime.notes import Code, Note
from nbtime.results.tree import ModuleTree

#: Spread comes from the last few windows, each of at least so many calls and seconds.
WINDOWS, WINDOW_CALLS, WINDOW_S = 32, 8, 0.1
_decorations: "members.ByModule[Decoration]" = members.ByModule()


class Decoration:
    """One decorated model's accounts. It holds the model weakly, and no tensor."""

    def __init__(self) -> None:
        self._clock = session.clock
        self._tracer = ModelTracer(self._clock, self._on_entry)
        self._forget_steps = self._tracer.steps.checkpoint()
        self._sampler: CallSampler | None = None
        #: From the samplers of earlier attachments, whose estimates are in the accounts.
        self._tally = Tally()
        self._methods: list[str] = []
        self._nodes: list[Node] = []
        self._modules: dict[Node, weakref.ref[torch.nn.Module]] = {}
        self._graphs_before = private.compiler_counts()[0]
        self._lock = threading.Lock()
        self._entries = 0
        self._windows: collections.deque[NDArray[numpy.float64]] = collections.deque(maxlen=WINDOWS)
        self._window_start: tuple[int, float, NDArray[numpy.float64]] | None = None

    def attach(self, model: torch.nn.Module, methods: Iterable[str], every: int) -> None:
        """Wrap the model as it is now, keeping what the same paths have accumulated."""
        self.detach()
        if self._sampler or every > 1:
            self._all_accounts()
            self._tally = self._add_estimates({node: node for node in self._nodes})
            self._forget_steps()
            self._tracer.forget_hooks()
        earlier = {(node.path, node.type): node for node in self._nodes}
        self._methods = list(dict.fromkeys([*self._methods, *methods]))
        placed = accounts.outline(model, "model")
        parameters.count(placed)
        sampler = CallSampler(self._tracer, every, model, placed[0][0]) if every > 1 else None
        self._sampler = self._tracer.pass_listener = sampler
        routes: dict[int, Routes] = collections.defaultdict(Routes)
        for node, module in placed:
            routes[id(module)].add(node)
        places = {node.path: (node, module) for node, module in placed}
        modules = {id(module): module for _, module in placed}
        wraps = [(module, *self._call_wrap(module, routes[key])) for key, module in modules.items()]
        for path in self._methods:
            owner_path, _, name = path.rpartition(".")
            parent, module = places[owner_path]
            method = Routes()
            method.add(Node("method", path, "method", parent))
            wraps.append((module, name, self._method_wrap(module, name, method)))
        self._modules = {node: weakref.ref(module) for node, module in placed}
        self._nodes = list(placed[0][0].walk())
        for node in self._nodes:
            if old := earlier.get((node.path, node.type)):
                node.accounts, node.inclusive, node.output = old.accounts, old.inclusive, old.output
                node.waiting = old.waiting
                for account in node.accounts:
                    account.node = node
        self._windows.clear()
        self._window_start = None
        for module, name, wrap in wraps:
            attachments.attach(module, name, self, wrap)
        if sampler:
            for key, module in modules.items():
                if module is not model:
                    sampler.switchboard.add(routes[key], module)
            sampler.update_wrappers()
        walk = members.walk(model)
        held = [p for module in walk for _, p in members.registered(module, private.PARAMETERS)]
        if held:
            self._tracer.witness = weakref.ref(held[0])
        self._tracer.trained = Trained(next((p for p in held if p.requires_grad), None))

    def _call_wrap(self, module: torch.nn.Module, routes: Routes) -> tuple[str, attachments.Wrap]:
        """The attribute that each call of the module goes through, and what to put there."""
        if members.bypassing_class(module):
            return "forward", self._method_wrap(module, "forward", routes)
        find, local, sampler = weakref.ref(module), self._tracer.local, self._sampler
        slow, pages = (sampler or self._tracer).call, sampler.pages(routes) if sampler else None

        def wrap(inner: Call | None, slot: object) -> Call:
            return TimedCall(find, inner, routes, local, slow, slot, pages).call

        return private.CALL_SLOT, wrap

    def _method_wrap(self, module: torch.nn.Module, name: str, routes: Routes) -> attachments.Wrap:
        find: attachments.Find = weakref.ref(module)
        tracer = self._sampler or self._tracer
        unbound = inspect.getattr_static(type(module), name, None)
        function = unbound if inspect.isfunction(unbound) else None

        def wrap(inner: Call | None, method: object) -> Call:
            @private.never_compiled
            def timed(*args: Any, **kwargs: Any) -> Any:
                if torch.compiler.is_dynamo_compiling() and function and not inner:
                    return function(find(), *args, **kwargs)  # torch 2.6 cannot trace the look-up.
                call = inner or attachments.class_method(find(), name)
                if torch.compiler.is_dynamo_compiling():
                    return call(*args, **kwargs)
                if (compiler := private.swap_frame_compiler(None)) is None:
                    return tracer.call(routes, call, args, kwargs)
                private.swap_frame_compiler(compiler)
                return call(*args, **kwargs)

            return timed

        return wrap

    def detach(self) -> None:
        waiting.listeners.remove(self._tracer)
        if self._sampler:
            self._sampler.switchboard.release()
        for find in self._modules.values():
            if (module := find()) is not None:
                attachments.detach(module, self)

    def _on_entry(self) -> None:
        self._entries += 1
        if self._entries % WINDOW_CALLS == 2 and self._lock.acquire(blocking=False):
            try:
                self._close_window()
            finally:
                self._lock.release()

    def _close_window(self) -> None:
        now, start = self._clock(), self._window_start
        if start and now - start[1] < WINDOW_S:
            return
        times = _spent(self._nodes)
        if self._sampler and (pairs := self._sampler.twins()):
            position = {node: i for i, node in enumerate(self._nodes)}
            places = [position[node] for node, _ in pairs]
            numpy.add.at(times, places, _spent([twin for _, twin in pairs]))
        if start:
            self._windows.append((times - start[2]) / (self._entries - start[0]))
        self._window_start = self._entries, now, times

    def _all_accounts(self) -> list[Account]:
        for stopwatch in list(self._tracer.stopwatches.values()):
            stopwatch.read(wait=True)
        twins = [twin for _, twin in self._sampler.twins()] if self._sampler else []
        return [account for node in self._nodes + twins for account in books.accounts_of(node)]

    def _add_estimates(self, nodes: dict[Node, Node]) -> Tally:
        if self._sampler:
            return self._tally + self._sampler.add_estimates(nodes)
        return self._tally + Tally(between_s=self._tracer.steps.read()[1] or 0.0)

    def reset(self) -> None:
        for account in self._all_accounts():
            account.clear()
            account.is_ready = False
            if account.node:
                account.node.output = None
        self._entries, self._window_start = 0, None
        self._windows.clear()
        self._forget_steps()
        self._tally = Tally()
        if self._sampler:
            self._sampler.reset()

    def update_wrappers(self) -> None:
        if self._sampler:
            self._sampler.update_wrappers()

    def skip_gap(self) -> None:
        if self._sampler:
            self._sampler.skip_gap()
        self._tracer.steps.skip()

    def checkpoint(self) -> Callable[[], None]:
        """A function that puts the accumulated times back as they are now."""
        saved = [(a, a.calls, a.host_s, a.lag_s) for a in self._all_accounts()]
        windows = self._entries, self._window_start, self._windows.copy()
        restore_steps = self._tracer.steps.checkpoint()

        sampler, tally, outline = self._sampler, self._tally, (self._nodes, self._modules)
        restore_sampler = sampler.checkpoint() if sampler else lambda: None

        def restore() -> None:
            restore_steps()
            for account in self._all_accounts():
                account.clear()
            if self._sampler is not sampler:  # The modules get their earlier wrappers back too.
                if self._sampler:
                    self._sampler.switchboard.is_released = True
                self._sampler = self._tracer.pass_listener = sampler
                self._nodes, self._modules = outline
                for node in self._nodes:
                    for account in node.accounts:
                        account.node = node
            restore_sampler()
            self._tally = tally
            for account, calls, host_s, lag_s in saved:
                account.calls, account.host_s, account.lag_s = calls, host_s, lag_s
            self._entries, self._window_start, self._windows = *windows[:2], windows[2].copy()

        return restore

    def tree(self, model: torch.nn.Module, name: str) -> ModuleTree:
        self._all_accounts()
        tracer = self._tracer
        self._nodes[0].name = name
        placed = [
            (n, module) for n, find in self._modules.items() if (module := find()) is not None
        ]
        if len(placed) == len(self._modules):  # Lazy modules have parameters once they are called.
            parameters.count(placed)
        with self._lock:
            windows = numpy.array(self._windows).reshape(-1, len(self._nodes), 2)
        totals = books.copies(self._nodes) if self._sampler else {n: n for n in self._nodes}
        tracer.look_for_step()
        tally, nodes = self._add_estimates(totals), list(totals.values())
        entries = self._entries + tally.estimated
        samples, waited = (windows.T * entries).tolist()
        waits = {
            node: rows.Wait(node.waiting.seconds, each)
            for node, each in zip(nodes, waited, strict=True)
            if node.waiting.calls
        }
        table = rows.build(nodes, rows.read(nodes), samples, bool(tracer.stopwatches), waits=waits)
        root_calls = nodes[0].accounts[FIRST].calls + nodes[0].accounts[LATER].calls
        runs = root_calls or entries
        timed_runs = runs - tally.estimated_runs if root_calls else self._entries
        notes = _sampling_notes(tally, name, runs, timed_runs)
        notes += self._compile_notes() + self._structure_notes(model)
        if not self._entries:
            notes.append(
                Note(
                    Code.NOTHING_RECORDED,
                    "Nothing has been recorded yet: call the model, then look again.",
                )
            )
        if len(tracer.stopwatches) < len(tracer.used.used) or tracer.used.unwaitable:
            notes.append(
                Note(
                    Code.LAUNCH_TIMES,
                    f"{tracer.used.name} has no timing events, so these are the host's launch "
                    "times. %modeltree on a statement waits for the device, where nbtime can.",
                )
            )
        tree = ModuleTree(
            steps=[] if self._sampler else tracer.steps.read()[0],
            between_s=None if math.isnan(tally.between_s) else tally.between_s or None,
            rows=table,
            runs=runs,
            timed_runs=timed_runs if tally.estimated else None,
            accumulated=True,
            device=tracer.used.name,
            notes=notes,
            environment=environment.describe(tracer.used),
        )
        diagnosis.add_to(tree)
        return tree

    def _compile_notes(self) -> list[str]:
        if private.compiler_counts()[0] == self._graphs_before:
            return []
        wrapper = private.compiled_module_class()
        users = gc.get_referrers(wrapper) if wrapper else []
        modules = (user for user in users if objects.is_a(user, torch.nn.Module))
        wrapped = {id(private.wrapped_module(module)) for module in modules}
        stopped = [
            ".".join(filter(None, (node.root.name, node.path)))
            for node, find in self._modules.items()
            if not node.opaque and (module := find()) is not None
            if id(module) in wrapped or accounts.opacity(module)
        ]
        if not stopped:
            return [
                Note(
                    Code.UNSEEN_COMPILED,
                    "Code was compiled after decorate(). Calls made from compiled code are not "
                    "counted.",
                )
            ]
        return [
            Note(
                Code.UNSEEN_COMPILED,
                f"Compiled after decorate(): {units.listing(stopped)}. These rows and those under "
                "them stopped counting the compiled calls. Decorate the compiled model to time it "
                "whole.",
            )
        ]

    def _structure_notes(self, model: torch.nn.Module) -> list[str]:
        known = {id(find()) for find in self._modules.values()}
        added = [n.path or "" for n, m in accounts.outline(model, "") if id(m) not in known]
        if not added:
            return []
        return [
            Note(
                Code.ADDED_LATER,
                "Added after decorate() and counted as the parent's own time: "
                f"{units.listing(added)}. Call nbtime.decorate again to include them.",
            )
        ]


def _spent(nodes: list[Node]) -> NDArray[numpy.float64]:
    """For each node, its self time and the part of that in collectives."""
    own = numpy.array([a.host_s + a.lag_s for node in nodes for a in node.accounts])
    waited = [node.waiting.host_s + node.waiting.lag_s for node in nodes]
    return numpy.column_stack([own.reshape(len(nodes), -1).sum(axis=1), waited])


def _sampling_notes(tally: Tally, name: str, runs: int, timed_runs: int) -> list[str]:
    notes: list[str] = []
    if tally.estimated:
        of_runs = f"{timed_runs:,} of {runs:,} calls" if timed_runs < runs else "only some calls"
        notes.append(
            Note(
                Code.ESTIMATED,
                f"Times and counts are estimates for all calls: {of_runs} were timed. Work that "
                "few calls do may be missed or overrated, and there are no steps.",
            )
        )
    if tally.left_out:
        notes.append(
            Note(
                Code.NOT_SAMPLED,
                f"Left out: {units.plural(tally.left_out, 'call')}, since only the first call of "
                "that kind has been timed so far. Run more calls, or lower every.",
            )
        )
    if late := [f"{name}.{path}" for path in dict.fromkeys(tally.seen_late)]:
        notes.append(
            Note(
                Code.NOT_SAMPLED,
                f"Also called directly: {units.listing(late)}. Such calls count from when one "
                "followed a timed call; any before that are left out.",
            )
        )
    return notes


def check_every(every: Any) -> int:
    try:
        number = 0 if isinstance(every, bool) else operator.index(every)
    except TypeError:
        number = 0
    if number < 1:
        raise UsageError(
            f"every must be a whole number from 1 up, not {units.clip(repr(every), 40)}: "
            "every=50 times one call in 50."
        )
    return number


def _check_methods(model: torch.nn.Module, methods: Iterable[str]) -> list[str]:
    names = [methods] if isinstance(methods, str) else list(methods)
    paths = {node.path: module for node, module in accounts.outline(model, "")} if names else {}
    for path in names:
        owner_path, _, name = str(path).rpartition(".")
        owner = paths.get(owner_path)
        method = None if owner is None else getattr(owner, name, None)
        if not callable(method) or isinstance(method, torch.nn.Module) or name.startswith("__"):
            raise UsageError(f"{type(model).__name__} has no method {path!r} that can be timed.")
    return [path for path in names if path.rpartition(".")[2] != "forward"]


def decorate(model: torch.nn.Module, methods: Iterable[str], every: int = 1) -> None:
    private.require(private.Feature.DECORATE)
    every, names = check_every(every), _check_methods(model, methods)
    _decorations.setdefault(model, Decoration).attach(model, names, every)


def decorate_class(cls: type[torch.nn.Module], methods: Iterable[str], every: int = 1) -> None:
    """Decorate each instance of `cls` and of its later subclasses, once it is fully built."""
    private.require(private.Feature.DECORATE)
    names = [methods] if isinstance(methods, str) else list(methods)
    every = check_every(every)
    classes.watch(cls, lambda instance: decorate(instance, names, every))


def find(model: object) -> tuple[torch.nn.Module, Decoration] | None:
    """The decorated model that `model` is, or that it wraps for compilation or parallelism."""
    parallel = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)
    while isinstance(model, torch.nn.Module):
        if decoration := _decorations.get(model):
            return model, decoration
        model = model.module if isinstance(model, parallel) else private.wrapped_module(model)
    return None


def undecorate(model: torch.nn.Module) -> None:
    if found := find(model):
        _decorations.remove(found[0])
        found[1].detach()


def _update_wrappers() -> None:
    for decoration in _decorations.values():
        decoration.update_wrappers()


def checkpoint() -> Callable[[], None]:
    """A function that takes back whatever any decorated model accumulates from now on."""
    steps = [decoration.checkpoint() for decoration in _decorations.values()]

    def restore() -> None:
        sampled.measurements.discard(restore)
        for step in steps:
            step()
        _update_wrappers()

    sampled.measurements.add(restore)
    _update_wrappers()
    return restore


def skip_gaps() -> None:
    """The time since each model's last call, as while a notebook stood idle, is not its loop's."""
    for decoration in _decorations.values():
        decoration.skip_gap()
