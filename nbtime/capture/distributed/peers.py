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

#: Some ranks of the job, with a bit for each.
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
    """A link is the members of a group that ran a collective, or a sender with its receiver."""

    def __init__(self) -> None:
        #: Each link, with its group unless it is only a pair within one.
        self.found: dict[RankSet, Any] = {}
        #: The groups with sends or receives, which some backends count as they do collectives.
        self.with_pairs: set[str] = set()
        #: Goes up with each sign of communication, counted by a backend or not.
        self.signs = 0
        self._counts: Counts = collections.Counter()
        self._latest = _by_name(counted_groups())
        self._linked: set[str] = set()
        self._hears_pairs = False
        self._from_any_rank: list[tuple[Any, Any]] = []

    def look(self) -> Counts:
        """Find new links. Returns the operations of the user's code so far."""
        for group in self._advance():
            if self._hears_pairs or group.group_name not in self.with_pairs:
                self._link(group)
        return self._counts.copy()

    def _advance(self) -> list[Any]:
        """Returns the groups that were used since the last time."""
        if not (groups := counted_groups()):
            return []
        latest = _by_name(groups)
        new, self._latest = latest - self._latest, latest
        self._counts += new
        self.signs += new.total()
        return [group for group in groups if group.group_name in new]

    def _link(self, group: Any) -> None:
        if group.group_name not in self._linked:
            self._linked.add(group.group_name)
            self.found[members(group)] = group

    @contextlib.contextmanager
    def unobserved(self) -> Iterator[None]:
        """Round nbtime's own collectives."""
        self.look()
        yield
        self._latest = _by_name(counted_groups())

    def meet(self, module: torch.nn.Module) -> None:
        """Under `no_sync`, a model that is about to be called communicates only in a later call."""
        is_parallel = isinstance(module, torch.nn.parallel.DistributedDataParallel)
        if is_parallel and module.training and torch.is_grad_enabled() and is_distributed():
            group: Any = module.process_group
            self._link(group)
            if group.group_name not in self._latest:  # Its backend will give no other sign.
                self.signs += 1

    def watch_compiled_code(self, undo: Undo, communicated: Callable[[], None]) -> None:
        """Be told when a stretch of compiled code has started a collective."""
        signs: list[int] = []

        def entered() -> None:
            self.look()
            signs.append(self.signs)

        def left() -> None:
            self.look()
            if signs and signs.pop() < self.signs:
                communicated()

        if is_distributed():
            compiled_regions.watch(undo, entered, left)

    @contextlib.contextmanager
    def hearing_pairs(self, outer: Undo) -> Iterator[None]:
        """Hear each send and receive, as would slow the repeats."""
        undo = Undo()  # What the block pushes on the outer one must last.
        with undo.scope():
            if is_distributed():
                outer.push(undo.unwind)
                routes: dict[tuple[type, str], patches.Route] = {
                    (distributed.ProcessGroup, name): functools.partial(self._pair, name)
                    for name in ("send", "recv", "recv_anysource")
                }
                patches.take_methods(undo, routes)
                undo.set_attribute(self, "_hears_pairs", True)
                undo.push(self._finish_hearing)
            yield

    def _pair(
        self, name: str, call: patches.Call, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        self.look()
        work = call(*args, **kwargs)
        self._advance()
        self.signs += 1
        group = args[0]
        self.with_pairs.add(group.group_name)
        if name == "recv_anysource":
            self._from_any_rank.append((group, work))
        else:
            peer = args[2] if len(args) > 2 else kwargs.get("dstRank", kwargs.get("srcRank"))
            self._link_pair(group, peer)
        return work

    def _link_pair(self, group: Any, peer: int | None) -> None:
        # A group that torch does not list, or no longer, has no ranks in the job.
        with contextlib.suppress(ValueError):
            if peer is not None:
                pair = this_rank() | 1 << distributed.get_global_rank(group, peer)
                self.found.setdefault(pair & members(group), None)

    def _finish_hearing(self) -> None:
        self.look()
        while self._from_any_rank:
            group, work = self._from_any_rank.pop()
            self._link_pair(group, private_distributed.sender(work))
