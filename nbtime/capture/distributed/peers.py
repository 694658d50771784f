"""Observing which ranks this one communicates with."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import distributed

from nbtime.capture.core.session import Undo
from nbtime.capture.hooks import compiled_regions, patches
from nbtime.capture.torch_private import private, private_distributed

#: A set of global ranks, as a bit mask.
RankSet = int
#: A count of operations for each process group, by its name, which does not keep it alive.
Counts = collections.Counter[str]


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def this_rank() -> RankSet:
    return 1 << distributed.get_rank()


def members(group: Any) -> RankSet:
    if distributed.get_backend(group) == "fake":  # Its other ranks do not exist.
        return this_rank()
    return sum(1 << rank for rank in distributed.get_process_group_ranks(group))


def counted_groups() -> dict[Any, int]:
    if not is_distributed():
        return {}
    private.require(private.Feature.DISTRIBUTED)  # The user's code may have just joined the job.
    return private.collectives_so_far()


def _by_name(counts: dict[Any, int]) -> Counts:
    return collections.Counter({group.group_name: count for group, count in counts.items()})


class PeerDiscovery:
    """Finds this rank's peer sets by watching its communication.

    A peer set is the members of a group that ran a collective, or a sender with its receiver.
    """

    def __init__(self) -> None:
        #: Each peer set with its process group, or with None for a sender and its receiver.
        self.found: dict[RankSet, Any] = {}
        #: The groups with sends or receives, which some backends count as they do collectives.
        self.p2p_groups: set[str] = set()
        #: Increases with any communication, whether or not a backend counts it.
        self.activity = 0
        self._counts: Counts = collections.Counter()
        self._latest = _by_name(counted_groups())
        self._registered: set[str] = set()
        self._watches_p2p = False
        self._from_any_rank: list[tuple[Any, Any]] = []

    def poll(self) -> Counts:
        """Look for new peers. Returns the user's operations so far, by group."""
        for group in self._advance():
            if self._watches_p2p or group.group_name not in self.p2p_groups:
                self._register(group)
        return self._counts.copy()

    def _advance(self) -> list[Any]:
        """Update the counts. Returns the groups that were used since the last update."""
        if not (groups := counted_groups()):
            return []
        latest = _by_name(groups)
        new, self._latest = latest - self._latest, latest
        self._counts += new
        self.activity += new.total()
        return [group for group in groups if group.group_name in new]

    def _register(self, group: Any) -> None:
        if group.group_name not in self._registered:
            self._registered.add(group.group_name)
            self.found[members(group)] = group

    @contextlib.contextmanager
    def unobserved(self) -> Iterator[None]:
        """Leave out the collectives in the block, which are nbtime's own."""
        self.poll()
        yield
        self._latest = _by_name(counted_groups())

    def on_module(self, module: torch.nn.Module) -> None:
        """Register a DDP model's group, which under `no_sync` only a later call would use."""
        is_parallel = isinstance(module, torch.nn.parallel.DistributedDataParallel)
        if is_parallel and module.training and torch.is_grad_enabled() and is_distributed():
            group: Any = module.process_group
            self._register(group)
            if group.group_name not in self._latest:  # Its backend will give no other sign.
                self.activity += 1

    def watch_compiled_code(self, undo: Undo, communicated: Callable[[], None]) -> None:
        """Call `communicated` after each compiled region that started a collective."""
        at_entry: list[int] = []

        def entered() -> None:
            self.poll()
            at_entry.append(self.activity)

        def left() -> None:
            self.poll()
            if at_entry and at_entry.pop() < self.activity:
                communicated()

        if is_distributed():
            compiled_regions.watch(undo, entered, left)

    @contextlib.contextmanager
    def watching_p2p(self, outer: Undo) -> Iterator[None]:
        """Patch send and recv to find their peers. That is too slow for the samples."""
        undo = Undo()  # What the block pushes on the outer one must last.
        with undo.scope():
            if is_distributed():
                outer.push(undo.unwind)
                handlers: dict[tuple[type, str], patches.Handler] = {
                    (distributed.ProcessGroup, name): functools.partial(self._on_p2p, name)
                    for name in ("send", "recv", "recv_anysource")
                }
                patches.PatchSet(eager_only=True).add_methods(handlers).apply(undo)
                undo.set_attribute(self, "_watches_p2p", True)
                undo.push(self._finish_watching)
            yield

    def _on_p2p(
        self, name: str, call: patches.Call, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        self.poll()
        work = call(*args, **kwargs)
        self._advance()
        self.activity += 1
        group = args[0]
        self.p2p_groups.add(group.group_name)
        if name == "recv_anysource":
            self._from_any_rank.append((group, work))
        else:
            peer = args[2] if len(args) > 2 else kwargs.get("dstRank", kwargs.get("srcRank"))
            self._register_pair(group, peer)
        return work

    def _register_pair(self, group: Any, peer: int | None) -> None:
        # A group that torch does not list, or no longer, has no ranks in the job.
        with contextlib.suppress(ValueError):
            if peer is not None:
                pair = this_rank() | 1 << distributed.get_global_rank(group, peer)
                self.found.setdefault(pair & members(group), None)

    def _finish_watching(self) -> None:
        self.poll()
        while self._from_any_rank:
            group, work = self._from_any_rank.pop()
            self._register_pair(group, private_distributed.sender(work))
