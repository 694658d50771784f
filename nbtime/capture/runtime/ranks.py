"""Keeping the ranks of a distributed job in step while each is being timed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import distributed

from nbtime.capture.runtime import devices, private


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def _collectives() -> dict[Any, int]:
    if not is_distributed():
        return {}
    private.require(private.Feature.DISTRIBUTED)  # The user's code may have just joined the job.
    return private.collectives_so_far()


class Ranks:
    """Code that communicates must run equally often on every rank, or the job hangs.

    So every decision is made from numbers that all ranks share. Code that does not communicate is
    left alone, which lets one rank time something by itself.
    """

    def __init__(self, used: devices.Devices) -> None:
        self._used = used
        self._before = _collectives()
        self._group: Any = None

    def look(self, modules: Sequence[torch.nn.Module]) -> None:
        """Find out, after the first calls, which process group the code uses."""
        groups = [g for g, count in _collectives().items() if count != self._before.get(g)]
        parallel = torch.nn.parallel.DistributedDataParallel
        groups += [m.process_group for m in modules if isinstance(m, parallel) and m.training]
        self._group = max(groups, key=lambda group: group.size(), default=self._group)

    @property
    def are_several(self) -> bool:
        """Whether the code communicates, so that no rank may add a call of its own."""
        return self._group is not None

    def largest(self, *numbers: float) -> list[float]:
        """Each number's largest value on any rank."""
        if self._group is None:
            return list(numbers)
        on_host = "gloo" in distributed.get_backend(self._group) or not self._used.used
        device = "cpu" if on_host else self._used.used[0]
        shared = torch.tensor(numbers, dtype=torch.float64, device=device)
        distributed.all_reduce(shared, distributed.ReduceOp.MAX, self._group)
        return shared.tolist()
