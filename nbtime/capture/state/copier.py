"""Copying large tensors only when needed: just before a write, or where one could go unseen."""

import contextlib
import threading
from collections.abc import Iterable, Iterator, Sequence

import torch

from nbtime.capture.runtime import devices, private
from nbtime.capture.runtime.objects import is_a
from nbtime.capture.runtime.session import Session
from nbtime.capture.state.adoption import Adopter
from nbtime.capture.state.barrier import Barrier
from nbtime.capture.state.memory import Memory
from nbtime.capture.state.ownership import is_owner
from nbtime.capture.state.snapshot import Snapshot

#: The most that is copied only in case a later call writes it, such as a teacher's weights.
PRECAUTION_BYTES = 4 * 2**30


class Copier:
    def __init__(
        self,
        session: Session,
        used: devices.Devices,
        snapshots: Sequence[Snapshot],
        adopter: Adopter,
    ) -> None:
        self._session, self._used, self._snapshots, self._adopter = (
            session,
            used,
            snapshots,
            adopter,
        )
        self._lock = threading.RLock()
        self._barrier: Barrier | None = None
        #: Storages that an operator read. Frozen ones that a backward pass read are constants.
        self._read: set[int] = set()
        self._read_in_backward: set[int] = set()
        self._room = PRECAUTION_BYTES
        self._has_seen_compiled_code = False

    def start_again(self) -> None:
        self._has_seen_compiled_code = False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Keep remembering and copying out of every time, and to one thread at once."""
        with self._lock:
            self._used.wait()
            with self._session.pause():
                yield

    def watch_writes(self) -> None:
        """Until the undo scope ends. Where all is copied already, there is nothing to watch."""
        undo = self._session.undo
        if self._barrier is None and any(snapshot.uncopied() for snapshot in self._snapshots):
            private.require(private.Feature.LARGE_TENSORS)
            undo.set_attribute(self, "_barrier", Barrier(undo, self))

    @property
    def is_watching_this_thread(self) -> bool:
        return self._barrier is not None and self._barrier.is_on

    def before_write(self, storage: torch.UntypedStorage) -> None:
        key = private.storage_id(storage)
        for snapshot in self._snapshots:
            for one in list(snapshot.memory.get(key, {}).values()):
                if not (one.is_touched or one.has_copy or devices.is_capturing(storage.device)):
                    with self.paused():
                        # What an object holds may yet turn out to be a trainer's.
                        may_be_owned = one in snapshot.owned or snapshot.records[one].is_in_object
                        if may_be_owned or self._adopter.is_a_models(one):
                            one.take_copy()
                        one.is_touched = True

    def before_read(self, storage: torch.UntypedStorage) -> None:
        self._read.add(key := private.storage_id(storage))
        if private.backward_pass_id() != -1:
            self._read_in_backward.add(key)

    def before_compiled_code(self) -> None:
        """A compiled optimizer runs no hook, and not every backend says what it writes."""
        if not self._has_seen_compiled_code:
            self._has_seen_compiled_code = True
            found = [one for snapshot in self._snapshots for one in snapshot.found.values()]
            if optimizers := [f.value for f in found if is_a(f.value, torch.optim.Optimizer)]:
                buffers = [f.value for f in found if f.is_registered and not is_owner(f.value)]
                with self.paused():
                    self.copy_holdings([*optimizers, *buffers])

    def copy_holdings(self, owners: Sequence[object]) -> None:
        for snapshot in self._snapshots:
            if snapshot.uncopied():
                held = snapshot.records_of(snapshot.holdings(owners))
                _copy(record for record in held if isinstance(record, Memory))

    def copy_all_that_may_change(self) -> None:
        """For code that trains, or that hands work to a thread: its next write may go unseen."""
        for snapshot in self._snapshots:
            if not snapshot.uncopied():
                continue
            values = (found.value for found in snapshot.found.values())
            trained = [
                v for v in values if is_a(v, torch.Tensor) and is_owner(v) and v.requires_grad
            ]
            self.copy_holdings(trained)
            self._copy_in_case(snapshot, self._read_in_backward)

    def copy_what_was_not_used(self) -> None:
        """Such as a moving average that is updated now and then. Compiled code reads unseen."""
        if not self._has_seen_compiled_code:
            for snapshot in self._snapshots:
                self._copy_in_case(snapshot, self._read)

    def _copy_in_case(self, snapshot: Snapshot, but: set[int]) -> None:
        for one in snapshot.uncopied():
            is_wanted = one in snapshot.owned and private.storage_id(one.value) not in but
            if is_wanted and one.nbytes <= self._room:
                self._room -= one.nbytes
                one.take_copy()


def _copy(memory: Iterable[Memory]) -> None:
    for one in memory:
        one.take_copy()
        one.is_touched = True
