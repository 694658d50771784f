"""Exchanging numbers and failures between the ranks of a distributed job."""

import contextlib
import signal
import threading
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import distributed

from nbtime.capture.distributed import failures, peers
from nbtime.capture.distributed.failures import FailureScope, RankFailure
from nbtime.capture.distributed.peers import PeerDiscovery, is_distributed
from nbtime.capture.distributed.rank_group import RankGroup
from nbtime.capture.distributed.rendezvous import Message, RendezvousCancelled
from nbtime.errors import RankError, add_hint

_NO_ANSWER = (
    "The other ranks did not answer. Any that is waiting in a collective stays blocked until "
    "this process exits or the process group times out."
)
_UNEVEN = "It skipped collectives that other ranks have started, so the ranks cannot continue."
_TOO_LATE = (
    "The code first communicated in a later call, after the ranks had chosen different numbers "
    "of calls. Pass the process group with --group (group=)."
)


class Consensus:
    """One measurement's rendezvous with the ranks that its code communicates with.

    A rank with an error brings it to the next rendezvous, whatever that was for, and there all the
    others raise one too. So all leave the same part of the measurement together.
    """

    def __init__(self, group: Any, holds_interrupts: bool) -> None:
        self.peers = PeerDiscovery()
        self._group, self._ranks = group, RankGroup(group, self._pending_failure)
        self._interrupt, self._holds_interrupts = _HeldInterrupt(), holds_interrupts
        #: This rank's current request, point and variant. Ranks that differ in one are refused.
        self.place: dict[str, str] = {}
        #: While sampling, a newly found peer has been choosing call counts of its own.
        self.is_sampling = False
        #: How much the latest error aborts.
        self.scope = FailureScope.VARIANT
        #: Whether an error has made the latest rendezvous the last.
        self.has_ended = False
        #: The groups for the barrier before a sample. Emptied whenever more ranks join.
        self.barrier_groups: list[tuple[Any, torch.device]] = []
        self._has_all_present = True
        self._failure: RankFailure | None = None
        self._is_joining = False
        #: The error that all ranks know of, while it propagates.
        self._shared: BaseException | None = None
        #: This rank's latest error from before it knew of any other rank.
        self._unshared = ""

    @property
    def size(self) -> int:
        return self._ranks.size

    @property
    def can_catch_up(self) -> bool:
        return self.size > 1 and not (self.has_ended or self._interrupt.was_repeated)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Wraps a whole measurement."""
        try:
            with self.sharing(FailureScope.RUN):
                yield
                self.place = {"point": "no point left"}
                self.maximum()
        finally:
            self._interrupt.stop()
            self._shared = None
            self.peers.found.clear()  # A group that is destroyed must be freed at once.
            if self._has_all_present and is_distributed():
                self._ranks.leave()
        self._interrupt.deliver()

    def maximum(self, *numbers: float) -> list[float]:
        """Wait for the other ranks, and return each number's largest value on any of them."""
        self._interrupt.deliver()
        agreed = self._agree({str(i): float(number) for i, number in enumerate(numbers)})
        return [agreed[str(i)] for i in range(len(numbers))]

    @contextlib.contextmanager
    def sharing(self, scope: FailureScope) -> Iterator[None]:
        """Send an error in the block to the others. The block must end with a rendezvous."""
        try:
            yield
        except (Exception, KeyboardInterrupt, SystemExit) as error:
            self.share(error, scope)
            raise

    def share(self, error: BaseException, scope: FailureScope) -> None:
        """Send an error to the others. Raises another rank's, if that aborts more."""
        if self.has_ended or error is self._shared:
            return
        self.scope = scope
        if is_distributed():
            self._agree({}, error, failures.of(error, scope))

    def _pending_failure(self) -> RankFailure | None:
        if self._failure:
            return self._failure
        if self._interrupt.is_waiting:
            return failures.of(KeyboardInterrupt(), FailureScope.RUN)
        is_late = self._is_joining and self.is_sampling
        return failures.new(FailureScope.REFUSAL, _TOO_LATE) if is_late else None

    def _agree(
        self,
        numbers: dict[str, float],
        error: BaseException | None = None,
        mine: RankFailure | None = None,
    ) -> Mapping[str, float]:
        if self.has_ended or not is_distributed():
            return numbers
        self._shared, self._failure = None, mine
        outcome = self._try_exchange(numbers, error)
        if self.has_ended:
            return numbers
        if outcome is None:
            self._shared, self._unshared = error, mine["text"] if mine else self._unshared
            return numbers
        failure = outcome["failure"]
        if not failure or failure["scope"] < FailureScope.RUN:
            failure = _out_of_step(outcome) or failure
        if failure and failure["scope"] < FailureScope.RUN and not self._collectives_match():
            text = f"{failure['text']} · {_UNEVEN}"
            failure = {**failure, "scope": FailureScope.RUN, "text": text}
            if error and mine:
                add_hint(error, _UNEVEN)
                mine["scope"] = FailureScope.RUN
        if failure:
            self._accept(failure, error, is_own=bool(mine and mine["scope"] >= failure["scope"]))
        agreed: dict[str, float] = outcome["numbers"]
        return agreed

    def _accept(self, failure: RankFailure, error: BaseException | None, is_own: bool) -> None:
        self.scope = FailureScope(failure["scope"])
        if self.scope >= FailureScope.RUN:
            self._end()
        self._shared = error if is_own else failures.as_error(failure)
        if self._shared is not None and not is_own:
            raise self._shared

    def _end(self) -> None:
        self.has_ended, self.scope = True, max(self.scope, FailureScope.RUN)
        self._interrupt.stop()
        self._interrupt.is_waiting = False

    def _try_exchange(
        self, numbers: dict[str, float], error: BaseException | None
    ) -> Message | None:
        """If the rendezvous fails, a rank without an `error` of its own raises one."""
        try:
            return self._exchange(numbers)
        except (RendezvousCancelled, distributed.DistError, KeyboardInterrupt) as failure:
            self._has_all_present = False
            self._end()
            if isinstance(failure, KeyboardInterrupt):
                raise
            if isinstance(failure, RendezvousCancelled):
                notice: Any = failure.notice
                is_own = self._failure is not None and notice["id"] == self._failure["id"]
                theirs = RankError(_NO_ANSWER) if is_own else failures.as_error(notice)
            else:
                theirs = RankError(
                    "Cannot reach the job's store: the process that holds it, usually rank 0, "
                    "has exited."
                )
            if error is None:
                raise theirs from None
            add_hint(error, str(theirs))
            return None

    def _exchange(self, numbers: dict[str, float]) -> Message | None:
        """One rendezvous, which any new peers join. Returns None if this rank is alone."""
        self.peers.poll()
        found = self.peers.found
        new = {ranks: group for ranks, group in found.items() if not self._ranks.has(ranks)}
        if not (new or self.size > 1):
            return None
        if self._holds_interrupts:
            self._interrupt.start()
        message = {
            "rank": distributed.get_rank(),
            "numbers": numbers,
            "place": self.place,
            "failure": self._failure,
            "unshared": self._unshared,
            "grows": bool(new),
        }
        with self.peers.unobserved():
            if self.size > 1 and not (outcome := self._ranks.exchange(message, _merge))["grows"]:
                return outcome
            self._is_joining, self.barrier_groups = True, []
            self._ranks.join(new)
            outcome = self._ranks.exchange(message, _merge) if self.size > 1 else {}
            self._is_joining = False
        return outcome or None

    def process_groups(self) -> dict[str, Any]:
        """The process groups within these ranks, by names that all their members know."""
        groups = {*peers.counted_groups(), *filter(None, [self._group])}
        ranks = {group: peers.members(group) for group in groups}
        return {
            f"{group.group_name} from {(members & -members).bit_length() - 1}": group
            for group, members in ranks.items()
            if members.bit_count() > 1 and self._ranks.has(members)
        }

    def maximum_by_name(self, numbers: dict[str, float]) -> Mapping[str, float]:
        """Like `maximum`, for named numbers. Only straight after a rendezvous of all ranks."""
        self._failure = None
        outcome = self._try_exchange(numbers, None)
        return outcome["numbers"] if outcome else numbers

    def _collectives_match(self) -> bool:
        """Whether all ranks have started the same collectives, which need not block."""
        counts, numbers = self.peers.poll(), dict[str, float]()
        for name, group in self.process_groups().items():
            count = counts[group.group_name]
            numbers[f"most {name}"], numbers[f"least {name}"] = count, -count
            numbers[f"pairs {name}"] = group.group_name in self.peers.p2p_groups
        agreed = self.maximum_by_name(numbers)
        names = (key.removeprefix("most ") for key in agreed if key.startswith("most "))
        return all(
            agreed[f"most {name}"] == -agreed[f"least {name}"] or agreed[f"pairs {name}"]
            for name in names
        )


