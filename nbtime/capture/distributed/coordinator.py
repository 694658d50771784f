"""The `Coordinator`, through which the timer keeps in step with other processes.

Code that communicates must run equally often on every rank, or the job hangs. So the timer passes
each measured number that decides a call count through `agree`, and knows nothing else of ranks.
"""

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch
from torch import distributed

from nbtime import units
from nbtime.capture.core import devices
from nbtime.capture.core.session import Undo
from nbtime.capture.distributed import failures, peers
from nbtime.capture.distributed.catch_up import CollectiveCounter
from nbtime.capture.distributed.consensus import Consensus
from nbtime.capture.distributed.failures import FailureScope
from nbtime.capture.distributed.peers import is_distributed
from nbtime.capture.distributed.rank_group import RankGroup
from nbtime.errors import UsageError
from nbtime.notes import Code, Note
from nbtime.options import Options

_Loop = Callable[[int], None]
_Models = Iterable[tuple[str, torch.nn.Module]]
_WAITING_UNKNOWN = Note(
    Code.WAITING_UNKNOWN,
    "The compiled code communicates, so its times include waiting for other ranks. To find the "
    "slow rank, profile the model uncompiled.",
)


class RestartSampling(BaseException):
    """The samples so far must be dropped: their calls differed, or more ranks have joined."""


class _AlignedPoint(Protocol):
    """What `align` uses of a `PointRun`, which this layer cannot import."""

    variants: list[Any]
    used: devices.Devices
    budget: float

    def is_active(self, variant: Any) -> bool: ...
    def switch_to(self, variant: Any) -> None: ...
    def attempt(self, variant: Any) -> AbstractContextManager[None]: ...


class Coordinator:
    """The interface, and the implementation for a single process, which does nothing."""

    @property
    def is_alone(self) -> bool:
        """Whether this process may add calls of its own choosing."""
        return True

    @property
    def aborts_point(self) -> bool:
        """Whether the current error must abort the whole point, and not only its variant."""
        return False

    @property
    def aborts_run(self) -> bool:
        return False

    def agree(self, *numbers: float) -> list[float]:
        """Each number's maximum over the processes, which then go on at the same moment."""
        return list(numbers)

    def any(self, condition: bool) -> bool:
        return bool(self.agree(condition)[0])

    def sync(self) -> None:
        """Wait for the others, so that none goes on alone into code that may communicate."""

    def start(self, step: str) -> None:
        """`sync`, and check that all are about to measure the same `step`, such as "point 2"."""

    def align(self, point: _AlignedPoint, is_restart: bool) -> None:
        """Before sampling, give the variants the same status and call count everywhere."""

    def check_restart(self) -> None:
        """Raise RestartSampling if more processes have joined during the sampling."""

    def share_interrupt(self, interrupt: KeyboardInterrupt) -> None:
        pass

    # The nested scopes of a measurement. An error that leaves one is raised in all processes.

    def run(self) -> AbstractContextManager[None]:
        return nullcontext()

    def point(self) -> AbstractContextManager[None]:
        return nullcontext()

    def sampling(self) -> AbstractContextManager[None]:
        """In this scope, `agree` and `sync` may raise RestartSampling."""
        return nullcontext()

    def variant(self, index: int, agrees: bool) -> AbstractContextManager[None]:
        """Ends with `agree`, unless the block itself `agrees` as its last step."""
        return nullcontext()

    def calls(self, call_again: Callable[[], Any], count: int = 1) -> AbstractContextManager[None]:
        """Wraps calls of the variant. If one fails, `call_again` unblocks the other processes."""
        return nullcontext()

    def counted(self, loop: _Loop) -> _Loop:
        """The loop to use inside `calls`."""
        return loop

    # Observing how the code communicates.

    def finding_peers(self, undo: Undo) -> AbstractContextManager[None]:
        """Wraps a set-up or a first call."""
        return nullcontext()

    def on_module(self, module: torch.nn.Module) -> None:
        """A module is about to be called for the first time."""

    def watch_compiled_code(self, undo: Undo, models: _Models, notes: list[str]) -> None:
        """Add to `notes` if compiled code communicates where a tree cannot time that."""

    def conditions(self, index: int) -> dict[str, int]:
        """Entries for the environment of a variant's result."""
        return {}


