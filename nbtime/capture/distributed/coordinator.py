"""Keeping the ranks of a distributed job in step while each is being timed."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import distributed

from nbtime.capture.core import devices
from nbtime.capture.distributed import failures, peers, rendezvous_messages
from nbtime.capture.distributed.failures import FailureScope, RankFailure
from nbtime.capture.distributed.held_interrupt import HeldInterrupt
from nbtime.capture.distributed.peers import PeerDiscovery
from nbtime.capture.distributed.peers import is_distributed as is_distributed
from nbtime.capture.distributed.rank_group import RankGroup
from nbtime.capture.distributed.rendezvous import Message, RendezvousCancelled
from nbtime.errors import RankError, add_hint

_NOT_TOLD = (
    "The other ranks did not answer. Any that is blocked in a collective which this rank did not "
    "reach stays there until this process exits or the group times out."
)
_UNEVEN = "It left out collectives that other ranks have started, so the ranks cannot go on."
_TOO_LATE = (
    "The code first communicated in a later call, when the ranks had chosen different counts. "
    "Name the ranks with group=."
)


class Ranks:
    """Code that communicates must run equally often on every rank, or the job hangs.

    So every decision is made from numbers that all linked ranks share. Code that does not
    communicate is left alone, which lets one rank time something by itself.

    A rank with an error brings it to the next meeting, whatever that was to be about, and there all
    the others raise one too. So all leave the same part of the measurement together.
    """

    def __init__(self, group: Any = None, holds_interrupts: bool = True) -> None:
        self.links = PeerDiscovery()
        self._group, self._team = group, RankGroup(group, self._worry)
        self._interrupt, self._holds_interrupts = HeldInterrupt(), holds_interrupts
        #: What this rank is doing, by aspect. Ranks that differ in one are refused.
        self.place: dict[str, str] = {}
        #: Whether ranks that turn out to be linked have been making counts of their own.
        self.is_sampling = False
        #: What the latest error ends.
        self.extent = FailureScope.VARIANT
        #: Whether the ranks have met for the last time, because of an error.
        self.has_ended = False
        self._has_all_present = True
        self._failure: RankFailure | None = None
        self._is_joining = False
        #: The error that all ranks know of, while it is on its way up.
        self._shared: BaseException | None = None
        #: This rank's latest error from before it knew of any other rank.
        self._untold = ""
        self._starting_lines: list[tuple[Any, torch.device]] = []

    @property
    def count(self) -> int:
        return self._team.size

    @property
    def are_several(self) -> bool:
        """Whether there are ranks to agree with, so that none may add a call of its own."""
        return self.count > 1

    @property
    def is_worth_catching_up(self) -> bool:
        return self.are_several and not (self.has_ended or self._interrupt.was_repeated)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Round a whole measurement."""
        try:
            with self.ending_together(FailureScope.RUN):
                yield
                self.place = {"point": "no point left"}
        finally:
            self._interrupt.stop()
            self._shared = None
            self.links.found.clear()  # A group that is destroyed must be freed at once.
            if self._has_all_present and is_distributed():
                self._team.part()
        self._interrupt.deliver()

    def largest(self, *numbers: float, lines_up: bool = True) -> list[float]:
        """Meet the others, and give each number's largest value on any rank."""
        self._interrupt.deliver()
        agreed = self._agree({str(i): float(number) for i, number in enumerate(numbers)})
        if lines_up and not self.has_ended:
            self._line_up()
        return [agreed[str(i)] for i in range(len(numbers))]

    @contextlib.contextmanager
    def sharing(self, extent: FailureScope) -> Iterator[None]:
        """Tell the others of an error in the block, which must end with a meeting."""
        try:
            yield
        except (Exception, KeyboardInterrupt, SystemExit) as error:
            self.share(error, extent)
            raise

    @contextlib.contextmanager
    def ending_together(self, extent: FailureScope) -> Iterator[None]:
        with self.sharing(extent):
            yield
            self.largest(lines_up=False)

    def share(self, error: BaseException, extent: FailureScope) -> None:
        """Raises another rank's error if that ends more than this one does."""
        if self.has_ended or error is self._shared:
            return
        self.extent = extent
        if is_distributed():
            self._agree({}, error, failures.of(error, extent))

    def _worry(self) -> RankFailure | None:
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
        outcome = self._try_to_meet(numbers, error)
        if self.has_ended:
            return numbers
        if outcome is None:
            self._shared, self._untold = error, mine["text"] if mine else self._untold
            return numbers
        failure = outcome["failure"]
        if not failure or failure["extent"] < FailureScope.RUN:
            failure = rendezvous_messages.out_of_step(outcome) or failure
        if failure and failure["extent"] < FailureScope.RUN and not self._are_even():
            failure = {
                **failure,
                "extent": FailureScope.RUN,
                "text": f"{failure['text']} · {_UNEVEN}",
            }
            if error and mine:
                add_hint(error, _UNEVEN)
                mine["extent"] = FailureScope.RUN
        if failure:
            self._accept(failure, error, is_own=bool(mine and mine["extent"] >= failure["extent"]))
        agreed: dict[str, float] = outcome["numbers"]
        return agreed

    def _accept(self, failure: RankFailure, error: BaseException | None, is_own: bool) -> None:
        self.extent = FailureScope(failure["extent"])
        if self.extent >= FailureScope.RUN:
            self._end()
        self._shared = error if is_own else failures.as_error(failure)
        if self._shared is not None and not is_own:
            raise self._shared

    def _end(self) -> None:
        self.has_ended, self.extent = True, max(self.extent, FailureScope.RUN)
        self._interrupt.stop()
        self._interrupt.is_waiting = False

    def _try_to_meet(
        self, numbers: dict[str, float], error: BaseException | None
    ) -> Message | None:
        """Where the meeting fails, a rank without an `error` of its own raises one."""
        try:
            return self._meet(numbers)
        except (RendezvousCancelled, distributed.DistError, KeyboardInterrupt) as failure:
            self._has_all_present = False
            self._end()
            if isinstance(failure, KeyboardInterrupt):
                raise
            if isinstance(failure, RendezvousCancelled):
                notice: Any = failure.notice
                is_own = self._failure is not None and notice["id"] == self._failure["id"]
                theirs = RankError(_NOT_TOLD) if is_own else failures.as_error(notice)
            else:
                theirs = RankError(
                    "The job's store, in which the ranks agree, is gone: the process that holds "
                    "it, usually rank 0, has exited."
                )
            if error is None:
                raise theirs from None
            add_hint(error, str(theirs))
            return None

    def _meet(self, numbers: dict[str, float]) -> Message | None:
        """None where this rank is alone."""
        self.links.look()
        team = self._team
        new = {link: group for link, group in self.links.found.items() if not team.has(link)}
        if not (new or self.are_several):
            return None
        if self._holds_interrupts:
            self._interrupt.start()
        message = {
            "rank": distributed.get_rank(),
            "numbers": numbers,
            "place": self.place,
            "failure": self._failure,
            "untold": self._untold,
            "grows": bool(new),
        }
        with self.links.unobserved():
            if (
                self.are_several
                and not (outcome := team.meet(message, rendezvous_messages.merge))["grows"]
            ):
                return outcome
            self._is_joining, self._starting_lines = True, []
            team.join(new)
            outcome = team.meet(message, rendezvous_messages.merge) if self.are_several else {}
            self._is_joining = False
        return outcome or None

    def _groups(self) -> dict[str, Any]:
        """Those that lie wholly within the team, by names that all their members know."""
        groups = {*peers.counted_groups(), *filter(None, [self._group])}
        ranks = {group: peers.members(group) for group in groups}
        return {
            f"{group.group_name} from {(members & -members).bit_length() - 1}": group
            for group, members in ranks.items()
            if members.bit_count() > 1 and self._team.has(members)
        }

    def _side_meeting(self, numbers: dict[str, float]) -> Mapping[str, float]:
        """Straight after a meeting that all came to."""
        self._failure = None
        outcome = self._try_to_meet(numbers, None)
        agreed: dict[str, float] = outcome["numbers"] if outcome else numbers
        return agreed

    def _are_even(self) -> bool:
        """Whether all ranks have started the same collectives, which need not block."""
        counts, numbers = self.links.look(), dict[str, float]()
        for name, group in self._groups().items():
            count = counts[group.group_name]
            numbers[f"most {name}"], numbers[f"least {name}"] = count, -count
            numbers[f"pairs {name}"] = group.group_name in self.links.with_pairs
        agreed = self._side_meeting(numbers)
        names = (key.removeprefix("most ") for key in agreed if key.startswith("most "))
        return all(
            agreed[f"most {name}"] == -agreed[f"least {name}"] or agreed[f"pairs {name}"]
            for name in names
        )

    def choose_starting_lines(self, used: devices.Devices) -> None:
        """Pick the groups in which to line up. Call it straight after a meeting."""
        if not self.are_several or self.has_ended or not is_distributed():
            return
        counts, groups, numbers = self.links.look(), self._groups(), dict[str, float]()
        places = {name: _device_for(group, used) for name, group in groups.items()}
        for name, group in groups.items():
            numbers[f"used {name}"] = counts[group.group_name] > 0 or group is self._group
            numbers[f"unfit {name}"] = places[name] is None
        agreed = self._side_meeting(numbers)
        self._starting_lines = [
            (groups[name], device)
            for name, device in sorted(places.items())
            if device and agreed[f"used {name}"] and not agreed[f"unfit {name}"]
        ]

    def forget_starting_lines(self) -> None:
        """Before a set-up, which may destroy groups."""
        self._starting_lines = []

    def _line_up(self) -> None:
        """Ranks leave a meeting at different times, and the next sample would include the lag.

        A collective is safe here: all ranks were at the meeting, so none is in one of the user's.
        """
        if self._starting_lines:
            with self.links.unobserved():
                for group, device in self._starting_lines:
                    token = torch.zeros(1, dtype=torch.float32, device=device)
                    distributed.all_reduce(token, group=group)
                    token.item()


def _device_for(group: Any, used: devices.Devices) -> torch.device | None:
    """Where the group's backend takes tensors, among the devices that the code uses."""
    backends = dict(pair.split(":") for pair in distributed.get_backend_config(group).split(","))
    # On another device than the rank's own, NCCL would make a new communicator, or hang.
    own = getattr(group, "bound_device_id", None)
    current = (d for d in used.used if d == devices.indexed(torch.device(d.type)))
    choices = (torch.device("cpu"), own, *current, *used.used)
    return next((device for device in choices if device and device.type in backends), None)
