"""Choosing further sizes to log for `fit`, until its prediction settles."""

import math
from collections.abc import Sequence

from nbtime.stats import capacity
from nbtime.stats.capacity import Measured

#: Each further size is at most this many times the largest so far, or less while predictions miss.
GROWTH, CAREFUL_GROWTH = 4, 2
#: The last one is this share of the answer, so that a prediction a little too high does no harm.
APPROACH = 0.96
MAX_SIZES = 8
#: A prediction has settled when a further size moves it by less than this share.
SETTLED = 0.01


def next_size(measured: Sequence[Measured], limit: int, room: int) -> int | None:
    """None once there is no need for another, or no `room` for it in bytes."""
    answer = capacity.predicted(measured, limit)
    fitting = [size for size in measured if size.peak <= limit]
    if not (answer and fitting and all(isinstance(size.x, int) for size in measured)):
        return None
    latest = int(fitting[-1].x)
    before = capacity.predicted(measured[:-1], limit) if len(measured) > 2 else None
    is_exact = capacity.is_exact(measured)
    has_settled = len(measured) > 3 and before and is_exact and abs(answer / before - 1) < SETTLED
    if latest >= capacity.NEAR * answer or has_settled:
        return None
    # A prediction that has just fallen may fall as far again.
    most = APPROACH * answer * min(answer / (before or answer), 1)
    most = max(most, min(CAREFUL_GROWTH * latest, (latest + answer) / 2))
    if room < limit:
        most = min(most, capacity.predicted(measured, room) or 0)
    # The code may need multiples of what the user's own sizes have in common.
    unit = math.gcd(*(int(size.x) for size in measured))
    growth = GROWTH if is_exact else CAREFUL_GROWTH
    size = int(min(growth * latest, most)) // unit * unit
    return size if size > latest else None
