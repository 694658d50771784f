"""What the code has changed so far, in a form that can be compared with a later moment's."""

import contextlib
import itertools
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from nbtime.capture.core import autograd_graph, objects
from nbtime.capture.core.objects import is_a
from nbtime.capture.core.storages import storages_of
from nbtime.capture.state import adoption, ownership, unrestored
from nbtime.capture.state.reach import Reach, Scope
from nbtime.capture.state.records import python_objects, randomness, settings, tensors
from nbtime.capture.state.records.memory import Memory
from nbtime.capture.state.records.python_objects import Attributes, Record, State
from nbtime.capture.state.snapshot import Snapshot
from nbtime.capture.torch_private import private

_MAX_OBJECTS = 10_000
_CONTAINERS = (python_objects.Items, python_objects.Members, python_objects.Entries)
_OF_TENSORS = (tensors.Layout, tensors.Gradient, tensors.History)
_IGNORED = (tensors.Version, randomness.RandomState, settings.Settings, settings.CompilerSettings)
_NOT_ENTERED = (torch.Tensor, numpy.ndarray, *ownership.OWNERS)


@dataclass(frozen=True)
class Size:
    """How much more an object holds than in the snapshot."""

    items: int = 0
    #: The elements of its tensors, and the nodes of their autograd graphs.
    elements: int = 0
    nodes: int = 0


@dataclass(frozen=True)
class StateChange:
    """How one record differs from the snapshot."""

    name: str
    is_owned: bool
    #: Whether it is owned, or part of an object that could be.
    is_restorable: bool
    #: Whether it is an attribute of one of the user's own objects, such as a count of steps.
    is_users_attribute: bool
    size: Size
    #: Its state, with weak references and ids in place of objects.
    marks: State

    def is_same_as(self, other: "StateChange | None") -> bool:
        return other is not None and python_objects.are_same(self.marks, other.marks)


Changes = dict[Record, StateChange]


def of(snapshot: Snapshot, among: Iterable[Record] | None = None, values: bool = True) -> Changes:
    """The changes since the snapshot. `values` compares bytes too, unless large and unwritten."""

    def is_wanted(record: Record) -> bool:
        if isinstance(record, Memory):
            return values and record.has_copy and (record.is_touched or not record.is_stored)
        return not isinstance(record, _IGNORED)

    changed = snapshot.changed(filter(is_wanted, snapshot.records if among is None else among))
    with private.no_torch_functions():
        changes = {record: _change(snapshot, record) for record in changed}
    return {record: change for record, change in changes.items() if change}


def _change(snapshot: Snapshot, record: Record) -> StateChange | None:
    found, is_owned = snapshot.records[record], record in snapshot.owned
    name = unrestored.name_of(record, found)
    if name is None or (isinstance(record, Attributes) and record.changed_names() == ["training"]):
        return None
    is_restorable = is_owned or adoption.object_behind(record, found) is not None
    is_users = isinstance(record, Attributes) and not objects.is_library_class(record.saved[0])
    kinds = is_owned, is_restorable, is_users
    if isinstance(record, Memory):
        return StateChange(found.root, *kinds, Size(), (record.fingerprint(),))
    before, now = record.saved, record.read()
    if isinstance(record, python_objects.EmptyContainers):  # such as hooks that pile up
        count = sum(map(len, record.value))
        return StateChange(name, *kinds, Size(count), (count,))
    items = len(now) - len(before) if isinstance(record, _CONTAINERS) else 0
    new, old = _size(_lacking(now, before)), _size(_lacking(before, now))
    size = Size(items, new.elements - old.elements, new.nodes - old.nodes)
    if isinstance(record, tensors.Gradient | tensors.History):
        hooks = sum(map(len, now[3:])) - sum(map(len, before[3:]))
        size = Size(hooks, nodes=_size([record.value]).nodes)
    marks = now[:1] if isinstance(record, tensors.Layout) else tuple(map(_mark, now))
    name = found.root if isinstance(record, _OF_TENSORS) else name
    return StateChange(name, *kinds, size, marks)


def _mark(item: Any) -> object:
    if type(item) is tuple:
        return tuple(map(_mark, item))
    if type(item) in objects.PLAIN:
        return item
    if is_a(item, torch.Tensor):  # torch cannot swap a tensor that has a weak reference.
        parts = storages_of(item)
        return id(item), *((weakref.ref(s), t.storage_offset(), t.shape) for t, s in parts)
    with contextlib.suppress(TypeError):
        return weakref.ref(item)
    return id(item)


def _lacking(state: State, other: State) -> list[Any]:
    known = set(map(id, other))
    return [item for item in state if id(item) not in known]


def _expand(value: Any) -> list[objects.Visit]:
    if is_a(value, _NOT_ENTERED) or ownership.is_infrastructure(value):
        return []
    return [(child,) for _, child in objects.children(value, _MAX_OBJECTS)][::-1]


def _size(values: list[Any]) -> Size:
    """The size of the tensors and arrays in these. A scalar, such as a loss, has no elements."""
    elements, roots = 0, []
    newest_first = ((value,) for value in reversed(values))
    for (value,) in objects.walk(newest_first, _expand, depth_first=True, limit=_MAX_OBJECTS):
        if is_a(value, torch.Tensor):
            elements += value.numel() if value.dim() else 0
            roots.append(autograd_graph.grad_fn_of(value))
        elif is_a(value, numpy.ndarray):
            elements += value.size
    nodes = itertools.islice(autograd_graph.nodes(roots), 10 * _MAX_OBJECTS)
    return Size(elements=elements, nodes=len(list(nodes)))


#: For each variable and each name in it: types, shapes and plain values, but no tensor's numbers.
Outline = dict[tuple[str, str], object]


def outline_of(variables: Mapping[str, Any]) -> Outline:
    found = Reach([Scope(variables)]).found.values()
    return {
        (one.root, one.name): _description(one.value)
        for one in found
        if one.name and not one.name.endswith(".grad") and not is_a(one.value, type)
    }


def _description(value: Any) -> object:
    if is_a(value, torch.Tensor):
        shape = None if torch.nn.parameter.is_lazy(value) else objects.shape_of(value)
        return shape, value.dtype, value.device, value.requires_grad
    container = python_objects.of_container(value)
    parts = [*objects.attributes(value).values(), *(container.saved if container else ())]
    return type(value), hash(tuple(p if type(p) in objects.PLAIN else None for p in parts))


def outline_differences(before: Outline, after: Outline) -> list[str]:
    changed: dict[str, dict[str, None]] = {}
    for root, name in {**before, **after}:
        if before.get((root, name)) != after.get((root, name)):
            changed.setdefault(root, {})[name] = None
    return unrestored.summary_of(changed)
