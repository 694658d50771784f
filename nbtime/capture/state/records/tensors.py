"""Records of what a tensor is apart from its bytes: its layout, flags, hooks and gradient."""

from typing import Any

import torch

from nbtime.capture.core import storages
from nbtime.capture.core.autograd_graph import gradient_of
from nbtime.capture.state.records import memory, python_objects
from nbtime.capture.state.records.python_objects import Record, State
from nbtime.capture.torch_private import private, private_state


def description(tensor: torch.Tensor) -> State:
    """A tensor's layout, which differs once it is reshaped, cast, moved or given other data."""
    if storages.is_usual(tensor):
        place = private.storage_id(tensor.untyped_storage()), tensor.storage_offset()
        return tensor.dtype, place, tensor.shape, tensor.stride()
    places = tuple((private.storage_id(s), start) for s, start, _ in memory.extents(tensor))
    if tensor.is_nested or storages.is_wrapper(tensor):
        return tensor.dtype, tensor.device, places
    strides = tensor.stride() if tensor.layout is torch.strided else ()
    return tensor.dtype, tensor.device, places, tensor.shape, strides


class Layout(Record):
    """Which storage a tensor views, and how."""

    __slots__ = ()
    order = 1

    def read(self) -> State:
        try:
            alias = self.value.data
        except (RuntimeError, TypeError):  # a subclass that cannot be detached
            alias = None
        return description(self.value), alias

    def has_changed(self) -> bool:
        return bool(description(self.value) != self.saved[0])

    def write(self, state: State) -> None:
        tensor, alias = self.value, state[1]
        with private.inference_mode(tensor.is_inference()), torch.no_grad():
            if tensor.is_leaf and not (alias.is_floating_point() or alias.is_complex()):
                tensor.requires_grad_(False)
            try:
                tensor.data = alias
            except RuntimeError:  # It was swapped for a tensor of another kind.
                private_state.swap_contents(tensor, alias.data)


class Version(Record):
    """The version counter. Restoring it keeps a graph from before the writes usable."""

    __slots__ = ()
    order = 2

    def read(self) -> State:
        return (private.version(self.value),)

    def has_changed(self) -> bool:
        return bool(private.version(self.value) != self.saved[0])

    def write(self, state: State) -> None:
        if state[0] is not None:
            private.set_version(self.value, state[0])


class StoredGradient:
    """Replaces a gradient that nothing else held, and rebuilds it from its copy.

    Shrinking its storage would not do. Its small C++ objects would stay between the freed blocks,
    and glibc's allocator could not use those for the next step's gradients.
    """

    def __init__(self, layout: State, copy: memory.Memory) -> None:
        self._dtype, (_, offset), *rest = layout
        self._place, self._load = (offset, *rest), copy.loader()

    @staticmethod
    def suits(gradient: Any) -> bool:
        """Whether its bytes and layout are all there is to it."""
        if type(gradient) is not torch.Tensor or not storages.is_usual(gradient):
            return False
        has_flags = gradient.requires_grad or gradient.is_conj() or gradient.is_neg()
        return not (vars(gradient) or has_flags)

    @private.without_modes
    def load(self) -> torch.Tensor:
        storage = self._load()
        with private.inference_mode(False):
            empty = torch.empty(0, dtype=self._dtype, device=storage.device)
            return empty.set_(storage, *self._place)


class Gradient(Record):
    """Whether a tensor needs a gradient, the one it has, and the hooks on it."""

    __slots__ = ()
    order = 2

    def read(self) -> State:
        tensor = self.value
        first, second = private_state.tensor_hooks(tensor)
        hooks = tuple(first.items()) if first else (), tuple(second.items()) if second else ()
        return tensor.requires_grad, tensor.is_leaf, gradient_of(tensor), *hooks

    @property
    def is_new(self) -> bool:
        return self.saved[2] is None and gradient_of(self.value) is not None

    @staticmethod
    def replace_in(state: State, gradient: StoredGradient) -> State:
        return (*state[:2], gradient, *state[3:])

    def write(self, state: State) -> None:
        tensor, (requires_grad, is_leaf, grad, *hooks) = self.value, state
        if is_leaf and not tensor.is_leaf:  # Written in place with a value that has a history.
            tensor.detach_()
        if tensor.is_leaf and tensor.requires_grad != requires_grad:
            tensor.requires_grad_(requires_grad)
        if isinstance(grad, StoredGradient):
            grad = grad.load()
        if gradient_of(tensor) is not grad:
            tensor.grad = grad
        for present, pairs in zip(private_state.tensor_hooks(tensor), hooks, strict=True):
            if present is not None and not python_objects.are_same(tuple(present.items()), pairs):
                present.clear()
                present.update(pairs)


class History(Record):
    """A non-leaf's `grad_fn`. An in-place write changes it irreversibly."""

    __slots__ = ()
    is_writable = False

    def read(self) -> State:
        return (self.value.grad_fn,)
