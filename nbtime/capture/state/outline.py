"""Describing variables without holding references to them, to detect later what has changed."""

from collections.abc import Mapping
from typing import Any

import torch

from nbtime.capture.core import objects, tensor_info
from nbtime.capture.core.objects import is_a
from nbtime.capture.state import unrestored
from nbtime.capture.state.reach import Reach, Scope
from nbtime.capture.state.records import python_objects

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
        shape = None if torch.nn.parameter.is_lazy(value) else tensor_info.shape_of(value)
        return shape, value.dtype, value.device, value.requires_grad
    container = python_objects.of_container(value)
    parts = [*objects.attributes(value).values(), *(container.saved if container else ())]
    return type(value), hash(tuple(p if type(p) in objects.PLAIN else None for p in parts))


def differences(before: Outline, after: Outline) -> list[str]:
    changed: dict[str, dict[str, None]] = {}
    for root, name in {**before, **after}:
        if before.get((root, name)) != after.get((root, name)):
            changed.setdefault(root, {})[name] = None
    return unrestored.summary_of(changed)
