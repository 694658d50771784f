"""Remembering modules, optimizers and their tensors, and putting them back in place."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch

from nbtime.capture.runtime import private
from nbtime.capture.state.reach import TRAINING_STATE
from nbtime.notes import Code, Note

#: Parameters and gradients up to this size in all are copied at once, which catches every write.
#: Larger ones are copied when something is about to change them.
SMALL_BYTES = 32 * 2**20
_REGISTRIES = tuple(
    name for name, v in vars(torch.nn.Module()).items() if isinstance(v, dict | set)
)


class Kept:
    """One tensor's storage, flags and gradient, and its values once `copy` was called."""

    __slots__ = ("tensor", "data", "grad", "requires_grad", "version", "values")

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.data = tensor, tensor.data
        self.grad = tensor.grad if tensor.is_leaf else None
        self.requires_grad = tensor.requires_grad
        self.version = private.version(tensor)
        self.values: torch.Tensor | None = None

    @property
    def was_written(self) -> bool:
        return private.version(self.tensor) != self.version

    def copy(self) -> None:
        if self.values is None and not self.tensor.is_meta and not self.was_written:
            self.values = self.data.to("cpu", copy=True)

    def restore(self) -> bool:
        """Put the tensor back. Says whether its values are as they were."""
        tensor, data = self.tensor, self.data
        writing = torch.inference_mode if tensor.is_inference() else torch.no_grad
        if self._was_replaced():
            with writing():
                tensor.data = data
        if self.values is not None and self._differs(self.values):
            with writing():
                tensor.copy_(self.values)
        if tensor.is_leaf:
            if tensor.requires_grad != self.requires_grad:
                tensor.requires_grad_(self.requires_grad)
            if tensor.grad is not self.grad:
                tensor.grad = self.grad
        if self.values is not None and self.version is not None and self.was_written:
            private.set_version(tensor, self.version)
        return tensor.is_meta or not self.was_written

    def _is_plain(self) -> bool:
        return type(self.data) is torch.Tensor and self.data.layout == torch.strided

    def _was_replaced(self) -> bool:
        now, then = self.tensor, self.data
        if (now.dtype, now.device, now.shape) != (then.dtype, then.device, then.shape):
            return True
        return self._is_plain() and now.data_ptr() != then.data_ptr()

    def _differs(self, values: torch.Tensor) -> bool:
        # Tensors that did not change are left unwritten: they may be shared or memory-mapped.
        return not (self._is_plain() and torch.equal(self.tensor.cpu(), values))


