"""The tensors that an autograd graph keeps alive. Looking runs no hook and changes nothing."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from nbtime.capture.core import objects
from nbtime.capture.torch_private import private

#: How far to look into what a packing hook keeps. A checkpoint's inputs are four steps away.
HOOK_DEPTH = 6
_LEADS_ELSEWHERE = (torch.nn.Module, torch.optim.Optimizer)


@functools.lru_cache(maxsize=1024)
def _saved_attributes(cls: Any) -> list[str]:
    names = (name for name in dir(cls) if name.startswith(private.SAVED_PREFIX))
    return list(names) if private.CAN_READ_SAVED else []


def _behind(values: list[Any], seen: dict[int, object]) -> Iterator[torch.Tensor]:
    for _ in range(HOOK_DEPTH):
        values, outer = [], values
        for value in outer:
            if type(value) in objects.PLAIN or id(value) in seen:
                continue
            seen[id(value)] = value
            if objects.is_a(value, torch.Tensor):
                yield value
            elif objects.is_a(value, private.SAVED_TENSOR):
                values += [value.data] if private.CAN_READ_SAVED else []
            elif not objects.is_a(value, _LEADS_ELSEWHERE):
                values += [part for _, part in objects.parts(value, None)]
                values += objects.enclosed(value)


def kept_by(node: Any, seen: dict[int, object]) -> list[torch.Tensor]:
    """`seen` spares looking again at a hook that many nodes share."""
    cls: Any = type(node)
    found, indirect = [], []
    for name in _saved_attributes(cls):
        try:
            saved = getattr(node, name)
        except RuntimeError:  # Backward has freed what a custom function saved.
            continue
        for one in filter(None, saved if type(saved) is tuple else (saved,)):
            if hook := one.unpack_hook:
                indirect += [one.data, hook]
            elif (tensor := one.data) is not None:
                found.append(tensor)
    if isinstance(node, torch.autograd.function.BackwardCFunction):  # This is the user's `ctx`.
        indirect += vars(node).values()
    return [*found, *_behind(indirect, seen)] if indirect else found


def unseen_nodes(roots: Iterable[Any], seen: set[Any]) -> Iterator[Any]:
    """The nodes that these lead to. They are added to `seen`, which keeps them alive."""
    todo = list(roots)
    while todo:
        if (node := todo.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            todo += [child for child, _ in node.next_functions]


def leaf_of(node: Any) -> list[torch.Tensor]:
    """The tensor whose gradient this node accumulates, if it is such a node."""
    return [node.variable] if type(node).__name__ == "AccumulateGrad" else []


def root_of(tensor: torch.Tensor) -> Any:
    """The node that made it, or None."""
    try:
        return tensor.grad_fn
    except RuntimeError:  # A view whose base was changed in place.
        return None
