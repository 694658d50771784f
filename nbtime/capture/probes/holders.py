"""Finding the variable or attribute that keeps a storage alive."""

import collections
import types
from collections.abc import Iterable, Set
from typing import Any

import torch

from nbtime.capture.probes.storages import storages_of
from nbtime.capture.runtime import objects, private

MAX_OBJECTS = 500_000
MAX_DEPTH = 12


def find(wanted: Set[int], variables: Iterable[tuple[str, Any]]) -> dict[int, str]:
    """The shortest expression that leads from a variable to each wanted storage."""
    found: dict[int, str] = {}
    queue = collections.deque((name, value, 0) for name, value in variables)
    seen: dict[int, object] = {}
    while queue and len(found) < len(wanted) and len(seen) < MAX_OBJECTS:
        name, value, depth = queue.popleft()
        if type(value) in objects.PLAIN or id(value) in seen or depth > MAX_DEPTH:
            continue
        seen[id(value)] = value
        if not objects.is_a(value, torch.Tensor):
            if not objects.is_a(value, types.FunctionType):
                queue += [
                    (name + rest, item, depth + 1) for rest, item in objects.parts(value, None)
                ]
        elif not torch.nn.parameter.is_lazy(value):
            keys = [private.storage_id(storage) for _, storage in storages_of(value)]
            found.update({key: name for key in keys if key in wanted and key not in found})
            if value.is_leaf or value.retains_grad:
                queue.append((f"{name}.grad", value.grad, depth + 1))
    return found