def _merge(messages: list[Message]) -> Message:
    numbers: dict[str, float] = {}
    places: dict[str, dict[str, int]] = {}
    for message in sorted(messages, key=lambda message: message["rank"]):
        for name, number in message["numbers"].items():
            numbers[name] = max(numbers.get(name, number), number)
        for aspect, place in message["place"].items():
            places.setdefault(aspect, {}).setdefault(place, message["rank"])
    found = [message["failure"] for message in messages if message["failure"]]
    return {
        "numbers": numbers,
        "places": {aspect: list(seen.items())[:2] for aspect, seen in places.items()},
        "failure": max(found, key=lambda one: (one["scope"], -one["rank"]), default=None),
        "unshared": max(message["unshared"] for message in messages),
        "grows": any(message["grows"] for message in messages),
    }


def _out_of_step(outcome: Message) -> RankFailure | None:
    for seen in outcome["places"].values():
        if len(seen) > 1:
            (first, one), (second, other) = seen
            why = "Every rank must make the same nbtime call."
            if unshared := outcome["unshared"]:
                why = (
                    f"{unshared} · It had not found the other ranks yet: pass the process group "
                    "with --group (group=)."
                )
            how = f"rank {one} has {first}, rank {other} {second}"
            return failures.new(FailureScope.REFUSAL, f"The ranks are out of step: {how}. {why}")
    return None


class _HeldInterrupt:
    """Defers SIGINT to the next rendezvous, so that this rank leaves out no collective.

    Only the first is deferred: whoever interrupts again does not want to wait.
    """

    def __init__(self) -> None:
        self._handler: Any = None
        self.is_waiting = False
        self.was_repeated = False

    def start(self) -> None:
        handler, is_main = signal.getsignal(signal.SIGINT), threading.main_thread()
        if self._handler is None and callable(handler) and threading.current_thread() is is_main:
            self._handler = handler
            signal.signal(signal.SIGINT, self._arrive)

    def _arrive(self, number: int, frame: types.FrameType | None) -> None:
        if self.is_waiting:
            self.is_waiting, self.was_repeated = False, True
            self._handler(number, frame)
        else:
            self.is_waiting = True

    def deliver(self) -> None:
        if self.is_waiting:
            self.is_waiting = False
            self._handler(signal.SIGINT, None)

    def stop(self) -> None:
        """Restore the handler. A deferred interrupt can still be delivered."""
        if self._handler and signal.getsignal(signal.SIGINT) == self._arrive:
            signal.signal(signal.SIGINT, self._handler)
