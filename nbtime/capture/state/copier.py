"""Large tensors: copying them before they may be written, and freeing those that were dropped."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from nbtime.capture.core import devices
from nbtime.capture.core.objects import is_a
from nbtime.capture.core.session import ContextFactory, Undo
from nbtime.capture.hooks.threads import Threads
from nbtime.capture.state import release
from nbtime.capture.state.reach import Reach
from nbtime.capture.state.records import tensors
from nbtime.capture.state.records.memory import Memory
from nbtime.capture.state.records.randomness import RandomState
from nbtime.capture.state.snapshot import Snapshot, Writes
from nbtime.capture.state.store import Store
from nbtime.capture.state.write_watcher import WriteWatcher
from nbtime.capture.torch_private import private

#: Dropped tensors are looked for each time that operators have made this share of all the bytes.
_SHARE_BETWEEN_CHECKS = 1 / 32


class Copier:
    """The write watcher's listener. `on_copy` is called with the bytes that `copy_all` copies."""

    def __init__(
        self,
        snapshots: Sequence[Snapshot],
        store: Store,
        paused: ContextFactory,
        on_copy: Callable[[int], None],
    ) -> None:
        self._snapshots, self._store, self._paused = snapshots, store, paused
        self._on_copy = on_copy
        self._watcher: WriteWatcher | None = None
        #: The storages that the watched code made, while some of the user's data is unexamined.
        self._made: set[int] = set()
        self._made_bytes = 0
        self._drops: release.DropWatcher | None = None
        self._only_released = False
        #: The memory that was freed here, and so must be part of whatever is restored.
        self.released: set[Memory] = set()

    def watch_writes(self, undo: Undo, threads: Threads) -> None:
        """Watch writes until the undo scope ends. A small model is already copied whole."""
        is_needed = any(s.is_large or s.uncopied() or s.unexamined for s in self._snapshots)
        if self._watcher is None and is_needed:
            private.require(private.Feature.LARGE_TENSORS)
            undo.push(self._made.clear)
            undo.set_attribute(self, "_watcher", WriteWatcher(undo, threads, self))

    def before_write(self, storage: torch.UntypedStorage) -> None:
        key = private.storage_id(storage)
        if devices.is_capturing(storage.device):
            return
        latest = self._snapshots[-1]
        if latest.unexamined and key not in self._made and key not in latest.memory:
            self._made.add(key)
            with self._paused():
                self.examine_everything()
        for snapshot in self._snapshots:
            for one in list(snapshot.memory.get(key, {}).values()):
                if not one.has_copy:
                    with self._paused():
                        snapshot.copy([one])
                one.is_touched = True

    def examine_everything(self) -> None:
        """Finish the searches that hit their limit, since the code writes to what they missed."""
        snapshot = self._snapshots[-1]
        partial = [reach for reach in snapshot.reaches if reach.unexamined]
        snapshot.unexamined.clear()
        for reach in partial:
            reach.unexamined = {}
            snapshot.add(Reach(reach.scopes, is_limited=False))

    def after_operator(self, results: list[torch.UntypedStorage]) -> None:
        latest = self._snapshots[-1]
        if latest.unexamined:
            self._made.update(map(private.storage_id, results))
        self._made_bytes += sum(storage.nbytes() for storage in results)
        if latest.is_large and self._made_bytes > _SHARE_BETWEEN_CHECKS * latest.nbytes:
            self._made_bytes = 0
            self.release_dropped()

    def before_compiled_code(self) -> None:
        """Copy all but parameters, since not every compiler backend reports what it writes.

        Without an optimizer, compiled code rarely writes to a parameter.
        """
        for snapshot in self._snapshots:
            found = ((one, snapshot.records[one].value) for one in snapshot.uncopied())
            if wanted := [one for one, tensor in found if not is_a(tensor, torch.nn.Parameter)]:
                with self._paused():
                    snapshot.copy(wanted)

    def copy_all(self) -> None:
        """Copy all memory that has no copy yet, for code whose next write may go unseen."""
        for snapshot in self._snapshots:
            if uncopied := snapshot.uncopied():
                self._on_copy(sum(one.nbytes for one in uncopied))
                snapshot.copy(uncopied)

    def watch_drops(self, only_released: bool = False) -> None:
        """Start watching for dropped tensors. The snapshot's own state must be in place."""
        self._drops, self._only_released = None, only_released  # Its references would be counted.
        values = (found.value for snapshot in self._snapshots for found in snapshot.found.values())
        found = {id(value): value for value in values if is_a(value, torch.Tensor)}
        only = {private.storage_id(one.value) for one in self.released} if only_released else None
        self._drops = release.DropWatcher(found.values(), only)
        del found
        self._drops.start()

    def forget(self) -> None:
        self._drops, self.released = None, set()

    def release_dropped(self) -> list[int]:
        """Free the storages that the code dropped, as without nbtime. Returns their ids."""
        if not self._drops or devices.is_any_capturing() or not self._drops.has_seen_a_drop():
            return []
        with self._paused():
            return self._release_unused()

    @private.without_modes
    def _release_unused(self) -> list[int]:
        unused = release.unused_storages(self._own_references(), heeds_weak_references=True)
        keys = {private.storage_id(storage) for storage in unused if self._copy_whole(storage)}
        del unused
        if keys:
            self._drops = None
            for snapshot in self._snapshots:
                snapshot.release_gradients(keys)
            self._shrink(keys)
            self.watch_drops(self._only_released)
        return list(keys)

    def _own_references(self) -> list[object]:
        own: list[object] = [self._drops.tensors] if self._drops else []
        for snapshot in self._snapshots:
            own += snapshot.records
            for reach in snapshot.reaches:
                own += [*reach.found.values(), reach.tensors, reach.modules, reach.training_state]
        return own

    def _copy_whole(self, storage: torch.UntypedStorage) -> bool:
        """Copy a storage. Returns whether each snapshot that has it can now restore all of it."""
        key, whole = private.storage_id(storage), (0, storage.nbytes())
        known = [(s, s.memory[key]) for s in self._snapshots if key in s.memory]
        if not (known and all(whole in spans for _, spans in known)):
            return False
        for snapshot, spans in known:
            snapshot.copy([one for one in spans.values() if not one.has_copy])
        return all(one.has_copy for _, spans in known for one in spans.values())

    def _shrink(self, keys: set[int]) -> None:
        for snapshot in self._snapshots:
            for one in (one for key in keys for one in snapshot.memory.get(key, {}).values()):
                one.is_touched = True
                if snapshot is self._snapshots[-1]:
                    self.released.add(one)
                one.write(())

    def move_out(self, changes: Writes) -> None:
        """Move the tensors that only a waiting variant uses to the store, as extra writes."""
        # The tensors in the states of these are nbtime's own, and are read when they are written.
        states = [state for one, state in changes if not isinstance(one, Memory | RandomState)]
        moved = {}
        for storage in release.unused_storages(states, heeds_weak_references=False):
            moved[private.storage_id(storage)] = one = Memory((storage, 0, storage.nbytes()))
            one.copy_to(self._store)
        for position, (record, state) in enumerate(changes):
            gradient: Any = state[2] if isinstance(record, tensors.Gradient) else None
            if tensors.StoredGradient.suits(gradient):
                layout = tensors.description(gradient)
                if layout[1][0] in moved and release.users(gradient.untyped_storage()) == 1:
                    stored = tensors.StoredGradient(layout, moved.pop(layout[1][0]))
                    changes[position] = record, tensors.Gradient.replace_in(state, stored)
        for one in moved.values():
            changes.append((one, one.saved))
            one.value.resize_(0)
