"""Timing leaves no trace: what is remembered and when, and whose state is in place."""

import collections
import contextlib
import gc
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from nbtime.capture.runtime import devices, objects, patches, private
from nbtime.capture.runtime.objects import is_a
from nbtime.capture.runtime.session import Session
from nbtime.capture.runtime.session import run as session_run
from nbtime.capture.state import adoption, losses, ownership, settings, tensors
from nbtime.capture.state.copier import Copier
from nbtime.capture.state.reach import Reach, Scope
from nbtime.capture.state.snapshot import Changes, Snapshot, is_lazy

#: The key of backward passes in `Guard.events`. All other keys stand for optimizers.
BACKWARD = "backward"


class Guard:
    """Remembers what code can reach, and puts back what is owned when the session's undo unwinds.

    What reading the code shows is remembered at once. The rest is met as it runs: modules as
    they are called, leaves at a backward pass, and optimizers at their step.

    `checkpoint` gives a function that takes back what decorated models accumulate from then on.
    """

    def __init__(
        self,
        session: Session,
        used: devices.Devices,
        namespace: Mapping[str, Any],
        checkpoint: Callable[[], Callable[[], None]],
    ) -> None:
        self._session, self._used, self._thread = session, used, threading.get_ident()
        #: One from before the set-up, if there is one, and one from after it.
        self._snapshots: list[Snapshot] = []
        self._adopter = adoption.Adopter(namespace)
        self._copier = Copier(session, used, self._snapshots, self._adopter)
        self._is_observing = False
        self._current: object = None
        self._put_aside: dict[object, Changes] = {}
        self._lazy: list[str] = []
        #: Every optimizer, scheduler and scaler in the process, by id, once the code has trained.
        self._training_state: dict[int, object] | None = None
        #: The optimizers, by id, and BACKWARD, once each has been prepared for.
        self._prepared: set[object] = set()
        self._losses = losses.Losses()
        #: How often the code has run a backward pass, and each optimizer's step.
        self.events: collections.Counter[object] = collections.Counter()
        self._late_leaves: set[int] = set()
        self.has_run_code = False
        #: The names of the objects whose methods trained a model, by id.
        self.trainers: dict[int, str] = {}
        session.undo.push(checkpoint())
        patches.backward_passes(session.undo, self._before_backward)
        patches.optimizer_steps(session.undo, self._before_step)
        session.undo.push(self._restore)

    @property
    def snapshot(self) -> Snapshot:
        return self._snapshots[-1]

    def remember(self, reaches: Iterable[Reach]) -> None:
        """Take a new snapshot, which `switch` then starts from."""
        snapshot = Snapshot(self._snapshots[-1] if self._snapshots else None)
        snapshot.add_owned("torch's settings", settings.of_process(self._used))
        talks_to_threads = False
        for reach in reaches:
            snapshot.add(reach)
            talks_to_threads |= reach.talks_to_threads
            self._adopter.look_in(reach.namespaces.values())
        self._snapshots.append(snapshot)
        self._prepared.clear()
        self.has_run_code = False
        self._copier.start_again()
        if talks_to_threads:
            self._copier.copy_all_that_may_change()

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        """Look closely at the set-up or a first call, as would be too slow for the repeats."""
        undo, events = self._session.undo, self.events.total()
        self.has_run_code = True
        with undo.scope():
            undo.set_attribute(self, "_is_observing", True)
            for found in self.snapshot.waiting.values():
                self._meet_once_initialised(found.name, found.value)
            self._copier.watch_writes()
            yield
        if self.events.total() > events:
            self._copier.copy_all_that_may_change()

    def _meet_once_initialised(self, name: str, module: torch.nn.Module) -> None:
        @private.outside_compiler
        def initialised(*_: object) -> None:
            handle.remove()
            self._lazy.append(name)
            with self._session.pause():
                for snapshot in self._snapshots:
                    if found := snapshot.waiting.pop(id(module), None):
                        for value in (module, *filter(_is_part_of_a_module, found.parts)):
                            snapshot.forget(value)
                        snapshot.add(Reach([Scope({name: module})], snapshot))

        handle = module.register_forward_pre_hook(initialised)
        self._session.undo.push(handle.remove)

    def switch(self, variant: object) -> None:
        """Put a variant's own state in place, which at first is the state after the set-up."""
        # Switching cools the caches. So that it favours no variant, one that follows itself
        # switches too.
        if variant is self._current and not self._put_aside:
            return
        snapshot = self.snapshot
        if self._current is not None:
            # What a first call changed is not yet known.
            is_thorough = self._current not in self._put_aside
            if is_thorough:
                self._adopter.adopt(snapshot)
            self._put_aside[self._current] = snapshot.take_back(is_thorough)
            if variant in self._put_aside:
                snapshot.write(self._put_aside[variant])
                self._put_aside[variant] = []
            self._used.wait()
        self._current = variant

    def expect_other_work(self) -> None:
        """The first call changed something, so a later one may take another path."""
        self._copier.copy_what_was_not_used()

    def new_gradients(self) -> list[torch.Tensor]:
        """The tensors that had no gradient after the set-up, and have one now."""
        gradients = (r for r in self.snapshot.owned if isinstance(r, tensors.Gradient))
        return [r.value for r in gradients if r.is_new and id(r.value) not in self._late_leaves]

    def _restore(self) -> None:
        self._put_aside.clear()
        while self._snapshots:
            snapshot = self._snapshots[-1]
            try:
                self._adopter.adopt(snapshot)
            finally:
                snapshot.restore()
            self._losses.add(snapshot)
            self._snapshots.pop()
        self._session.notes = self._losses.notes(self._lazy)

    def _is_ours(self) -> bool:
        """Work on another thread may be a job of its own, whose progress must not be undone."""
        return threading.get_ident() == self._thread or self._copier.is_watching_this_thread

    def _meet(self, values: Iterable[object]) -> None:
        for value in values:
            if id(value) not in self.snapshot:
                scope = Scope({(name := type(value).__name__): value}, from_setup={name})
                self.snapshot.add(Reach([scope], self.snapshot))

    def meet(self, module: torch.nn.Module) -> None:
        """Take note of a module that is about to be called."""
        if id(module) in self.snapshot or not self._is_ours() or _has_borrowed_weights(module):
            return
        with self._copier.paused():
            self._meet([module])
            if is_lazy(module):
                self._meet_once_initialised(type(module).__name__, module)
            if self._is_observing and threading.get_ident() == self._thread:
                self._copier.watch_writes()

    def _before_backward(self, roots: list[Any], run: Callable[[], Any]) -> Any:
        if threading.get_ident() == self._thread:  # Other threads are seen in the first call only.
            self.events[BACKWARD] += 1
        if (self._is_observing or BACKWARD not in self._prepared) and self._is_ours():
            with self._copier.paused():
                self._prepared.add(BACKWARD)
                leaves = _leaves(roots)
                self._late_leaves |= {id(leaf) for leaf in leaves if id(leaf) not in self.snapshot}
                self._meet(leaves)
                self._start_training(leaves)
        return run()

    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        if not (self._is_ours() or id(optimizer) in self.snapshot):
            return
        if id(optimizer) not in self._prepared:
            with self._copier.paused():
                weights = [p for group in optimizer.param_groups for p in group["params"]]
                # An optimizer that each call makes anew has nothing of its own to lose.
                if self._is_observing or id(optimizer) in self._find_training_state():
                    self._prepared.add(id(optimizer))
                    self._meet([optimizer])
                self._meet(weights)
                self._start_training([optimizer, *weights])
        self.events[id(optimizer) if id(optimizer) in self._prepared else type(optimizer)] += 1

    def _find_training_state(self) -> dict[int, object]:
        if self._training_state is None:
            # Nothing leads from an optimizer to its schedulers, and no hook announces a scaler.
            everything = gc.get_objects()
            kinds = {
                k for k in set(map(type, everything)) if issubclass(k, ownership.TRAINING_STATE)
            }
            self._training_state = {id(o): o for o in everything if type(o) in kinds}
        return self._training_state

    def _start_training(self, about_to_change: list[Any]) -> None:
        for helper in self._find_training_state().values():
            optimizer = vars(helper).get("optimizer")
            if is_a(helper, torch.amp.GradScaler) or id(optimizer) in self.snapshot:
                self._meet([helper])
        for trainer in _callers():
            if found := self.snapshot.found.get(id(trainer)):
                if not is_a(trainer, (torch.Tensor, *ownership.OWNERS)):
                    self.trainers.setdefault(id(trainer), found.name)
                for snapshot in self._snapshots:
                    snapshot.own([trainer])
        self._copier.copy_holdings(about_to_change)
        if not self._is_observing:
            self._copier.copy_all_that_may_change()


def _is_part_of_a_module(value: object) -> bool:
    return is_a(value, dict | set) or is_a(value, torch.Tensor)


def _has_borrowed_weights(module: torch.nn.Module) -> bool:
    """As under `functional_call`, which will take them out again."""
    weights = vars(module).get(private.PARAMETERS, {})
    return any(w is not None and not isinstance(w, torch.nn.Parameter) for _, w in weights.items())


def _callers() -> Iterator[object]:
    """The objects whose methods are running in the timed code, innermost first."""
    frame: Any = sys._getframe(1)
    while frame and frame.f_code is not session_run.__code__:
        code = frame.f_code
        is_method = code.co_argcount and code.co_varnames[0] == "self"
        if is_method and not code.co_filename.startswith(objects.PACKAGE_FOLDER):
            yield objects.local_variables(frame).get("self")
        frame = frame.f_back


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
