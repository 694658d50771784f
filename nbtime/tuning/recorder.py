"""Hooks that copy what a run computes: outputs, gradients, losses and batches."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader

from nbtime.capture.core import autograd_graph, objects
from nbtime.capture.core.session import Session
from nbtime.capture.hooks import torch_events
from nbtime.capture.hooks.patches import Call, PatchSet
from nbtime.capture.torch_private import private
from nbtime.tuning import outputs
from nbtime.tuning.names import Names
from nbtime.tuning.replay import Replay

#: Later steps are not compared: training amplifies any rounding.
MAX_STEPS = 8


class Recorder:
    """Records one run. `check_time` is called often, and raises to abandon the run."""

    def __init__(
        self,
        session: Session,
        names: Names,
        replay: Replay,
        leaves: Sequence[torch.Tensor],
        check_time: Callable[[], None] | None = None,
    ) -> None:
        self.outputs = outputs.Outputs()
        self.backward_passes = 0
        #: The seconds spent waiting for loaders.
        self.data_s = 0.0
        self._session, self._names, self._replay, self._leaves = session, names, replay, leaves
        self._check_time = check_time
        self._is_model: dict[int, bool] = {}
        self._recorded: set[object] = set()
        self._thread = threading.local()
        #: The autograd engine may call modules on threads of its own.
        self._is_in_backward = False

    def start(self) -> None:
        undo, patches = self._session.undo, PatchSet(eager_only=True)
        self._replay.start(undo)
        torch_events.module_calls(undo, self._on_module, {})
        backward = functools.partial(self._backward, torch.autograd.backward)
        patches.add_attribute(torch.autograd, "backward", backward)
        take = private.LOADER_ITERATOR.__next__
        patches.add_attribute(private.LOADER_ITERATOR, "__next__", lambda it: self._batch(take, it))
        iterate = DataLoader.__iter__
        patches.add_attribute(DataLoader, "__iter__", lambda loader: self._iterate(iterate, loader))
        patches.apply(undo)

    def _on_module(self, module: torch.nn.Module) -> torch_events.ModuleRun | None:
        if self._check_time:
            self._check_time()
        if self._is_in_backward or getattr(self._thread, "is_in_model", False):
            return None
        if self._names.of(module) is None:
            return None
        if id(module) not in self._is_model:  # A loss or a transform is none.
            self._is_model[id(module)] = any(True for _ in module.parameters())
        return self._model_call if self._is_model[id(module)] else None

    def _model_call(self, module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        step = self.backward_passes
        if step < MAX_STEPS and self._is_new(step):
            self._add(f"the input of step {step + 1}" if step else outputs.INPUT, (args, kwargs))
        try:
            self._thread.is_in_model = True
            value = self._forward(module, args, kwargs)
        finally:
            self._thread.is_in_model = False
        if not step and self._is_new(name := self._names.of(module)):
            self._add(f"the output of {name}", value)
        return value

    def _forward(
        self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        return torch_events.call_of(module)(*args, **kwargs)

    def _is_new(self, key: object) -> bool:
        is_new = key not in self._recorded
        self._recorded.add(key)
        return is_new

    def _add(self, what: str, value: object) -> None:
        if any(objects.tensors_in(value)):
            with self._session.pause():
                self.outputs.add(what, value)

    @private.outside_compiler
    def _backward(self, backward: Call, tensors: Any, *args: Any, **kwargs: Any) -> None:
        roots = [tensor for _, tensor in objects.tensors_in(tensors)]
        with self._session.pause():
            if self.backward_passes < MAX_STEPS:
                self.outputs.extend(outputs.LOSSES, roots)
            if (check_time := self._check_time) and not self.backward_passes:
                for node in autograd_graph.nodes(root.grad_fn for root in roots):
                    if node.next_functions:  # A leaf's node may outlive the run.
                        node.register_prehook(lambda _: check_time())
        try:
            self._is_in_backward = True
            backward(tensors, *args, **kwargs)
        finally:
            self._is_in_backward = False
        if not self.backward_passes:
            with self._session.pause():
                gradients = (leaf.grad for leaf in self._leaves)
                self.outputs.extend(outputs.GRADIENTS, (g for g in gradients if g is not None))
        self.backward_passes += 1

    def _wait(self, call: Call, argument: object) -> Any:
        start = self._session.now()
        try:
            return call(argument)
        finally:
            self.data_s += self._session.now() - start

    def _iterate(self, iterate: Call, loader: DataLoader[Any]) -> Any:
        return self._wait(iterate, loader)

    def _batch(self, take: Call, iterator: object) -> Any:
        batch = self._wait(take, iterator)
        if not self._replay.is_reading:
            with self._session.pause():
                self.outputs.add_batch(batch)
        return batch
