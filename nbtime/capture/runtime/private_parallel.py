"""The private methods in which DDP and FSDP2 wait for other ranks.

On an accelerator only these show the wait, which is one stream's for another. Where torch lacks
one, the collectives inside it are still seen on the host.
"""

import sys

import torch

from nbtime.capture.runtime.features import Name

#: Its place from torch 2.6 on.
_SHARDING = "torch.distributed.fsdp._fully_shard._fsdp_param_group"


def _sharded_group() -> object:
    """Loading FSDP takes long, and code that uses it has done so."""
    return getattr(sys.modules.get(_SHARDING), "FSDPParamGroup", None)


_WAITING = [
    Name(
        "torch.nn.parallel:DistributedDataParallel._distributed_broadcast_coalesced",
        owner=lambda: torch.nn.parallel.DistributedDataParallel,
    ),
    *(
        Name(f"{_SHARDING}:FSDPParamGroup.{method}", owner=_sharded_group)
        for method in ("unshard", "wait_for_unshard", "post_backward")
    ),
]


def waiting_methods() -> list[tuple[type, str]]:
    return [(owner, name.attribute) for name in _WAITING if (owner := name.owner())]
