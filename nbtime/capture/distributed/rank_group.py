"""The ranks that are linked to this one, directly or through others, and waiting for them."""

import contextlib
import functools
import operator
import time
from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
from torch import distributed

from nbtime import units
from nbtime.capture.distributed import failures, peers, rendezvous
from nbtime.capture.distributed.failures import FailureScope, RankFailure
from nbtime.capture.distributed.peers import RankSet
from nbtime.capture.distributed.rendezvous import Merge, Message, Rendezvous, RendezvousCancelled

#: A rank in trouble waits this long for the others, plus some of the longest gap between meetings.
PATIENCE_S, PATIENCE_GAPS = 10.0, 3
#: How often a waiting rank looks whether a meeting in another room was called off.
LOOK_ROUND_S = 0.1
FAREWELL_S = 1.0
#: How often a waiting rank checks that the next one is alive, and a tag that no message has.
CHECK_ALIVE_S, _UNUSED_TAG = 2.0, 2**31 - 1019


def _union(messages: list[Message]) -> Message:
    return {
        key: hex(functools.reduce(operator.or_, (int(one[key], 16) for one in messages)))
        for key in ("known", "heard")
    }


def _next_rank(ranks: RankSet) -> int:
    """Each rank looks after the next, and the last after the first."""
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
    """`worry` gives this rank's reason, if it has one, not to wait long for the others."""

    def __init__(self, group: Any, worry: Callable[[], RankFailure | None]) -> None:
        self._worry, self._group = worry, group
        self.ranks: RankSet = 0 if group is None else peers.members(group)
        self._rooms: dict[RankSet, Rendezvous] = {}
        self._last_met, self._longest_gap = time.monotonic(), 0.0
        self._next_look = self._next_check = 0.0

    @property
    def size(self) -> int:
        return max(self.ranks.bit_count(), 1)

    def has(self, ranks: RankSet) -> bool:
        return ranks.bit_count() < 2 or not ranks & ~self.ranks

    def meet(self, message: Message, merge: Merge) -> Message:
        """Raises CalledOff, as `join` does, once that has been passed on to all linked ranks."""
        self._longest_gap = max(self._longest_gap, time.monotonic() - self._last_met)
        outcome = self._meet_in(self.ranks, message, merge)
        self._last_met = time.monotonic()
        return outcome

    def join(self, new: dict[RankSet, Any]) -> None:
        """Grow to all that these links lead to. Every rank on the way must be doing the same."""
        self._longest_gap = max(self._longest_gap, time.monotonic() - self._last_met)
        if not rendezvous.building().has_store:
            groups = [group for group in (self._group, *new.values()) if group is not None]
            self._group = max(groups, key=lambda group: group.size(), default=None)
            self.ranks = 0 if self._group is None else peers.members(self._group)
            return
        # All ranks take their links in one order, so none waits for a rank that waits for it.
        unfinished = sorted({*new, self.ranks} if self.size > 1 else new)
        self._open(unfinished)
        known, heard = functools.reduce(operator.or_, unfinished), peers.this_rank()
        while unfinished:
            for link in list(unfinished):
                outcome = self._meet_in(link, {"known": hex(known), "heard": hex(heard)}, _union)
                known, heard = int(outcome["known"], 16), int(outcome["heard"], 16)
                if known == heard:  # No rank is left that could have further links.
                    unfinished.remove(link)
        self.ranks = known

    def _open(self, rank_sets: Iterable[RankSet]) -> None:
        self._rooms.update({ranks: rendezvous.building().room(ranks) for ranks in rank_sets})

    def _meet_in(self, ranks: RankSet, message: Message, merge: Merge) -> Message:
        if not rendezvous.building().has_store:
            messages: list[Message] = [{}] * self._group.size()
            distributed.all_gather_object(messages, message, self._group)
            return merge(messages)
        self._open([ranks])
        room, self._next_look = self._rooms[ranks], LOOK_ROUND_S
        self._next_check = CHECK_ALIVE_S
        try:
            return room.meet(message, merge, functools.partial(self._doubt, ranks))
        except RendezvousCancelled as off:
            self.call_off(cast(RankFailure, off.notice), but_in=room)
            raise
        except KeyboardInterrupt as interrupt:
            self.call_off(failures.of(interrupt, FailureScope.RUN))
            raise

    def _doubt(self, ranks: RankSet, waited: float) -> Message | None:
        if waited < self._next_look:
            return None
        self._next_look = waited + LOOK_ROUND_S
        for other in self._rooms.values():
            if other is not self._rooms[ranks] and (notice := other.notice()):
                return notice
        if waited > self._next_check:
            self._next_check = waited + CHECK_ALIVE_S
            if _has_exited(peer := _next_rank(ranks)):
                text = f"Rank {peer} has exited or was killed: its connection is closed."
                return dict(failures.new(FailureScope.RUN, text))
        if waited > PATIENCE_S + PATIENCE_GAPS * self._longest_gap and (worry := self._worry()):
            return dict(worry)
        if 0 < rendezvous.building().timeout_s < waited:
            text = (
                f"Rank {distributed.get_rank()} waited {units.seconds(waited)}, the job's timeout, "
                "for the other ranks. All that communicate must make the same call of nbtime."
            )
            return dict(failures.new(FailureScope.RUN, text))
        return None

    def call_off(self, failure: RankFailure, but_in: Rendezvous | None = None) -> None:
        """Leave word for the others, and do not wait for them."""
        building = rendezvous.building()
        if not building.has_store:
            return
        if self.size > 1:
            self._open([self.ranks])
        for room in self._rooms.values():
            if room is not but_in:
                room.call_off(dict(failure))
        building.known_notices.add(failure["id"])

    def part(self) -> None:
        """After a last meeting that all came to."""
        if self.ranks & 1 and self.ranks in self._rooms:
            with contextlib.suppress(distributed.DistError):
                self._rooms[self.ranks].leave(FAREWELL_S)
