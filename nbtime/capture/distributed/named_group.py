"""Validating the `group` option, before any code has run."""

import contextlib
from collections.abc import Iterator

from torch import distributed

from nbtime.capture.distributed import failures, peers
from nbtime.capture.distributed.failures import FailureScope
from nbtime.capture.distributed.rank_group import RankGroup
from nbtime.errors import UsageError


def check(group: object) -> None:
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
        raise UsageError("group was destroyed, or is no part of this distributed job.") from None


@contextlib.contextmanager
def refusing_together(group: object) -> Iterator[None]:
    """Wraps the checks of a request. If one fails, the group's other ranks raise on starting."""
    check(group)
    try:
        yield
    except Exception as error:
        if group is not None:
            RankGroup(group, lambda: None).cancel(failures.of(error, FailureScope.RUN))
        raise
