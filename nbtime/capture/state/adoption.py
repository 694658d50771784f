"""Objects that turn out, by what changed, to belong with a model that goes back."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from nbtime.capture.runtime import objects
from nbtime.capture.runtime.objects import is_a
from nbtime.capture.state import memory, ownership, records
from nbtime.capture.state.memory import Memory
from nbtime.capture.state.reach import Found, Reach, Scope
from nbtime.capture.state.snapshot import Snapshot


class Adopter:
    """`namespace` holds the user's variables, and so the models that the code does not name."""

    def __init__(self, namespace: Mapping[str, Any]) -> None:
        self._namespaces = {id(namespace): namespace}
        self._models: dict[str, object] = {}

    def look_in(self, namespaces: Iterable[Mapping[str, Any]]) -> None:
        """Also in these, the globals of the user's functions."""
        self._namespaces |= {id(namespace): namespace for namespace in namespaces}

    @functools.cached_property
    def _of_other_models(self) -> dict[int, Found]:
        self._models = {
            f"{name} of {key}": value
            for key, namespace in self._namespaces.items()
            for name, value in list(namespace.items())
            if is_a(value, ownership.OWNERS) and not name.startswith("_")
        }
        return {k: f for k, f in Reach([Scope(self._models)]).found.items() if f.is_in_model}

    @functools.cached_property
    def _their_memory(self) -> list[Memory]:
        tensors = (f.value for f in self._of_other_models.values() if is_a(f.value, torch.Tensor))
        return [Memory(extent) for tensor in tensors for extent in memory.extents(tensor)]

    def is_a_models(self, one: Memory) -> bool:
        return any(map(one.overlaps, self._their_memory))

    def adopt(self, snapshot: Snapshot) -> None:
        changed = snapshot.changed(
            r for r in snapshot.records if r.is_writable and r not in snapshot.owned
        )
        for record in changed:
            found = snapshot.records[record]
            if record in snapshot.owned:
                continue
            if isinstance(record, Memory):
                if self.is_a_models(record):
                    snapshot.owned.add(record)
            elif self._is_an_alias(snapshot, found) or _would_be_left_half(snapshot, record):
                snapshot.own([found.value])

    def _is_an_alias(self, snapshot: Snapshot, found: Found) -> bool:
        """As after `config = model.config`, where the code names only `config`."""
        theirs = self._of_other_models.get(id(found.value))
        if theirs is None or not ownership.can_be_owned(found.value, found.parts):
            return False
        # A model in the snapshot did not hold it before the code ran.
        return id(self._models.get(theirs.root)) not in snapshot


def _would_be_left_half(snapshot: Snapshot, changed: records.Record) -> bool:
    """As a moving average would be, if its count of updates stayed while its model went back."""
    if not isinstance(changed, records.Attributes) or not ownership.has_methods(changed.value):
        return False
    own = objects.attributes(changed.value).values()
    models = [part for part in own if is_a(part, ownership.OWNERS)]
    held = snapshot.records_of(snapshot.holdings(models))
    return bool(snapshot.changed(record for record in held if record.is_compared))
