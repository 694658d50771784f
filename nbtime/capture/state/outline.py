"""A description of some variables that holds none of them, to tell later what has changed."""

from collections.abc import Mapping
from typing import Any

import torch

from nbtime.capture.runtime import objects, values
from nbtime.capture.runtime.objects import is_a
from nbtime.capture.state import losses, records
from nbtime.capture.state.reach import Reach, Scope

#: For each variable and each name in it: types, shapes and plain values, but no tensor's numbers.
Outline = dict[tuple[str, str], object]


def of(variables: Mapping[str, Any]) -> Outline:
    found = Reach([Scope(variables)]).found.values()
    return {
        (one.root, one.name): _description(one.value)
        for one in found
        if one.name and not one.name.endswith(".grad") and not is_a(one.value, type)
    }


def _description(value: Any) -> object:
    if is_a(value, torch.Tensor):
        shape = None if torch.nn.parameter.is_lazy(value) else values.shape_of(value)
        return shape, value.dtype, value.device, value.requires_grad
    container = records.of_container(value)
    parts = [*objects.attributes(value).values(), *(container.saved if container else ())]
    return type(value), hash(tuple(p if type(p) in objects.PLAIN else None for p in parts))


def differences(before: Outline, after: Outline) -> list[str]:
    changed: dict[str, dict[str, None]] = {}
    for root, name in {**before, **after}:
        if before.get((root, name)) != after.get((root, name)):
            changed.setdefault(root, {})[name] = None
    return losses.summary_of(changed)
