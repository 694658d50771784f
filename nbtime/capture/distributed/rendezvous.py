"""Rendezvous: each of a set of ranks posts a message, and all get the same merged one.

They go through the job's key-value store. A collective would be matched with whichever one of the
user's another rank is blocked in, and a rank could not stop waiting for it.
"""

import hashlib
import json
import os
import time
import weakref
from collections.abc import Callable
from typing import Any, cast

from torch import distributed

from nbtime.capture.distributed.peers import RankSet
from nbtime.capture.torch_private import private_distributed

Message = dict[str, Any]
Merge = Callable[[list[Message]], Message]
#: Given the seconds waited so far, returns a notice that cancels the rendezvous, or None.
Check = Callable[[float], Message | None]

#: The pause between two polls of the store, for each rank that is polling.
PAUSE_PER_RANK_S = 2e-5
LONG_PAUSE_S = 0.02
#: The outcome of a cancelled rendezvous has this key. Its value is a notice, with an "id".
_CANCELLED = "cancelled"


class RendezvousCancelled(Exception):
    def __init__(self, notice: Message) -> None:
        self.notice = notice


class Rendezvous:
    """The rendezvous of one set of ranks, which all number them alike for the whole job."""

    def __init__(self, ranks: RankSet, store: Any, known_notices: set[str]) -> None:
        self._size, self._store, self._known = ranks.bit_count(), store, known_notices
        name = hashlib.sha256(hex(ranks).encode()).hexdigest()[:16]
        # A store can outlive a job, and then holds the keys of the one before.
        name = f"nbtime/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}"
        self._prefix = f"{name}/{store.add(f'{name}/jobs of {distributed.get_rank()}', 1)}"
        self._number = 0

    @property
    def _key(self) -> str:
        return f"{self._prefix}/{self._number}"

    def exchange(self, message: Message, merge: Merge, check: Check) -> Message:
        while True:
            outcome = self._attend(message, merge, check)
            self._number += 1
            if (notice := outcome.get(_CANCELLED)) is None:
                return outcome
            if notice["id"] not in self._known:  # Else it is left from an earlier measurement.
                raise RendezvousCancelled(notice)

    def _attend(self, message: Message, merge: Merge, check: Check) -> Message:
        store, key = self._store, self._key
        store.append(f"{key}/messages", json.dumps(message) + "\n")
        if store.add(f"{key}/count", 1) == self._size:
            lines = store.get(f"{key}/messages").splitlines()
            outcome = self._decide(merge([json.loads(line) for line in lines]))
            before = f"{self._prefix}/{self._number - 1}"
            for spent in (f"{key}/messages", f"{key}/count", before):
                store.delete_key(spent)
            return outcome
        start = time.monotonic()
        while not store.check([key]):
            waited = time.monotonic() - start
            if notice := check(waited):
                return self._decide({_CANCELLED: notice})
            self._pause(waited)
        return self._read()

    def _pause(self, waited: float) -> None:
        time.sleep(max(PAUSE_PER_RANK_S * self._size, min(waited / 4, LONG_PAUSE_S)))

    def _read(self) -> Message:
        return cast(Message, json.loads(self._store.get(self._key)))

    def _decide(self, outcome: Message) -> Message:
        """The first outcome to be written holds for all."""
        decided = self._store.compare_set(self._key, "", json.dumps(outcome))
        return cast(Message, json.loads(decided))

    def notice(self) -> Message | None:
        """The notice with which another rank has cancelled the next rendezvous, if any."""
        while self._store.check([self._key]):
            notice: Message | None = self._read().get(_CANCELLED)
            if notice is None or notice["id"] not in self._known:
                return notice
            self._number += 1
        return None

    def cancel(self, notice: Message) -> None:
        """Cancel the next rendezvous, which this rank will not attend."""
        while True:
            standing = self._decide({_CANCELLED: notice}).get(_CANCELLED)
            self._number += 1
            if standing and (standing["id"] == notice["id"] or standing["id"] not in self._known):
                self._known.add(standing["id"])
                return

    def leave(self, timeout_s: float) -> None:
        """Check out at the end. Rank 0 may host the store, so it waits for the others."""
        key, start = f"{self._key}/left", time.monotonic()
        left = self._store.add(key, 1)
        if distributed.get_rank() == 0:
            while left < self._size and (waited := time.monotonic() - start) < timeout_s:
                self._pause(waited)
                left = self._store.add(key, 0)
            self._store.delete_key(key)


class JobStore:
    """One job's store, and the rendezvous of each set of ranks in it."""

    def __init__(self) -> None:
        #: The ids of the notices that this rank has acted on.
        self.known_notices: set[str] = set()
        self._rendezvous: dict[RankSet, Rendezvous] = {}
        self._store = private_distributed.default_store()
        #: Without one, the ranks can only agree through a collective of their largest group.
        self.has_store = distributed.get_backend() not in ("mpi", "fake")

    @property
    def timeout_s(self) -> float:
        return float(self._store.timeout.total_seconds())

    def rendezvous(self, ranks: RankSet) -> Rendezvous:
        if ranks not in self._rendezvous:
            self._rendezvous[ranks] = Rendezvous(ranks, self._store, self.known_notices)
        return self._rendezvous[ranks]


_job_stores: weakref.WeakKeyDictionary[Any, JobStore] = weakref.WeakKeyDictionary()


def job_store() -> JobStore:
    job = distributed.group.WORLD
    if job not in _job_stores:
        _job_stores[job] = JobStore()
    return _job_stores[job]
