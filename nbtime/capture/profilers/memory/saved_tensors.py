"""The tensors that an autograd graph keeps alive. Looking runs no hook and changes nothing."""

import functools
from typing import Any

import torch

from nbtime.capture.core import objects
from nbtime.capture.torch_private import private

#: How far to look into what a packing hook keeps. A checkpoint's inputs are four steps away.
HOOK_DEPTH = 6
_NOT_ENTERED = (torch.Tensor, torch.nn.Module, torch.optim.Optimizer)


@functools.lru_cache(maxsize=1024)
def _saved_attributes(cls: Any) -> list[str]:
    names = (name for name in dir(cls) if name.startswith(private.SAVED_PREFIX))
    return list(names) if private.CAN_READ_SAVED else []


def _expand(value: Any, depth: int) -> list[objects.Visit]:
    if depth == HOOK_DEPTH or objects.is_a(value, _NOT_ENTERED):
        return []
    if objects.is_a(value, private.SAVED_TENSOR):
        return [(value.data, depth + 1)] if private.CAN_READ_SAVED else []
    inside = [*(child for _, child in objects.children(value, None)), *objects.enclosed(value)]
    return [(child, depth + 1) for child in inside]


def kept_by(node: Any, seen: dict[int, object]) -> list[torch.Tensor]:
    """The tensors that a node keeps alive. `seen` avoids searching a shared hook again."""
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
    if indirect:
        visits = objects.walk(((value, 1) for value in indirect), _expand, seen=seen)
        found += [value for value, _ in visits if objects.is_a(value, torch.Tensor)]
    return found


def leaf_of(node: Any) -> list[torch.Tensor]:
    """The tensor whose gradient this node accumulates, if it is such a node."""
    return [node.variable] if type(node).__name__ == "AccumulateGrad" else []
