"""An error on one rank, as the others are told of it."""

import enum
import uuid
from typing import TypedDict

from torch import distributed

from nbtime.errors import RankError, UsageError, one_line


class Extent(enum.IntEnum):
    """What an error ends. From RUN on, that is the whole measurement."""

    VARIANT = 1
    POINT = 2
    RUN = 3
    REFUSAL = 4
    INTERRUPT = 5


class Trouble(TypedDict):
    extent: int
    rank: int
    text: str
    id: str


def new(extent: Extent, text: str) -> Trouble:
    return Trouble(extent=extent, rank=distributed.get_rank(), text=text, id=uuid.uuid4().hex)


def of(error: BaseException, extent: Extent) -> Trouble:
    who = f"Rank {distributed.get_rank()}"
    if isinstance(error, KeyboardInterrupt):
        return new(Extent.INTERRUPT, f"{who} was interrupted.")
    if isinstance(error, UsageError):
        return new(Extent.REFUSAL, f"{who} refused: {error}")
    extent = extent if isinstance(error, Exception) else Extent.RUN
    return new(extent, f"{who} raised {one_line(error)}")


def gravity(trouble: Trouble) -> tuple[int, int]:
    return trouble["extent"], -trouble["rank"]


def as_error(trouble: Trouble) -> BaseException:
    kinds: dict[int, type[BaseException]]
    kinds = {Extent.INTERRUPT: KeyboardInterrupt, Extent.REFUSAL: UsageError}
    return kinds.get(trouble["extent"], RankError)(trouble["text"])
