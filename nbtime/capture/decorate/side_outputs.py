"""Tensors with a graph that a model stores and does not return, such as an auxiliary loss."""

import weakref
from collections.abc import Iterator

import torch

from nbtime.capture.core import objects
from nbtime.capture.torch_private import private
from nbtime.capture.tracing import members

_CONTAINERS = (list, tuple, dict)
_REGISTRIES = (private.PARAMETERS, private.CHILDREN)
#: Of a container, only so many of the latest items are looked at.
MAX_ITEMS = 64


def _with_graphs(value: object) -> list[torch.Tensor]:
    items = [value]
    if type(value) in _CONTAINERS and value:
        items = list(value.values() if isinstance(value, dict) else value)[-MAX_ITEMS:]  # type: ignore[call-overload]
    return [t for t in items if type(t) is torch.Tensor and t.grad_fn is not None]


class SideOutputs:
    """Searching a model takes too long for every call, so it is done ever more rarely."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model, self._calls = weakref.ref(model), 0
        self._places: list[tuple[weakref.ref[torch.nn.Module], str]] = []

    def tensors(self) -> Iterator[torch.Tensor]:
        self._calls += 1
        is_power_of_4 = self._calls.bit_count() == 1 and self._calls.bit_length() % 2
        if is_power_of_4 and (model := self._model()) is not None:
            self._places = [
                (weakref.ref(module), name)
                for module in members.walk(model)
                for name, value in list(vars(module).items())
                if type(value) not in objects.PLAIN and name not in _REGISTRIES
                if _with_graphs(value)
            ]
        for find, name in self._places:
            yield from _with_graphs(getattr(find(), "__dict__", {}).get(name))
