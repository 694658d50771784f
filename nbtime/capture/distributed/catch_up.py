"""How much a variant's calls communicate, and making up those that a failed rank still owes."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from nbtime.capture.distributed.coordinator import Ranks
from nbtime.capture.distributed.peers import Counts, is_distributed

#: A failed call is made again only after this many in a row have communicated alike.
STEADY_CALLS = 2


def _times(counts: Counts, factor: int) -> Counts:
    return +collections.Counter({group: count * factor for group, count in counts.items()})


class CollectiveCounter:
    """The ranks cannot meet between the calls of a sample, since that would be timed.

    So when one call fails, the others go on into the next, and block in its collectives.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        #: Whether the timed code itself was seen to communicate.
        self.communicates = False
        #: How many calls were finished.
        self.calls = 0
        self._per_call: Counts = collections.Counter()
        self._steady_calls = 0
        self._started = 0

    def counting(self, loop: Callable[[int], None]) -> Callable[[int], None]:
        """The loop to use, so that it is known which call failed."""

        def counted(number: int) -> None:
            for self._started in range(1, number + 1):  # noqa: B020
                loop(1)

        return counted if self._per_call and self._ranks.are_several else loop

    @contextlib.contextmanager
    def of_calls(self, number: int, call_again: Callable[[], Any]) -> Iterator[None]:
        """Round so many calls, outside their timed span."""
        if self.calls and not is_distributed():  # A first call may join a job.
            yield
            return
        links = self._ranks.links
        before, signs, self._started = links.look(), links.signs, 1
        try:
            yield
        except (Exception, KeyboardInterrupt):
            if self._per_call and self._ranks.is_worth_catching_up and is_distributed():
                self._catch_up(number, links.look() - before, call_again)
            raise
        self.calls += number
        self._learn(number, links.look() - before)
        self.communicates |= links.signs > signs

    def _learn(self, number: int, made: Counts) -> None:
        per_call = +collections.Counter({group: count // number for group, count in made.items()})
        if _times(per_call, number) != made:
            per_call.clear()
        self._steady_calls = number + (self._steady_calls if per_call == self._per_call else 0)
        self._per_call = per_call

    def _catch_up(self, number: int, made: Counts, call: Callable[[], Any]) -> None:
        """Only whole calls can be made up: part of one would meet the wrong collectives."""
        owed = number - self._started
        if made == _times(self._per_call, self._started - 1) and self._steady_calls >= STEADY_CALLS:
            owed += 1
        elif made != _times(self._per_call, self._started):
            return
        for _ in range(owed):
            before = self._ranks.links.look()
            try:
                call()
            except (Exception, KeyboardInterrupt):
                is_whole = self._ranks.links.look() - before == self._per_call
                if not (is_whole and self._ranks.is_worth_catching_up):
                    return
