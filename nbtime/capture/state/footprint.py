"""What the code has changed so far, in a form that can be compared with a later moment's."""

import operator
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from nbtime.capture.runtime import objects, private_state
from nbtime.capture.runtime.objects import is_a
from nbtime.capture.state import losses, ownership, records, tensors
from nbtime.capture.state.records import Record, State
from nbtime.capture.state.snapshot import Snapshot

_MAX_OBJECTS = 10_000
_OF_TENSORS = (tensors.Layout, tensors.Version)
_OF_OBJECTS = (records.Attributes, records.Items, records.Members, records.Entries)
_OTHERS = (records.Empties, records.Progress, records.Cell, records.Variables)


@dataclass(frozen=True)
class Change:
    """How one record differs from the snapshot."""

    name: str
    is_owned: bool
    is_of_a_tensor: bool
    is_in_library: bool
    #: How many more items it has, and how many more elements its tensors have.
    items: int
    elements: int
    #: Its state, holding no tensor alive.
    marks: State

    def is_same_as(self, other: "Change | None") -> bool:
        return other is not None and records.are_same(self.marks, other.marks)


Footprint = dict[Record, Change]


def of(snapshot: Snapshot) -> Footprint:
    wanted = (r for r in snapshot.records if isinstance(r, (*_OF_TENSORS, *_OF_OBJECTS, *_OTHERS)))
    with private_state.no_torch_functions():
        changes = {record: _change(snapshot, record) for record in snapshot.changed(wanted)}
    return {record: change for record, change in changes.items() if change}


def _change(snapshot: Snapshot, record: Record) -> Change | None:
    found, before, now = snapshot.records[record], record.saved, record.read()
    name = losses.name_of(record, found)
    if name is None or (
        isinstance(record, records.Attributes) and record.changed_names() == ["training"]
    ):
        return None
    items = len(now) - len(before) if isinstance(record, _OF_OBJECTS[1:]) else 0
    elements = _elements(_lacking(now, before)) - _elements(_lacking(before, now))
    marks = now[:1] if isinstance(record, tensors.Layout) else tuple(map(_mark, now))
    if isinstance(record, records.Empties):  # such as hooks that pile up
        items, elements = sum(map(len, record.value)), 0
        marks = (items,)
    is_owned, is_of_a_tensor = record in snapshot.owned, isinstance(record, _OF_TENSORS)
    return Change(
        found.root if is_of_a_tensor else name,
        is_owned,
        is_of_a_tensor,
        found.is_in_library,
        items,
        elements,
        marks,
    )


def _mark(item: object) -> object:
    if type(item) is torch.Tensor:
        return weakref.ref(item)
    return tuple(map(_mark, item)) if type(item) is tuple else item


def _lacking(state: State, other: State) -> list[Any]:
    known = set(map(id, other))
    return [item for item in state if id(item) not in known]


def _elements(values: Iterable[Any]) -> int:
    """In the tensors and arrays that these hold. A scalar, such as a loss, counts as none."""
    total, todo, seen = 0, list(values), set[int]()
    while todo and len(seen) < _MAX_OBJECTS:
        value = todo.pop()
        if type(value) in objects.PLAIN or id(value) in seen:
            continue
        seen.add(id(value))
        if is_a(value, torch.Tensor):
            total += value.numel() if value.dim() else 0
        elif is_a(value, numpy.ndarray):
            total += value.size
        elif not (is_a(value, ownership.OWNERS) or ownership.is_machinery(value)):
            todo += map(operator.itemgetter(1), objects.parts(value, _MAX_OBJECTS))
    return total
