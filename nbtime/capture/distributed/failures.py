"""An error on one rank, as the others are told of it."""

import enum
import uuid
from typing import TypedDict

from torch import distributed

from nbtime.errors import RankError, UsageError, one_line


class FailureScope(enum.IntEnum):
    """What an error ends. From RUN on, that is the whole measurement."""

    VARIANT = 1
    POINT = 2
    RUN = 3
    REFUSAL = 4
    INTERRUPT = 5


class RankFailure(TypedDict):
    extent: int
    rank: int
    text: str
    id: str


def new(extent: FailureScope, text: str) -> RankFailure:
    return RankFailure(extent=extent, rank=distributed.get_rank(), text=text, id=uuid.uuid4().hex)


def of(error: BaseException, extent: FailureScope) -> RankFailure:
    who = f"Rank {distributed.get_rank()}"
    if isinstance(error, KeyboardInterrupt):
        return new(FailureScope.INTERRUPT, f"{who} was interrupted.")
    if isinstance(error, UsageError):
        return new(FailureScope.REFUSAL, f"{who} refused: {error}")
    extent = extent if isinstance(error, Exception) else FailureScope.RUN
    return new(extent, f"{who} raised {one_line(error)}")


def gravity(failure: RankFailure) -> tuple[int, int]:
    return failure["extent"], -failure["rank"]


def as_error(failure: RankFailure) -> BaseException:
    kinds: dict[int, type[BaseException]]
    kinds = {FailureScope.INTERRUPT: KeyboardInterrupt, FailureScope.REFUSAL: UsageError}
    return kinds.get(failure["extent"], RankError)(failure["text"])
