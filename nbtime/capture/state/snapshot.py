"""The state of all that some code can reach, to compare with later and to put back."""

from __future__ import annotations

import types
from collections.abc import Container, Iterable, Iterator
from typing import Any

import numpy
import torch

from nbtime.capture.runtime import objects, private, private_state
from nbtime.capture.runtime.objects import is_a
from nbtime.capture.state import memory, ownership, records, tensors
from nbtime.capture.state.memory import Memory
from nbtime.capture.state.reach import Found, Reach
from nbtime.capture.state.records import Record, State

#: Memory up to this much in all is copied at once, which catches every write. The rest gets a
#: checksum, and is copied when something is about to write to it.
SMALL_BYTES = 32 * 2**20
#: So little is compared in full whenever variants take turns.
FEW_BYTES = 2**18
#: The most of the user's own tensors and arrays that get a checksum. They may lie on a disk.
CHECKED_BYTES = 2 * 2**30
#: What torch and Python raise for an object that will not be read or written.
_REFUSALS = (RuntimeError, TypeError, AttributeError, ValueError)
#: Records with the states to write to them.
Changes = list[tuple[Record, State]]


class Snapshot:
    """Every record is compared. Those that are *owned*, by a model or the like, are put back.

    `earlier` is the snapshot from before the set-up, if this one is from after it.
    """

    def __init__(self, earlier: Snapshot | None = None) -> None:
        self.found: dict[int, Found] = {}
        #: Each record, with the object that it is named after.
        self.records: dict[Record, Found] = {}
        self.owned: set[Record] = set()
        #: The memory in each storage.
        self.memory: dict[int, dict[tuple[int, int], Memory]] = {}
        self.unexamined: dict[str, Found] = {}
        #: Owned records that could not be put back.
        self.lost: set[Record] = set()
        #: Lazy modules, which are recorded only once they have been initialised.
        self.waiting: dict[int, Found] = {}
        self._earlier = earlier
        self._records_of: dict[int, list[Record]] = {}
        self._owned_ids: set[int] = set()
        self._room_to_copy, self._room_to_check = SMALL_BYTES, CHECKED_BYTES

    def __contains__(self, key: object) -> bool:
        return key in self.found

    def add_owned(self, name: str, more: Iterable[Record]) -> None:
        for record in more:
            self.records[record] = Found(None, name, name)
            self.owned.add(record)

    def add(self, reach: Reach) -> None:
        new = [found for key, found in reach.found.items() if key not in self.found]
        self.found.update((id(found.value), found) for found in new)
        self.unexamined |= reach.unexamined
        variables = (records.Variables(*written) for written in reach.written_globals)
        self.add_owned("a global variable", variables)
        new_memory: list[Memory] = []
        with private_state.no_torch_functions():
            for found in new:
                try:
                    made = list(self._record(found, reach))
                except _REFUSALS:
                    made, self.unexamined[found.root] = [], found
                self._records_of[id(found.value)] = made
                new_memory += [r for r in made if isinstance(r, Memory) and r not in self.records]
                for record in made:
                    self.records.setdefault(record, found)
            owned_before = self._earlier._owned_ids if self._earlier else set()
            self.own(
                f.value for f in new if ownership.is_owner(f.value) or id(f.value) in owned_before
            )
        if self._earlier:
            self.own_memory(r for r in self._earlier.owned if isinstance(r, Memory))
        self._secure(new_memory)

    def _record(self, found: Found, reach: Reach) -> Iterator[Record]:
        value = found.value
        if is_a(value, torch.Tensor):
            if not torch.nn.parameter.is_lazy(value):
                kinds = (records.Attributes, tensors.Layout, tensors.Version, tensors.Gradient)
                yield from (kind(value) for kind in kinds)
                yield from map(self._memory_at, memory.extents(value))
        elif is_a(value, numpy.ndarray):
            yield from map(self._memory_at, memory.array_extents(value))
            if value.dtype == object:
                yield records.Elements(value)
        elif is_a(value, torch.nn.Module):
            yield from self._record_module(found)
        elif is_a(value, records.GENERATORS):
            yield records.RandomState(value)
        elif is_a(value, type):
            if ownership.is_owner(value) or not objects.is_library_class(value):
                found.name = found.root = value.__name__
                yield records.ClassMembers(value)
        elif is_a(value, types.ModuleType):
            yield records.Variables(vars(value), {w for w in reach.words if not w.startswith("__")})
        elif is_a(value, types.CellType):
            yield records.Cell(value)
        elif records.is_table(value):
            yield records.Table(value)
        elif records.has_progress(value):
            yield records.Progress(value)
        elif not (found.is_in_library and is_a(value, types.FunctionType)):
            if container := records.of_container(value):
                yield container
            if objects.has_attributes(value) and not ownership.is_plain_value(value):
                yield records.Attributes(value)

    def _record_module(self, found: Found) -> Iterator[Record]:
        module = found.value
        if is_lazy(module):
            self.waiting[id(module)] = found
            return
        if ownership.lives_outside_python(module):
            yield records.Named(module, private_state.plain_attributes_of(module))
        else:
            yield records.Attributes(module)
        yield records.Empties(list(ownership.empty_registries(module).values()))

    def _memory_at(self, extent: memory.Extent) -> Memory:
        key, span = private.storage_id(extent[0]), extent[1:]
        known = self.memory.setdefault(key, {})
        if span not in known:
            # What the set-up left alone needs no second checksum, nor later a second copy.
            shared = self._earlier.memory.get(key, {}).get(span) if self._earlier else None
            known[span] = shared if shared and not shared.has_copy else Memory(extent)
        return known[span]

    def _secure(self, new: Iterable[Memory]) -> None:
        unsecured = [one for one in dict.fromkeys(new) if not one.is_secured]
        for one in sorted(unsecured, key=lambda one: (one not in self.owned, one.nbytes)):
            if one.nbytes <= self._room_to_copy:
                self._room_to_copy -= one.nbytes
                one.take_copy()
            elif one in self.owned:
                one.take_checksum()
            elif one.nbytes <= self._room_to_check:
                self._room_to_check -= one.nbytes
                one.take_checksum()
        # NumPy writes without an operator, and torch cannot resize what it borrows from NumPy.
        borrowed = [one for one in unsecured if one not in self.owned and not one.value.resizable()]
        for one in self.uncopied() if borrowed else ():
            if one in self.owned and any(map(one.overlaps, borrowed)):
                one.take_copy()

    def forget(self, value: object) -> None:
        """So that it can be added again as it is by then."""
        self.found.pop(id(value), None)
        self._owned_ids.discard(id(value))
        for record in self._records_of.pop(id(value), ()):
            self.records.pop(record, None)
            self.owned.discard(record)

    def own(self, owners: Iterable[object]) -> None:
        """Have these put back, with all that they hold."""
        for found in self.holdings(owners, self._owned_ids):
            self._owned_ids.add(id(found.value))
            self.owned.update(r for r in self._records_of[id(found.value)] if r.is_writable)

    def own_memory(self, owned: Iterable[Memory]) -> None:
        """Have all memory put back that is an alias of this."""
        for theirs in owned:
            aliases = self.memory.get(private.storage_id(theirs.value), {}).values()
            self.owned.update(alias for alias in aliases if alias.overlaps(theirs))

    def holdings(self, owners: Iterable[object], but: Container[int] = ()) -> Iterator[Found]:
        """These objects, and all that they held when they were recorded."""
        todo = [self.found[id(owner)] for owner in owners if id(owner) in self.found]
        seen = set[int]()
        while todo:
            found = todo.pop()
            if id(found.value) not in seen and id(found.value) not in but:
                seen.add(id(found.value))
                yield found
                for part in map(self.found.get, map(id, found.parts)):
                    if part and ownership.can_be_owned(part.value, part.parts):
                        todo.append(part)

    def records_of(self, found: Iterable[Found]) -> list[Record]:
        return [record for one in found for record in self._records_of[id(one.value)]]

    def uncopied(self) -> list[Memory]:
        every = (one for spans in self.memory.values() for one in spans.values())
        return [one for one in every if not one.has_copy]

    def changed(self, among: Iterable[Record]) -> list[Record]:
        with private_state.no_torch_functions():
            return list(filter(_has_changed, among))

    def _to_put_back(self, among: Iterable[Record]) -> list[Record]:
        """Those that changed. Giving a tensor its old data may reset its flags, so these follow."""
        changed = self.changed(among)
        moved = self.records_of(self.records[r] for r in changed if isinstance(r, tensors.Layout))
        flags = (
            record for record in moved if isinstance(record, tensors.Gradient | tensors.Version)
        )
        return list(dict.fromkeys([*changed, *flags]))

    def take_back(self, is_thorough: bool) -> Changes:
        """Undo what a variant changed, and return what `write` needs to do it again."""
        mine = [record for record in self.owned if record.is_compared]
        changed = self._to_put_back(record for record in mine if not isinstance(record, Memory))
        # Comparing many bytes before every sample would push the model out of the caches.
        is_thorough |= bool(changed) or SMALL_BYTES - self._room_to_copy <= FEW_BYTES
        copied = (record for record in mine if isinstance(record, Memory) and record.has_copy)
        for record in self.changed(one for one in copied if is_thorough or one.is_touched):
            assert isinstance(record, Memory)
            record.is_touched = True
            changed.append(record)
        changed += [record for record in self.owned if not record.is_compared]
        with private_state.no_torch_functions():
            changes = [(record, record.read()) for record in changed]
        self.write([(record, record.saved) for record in changed])
        return changes

    def restore(self) -> None:
        changed = self._to_put_back(record for record in self.owned if record.is_compared)
        lost = {one for one in changed if isinstance(one, Memory) and not one.has_copy}
        self.lost |= lost
        # A tensor that keeps its writes keeps their count, so that autograd still knows of them.
        spoilt = self.records_of(self.records[one] for one in lost)
        lost_too = lost | {record for record in spoilt if isinstance(record, tensors.Version)}
        for one in lost:
            one.make_readable()
        self.write([(record, record.saved) for record in changed if record not in lost_too])
        self.write([(record, record.saved) for record in self.owned if not record.is_compared])

    def write(self, changes: Changes) -> None:
        with private_state.no_torch_functions():
            for record, state in sorted(changes, key=lambda change: change[0].order):
                try:
                    record.write(state)
                except _REFUSALS:
                    self.lost.add(record)
        if changes:
            torch.clear_autocast_cache()  # It holds casts of the weights as they were.


def _has_changed(record: Record) -> bool:
    try:
        return record.has_changed()
    except _REFUSALS:
        return True


def is_lazy(module: Any) -> bool:
    if not is_a(module, torch.nn.modules.lazy.LazyModuleMixin):
        return False
    return bool(torch.nn.modules.lazy.LazyModuleMixin.has_uninitialized_params(module))
