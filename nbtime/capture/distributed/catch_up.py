"""Counting a variant's collectives, and making the calls that a failed rank still owes."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from nbtime.capture.distributed.consensus import Consensus
from nbtime.capture.distributed.peers import Counts, is_distributed

#: A failed call is made again only after this many in a row have communicated alike.
STEADY_CALLS = 2


def _times(counts: Counts, factor: int) -> Counts:
    return +collections.Counter({group: count * factor for group, count in counts.items()})


class CollectiveCounter:
    """Counts one variant's calls and their collectives.

    The ranks cannot synchronize between the calls of a sample, since that would be timed. So when
    one call fails, the others go on into the next, and block until the failed rank catches up.
    """

    def __init__(self, consensus: Consensus) -> None:
        self._consensus, self._peers = consensus, consensus.peers
        #: Whether the timed code itself was seen to communicate.
        self.communicates = False
        #: How many calls were finished.
        self.calls = 0
        self._per_call: Counts = collections.Counter()
        self._steady_calls = 0
        self._started = 0

    def counted(self, loop: Callable[[int], None]) -> Callable[[int], None]:
        """Wrap `loop`, if need be, to record which of its calls failed."""

        def counted(number: int) -> None:
            for self._started in range(1, number + 1):  # noqa: B020
                loop(1)

        return counted if self._per_call and self._consensus.size > 1 else loop

    @contextlib.contextmanager
    def counting(self, number: int, call_again: Callable[[], Any]) -> Iterator[None]:
        """Wraps `number` calls, outside their timed span. Catches up if one of them fails."""
        if self.calls and not is_distributed():  # A first call may join a job.
            yield
            return
        before, activity, self._started = self._peers.poll(), self._peers.activity, 1
        try:
            yield
        except (Exception, KeyboardInterrupt):
            if self._per_call and self._consensus.can_catch_up and is_distributed():
                self._catch_up(number, self._peers.poll() - before, call_again)
            raise
        self.calls += number
        self._learn(number, self._peers.poll() - before)
        self.communicates |= self._peers.activity > activity

    def _learn(self, number: int, made: Counts) -> None:
        per_call = +collections.Counter({group: count // number for group, count in made.items()})
        if _times(per_call, number) != made:
            per_call.clear()
        self._steady_calls = number + (self._steady_calls if per_call == self._per_call else 0)
        self._per_call = per_call

    def _catch_up(self, number: int, made: Counts, call: Callable[[], Any]) -> None:
        """Make the calls that are owed. Only whole ones: a part would match wrong collectives."""
        owed = number - self._started
        if made == _times(self._per_call, self._started - 1) and self._steady_calls >= STEADY_CALLS:
            owed += 1
        elif made != _times(self._per_call, self._started):
            return
        for _ in range(owed):
            before = self._peers.poll()
            try:
                call()
            except (Exception, KeyboardInterrupt):
                is_whole = self._peers.poll() - before == self._per_call
                if not (is_whole and self._consensus.can_catch_up):
                    return
