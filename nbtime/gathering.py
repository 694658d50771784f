"""Sending each rank's result to all the others."""

from typing import Any

import torch
from torch import distributed

from nbtime.analysis import gathering
from nbtime.capture.core import session
from nbtime.capture.distributed import coordinator, peers
from nbtime.errors import UsageError
from nbtime.results.sweep import Sweep
from nbtime.results.tree_sweep import TreeSweep


def _payload(result: object, rank_count: int) -> Sweep | TreeSweep | str:
    """What a rank sends: its result, or an error text, so that all raise and none waits."""
    if isinstance(result, torch.nn.Module):
        return "gave a model; for a decorated one, write gather(nbtime.tree(model))"
    if not isinstance(result, gathering.Gatherable):
        name = type(result).__name__
        article = "an" if name[0].lower() in "aeiou" else "a"
        return f"gave {article} {name}; gather takes timings, trees and their sweeps"
    if isinstance(result, Sweep | TreeSweep) and result.rank_axis:
        return "gave a result that has been gathered already"
    return gathering.as_sweep(result, rank_count)


def _members(group: Any) -> list[int]:
    coordinator.check_group(group)
    if not peers.is_distributed():
        return [0]
    return distributed.get_process_group_ranks(group or distributed.group.WORLD)


def gather(result: gathering.Gatherable, group: Any = None) -> Sweep | TreeSweep:
    """One result with every rank's, on each of them. All ranks of the group must call it.

    Its axis `dist_rank` holds the rank, and `.findings` the stragglers. Outside a distributed job
    there is one rank.

    Args:
        result: this rank's timing, module tree, or sweep of either
        group: the process group; by default the whole job
    """
    members = _members(group)
    payloads: list[Any] = [_payload(result, len(members))] * len(members)
    with session.without_collection(session.Undo()):
        if len(members) > 1:
            distributed.all_gather_object(payloads, payloads[0], group)
        by_rank = dict(sorted(zip(members, payloads, strict=True)))
        for rank, payload in by_rank.items():
            if isinstance(payload, str):
                raise UsageError(f"Cannot gather: rank {rank} {payload}.")
        return gathering.join(by_rank)
