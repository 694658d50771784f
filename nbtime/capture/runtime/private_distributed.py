"""The private torch names that keeping ranks in step needs. See private.py."""

from collections.abc import Callable
from typing import Any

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