class Snapshot:
    def __init__(self) -> None:
        self.problems: set[str] = set()
        self._objects: dict[int, object] = {}
        self._containers: list[tuple[Any, Any]] = []
        self._empty: list[Any] = []
        self._modes: list[tuple[torch.nn.Module, bool]] = []
        self._lazy: list[torch.nn.Module] = []
        self._tensors: dict[int, Kept] = {}
        self._weights: list[Kept] = []
        self._small_budget = SMALL_BYTES

    def __contains__(self, value: object) -> bool:
        return id(value) in self._objects

    def _claim(self, value: object) -> bool:
        new = value not in self
        self._objects[id(value)] = value
        return new

    def _keep(self, tensor: torch.Tensor) -> Kept:
        if id(tensor) not in self._tensors:
            self._tensors[id(tensor)] = Kept(tensor)
        return self._tensors[id(tensor)]

    def _with_grads(self, tensors: Iterable[torch.Tensor]) -> list[Kept]:
        kept = [self._keep(tensor) for tensor in tensors]
        return kept + [self._keep(one.grad) for one in kept if one.grad is not None]

    def add_weights(self, tensors: Iterable[torch.Tensor]) -> None:
        kept = self._with_grads(t for t in tensors if id(t) not in self._tensors)
        self._weights += kept
        size = sum(one.tensor.numel() * one.tensor.element_size() for one in kept)
        if size <= self._small_budget:
            self._small_budget -= size
            self._copy(kept)

    def add_module(self, root: torch.nn.Module) -> None:
        weights: list[torch.Tensor] = []
        for module in root.modules():
            if self._claim(module):
                weights += self._add_one_module(module)
        self.add_weights(weights)

    def _add_one_module(self, module: torch.nn.Module) -> list[torch.Tensor]:
        own = vars(module)
        weights, buffers = (
            [t for _, t in own[registry].items() if t is not None]
            for registry in (private.PARAMETERS, private.BUFFERS)
        )
        if any(map(torch.nn.parameter.is_lazy, [*weights, *buffers])):
            self._lazy.append(module)
            self.problems.add(
                Note(
                    Code.NOT_PUT_BACK,
                    "Lazy modules were initialised by the first call, and stay so.",
                )
            )
            return []
        distributed = type(module).__module__.startswith(("torch.distributed", "torch.nn.parallel"))
        if distributed or private.is_scripted(module):
            # Their other attributes mirror state that lives outside Python.
            self._modes.append((module, module.training))
        else:
            # Attributes go back with the buffers, since a cache's length and its buffer must agree.
            held = [own, *(own[name] for name in _REGISTRIES if name in own)]
            self._containers += [(container, container.copy()) for container in held if container]
            self._empty += [container for container in held if not container]
        self._copy(map(self._keep, buffers))
        return weights

    def add_state(self, value: object) -> None:
        """Remember an optimizer, scheduler or scaler, with the lists and dicts inside it."""
        if isinstance(value, torch.Tensor):
            kept = self._with_grads([value])
            self._copy(kept if value.numel() == 1 else [])
        elif isinstance(value, TRAINING_STATE) and self._claim(value):
            self.add_state(vars(value))
        elif isinstance(value, dict | list) and self._claim(value):
            self._containers.append(
                (value, list(value) if isinstance(value, list) else dict(value))
            )
            for item in value.values() if isinstance(value, dict) else value:
                self.add_state(item)

    def _copy(self, kept: Iterable[Kept]) -> None:
        for one in kept:
            one.copy()

    def copy_trainable(self) -> None:
        """Copy what a backward pass, and an update written by hand after it, can change."""
        ready = [module for module in self._lazy if not _is_lazy(module)]
        self._lazy = [module for module in self._lazy if _is_lazy(module)]
        for module in ready:
            self.add_weights(self._add_one_module(module))
        self._copy(self._with_grads(one.tensor for one in self._weights if one.requires_grad))

    def copy_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Copy what the optimizer's step can change."""
        self._copy(self._with_grads(p for group in optimizer.param_groups for p in group["params"]))
        todo: list[object] = [optimizer.state]
        while todo:
            item = todo.pop()
            if isinstance(item, dict | list):
                todo += item.values() if isinstance(item, dict) else item
            elif id(item) in self._tensors:
                self._tensors[id(item)].copy()

    def copy_gradients(self) -> None:
        self._copy(self._keep(one.grad) for one in self._weights if one.grad is not None)

    def copy_weights(self) -> None:
        self._copy(self._weights)

    def restore(self) -> None:
        for container, contents in self._containers:
            _refill(container, contents)
        for container in filter(None, self._empty):
            container.clear()
        for module, training in self._modes:
            module.training = training
        # Gradients first: a parameter only accepts a gradient of its own dtype and device.
        for kept in reversed(self._tensors.values()):
            try:
                intact = kept.restore()
            except RuntimeError:
                intact = False
            if not intact:
                self.problems.add(
                    Note(
                        Code.NOT_PUT_BACK,
                        "Some weights or gradients were written in place before any backward pass "
                        "or optimizer step. They were too large to copy in advance, and keep "
                        "those writes.",
                    )
                )


def _is_lazy(module: torch.nn.Module) -> bool:
    tensors = itertools.chain(module.parameters(recurse=False), module.buffers(recurse=False))
    return any(map(torch.nn.parameter.is_lazy, tensors))


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, list):
        container[:] = contents
    elif container or contents:
        container.clear()
        container.update(contents)
