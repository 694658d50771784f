"""The bytes behind tensors and arrays: where they lie, whether they changed, and their copies.

All of it works on storages, so a tensor's dtype, class and version counter play no part.
"""

from __future__ import annotations

import copy
import ctypes
from collections.abc import Callable
from typing import Any

import numpy
import torch

from nbtime.capture.core import storages
from nbtime.capture.state.records.python_objects import Record, State
from nbtime.capture.state.store import Store, Stored, are_equal
from nbtime.capture.torch_private import private

#: A checksum is the sums of rows of this many 8-byte words. The count is odd, so that flipping
#: every sign does not cancel out, and a sum for each row shows when values only change places.
ROW_WORDS = 509
_ROW_BYTES = 8 * ROW_WORDS
#: Up to this size, host memory is read directly. Making a tensor of it would take far longer.
DIRECT_BYTES = 2**16
#: A storage, and the first and the one-past-last byte of a tensor in it.
Extent = tuple[torch.UntypedStorage, int, int]


def extents(tensor: torch.Tensor) -> list[Extent]:
    """Where a tensor's own data lies; nowhere for meta tensors, wrappers and opaque tensors."""
    found = []
    try:
        if not (is_plain := storages.is_usual(tensor)) and storages.is_wrapper(tensor):
            return []
        for part in [tensor] if is_plain else storages.sparse_parts(tensor) or [tensor]:
            storage = part.untyped_storage()
            if not part.is_meta and (storage.data_ptr() or not storage.nbytes()):
                found.append((storage, *_byte_range(part, storage)))
    except RuntimeError:
        return []
    return found


def _byte_range(part: torch.Tensor, storage: torch.UntypedStorage) -> tuple[int, int]:
    if part.is_nested or part.is_quantized:  # Their elements need not be evenly laid out.
        return 0, storage.nbytes()
    first, size = int(part.storage_offset()), part.element_size()
    if part.is_contiguous() or not part.numel():
        return first * size, (first + part.numel()) * size
    last = sum((n - 1) * step for n, step in zip(part.shape, part.stride(), strict=True))
    return first * size, (first + last + 1) * size


def all_extents(tensor: torch.Tensor) -> list[Extent]:
    """Like `extents`, but for a wrapper subclass those of the tensors that it wraps."""
    parts = storages.dense_parts(tensor) if storages.is_wrapper(tensor) else [tensor]
    return [extent for part in parts for extent in extents(part)]


@private.without_modes
def array_extents(array: numpy.ndarray[Any, Any]) -> list[Extent]:
    while not array.flags.forc and isinstance(array.base, numpy.ndarray):
        array = array.base
    if not (array.flags.forc and array.flags.writeable and array.nbytes) or array.dtype.hasobject:
        return []
    flat = torch.from_numpy(numpy.asarray(array).ravel("K").view(numpy.uint8))
    return [(flat.untyped_storage(), 0, array.nbytes)]


class Memory(Record):
    """A byte range of one storage. It starts with no copy, and its owner takes one or a checksum.

    A storage can be freed by shrinking it to nothing, as FSDP and release.py do. So the size is
    checked at each access, and the state of freed memory is the empty tuple.
    """

    __slots__ = ("start", "end", "is_touched", "_checksum", "has_copy", "_is_direct", "_store")
    order = 4

    def __init__(self, extent: Extent) -> None:
        self.value, self.start, self.end = extent
        #: Whether it was seen to change.
        self.is_touched = False
        self._checksum: list[torch.Tensor] | None = None
        self.has_copy = self.is_freed
        self._is_direct = self.nbytes <= DIRECT_BYTES and self.value.device.type == "cpu"
        self._store: Store | None = None
        self.saved = ()

    @property
    def nbytes(self) -> int:
        return self.end - self.start

    @property
    def has_baseline(self) -> bool:
        return self.has_copy or self._checksum is not None

    @property
    def is_stored(self) -> bool:
        return self._store is not None

    @property
    def is_freed(self) -> bool:
        return bool(self.value.nbytes() < self.end)

    def fingerprint(self) -> int:
        """A number that changes with the bytes."""
        if self._is_direct or self.is_freed:
            return hash(self.read())
        return self._hash_of_sums()

    @private.without_modes
    def _hash_of_sums(self) -> int:
        return hash(tuple(part.cpu().numpy().tobytes() for part in self._sums()))

    def loader(self) -> Callable[[], torch.UntypedStorage]:
        """A function that makes a new storage from the copy. It does not hold this one."""
        device, blank = self.value.device, copy.copy(self)
        blank.value = None

        def load() -> torch.UntypedStorage:
            other = copy.copy(blank)
            other.value = storage = torch.UntypedStorage(other.end, device=device)
            other.write(other.saved)
            return storage

        return load

    def _bytes(self) -> torch.Tensor:
        alias = torch.empty(0, dtype=torch.uint8, device=self.value.device)
        return alias.set_(self.value, self.start, (self.nbytes,), (1,))

    def _sums(self) -> list[torch.Tensor]:
        data = self._bytes()
        head = min(-self.start % 8, self.nbytes)
        tail = head + (self.nbytes - head) // _ROW_BYTES * _ROW_BYTES
        sums = [data[:head].clone(), data[tail:].clone()]
        if tail > head:
            sums.append(data[head:tail].view(torch.int64).view(-1, ROW_WORDS).sum(1))
        return sums

    @private.without_modes
    def take_checksum(self) -> None:
        self._checksum = self._sums()

    def take_copy(self) -> None:
        """Copy into RAM, unless the bytes have changed already."""
        self.copy_to(None)

    def copy_to(self, store: Store | None) -> None:
        """Like `take_copy`, but into the store if given, where later reads then go too."""
        if not (self.has_copy or self.has_changed()):
            self._store, self._is_direct = store, self._is_direct and store is None
            self.saved = self.read()
            self.has_copy, self._checksum = True, None

    def read(self) -> State:
        if self.is_freed:
            return ()
        if self._is_direct:
            return (ctypes.string_at(self.value.data_ptr() + self.start, self.nbytes),)
        return (self._read_as_tensor(),)

    @private.without_modes
    def _read_as_tensor(self) -> Stored | torch.Tensor:
        data = self._bytes()
        return self._store.put(data) if self._store else data.to("cpu", copy=True)

    def write(self, state: State) -> None:
        if not state:
            self.value.resize_(0)
            return
        if self.is_freed:
            self.value.resize_(self.end)
        if isinstance(state[0], bytes):
            ctypes.memmove(self.value.data_ptr() + self.start, state[0], self.nbytes)
        else:
            self._write_as_tensor(state[0])

    @private.without_modes
    def _write_as_tensor(self, data: Any) -> None:
        if self._store and isinstance(data, Stored):
            self._store.load(data, self._bytes())
        else:
            self._bytes().copy_(data)

    def has_changed(self) -> bool:
        if self.is_freed:
            return not self.has_copy or bool(self.saved)
        if self.has_copy and self._is_direct:
            return self.read() != self.saved
        return self.has_baseline and self._differs_as_tensor()

    @private.without_modes
    def _differs_as_tensor(self) -> bool:
        if self._checksum is not None:
            return not all(map(torch.equal, self._sums(), self._checksum))
        if not self.saved:
            return True
        if self._store and isinstance(self.saved[0], Stored):
            return not self._store.equals(self.saved[0], self._bytes())
        return not are_equal(self._bytes().cpu(), self.saved[0])
