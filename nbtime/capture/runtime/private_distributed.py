"""The private torch names that keeping ranks in step needs. See private.py."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from nbtime.capture.runtime.features import Feature, Name

#: The key-value store through which the ranks of the job found each other.
default_store: Callable[[], Any] = Name(
    "torch.distributed.distributed_c10d:_get_default_store", Feature.DISTRIBUTED
).get()
_SOURCE = Name("torch.distributed:Work._source_rank", Feature.DISTRIBUTED).attribute


def sender(work: Any) -> int | None:
    """The rank in its group that a finished receive from any rank came from."""
    try:
        rank: int = getattr(work, _SOURCE)()
    except RuntimeError:
        return None
    return rank if rank >= 0 else None


#: Its place from torch 2.6 on.
_SHARDING = "torch.distributed.fsdp._fully_shard._fsdp_param_group"


def _sharded_group() -> object:
    """Loading FSDP takes long, and code that uses it has done so."""
    return getattr(sys.modules.get(_SHARDING), "FSDPParamGroup", None)


#: On an accelerator only these methods show a wait for other ranks, which is one stream's for
#: another. Where torch lacks one, the collectives inside it are still seen on the host.
_WAITING = [
    Name(
        "torch.nn.parallel:DistributedDataParallel._distributed_broadcast_coalesced",
        owner=lambda: torch.nn.parallel.DistributedDataParallel,
    ),
    *(
        Name(f"{_SHARDING}:FSDPParamGroup.{method}", owner=_sharded_group)
        for method in ("unshard", "wait_for_unshard", "post_backward", "finalize_backward")
    ),
]


def waiting_methods() -> list[tuple[type, str]]:
    return [(owner, name.attribute) for name in _WAITING if (owner := name.owner())]
