"""A model that accumulates its own times during the user's training loop."""

import collections
import copy
import inspect
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy
import torch

from nbtime.analysis import diagnosis
from nbtime.capture.core import environment, session
from nbtime.capture.decorate import collective_patches, estimate_notes, wrappers
from nbtime.capture.decorate.call_sampler import CallSampler, SamplingTotals, clone_tree
from nbtime.capture.decorate.model_steps import Gap
from nbtime.capture.decorate.model_tracer import (
    ModelTracer,
    SideOutputs,
    StepDetector,
    first_parameter,
)
from nbtime.capture.decorate.windows import Times, Windows
from nbtime.capture.decorate.wrappers import Wrap
from nbtime.capture.hooks import patches
from nbtime.capture.torch_private import private
from nbtime.capture.tracing import members, nodes, parameters, rows
from nbtime.capture.tracing.counters import CounterSnapshot, CounterTable
from nbtime.capture.tracing.nodes import FIRST, LATER, ModuleNodes, TimeCounter, TreeNode
from nbtime.capture.tracing.thread_clock import Call, TimedCall
from nbtime.results.tree import ModuleTree


class Decoration:
    """One decorated model's counters. It holds the model weakly, and no tensor."""

    def __init__(self) -> None:
        self._clock = session.clock
        self._tracer = ModelTracer(self._clock, self._on_entry)
        self._forget_steps = self._tracer.steps.checkpoint()
        self._sampler: CallSampler | None = None
        #: From the samplers of earlier attachments, whose estimates are in the counters.
        self._tally = SamplingTotals()
        self._methods: list[str] = []
        self._nodes: list[TreeNode] = []
        self._modules: dict[TreeNode, weakref.ref[torch.nn.Module]] = {}
        self._graphs_before = private.compiler_counts()[0]
        self._lock = threading.Lock()
        self._entries = 0
        self._windows = Windows()

    def attach(self, model: torch.nn.Module, methods: Iterable[str], every: int) -> None:
        """Wrap the model as it is now, keeping what the same paths have accumulated."""
        self.detach()
        if self._sampler or every > 1:
            self._all_counters()
            self._tally = self._add_estimates({node: node for node in self._nodes})
            self._forget_steps()
            self._tracer.forget_hooks()
        earlier = {(node.path, node.type): node for node in self._nodes}
        self._methods = list(dict.fromkeys([*self._methods, *methods]))
        placed = nodes.outline(model, "model")
        parameters.count(placed)
        sampler = CallSampler(self._tracer, every, model, placed[0][0]) if every > 1 else None
        self._sampler = self._tracer.pass_listener = sampler
        places: dict[int, ModuleNodes] = collections.defaultdict(ModuleNodes)
        for node, module in placed:
            places[id(module)].add(node)
        by_path = {node.path: (node, module) for node, module in placed}
        modules = {id(module): module for _, module in placed}
        wraps = [(module, *self._call_wrap(module, places[key])) for key, module in modules.items()]
        for path in self._methods:
            owner_path, _, name = path.rpartition(".")
            parent, module = by_path[owner_path]
            method = ModuleNodes()
            method.add(TreeNode("method", path, "method", parent))
            wraps.append((module, name, self._method_wrap(module, name, method)))
        self._modules = {node: weakref.ref(module) for node, module in placed}
        self._nodes = list(placed[0][0].walk())
        for node in self._nodes:
            if old := earlier.get((node.path, node.type)):
                node.counters, node.inclusive, node.output = old.counters, old.inclusive, old.output
                node.waiting = old.waiting
                for counter in node.counters:
                    counter.node = node
        self._windows = Windows()
        for module, name, wrap in wraps:
            wrappers.attach(module, name, self, wrap)
        if sampler:
            for key, module in modules.items():
                if module is not model:
                    sampler.wrapper_set.add(places[key], module)
            sampler.update_wrappers()
        self._tracer.device_tensor = first_parameter(model)
        self._tracer.side_outputs = SideOutputs(model).tensors
        self._tracer.step_detector = StepDetector(first_parameter(model, is_trainable=True))

    def _call_wrap(self, module: torch.nn.Module, places: ModuleNodes) -> tuple[str, Wrap]:
        """The attribute that each call of the module goes through, and what to put there."""
        if members.bypassing_class(module):
            return "forward", self._method_wrap(module, "forward", places)
        find, local, sampler = weakref.ref(module), self._tracer.local, self._sampler
        slow = (sampler or self._tracer).call
        by_root = sampler.counters_by_root(places) if sampler else None

        def wrap(inner: Call | None, slot: object) -> Call:
            return TimedCall(find, inner, places, local, slow, slot, by_root).call

        return private.CALL_SLOT, wrap

    def _method_wrap(self, module: torch.nn.Module, name: str, places: ModuleNodes) -> Wrap:
        find: wrappers.Find = weakref.ref(module)
        tracer = self._sampler or self._tracer
        unbound = inspect.getattr_static(type(module), name, None)
        function = unbound if inspect.isfunction(unbound) else None

        def wrap(inner: Call | None, method: object) -> Call:
            @private.never_compiled
            def timed(*args: Any, **kwargs: Any) -> Any:
                if torch.compiler.is_dynamo_compiling() and function and not inner:
                    return function(find(), *args, **kwargs)  # torch 2.6 cannot trace the look-up.
                call = inner or wrappers.class_method(find(), name)
                if not torch.compiler.is_dynamo_compiling() and patches.is_eager():
                    return tracer.call(places, call, args, kwargs)
                return call(*args, **kwargs)

            return timed

        return wrap

    def detach(self) -> None:
        collective_patches.remove(self._tracer)
        if self._sampler:
            self._sampler.wrapper_set.release()
        for find in self._modules.values():
            if (module := find()) is not None:
                wrappers.detach(module, self)

    def _on_entry(self) -> None:
        self._entries += 1
        if self._entries >= self._windows.due and self._lock.acquire(blocking=False):
            try:
                self._windows.close(self._entries, self._clock(), self._timed_so_far)
            finally:
                self._lock.release()

    def _timed_so_far(self) -> Times:
        times = _spent(self._nodes)
        if self._sampler and (pairs := self._sampler.clones()):
            position = {node: i for i, node in enumerate(self._nodes)}
            indices = [position[node] for node, _ in pairs]
            numpy.add.at(times, indices, _spent([clone for _, clone in pairs]))
        return times

    def _all_counters(self) -> list[TimeCounter]:
        for device_timer in list(self._tracer.device_timers.values()):
            device_timer.read(wait=True)
        clones = [clone for _, clone in self._sampler.clones()] if self._sampler else []
        return [counter for node in self._nodes + clones for counter in node.all_counters]

    def _add_estimates(self, nodes: dict[TreeNode, TreeNode]) -> SamplingTotals:
        if self._sampler:
            return self._tally + self._sampler.add_estimates(nodes)
        return self._tally + SamplingTotals(between=self._tracer.steps.read()[1])

    def reset(self) -> None:
        for counter in self._all_counters():
            counter.clear()
            counter.is_ready = False
            if counter.node:
                counter.node.output = None
        self._entries, self._windows = 0, Windows()
        self._forget_steps()
        self._tally = SamplingTotals()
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
        """A function that restores the accumulated times to what they are now."""
        self._tracer.look_for_step()
        detector = copy.copy(self._tracer.step_detector)
        saved = [(a, a.calls, a.host_s, a.lag_s) for a in self._all_counters()]
        entries, windows = self._entries, copy.copy(self._windows)
        restore_steps = self._tracer.steps.checkpoint()
        sampler, tally, outline = self._sampler, self._tally, (self._nodes, self._modules)
        restore_sampler = sampler.checkpoint() if sampler else lambda: None

        def restore() -> None:
            restore_steps()
            self._tracer.step_detector = copy.copy(detector)
            for counter in self._all_counters():
                counter.clear()
            if self._sampler is not sampler:  # The modules get their earlier wrappers back too.
                if self._sampler:
                    self._sampler.wrapper_set.is_released = True
                self._sampler = self._tracer.pass_listener = sampler
                self._nodes, self._modules = outline
                for node in self._nodes:
                    for counter in node.counters:
                        counter.node = node
            restore_sampler()
            self._tally = tally
            for counter, calls, host_s, lag_s in saved:
                counter.calls, counter.host_s, counter.lag_s = calls, host_s, lag_s
            self._entries, self._windows = entries, copy.copy(windows)

        return restore

    def tree(self, model: torch.nn.Module, name: str) -> ModuleTree:
        self._all_counters()
        tracer = self._tracer
        self._nodes[0].name = name
        placed = [(node, m) for node, find in self._modules.items() if (m := find()) is not None]
        if len(placed) == len(self._modules):  # Lazy modules have parameters once they are called.
            parameters.count(placed)
        with self._lock:
            means = self._windows.read(self._entries, self._timed_so_far)
        windows = numpy.array(means).reshape(-1, len(self._nodes), 2)
        totals = clone_tree(self._nodes) if self._sampler else {n: n for n in self._nodes}
        tracer.look_for_step()
        tally, nodes = self._add_estimates(totals), list(totals.values())
        entries = self._entries + tally.estimated
        samples, waited = (windows.T * entries).tolist()
        waits = {
            node: rows.CollectiveWait(node.waiting.seconds, each)
            for node, each in zip(nodes, waited, strict=True)
            if node.waiting.calls
        }
        reading = CounterSnapshot(CounterTable(nodes)).reading()
        table = rows.build(nodes, reading, samples, bool(tracer.device_timers), waits=waits)
        root_calls = nodes[0].counters[FIRST].calls + nodes[0].counters[LATER].calls
        runs = root_calls or entries
        timed_runs = runs - tally.estimated_runs if root_calls else self._entries
        notes: list[str] = list(estimate_notes.of_sampling(tally, name, runs, timed_runs))
        compiled = _compiled_since(placed)
        for row in table:
            if row.status == "not called" and row.path in compiled:
                row.status = "compiled"
        if compiled or private.compiler_counts()[0] != self._graphs_before:
            notes.append(estimate_notes.of_compiling(placed))
        notes += estimate_notes.of_new_modules(model, (module for _, module in placed))
        if not self._entries:
            notes.append(estimate_notes.NOTHING_RECORDED)
        notes += estimate_notes.of_devices(tracer)
        between = tally.between if tally.between.is_known else Gap()
        own_gaps = tracer.steps.own_gaps() if between.total_s and runs else []
        tree = ModuleTree(
            steps=[] if self._sampler else tracer.steps.read()[0],
            between_s=between.total_s or None,
            between_wait_s=between.wait_s or None,
            between_samples=[seconds * entries / runs for seconds in own_gaps],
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


def _compiled_since(placed: nodes.Placed) -> set[str | None]:
    """The paths of the modules that were compiled in place after `decorate`, and those in them."""
    tops = (node for node, module in placed if not node.opaque and nodes.opacity(module))
    return {node.path for top in tops for node in top.walk()}


def _spent(nodes: list[TreeNode]) -> Times:
    """For each node, its self time and the part of that in collectives."""
    own = numpy.array([a.host_s + a.lag_s for node in nodes for a in node.counters])
    waited = [node.waiting.host_s + node.waiting.lag_s for node in nodes]
    return numpy.column_stack([own.reshape(len(nodes), -1).sum(axis=1), waited])
