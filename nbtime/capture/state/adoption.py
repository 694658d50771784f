"""Adoption: owning objects that held no tensor, once their changes show they need restoring."""

import types
from collections.abc import Iterator, Mapping
from typing import Any

from nbtime.capture.core.objects import is_a
from nbtime.capture.state import ownership
from nbtime.capture.state.reach import Found, Reach, Scope
from nbtime.capture.state.records import python_objects
from nbtime.capture.state.records.python_objects import Record
from nbtime.capture.state.snapshot import Snapshot


def object_behind(record: Record, found: Found) -> object:
    """The outermost object of which the record is a part. None for a bare list or an iterator."""
    if found.is_in_running or not record.is_writable:
        return None
    if found.holder is not None:
        return found.holder
    return found.value if isinstance(record, python_objects.Attributes) else None


def _changes(snapshot: Snapshot) -> Iterator[tuple[Record, Found]]:
    unowned = (r for r in snapshot.records if r.is_writable and r not in snapshot.owned)
    unowned = (r for r in unowned if not snapshot.records[r].is_in_running)
    return ((record, snapshot.records[record]) for record in snapshot.changed(unowned))


def adopt_all(snapshot: Snapshot) -> None:
    """Own every changed object. For use once the calls are known to differ."""
    snapshot.own([object_behind(record, found) for record, found in _changes(snapshot)])


def adopt(snapshot: Snapshot, namespace: Mapping[str, Any]) -> None:
    """Own objects that have come to hold a tensor, such as a cache, and parts of other models."""
    others: list[Found] = []
    for record, found in _changes(snapshot):
        is_own_holder = is_a(found.value, types.CellType) or _has_replaced_entries(record)
        value = object_behind(record, found)
        value = found.value if value is None and is_own_holder else value
        if record in snapshot.owned:
            continue
        if value is not None and _holds_state(value):
            snapshot.own([value])
        elif ownership.is_restored_with_holder(found):
            others.append(found)
    if others:  # As after `config = model.config`, where the code names only `config`.
        models = {
            name: value
            for name, value in list(namespace.items())
            if is_a(value, ownership.OWNERS) and id(value) not in snapshot
        }
        in_models = (one for one in Reach([Scope(models)]).found.values() if one.is_in_model)
        held = {id(part) for one in in_models for part in one.parts}
        snapshot.own(found.value for found in others if id(found.value) in held)


def _has_replaced_entries(record: Record) -> bool:
    """Whether a dict's values were replaced, as in `best["weights"] = ...`, and not just added."""
    is_dict = isinstance(record, python_objects.Entries)
    return is_dict and not python_objects.are_same(record.saved, record.read()[: len(record.saved)])


def _holds_state(value: Any) -> bool:
    contents = python_objects.ClosureCell(value).saved if is_a(value, types.CellType) else ()
    reach = Reach([Scope({str(position): one for position, one in enumerate([value, *contents])})])
    return any(holder is value for holder in ownership.holders(reach.found.values()))
