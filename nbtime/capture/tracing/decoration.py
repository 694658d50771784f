"""Models that accumulate their own times during the user's training loop."""

import collections
import gc
import inspect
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
from nbtime.capture.tracing import accounts, attachments, classes, members, parameters, rows
from nbtime.capture.tracing.accounts import FIRST, LATER, Account, Node, Routes
from nbtime.capture.tracing.decorated import ModelTracer, Trained
from nbtime.capture.tracing.lane import Call, TimedCall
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
        self._methods: list[str] = []
        self._nodes: list[Node] = []
        self._modules: dict[Node, weakref.ref[torch.nn.Module]] = {}
        self._graphs_before = private.compiler_counts()[0]
        self._lock = threading.Lock()
        self._entries = 0
        self._windows: collections.deque[NDArray[numpy.float64]] = collections.deque(maxlen=WINDOWS)
        self._window_start: tuple[int, float, NDArray[numpy.float64]] | None = None

    def attach(self, model: torch.nn.Module, methods: Iterable[str]) -> None:
        """Wrap the model as it is now, keeping what the same paths have accumulated."""
        self.detach()
        earlier = {(node.path, node.type): node for node in self._nodes}
        self._methods = list(dict.fromkeys([*self._methods, *methods]))
        placed = accounts.outline(model, "model")
        parameters.count(placed)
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
                for account in node.accounts:
                    account.node = node
        self._windows.clear()
        self._window_start = None
        for module, name, wrap in wraps:
            attachments.attach(module, name, self, wrap)
        walk = members.walk(model)
        held = [p for module in walk for _, p in members.registered(module, private.PARAMETERS)]
        if held:
            self._tracer.witness = weakref.ref(held[0])
        self._tracer.trained = Trained(next((p for p in held if p.requires_grad), None))

    def _call_wrap(self, module: torch.nn.Module, routes: Routes) -> tuple[str, attachments.Wrap]:
        """The attribute that each call of the module goes through, and what to put there."""
        if members.bypassing_class(module):
            return "forward", self._method_wrap(module, "forward", routes)
        find, tracer = weakref.ref(module), self._tracer

        def wrap(inner: Call | None, slot: object) -> Call:
            return TimedCall(find, inner, routes, tracer.local, tracer.call, slot).call

        return private.CALL_SLOT, wrap

    def _method_wrap(self, module: torch.nn.Module, name: str, routes: Routes) -> attachments.Wrap:
        find: attachments.Find = weakref.ref(module)
        tracer = self._tracer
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
        spent = [a.host_s + a.lag_s for node in self._nodes for a in node.accounts]
        times = numpy.array(spent).reshape(len(self._nodes), -1).sum(axis=1)
        if start:
            self._windows.append((times - start[2]) / (self._entries - start[0]))
        self._window_start = self._entries, now, times

    def _all_accounts(self) -> list[Account]:
        for stopwatch in list(self._tracer.stopwatches.values()):
            stopwatch.read(wait=True)
        return [account for node in self._nodes for account in (*node.accounts, node.inclusive)]

    def reset(self) -> None:
        for account in self._all_accounts():
            account.clear()
            account.is_ready = False
        for node in self._nodes:
            node.output = None
        self._entries, self._window_start = 0, None
        self._windows.clear()
        self._forget_steps()

    def skip_gap(self) -> None:
        self._tracer.steps.skip()

    def checkpoint(self) -> Callable[[], None]:
        """A function that puts the accumulated times back as they are now."""
        saved = [(a, a.calls, a.host_s, a.lag_s) for a in self._all_accounts()]
        windows = self._entries, self._window_start, self._windows.copy()
        restore_steps = self._tracer.steps.checkpoint()

        def restore() -> None:
            restore_steps()
            self._all_accounts()
            for account, calls, host_s, lag_s in saved:
                account.calls, account.host_s, account.lag_s = calls, host_s, lag_s
            self._entries, self._window_start, self._windows = *windows[:2], windows[2].copy()

        return restore

    def tree(self, model: torch.nn.Module, name: str) -> ModuleTree:
        self._all_accounts()
        root, tracer = self._nodes[0], self._tracer
        root.name = name
        placed = [
            (n, module) for n, find in self._modules.items() if (module := find()) is not None
        ]
        if len(placed) == len(self._modules):  # Lazy modules have parameters once they are called.
            parameters.count(placed)
        with self._lock:
            windows = numpy.array(self._windows).reshape(-1, len(self._nodes))
        samples = (windows.T * self._entries).tolist()
        table = rows.build(self._nodes, rows.read(self._nodes), samples, bool(tracer.stopwatches))
        notes = self._compile_notes() + self._structure_notes(model)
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
        tracer.look_for_step()
        steps, between_s = tracer.steps.read()
        tree = ModuleTree(
            steps=steps,
            between_s=between_s,
            rows=table,
            runs=root.accounts[FIRST].calls + root.accounts[LATER].calls or self._entries,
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
    names = _check_methods(model, methods)
    _decorations.setdefault(model, Decoration).attach(model, names)


def decorate_class(cls: type[torch.nn.Module], methods: Iterable[str], every: int = 1) -> None:
    """Decorate each instance of `cls` and of its later subclasses, once it is fully built."""
    private.require(private.Feature.DECORATE)
    names = [methods] if isinstance(methods, str) else list(methods)
    classes.watch(cls, lambda instance: decorate(instance, names))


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


def checkpoint() -> Callable[[], None]:
    """A function that takes back whatever any decorated model accumulates from now on."""
    steps = [decoration.checkpoint() for decoration in _decorations.values()]

    def restore() -> None:
        for step in steps:
            step()

    return restore


def skip_gaps() -> None:
    """The time since each model's last call, as while a notebook stood idle, is not its loop's."""
    for decoration in _decorations.values():
        decoration.skip_gap()
