"""The ranks that communicate with this one, directly or through others, and waiting for them."""

import contextlib
import functools
import operator
import time
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import distributed

from nbtime import units
from nbtime.capture.distributed import failures, peers, rendezvous
from nbtime.capture.distributed.failures import FailureScope, RankFailure
from nbtime.capture.distributed.peers import RankSet
from nbtime.capture.distributed.rendezvous import Merge, Message, Rendezvous, RendezvousCancelled

#: A rank with a failure waits this long, plus a multiple of the longest gap between rendezvous.
FAILURE_TIMEOUT_S, FAILURE_TIMEOUT_GAPS = 10.0, 3
#: How often a waiting rank checks whether a rendezvous with other peers was cancelled.
POLL_S = 0.1
#: How long rank 0 waits for the others at the end.
LEAVE_TIMEOUT_S = 1.0
#: How often a waiting rank checks that the next one is alive, and a tag that no message has.
CHECK_ALIVE_S, _UNUSED_TAG = 2.0, 2**31 - 1019


def _union(messages: list[Message]) -> Message:
    return {
        key: hex(functools.reduce(operator.or_, (int(one[key], 16) for one in messages)))
        for key in ("known", "joined")
    }


def _next_rank(ranks: RankSet) -> int:
    """The rank that this one monitors: the next in a ring."""
    later = ranks >> (shift := distributed.get_rank() + 1) << shift or ranks
    return (later & -later).bit_length() - 1


def _has_exited(rank: int) -> bool:
    """Gloo refuses at once to receive over a closed connection. No other backend can tell."""
    world: Any = distributed.group.WORLD
    if "cpu:gloo" not in distributed.get_backend_config(world):
        return False
    try:
        world.recv([torch.empty(1, device="cpu")], rank, _UNUSED_TAG)
    except RuntimeError:
        return True
    return False


class RankGroup:
    """The ranks that must stay in step with this one. It grows as peers are found.

    `pending_failure` returns this rank's reason, if it has one, not to wait long for the others.
    """

    def __init__(self, group: Any, pending_failure: Callable[[], RankFailure | None]) -> None:
        self._pending_failure, self._group = pending_failure, group
        self.ranks: RankSet = 0 if group is None else peers.members(group)
        self._rendezvous: dict[RankSet, Rendezvous] = {}
        self._last_exchange, self._longest_gap = time.monotonic(), 0.0
        self._next_poll = self._next_check = 0.0

    @property
    def size(self) -> int:
        return max(self.ranks.bit_count(), 1)

    def has(self, ranks: RankSet) -> bool:
        return ranks.bit_count() < 2 or not ranks & ~self.ranks

    def exchange(self, message: Message, merge: Merge) -> Message:
        """One rendezvous. Like `join`, it passes a cancellation on to all peers, then raises it."""
        self._longest_gap = max(self._longest_gap, time.monotonic() - self._last_exchange)
        outcome = self._exchange_among(self.ranks, message, merge)
        self._last_exchange = time.monotonic()
        return outcome

    def join(self, new: dict[RankSet, Any]) -> None:
        """Add these peer sets, their peers, and so on. All those ranks must be joining too."""
        self._longest_gap = max(self._longest_gap, time.monotonic() - self._last_exchange)
        if not rendezvous.job_store().has_store:
            groups = [group for group in (self._group, *new.values()) if group is not None]
            self._group = max(groups, key=lambda group: group.size(), default=None)
            self.ranks = 0 if self._group is None else peers.members(self._group)
            return
        # All ranks take their peer sets in order, so none waits for a rank that waits for it.
        unfinished = sorted({*new, self.ranks} if self.size > 1 else new)
        for peer_set in unfinished:
            self._open(peer_set)
        known, joined = functools.reduce(operator.or_, unfinished), peers.this_rank()
        while unfinished:
            for peer_set in list(unfinished):
                message = {"known": hex(known), "joined": hex(joined)}
                outcome = self._exchange_among(peer_set, message, _union)
                known, joined = int(outcome["known"], 16), int(outcome["joined"], 16)
                if known == joined:  # No rank is left that could have more peers.
                    unfinished.remove(peer_set)
        self.ranks = known

    def _open(self, ranks: RankSet) -> Rendezvous:
        self._rendezvous[ranks] = rendezvous.job_store().rendezvous(ranks)
        return self._rendezvous[ranks]

    def _exchange_among(self, ranks: RankSet, message: Message, merge: Merge) -> Message:
        if not rendezvous.job_store().has_store:
            messages: list[Message] = [{}] * self._group.size()
            distributed.all_gather_object(messages, message, self._group)
            return merge(messages)
        one = self._open(ranks)
        self._next_poll, self._next_check = POLL_S, CHECK_ALIVE_S
        try:
            return one.exchange(message, merge, functools.partial(self._check, ranks))
        except RendezvousCancelled as cancelled:
            self.cancel(cast(RankFailure, cancelled.notice), skip=one)
            raise
        except KeyboardInterrupt as interrupt:
            self.cancel(failures.of(interrupt, FailureScope.RUN))
            raise

    def _check(self, ranks: RankSet, waited: float) -> Message | None:
        """Returns the failure that ends the waiting, if there is one."""
        if waited < self._next_poll:
            return None
        self._next_poll = waited + POLL_S
        for other in self._rendezvous.values():
            if other is not self._rendezvous[ranks] and (notice := other.notice()):
                return notice
        if waited > self._next_check:
            self._next_check = waited + CHECK_ALIVE_S
            if _has_exited(peer := _next_rank(ranks)):
                text = f"Rank {peer} has exited or was killed: its connection is closed."
                return dict(failures.new(FailureScope.RUN, text))
        timeout_s = FAILURE_TIMEOUT_S + FAILURE_TIMEOUT_GAPS * self._longest_gap
        if waited > timeout_s and (failure := self._pending_failure()):
            return dict(failure)
        if 0 < rendezvous.job_store().timeout_s < waited:
            text = (
                f"Rank {distributed.get_rank()} waited {units.seconds(waited)}, the job's "
                "timeout, for the other ranks. Every rank that communicates must make the same "
                "nbtime call."
            )
            return dict(failures.new(FailureScope.RUN, text))
        return None

    def cancel(self, failure: RankFailure, skip: Rendezvous | None = None) -> None:
        """Post a failure for the others, without waiting for them."""
        store = rendezvous.job_store()
        if not store.has_store:
            return
        if self.size > 1:
            self._open(self.ranks)
        for one in self._rendezvous.values():
            if one is not skip:
                one.cancel(dict(failure))
        store.known_notices.add(failure["id"])

    def leave(self) -> None:
        """Check out after a last rendezvous that all ranks attended."""
        if self.ranks & 1 and self.ranks in self._rendezvous:
            with contextlib.suppress(distributed.DistError):
                self._rendezvous[self.ranks].leave(LEAVE_TIMEOUT_S)
