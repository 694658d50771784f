"""Progress reports: what a measurement is about to do."""

from collections.abc import Callable
from typing import NamedTuple


class Status(NamedTuple):
    #: Such as "running the first call".
    doing: str
    #: While sampling: the finished rounds, and how many were asked for.
    samples: int | None = None
    wanted: int | None = None
    #: An estimate if a count was asked for, and otherwise what remains of the budget.
    left_s: float | None = None


#: Called only outside timed spans, and with the session's clock stopped.
Listener = Callable[[Status], None]
