"""The recorder for the code as written, which also fills in its `Workload`."""

import functools
import inspect
import os
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader

from nbtime.capture.core import devices, objects
from nbtime.capture.core.objects import is_a
from nbtime.capture.core.session import Session
from nbtime.capture.hooks import patches, torch_events
from nbtime.capture.hooks.patches import Call, PatchSet
from nbtime.capture.hooks.torch_events import ModuleRun, call_of
from nbtime.capture.state.records import randomness
from nbtime.capture.torch_private import private
from nbtime.tuning.recorder import Recorder
from nbtime.tuning.replay import Replay
from nbtime.tuning.workload import Entry, Workload

#: `need_weights` is the fifth argument of `MultiheadAttention`.
_BEFORE_NEED_WEIGHTS = 4


class Observer(Recorder):
    def __init__(
        self,
        session: Session,
        workload: Workload,
        replay: Replay,
        leaves: Sequence[torch.Tensor],
        used: devices.Devices,
    ) -> None:
        super().__init__(session, workload.names, replay, leaves)
        self._workload, self._used = workload, used
        self._is_generating = False
        #: The entry of a first call of `generate`, while that runs.
        self._generating: Entry | None = None
        self._step_start = 0.0
        self.optimizer_s = 0.0

    def start(self) -> None:
        super().start()
        undo, more = self._session.undo, PatchSet(eager_only=True)
        torch_events.optimizer_steps(undo, self._step_starts, self._step_ends)
        for model in self._names.matching(_can_generate).values():
            more.add_item(vars(model), "generate", self._watched_generate(model))
        if self._used.used:
            more.add_methods({(torch.Tensor, "item"): self._item})
        more.apply(undo)

    def _on_module(self, module: torch.nn.Module) -> ModuleRun | None:
        workload = self._workload
        workload.modules[id(module)] = module
        workload.has_autocast |= torch.is_autocast_enabled(workload.device.type)
        if module.training:
            workload.in_training_mode.add(id(module))
        run = super()._on_module(module)
        if is_a(module, torch.nn.MultiheadAttention | torch.nn.Embedding):
            return functools.partial(self._layer_call, run)
        return run

    def _layer_call(self, run: ModuleRun | None, module: Any, args: Any, kwargs: Any) -> Any:
        if not is_a(module, torch.nn.Embedding):
            if len(args) <= _BEFORE_NEED_WEIGHTS and "need_weights" not in kwargs:
                self._workload.default_attention.add(id(module))
        elif args and module.padding_idx is not None:
            self._count_padding("padding_idx", args[0], module.padding_idx)
        return run(module, args, kwargs) if run else call_of(module)(*args, **kwargs)

    def _count_padding(self, source: str, tensor: Any, padding: int) -> None:
        if is_a(tensor, torch.Tensor) and tensor.dim() == 2 and not tensor.is_meta:
            with self._session.pause():
                padded, total = self._workload.padding.get(source, (0, 0))
                padded += int((tensor == padding).sum())
                self._workload.padding[source] = padded, total + tensor.numel()

    def _forward(
        self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        for name, value in _by_name(module, args, kwargs).items():
            if name == "attention_mask":
                self._count_padding(name, value, 0)
            elif name.endswith("key_padding_mask"):
                self._count_padding(name, value, True)
        if self._generating:
            self._generating.uses_cache |= bool(kwargs.get("use_cache"))
        entry = None if self._is_generating else self._new_entry(module, "forward", kwargs)
        generators = randomness.of_process().values() if entry else ()
        value = super()._forward(module, args, kwargs)
        if entry:
            _describe_value(entry, value)
            self._workload.draws |= any(generator.has_changed() for generator in generators)
        return value

    def _new_entry(self, module: Any, method: str, kwargs: dict[str, Any]) -> Entry | None:
        entries, name = self._workload.entries, self._names.of(module)
        if name is None or any((entry.name, entry.method) == (name, method) for entry in entries):
            return None
        entries.append(
            Entry(module, name, method, torch.is_inference_mode_enabled(), keywords={*kwargs})
        )
        return entries[-1]

    def _watched_generate(self, model: Any) -> Call:
        generate = model.generate

        @functools.wraps(generate)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if self._is_generating or getattr(self._thread, "is_in_model", False):
                return generate(*args, **kwargs)
            entry = self._new_entry(model, "generate", kwargs)
            try:
                self._is_generating, self._generating = True, entry
                value = generate(*args, **kwargs)
            finally:
                self._is_generating, self._generating = False, None
            if entry:
                _describe_value(entry, value)
            return value

        return watched

    def _now(self) -> float:
        self._used.wait()
        return self._session.now()

    def _step_starts(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer not in self._workload.optimizers:
            self._workload.optimizers.append(optimizer)
        self._step_start = self._now()

    def _step_ends(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer_s += self._now() - self._step_start

    def _iterate(self, iterate: Call, loader: DataLoader[Any]) -> Any:
        if not (self._replay.is_reading or loader in self._workload.loaders):
            self._workload.loaders.append(loader)
        return super()._iterate(iterate, loader)

    def _item(self, item: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        frame = sys._getframe(patches.FRAMES)
        file = frame.f_code.co_filename
        if args[0].device in self._used.used and not objects.is_library_file(file):
            name = frame.f_code.co_name
            place = os.path.basename(file) if os.path.isfile(file) else "the cell"
            self._workload.reads[f"line {frame.f_lineno} of {place if '<' in name else name}"] += 1
        return item(*args, **kwargs)


def _describe_value(entry: Entry, value: object) -> None:
    entry.returns_a_tensor = is_a(value, torch.Tensor)
    others = (leaf for leaf in private.tree_leaves(value) if not is_a(leaf, torch.Tensor))
    holders = (leaf for leaf in others if any(objects.tensors_in(leaf)))
    entry.returned_objects = [type(holder).__name__ for holder in holders]


def _can_generate(value: Any) -> bool:
    has_method = is_a(value, torch.nn.Module) and hasattr(type(value), "generate")
    return has_method and hasattr(value, "generation_config")


def _by_name(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    try:
        names = list(inspect.signature(module.forward).parameters) if args[1:] else []
    except (TypeError, ValueError):  # TorchScript
        names = []
    return {**dict(zip(names, args, strict=False)), **kwargs}
