"""The private torch names that keeping ranks in step needs. See private.py."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from nbtime.capture.torch_private.features import Feature, Name

#: The key-value store through which the ranks of the job found each other.
default_store: Callable[[], Any] = Name(
    "torch.distributed.distributed_c10d:_get_default_store", Feature.DISTRIBUTED
).get()
_SOURCE = Name("torch.distributed:Work._source_rank", Feature.DISTRIBUTED).attribute


def sender(work: Any) -> int | None:
    """The group rank that sent a completed receive from any source; None if unknown."""
    try:
        rank: int = getattr(work, _SOURCE)()
    except RuntimeError:
        return None
    return rank if rank >= 0 else None


#: The module of FSDP2's parameter groups, from torch 2.6 on.
_SHARDING = "torch.distributed.fsdp._fully_shard._fsdp_param_group"
_FUNCTIONAL = "torch.distributed._functional_collectives"


def _of_loaded(module: str, cls: str, *methods: str) -> list[Name]:
    """Declare methods without importing their slow module; code that uses it has done so."""

    def owner() -> object:
        return getattr(sys.modules.get(module), cls, None)

    return [Name(f"{module}:{cls}.{method}", owner=owner) for method in methods]


#: The methods that wait for other ranks. On an accelerator only they show it, since the wait is
#: one stream's for another. Where torch lacks one, its time counts as work.
_WAITING = [
    Name(
        "torch.nn.parallel:DistributedDataParallel._distributed_broadcast_coalesced",
        owner=lambda: torch.nn.parallel.DistributedDataParallel,
    ),
    Name("torch.distributed:Reducer._rebuild_buckets"),
    *_of_loaded(_FUNCTIONAL, "AsyncCollectiveTensor", "trigger_wait", "wait"),
    *_of_loaded(_SHARDING, "FSDPParamGroup", "unshard", "wait_for_unshard"),
    *_of_loaded(_SHARDING, "FSDPParamGroup", "post_backward", "finalize_backward"),
]


def waiting_methods() -> list[tuple[type, str]]:
    return [(owner, name.attribute) for name in _WAITING if (owner := name.owner())]
