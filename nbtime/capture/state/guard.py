"""Timing leaves no trace: deciding what to remember, and when."""

import gc
import random
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch

from nbtime.capture.runtime import devices, patches
from nbtime.capture.runtime.session import Session
from nbtime.capture.state.reach import TRAINING_STATE, Reach
from nbtime.capture.state.snapshot import Snapshot

#: Code with one of these words may change existing gradients before any backward pass.
_TOUCHES_GRADS = frozenset("zero_grad grad step clip_grad_norm_ clip_grad_value_ unscale_".split())


class Switches:
    """The process-wide settings and random generators that code may change."""

    def __init__(self, generators: Sequence[torch.Generator], used: devices.Devices) -> None:
        self._generators = [(g, g.get_state()) for g in (torch.default_generator, *generators)]
        self._backends = {
            module: module.get_rng_state_all() for module in devices.started_backends()
        }
        on_mps = any(device.type == "mps" for device in used.used)
        self._mps = torch.mps.get_rng_state() if on_mps else None
        self._python, self._numpy = random.getstate(), numpy.random.get_state()
        self._threads, self._dtype = torch.get_num_threads(), torch.get_default_dtype()
        self._grad = torch.is_grad_enabled()

    def restore(self) -> None:
        for generator, state in self._generators:
            generator.set_state(state)
        for module in devices.started_backends():
            if module in self._backends:
                module.set_rng_state_all(self._backends[module])
            else:  # The code started this backend, so its generators were still at their seeds.
                for generator in module.default_generators:
                    generator.manual_seed(generator.initial_seed())
        if self._mps is not None:
            torch.mps.set_rng_state(self._mps)
        random.setstate(self._python)
        numpy.random.set_state(self._numpy)
        if torch.get_num_threads() != self._threads:
            torch.set_num_threads(self._threads)
        torch.set_default_dtype(self._dtype)
        torch.set_grad_enabled(self._grad)


class Guard:
    """Remembers what some code can change, and puts it back when the session's undo unwinds.

    What reading the code shows is remembered at once. The rest is met as it runs: modules as
    they are called, leaves at a backward pass, and optimizers at their step.
    """

    def __init__(
        self,
        session: Session,
        reach: Reach,
        used: devices.Devices,
        restore_decorations: Callable[[], None],
    ) -> None:
        self._session, self._used = session, used
        self._snapshot = Snapshot()
        self._switches = Switches(reach.generators, used)
        self._decorations = restore_decorations
        self._stepped: set[int] = set()
        #: Every scheduler and scaler in the process; None until the code turns out to train.
        self._helpers: list[object] | None = None
        self._thread = threading.get_ident()
        #: While set, every backward pass is searched for leaves; otherwise only the first.
        self.is_thorough = True
        session.undo.push(self.restore)
        for namespace, name in reach.written_globals:
            session.undo.keep_item(namespace, name)
        for _, module in reach.modules:
            self._snapshot.add_module(module)
        self._snapshot.add_weights(t for _, t in reach.tensors if t.requires_grad and t.is_leaf)
        for _, state in reach.training_state:
            self._snapshot.add_state(state)
        if reach.may_write_weights:
            self._snapshot.copy_weights()
        elif reach.words & _TOUCHES_GRADS:
            self._snapshot.copy_gradients()
        if reach.has_compiled_code and "step" in reach.words:  # A compiled step runs no hook.
            for _, state in reach.training_state:
                if isinstance(state, torch.optim.Optimizer):
                    self._snapshot.copy_optimizer(state)

    @property
    def notes(self) -> list[str]:
        return sorted(self._snapshot.problems)

    def _is_ours(self) -> bool:
        """Work on another thread may be a job of its own, whose progress must not be undone."""
        return threading.get_ident() == self._thread

    def watch_training(self) -> None:
        patches.backward_passes(self._session.undo, self._before_backward)
        patches.optimizer_steps(self._session.undo, self._before_step)

    def meet(self, module: torch.nn.Module) -> None:
        if module not in self._snapshot and self._is_ours():
            with self._session.pause():
                self._snapshot.add_module(module)

    def restore(self) -> None:
        self._snapshot.restore()
        self._switches.restore()
        self._decorations()

    def _start_training(self) -> None:
        if self._helpers is None:
            # Nothing leads from an optimizer to its schedulers, and no hook announces a scaler.
            everything = gc.get_objects()
            kinds = {k for k in set(map(type, everything)) if issubclass(k, TRAINING_STATE[1:])}
            self._helpers = [o for o in everything if type(o) in kinds] if kinds else []
        for helper in self._helpers:
            optimizer = vars(helper).get("optimizer")
            if optimizer is None or optimizer in self._snapshot:
                self._snapshot.add_state(helper)
        self._snapshot.copy_trainable()

    def _before_backward(self, roots: list[Any], run: Callable[[], Any]) -> Any:
        if (self.is_thorough or self._helpers is None) and self._is_ours():
            self._used.wait()
            with self._session.pause():
                self._snapshot.add_weights(_leaves(roots))
                self._start_training()
        return run()

    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        if id(optimizer) not in self._stepped and self._is_ours():
            self._used.wait()
            with self._session.pause():
                self._snapshot.add_state(optimizer)
                self._snapshot.copy_optimizer(optimizer)
                self._start_training()
                self._stepped.add(id(optimizer))


def _leaves(roots: list[Any]) -> list[torch.Tensor]:
    leaves, seen, todo = [], set(roots), list(roots)
    while todo:
        node = todo.pop()
        if isinstance(getattr(node, "variable", None), torch.Tensor):
            leaves.append(node.variable)
        new = {child for child, _ in node.next_functions if child is not None} - seen
        seen |= new
        todo += new
    return leaves
