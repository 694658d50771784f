"""Freeing the memory of tensors that only nbtime still holds, such as last step's gradients.

Their bytes have been copied by then, and their storages are resized to zero until they are
restored. Reading such a tensor would crash the process, so every reference to it must be accounted
for. That takes the garbage collector's view of references, not the named children of
`objects.walk`.
"""

import collections
import gc
import operator
import sys
import weakref
from collections.abc import Container, Iterable, Iterator

import torch

from nbtime.capture.core.objects import is_a
from nbtime.capture.core.storages import is_usual
from nbtime.capture.state.records import memory
from nbtime.capture.torch_private import private, private_state

_use_count = private_state.USE_COUNT.get(None)
_storage_use_count = private_state.STORAGE_USE_COUNT.get(None)
#: Only tensors with at least this share of all the bytes are watched for being dropped.
_WATCHED_SHARE = 1e-3


def _references(objects: dict[int, object], key: int) -> int:
    return sys.getrefcount(objects[key])


def users(storage: torch.UntypedStorage) -> int:
    """The number of tensors that share a storage."""
    return int(_storage_use_count(private.storage_id(storage))) - 1


def _held_only_by(roots: Iterable[object]) -> Iterator[object]:
    """The objects to which every reference comes from the roots, or from another such object."""
    layer = list({id(root): root for root in roots}.values())
    done, counts = set(map(id, layer)), collections.Counter[int]()
    overhead = _references({0: object()}, 0)
    while layer:
        parts = list(filter(gc.is_tracked, gc.get_referents(*layer)))
        counts.update(map(id, parts))
        reached = dict(zip(map(id, parts), parts, strict=True))
        del parts
        keys = [k for k in reached.keys() - done if _references(reached, k) - overhead == counts[k]]
        done.update(keys)
        layer = [reached.pop(key) for key in keys]
        reached.clear()
        yield from layer


def unused_storages(
    roots: Iterable[object], heeds_weak_references: bool
) -> list[torch.UntypedStorage]:
    """The storages that are reachable only through the roots, and that can be shrunk."""
    if not (_use_count and _storage_use_count):
        return []
    storages, counts = {}, collections.Counter[int]()
    with private.no_torch_functions():
        for value in _held_only_by(roots):
            if not (isinstance(value, torch.Tensor) and is_usual(value)):
                continue
            if _use_count(value) > 1 or (heeds_weak_references and weakref.getweakrefcount(value)):
                continue
            for storage, _, _ in memory.extents(value):
                storages[key := private.storage_id(storage)] = storage
                counts[key] += 1
    return [
        storage
        for key, storage in storages.items()
        if counts[key] == users(storage) and storage.nbytes() and _can_shrink(storage)
    ]


def _can_shrink(storage: torch.UntypedStorage) -> bool:
    """Not if it is shared, or if a CUDA graph, which holds no references, may use its address."""
    if storage.device.type == "cuda":
        return storage.resizable() and not any(
            is_a(value, torch.cuda.CUDAGraph) for value in gc.get_objects()
        )
    return storage.resizable() and not (storage.device.type == "cpu" and storage.is_shared())


class DropWatcher:
    """Detects cheaply that a reference to any of some tensors or their storages was dropped."""

    def __init__(self, tensors: Iterable[torch.Tensor], only: Container[int] | None) -> None:
        """Watch the tensors on the storages in `only`, or else the large ones."""
        with private.no_torch_functions():
            usual = filter(is_usual, tensors if _use_count and _storage_use_count else ())
            pairs = [(t, storage) for t in usual for storage, _, _ in memory.extents(t)]
        if only is None:
            least = _WATCHED_SHARE * sum(storage.nbytes() for _, storage in pairs)
            pairs = [pair for pair in pairs if pair[1].nbytes() >= least]
        else:
            pairs = [pair for pair in pairs if private.storage_id(pair[1]) in only]
        self.tensors = [tensor for tensor, _ in pairs]
        self._storages = [storage for _, storage in pairs]
        self._lowest: list[int] = []

    def _counts(self) -> list[int]:
        with private.no_torch_functions():
            of_tensors = [*map(sys.getrefcount, self.tensors), *map(_use_count, self.tensors)]
            return [*of_tensors, *map(users, self._storages)]

    def start(self) -> None:
        self._lowest = self._counts()

    def has_seen_a_drop(self) -> bool:
        counts = self._counts()
        has_dropped = any(map(operator.lt, counts, self._lowest))
        self._lowest = list(map(min, counts, self._lowest))
        return has_dropped
