"""The state of all that some code can reach, to compare with later and to restore."""

from __future__ import annotations

import itertools
import types
from collections.abc import Container, Iterable, Iterator
from typing import Any

import numpy
import torch

from nbtime.capture.core import objects, scratch
from nbtime.capture.core.objects import is_a
from nbtime.capture.state import ownership
from nbtime.capture.state.reach import Found, Reach
from nbtime.capture.state.records import memory, python_objects, randomness, tensors
from nbtime.capture.state.records.memory import Memory
from nbtime.capture.state.records.python_objects import Record, State
from nbtime.capture.state.store import Store
from nbtime.capture.torch_private import private, private_state

#: Memory up to this much in all is copied into RAM, and never more than a sixty-fourth of what
#: is free.
SMALL_BYTES = 32 * 2**20
#: If the rest is no more than this, it is copied to the store at once. Otherwise it gets a
#: checksum, and is copied when something may write to it.
MEDIUM_BYTES = 256 * 2**20
#: What torch and Python raise for an object that will not be read or written.
_ACCESS_ERRORS = (RuntimeError, TypeError, AttributeError, ValueError, MemoryError)
_NAMESPACES = (type, types.ModuleType)
#: Records with the states to write to them.
Writes = list[tuple[Record, State]]


class Snapshot:
    """A set of records. All are compared, but only the *owned* ones are restored.

    A record is owned if its object holds a tensor or other state, or is part of one that does (see
    ownership.py). `earlier` is the snapshot from before the set-up, if this one is from after it.
    """

    def __init__(self, store: Store, earlier: Snapshot | None = None) -> None:
        self.reaches: list[Reach] = []
        self.found: dict[int, Found] = {}
        #: Each record, with the object that it is named after.
        self.records: dict[Record, Found] = {}
        self.owned: set[Record] = set()
        #: The memory in each storage.
        self.memory: dict[int, dict[tuple[int, int], Memory]] = {}
        self.nbytes = 0
        self.unexamined: dict[str, Found] = {}
        #: Owned records that could not be restored.
        self.lost: set[Record] = set()
        #: Lazy modules, which are recorded only once they have been initialised.
        self.waiting: dict[int, Found] = {}
        self._store, self._earlier = store, earlier
        self._records_of: dict[int, list[Record]] = {}
        self._owned_ids: set[int] = set()
        self._room_in_ram = min(SMALL_BYTES, scratch.free_on_host() // 64)
        self._room_in_store = MEDIUM_BYTES

    def __contains__(self, key: object) -> bool:
        return key in self.found

    @property
    def is_large(self) -> bool:
        return self.nbytes > SMALL_BYTES

    def add_owned(self, name: str, more: Iterable[Record]) -> None:
        for record in more:
            self.records[record] = Found(None, name, name)
            self.owned.add(record)

    def add(self, reach: Reach) -> None:
        self.reaches.append(reach)
        new = {key: found for key, found in reach.found.items() if key not in self.found}
        self.found |= new
        self.unexamined |= reach.unexamined
        variables = (python_objects.Variables(*written) for written in reach.written_globals)
        self.add_owned("a global variable", variables)
        records, known = self.records, len(self.records)
        with private.no_torch_functions():
            for key, found in new.items():
                try:
                    made = [*self._record(found, reach)]
                except _ACCESS_ERRORS:
                    made, self.unexamined[found.root] = [], found
                self._records_of[key] = made
                for record in made:
                    records.setdefault(record, found)
            holders = {id(value): value for value in ownership.holders(reach.found.values())}
        owned_before = new.keys() & self._earlier._owned_ids if self._earlier else ()
        self.own([*holders.values(), *(new[key].value for key in owned_before)])
        # A class or a Python module is restored without the plain containers that it names.
        for record in self.records_of(f for f in new.values() if is_a(f.value, _NAMESPACES)):
            if not holders.keys().isdisjoint(map(id, record.saved)):
                self.owned.add(record)
        added = itertools.islice(records, known, None)
        self._copy_or_checksum([record for record in added if isinstance(record, Memory)])

    def _record(self, found: Found, reach: Reach) -> Iterator[Record]:
        value = found.value
        if is_a(value, torch.Tensor):
            if not torch.nn.parameter.is_lazy(value):
                yield python_objects.Attributes(value)
                yield tensors.Layout(value)
                yield tensors.Version(value)
                yield tensors.Gradient(value)
                if not value.is_leaf and private.view_base(value) is None:
                    yield tensors.History(value)
                for extent in memory.extents(value):
                    yield self._memory_at(private.storage_id(extent[0]), extent)
        elif type(value) is dict:  # Every module has some.
            yield python_objects.Entries(value)
        elif is_a(value, numpy.ndarray):
            for extent in memory.array_extents(value):  # Each has a new storage object.
                yield self._memory_at(-extent[0].data_ptr(), extent)
            if value.dtype == object:
                yield python_objects.Elements(value)
        elif is_a(value, torch.nn.Module):
            yield from self._record_module(found)
        elif is_a(value, randomness.GENERATORS):
            yield randomness.RandomState(value)
        elif is_a(value, type):
            if ownership.is_state(value) or not objects.is_library_class(value):
                found.name = found.root = value.__name__
                yield python_objects.ClassMembers(value)
        elif is_a(value, types.ModuleType):
            names = {word for word in reach.words if not word.startswith("__")}
            yield python_objects.Variables(vars(value), names)
        elif is_a(value, types.CellType):
            yield python_objects.ClosureCell(value)
        elif python_objects.is_table(value):
            yield python_objects.DataTable(value)
        elif python_objects.has_progress(value):
            yield python_objects.IteratorPosition(value)
        elif not (found.is_in_library and is_a(value, types.FunctionType)):
            if container := python_objects.of_container(value):
                yield container
            if objects.has_attributes(value) and not ownership.is_plain_value(value):
                yield python_objects.Attributes(value)

    def _record_module(self, found: Found) -> Iterator[Record]:
        module = found.value
        if is_lazy(module):
            self.waiting[id(module)] = found
            return
        if ownership.lives_outside_python(module):
            yield python_objects.NamedAttributes(module, private_state.plain_attributes_of(module))
        else:
            yield python_objects.Attributes(module)
        yield python_objects.EmptyContainers(list(ownership.empty_registries(module).values()))

    def _memory_at(self, key: int, extent: memory.Extent) -> Memory:
        span, known = extent[1:], self.memory.setdefault(key, {})
        if span not in known:
            # What the set-up left alone needs no second copy.
            shared = self._earlier.memory.get(key, {}).get(span) if self._earlier else None
            is_stale = shared is None or (shared.has_copy and shared.has_changed())
            known[span] = shared if shared and not is_stale else Memory(extent)
            self.nbytes += known[span].nbytes
        return known[span]

    def _copy_or_checksum(self, new: list[Memory]) -> None:
        rest = []
        for one in sorted((one for one in new if not one.has_baseline), key=lambda m: m.nbytes):
            if one.nbytes <= self._room_in_ram:
                self._room_in_ram -= one.nbytes
                one.take_copy()
            else:
                rest.append(one)
        # NumPy writes without an operator, so nothing would reveal a write to an array.
        arrays = [one for one in rest if is_a(self.records[one].value, numpy.ndarray)]
        for one in arrays:
            one.is_touched = True
        self.copy(arrays)
        wanted = [one for one in rest if not (one.has_copy or self._was_made_by_set_up(one))]
        if (nbytes := sum(one.nbytes for one in wanted)) <= self._room_in_store:
            self._room_in_store -= nbytes
            self.copy(wanted)
        for one in rest:
            if not one.has_copy:
                one.take_checksum()

    def _was_made_by_set_up(self, one: Memory) -> bool:
        return self._earlier is not None and self.records[one].is_from_setup

    def copy(self, wanted: list[Memory]) -> None:
        """Copy these to the store, or refuse at once if they do not all fit."""
        if wanted:
            self._store.require(sum(one.nbytes for one in wanted))
        for one in wanted:
            one.copy_to(self._store)

    def clear(self) -> None:
        """Drop all references to the user's objects now, whoever still holds the snapshot."""
        for held in (self.found, self.records, self.owned, self.memory, self._records_of):
            held.clear()
        self.reaches, self.unexamined, self.lost, self.waiting = [], {}, set(), {}

    def forget(self, value: object) -> None:
        """Remove an object's records, so that it can be added again in its later state."""
        self.found.pop(id(value), None)
        self._owned_ids.discard(id(value))
        for record in self._records_of.pop(id(value), ()):
            self.records.pop(record, None)
            self.owned.discard(record)

    def release_gradients(self, storages: Container[int]) -> None:
        """Keep only the copies of the gradients on these storages, which nothing else holds."""
        for record in [r for r in self.owned if isinstance(r, tensors.Gradient)]:
            gradient = record.saved[2]
            own = {type(r): r for r in self._records_of.get(id(gradient), ())}
            copy: Any = own.get(Memory)
            if not (copy and copy.has_copy and tensors.StoredGradient.suits(gradient)):
                continue
            if (key := private.storage_id(copy.value)) in storages and len(self.memory[key]) == 1:
                stored = tensors.StoredGradient(own[tensors.Layout].saved[0], copy)
                record.saved = record.replace_in(record.saved, stored)
                self.forget(gradient)
                del self.memory[key]
                for reach in self.reaches:
                    reach.found.pop(id(gradient), None)
                    if owner := reach.found.get(id(record.value)):
                        owner.parts = [part for part in owner.parts if part is not gradient]

    def own(self, holders: Iterable[object]) -> None:
        """Mark these to be restored, with all that they held when they were recorded."""
        found, owned_ids = self.found, self._owned_ids
        layer = (set(map(id, holders)) & found.keys()) - owned_ids
        while layer:
            owned_ids |= layer
            self.owned.update([r for key in layer for r in self._records_of[key] if r.is_writable])
            parts = {id(part) for key in layer for part in found[key].parts} - owned_ids
            restored = ownership.is_restored_with_holder
            layer = {key for key in parts & found.keys() if restored(found[key])}

    def records_of(self, found: Iterable[Found]) -> list[Record]:
        return [record for one in found for record in self._records_of[id(one.value)]]

    def uncopied(self) -> list[Memory]:
        every = (one for spans in self.memory.values() for one in spans.values())
        return [one for one in every if not one.has_copy]

    def changed(self, among: Iterable[Record]) -> list[Record]:
        changed = []
        with private.no_torch_functions():
            for record in among:
                try:
                    if record.has_changed():
                        changed.append(record)
                except _ACCESS_ERRORS:
                    changed.append(record)
        return changed

    def to_restore(self, among: Iterable[Record]) -> list[Record]:
        """The changed records, plus the flags that giving a tensor its old data may reset."""
        changed = self.changed([r for r in among if not isinstance(r, Memory) or r.has_copy])
        moved = self.records_of(self.records[r] for r in changed if isinstance(r, tensors.Layout))
        flags = (r for r in moved if isinstance(r, tensors.Gradient | tensors.Version))
        return list(dict.fromkeys([*changed, *flags]))

    def read(self, wanted: Iterable[Record]) -> Writes:
        with private.no_torch_functions():
            return [(record, record.read()) for record in wanted]

    def restore(self, wanted: Iterable[Record]) -> None:
        self.write([(record, record.saved) for record in wanted])

    def restore_finally(self, wanted: Iterable[Record]) -> None:
        """Restore these for the last time, and mark as lost the memory that changed uncopied."""
        changed = self.to_restore(wanted)
        self.restore(record for record in changed if not isinstance(record, tensors.Version))
        self.lost.update(self.changed(self.uncopied()))
        for one in self.lost:
            if isinstance(one, Memory) and one.is_freed and one in self.records:
                _make_readable(one, self.records[one].value)
        # A tensor that keeps its writes keeps their count, so that autograd still knows of them.
        kept = set(self.records_of(self.records[r] for r in self.lost if isinstance(r, Memory)))
        self.restore(r for r in changed if isinstance(r, tensors.Version) and r not in kept)

    def write(self, changes: Writes) -> None:
        with private.no_torch_functions():
            # All new gradients are freed first, which leaves one block of memory for the old ones.
            for record, state in changes:
                is_gradient = isinstance(record, tensors.Gradient)
                if is_gradient and type(state[2]) is tensors.StoredGradient:
                    record.value.grad = None
            for record, state in sorted(changes, key=_order):
                try:
                    record.write(state)
                except _ACCESS_ERRORS:
                    self.lost.add(record)
        if changes:
            torch.clear_autocast_cache()  # It holds casts of the weights as they were.


def _make_readable(freed: Memory, tensor: torch.Tensor) -> None:
    """Give a freed tensor zeros or no elements. Both are wrong, but reading it would segfault."""
    try:
        freed.write((torch.zeros((), dtype=torch.uint8, device="cpu"),))
    except RuntimeError:
        tensor.data = tensor.new_empty(0)


def _order(change: tuple[Record, State]) -> int:
    frees_memory = isinstance(change[0], Memory) and not change[1]
    return 0 if frees_memory else change[0].order


def is_lazy(module: Any) -> bool:
    mixin = torch.nn.modules.lazy.LazyModuleMixin
    return is_a(module, mixin) and bool(mixin.has_uninitialized_params(module))