def create(options: Options, variants: int, profilers: Iterable[str]) -> Coordinator:
    """Does not ask for a process group, since the set-up or the code may yet start one."""
    if not distributed.is_available():
        return Coordinator()
    return RankCoordinator(options, _request(options, variants, profilers))


def _request(options: Options, variants: int, profilers: Iterable[str]) -> str:
    """All that decides how often the code runs, and that the ranks do not agree on as they go."""
    counts = [f"{name}={n}" for name in ("number", "repeat") if (n := getattr(options, name))]
    chosen = [name for name in ("once", "compiled", *profilers) if getattr(options, name)]
    return units.listing([units.plural(variants, "variant"), *counts, *chosen], limit=9)


class RankCoordinator(Coordinator):
    """Coordinates the ranks in `group`, and those that the code is seen to communicate with.

    Until there are any it waits for nobody, which lets one rank time something by itself.
    """

    def __init__(self, options: Options, request: str) -> None:
        self._options = options
        self._consensus = consensus = Consensus(options.group, holds_interrupts=not options.once)
        self._peers, consensus.place["request"] = consensus.peers, request
        #: For each variant of the current point, by index.
        self._counters: dict[int, CollectiveCounter]
        self._counters = collections.defaultdict(lambda: CollectiveCounter(consensus))
        self._variant = 0
        #: How many ranks took part in the latest `align`.
        self._aligned_size = 1

    @property
    def is_alone(self) -> bool:
        return self._consensus.size == 1

    @property
    def aborts_point(self) -> bool:
        return self._consensus.scope > FailureScope.VARIANT

    @property
    def aborts_run(self) -> bool:
        return self._consensus.has_ended

    def agree(self, *numbers: float) -> list[float]:
        agreed = self._consensus.maximum(*numbers)
        self._barrier()
        self.check_restart()
        return agreed

    def sync(self) -> None:
        self._consensus.maximum()
        self.check_restart()

    def start(self, step: str) -> None:
        self._consensus.place["point"] = step
        self.sync()

    def align(self, point: _AlignedPoint, is_restart: bool) -> None:
        self._aligned_size = self._consensus.size
        for variant in point.variants:
            own = variant.is_slow, variant.has_each, bool(variant.error), not variant.error
            variant.is_slow, variant.has_each, fails, works = map(bool, self.agree(*own))
            if fails and works:  # It failed before these ranks knew of each other.
                with point.attempt(variant):
                    if variant.error:
                        raise variant.error
        if not (self.is_alone or self._options.once or self.aborts_run) and is_distributed():
            self._choose_barrier_groups(point.used)
        point.budget = self.agree(point.budget)[0]
        for index, variant in enumerate(point.variants):
            if is_restart and point.is_active(variant):
                self._level_calls(point, variant, self._counters[index])

    def _level_calls(self, point: _AlignedPoint, variant: Any, counter: CollectiveCounter) -> None:
        """Have all ranks make equally many calls, so that they next communicate in the same one."""
        most = int(self.agree(counter.calls)[0])
        point.switch_to(variant)
        with point.attempt(variant):
            for _ in range(most - counter.calls):
                variant.prepare()
                variant.code.loop(1)
            counter.calls = most

    def check_restart(self) -> None:
        if self._consensus.is_sampling and self._consensus.size != self._aligned_size:
            raise RestartSampling

    def share_interrupt(self, interrupt: KeyboardInterrupt) -> None:
        self._consensus.share(interrupt, FailureScope.RUN)

    def run(self) -> AbstractContextManager[None]:
        return self._consensus.running()

    @contextlib.contextmanager
    def point(self) -> Iterator[None]:
        try:
            with self._consensus.sharing(FailureScope.POINT):
                yield
                self.sync()
        finally:
            self._consensus.barrier_groups = []  # The next set-up may destroy them.
            self._counters.clear()

    @contextlib.contextmanager
    def sampling(self) -> Iterator[None]:
        try:
            self._consensus.is_sampling = True
            yield
        finally:
            self._consensus.is_sampling = False

    @contextlib.contextmanager
    def variant(self, index: int, agrees: bool) -> Iterator[None]:
        self._variant, self._consensus.place["variant"] = index, f"variant {index + 1}"
        try:
            with self._consensus.sharing(FailureScope.VARIANT):
                yield
                if not agrees:
                    self.agree()
        finally:
            self._consensus.place.pop("variant", None)

    def calls(self, call_again: Callable[[], Any], count: int = 1) -> AbstractContextManager[None]:
        return self._counters[self._variant].counting(count, call_again)

    def counted(self, loop: _Loop) -> _Loop:
        return self._counters[self._variant].counted(loop)

    def finding_peers(self, undo: Undo) -> AbstractContextManager[None]:
        return self._peers.watching_p2p(undo)

    def on_module(self, module: torch.nn.Module) -> None:
        self._peers.on_module(module)

    def watch_compiled_code(self, undo: Undo, models: _Models, notes: list[str]) -> None:
        def communicated() -> None:
            # DDP's own collectives are timed, also in a compiled model.
            modules = (module for _, model in models for module in model.modules())
            if not any(isinstance(m, torch.nn.parallel.DistributedDataParallel) for m in modules):
                notes.append(_WAITING_UNKNOWN)

        self._peers.watch_compiled_code(undo, communicated)

    def conditions(self, index: int) -> dict[str, int]:
        is_shared = self._counters[index].communicates and not self.is_alone
        return {"ranks": self._consensus.size} if is_shared else {}

    def _choose_barrier_groups(self, used: devices.Devices) -> None:
        counts, groups = self._peers.poll(), self._consensus.process_groups()
        places = {name: _device_for(group, used) for name, group in groups.items()}
        numbers: dict[str, float] = {}
        for name, group in groups.items():
            numbers[f"used {name}"] = counts[group.group_name] > 0 or group is self._options.group
            numbers[f"unfit {name}"] = places[name] is None
        agreed = self._consensus.maximum_by_name(numbers)
        self._consensus.barrier_groups = [
            (groups[name], device)
            for name, device in sorted(places.items())
            if device and agreed[f"used {name}"] and not agreed[f"unfit {name}"]
        ]

    def _barrier(self) -> None:
        """Ranks leave a rendezvous at different times, and the next sample would include the lag.

        A collective is safe here: all ranks were at the rendezvous, so none is in the user's.
        """
        if self._consensus.barrier_groups and not self.aborts_run:
            with self._peers.unobserved():
                for group, device in self._consensus.barrier_groups:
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


def check_group(group: object) -> None:
    if group is None:
        return
    if not peers.is_distributed():
        raise UsageError("group needs a distributed job: call init_process_group first.")
    if type(group) is int and group == distributed.GroupMember.NON_GROUP_MEMBER:
        raise UsageError(
            f"Rank {distributed.get_rank()} is not in this group: only its members may pass it."
        )
    if not isinstance(group, distributed.ProcessGroup):
        raise UsageError(
            "group must be a process group, such as torch.distributed.group.WORLD or "
            f"mesh.get_group(name), not {type(group).__name__}."
        )
    try:
        peers.members(group)
    except (ValueError, KeyError, TypeError):  # The last is from torch 2.6.
        raise UsageError("group was destroyed, or is not part of this distributed job.") from None


@contextlib.contextmanager
def refusing_together(group: object) -> Iterator[None]:
    """Wraps the checks of a request. If one fails, the group's other ranks raise on starting."""
    check_group(group)
    try:
        yield
    except Exception as error:
        if group is not None:
            RankGroup(group, lambda: None).cancel(failures.of(error, FailureScope.RUN))
        raise
