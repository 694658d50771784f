"""An error on one rank, in the form in which it is sent to the others."""

import enum
import uuid
from typing import TypedDict

from torch import distributed

from nbtime.errors import RankError, UsageError, one_line


class FailureScope(enum.IntEnum):
    """How much an error aborts. From RUN on, that is the whole measurement."""

    VARIANT = 1
    POINT = 2
    RUN = 3
    REFUSAL = 4
    INTERRUPT = 5


class RankFailure(TypedDict):
    scope: int
    rank: int
    text: str
    id: str


def new(scope: FailureScope, text: str) -> RankFailure:
    return RankFailure(scope=scope, rank=distributed.get_rank(), text=text, id=uuid.uuid4().hex)


def of(error: BaseException, scope: FailureScope) -> RankFailure:
    who = f"Rank {distributed.get_rank()}"
    if isinstance(error, KeyboardInterrupt):
        return new(FailureScope.INTERRUPT, f"{who} was interrupted.")
    if isinstance(error, UsageError):
        return new(FailureScope.REFUSAL, f"{who} refused: {error}")
    scope = scope if isinstance(error, Exception) else FailureScope.RUN
    return new(scope, f"{who} raised {one_line(error)}")


def as_error(failure: RankFailure) -> BaseException:
    kinds: dict[int, type[BaseException]]
    kinds = {FailureScope.INTERRUPT: KeyboardInterrupt, FailureScope.REFUSAL: UsageError}
    return kinds.get(failure["scope"], RankError)(failure["text"])
