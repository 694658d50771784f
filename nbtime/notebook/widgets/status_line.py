"""Saying what a long measurement is doing, without getting into its times."""

from collections.abc import Callable

from nbtime import units
from nbtime.capture.benchmark.status import Status

#: A point that is done in this time shows nothing. It is more than the default budget.
QUIET_S = 1.5
RECOUNT_S = 1.0


def duration(seconds: float) -> str:
    return f"{max(seconds, 1):.0f} s" if seconds < 90 else f"{seconds / 60:.0f} min"


def sentence(status: Status) -> str:
    if not status.samples:
        return f"{status.doing} …"
    if status.wanted:
        words, bound = f"{status.samples:,} of {units.plural(status.wanted, 'sample')}", "about"
    else:
        words, bound = f"{units.plural(status.samples, 'sample')} so far", "up to"
    return f"{words}, {bound} {duration(status.left_s)} left" if status.left_s else words


class StatusLine:
    """Listens to a point, and has `draw` show a status at once or after a delay in seconds.

    Nothing runs during a call, so a long one can only be announced before it starts.
    """

    def __init__(self, draw: Callable[[Status, float], None], clock: Callable[[], float]) -> None:
        self._draw, self._clock = draw, clock
        self.restart()

    def restart(self) -> None:
        self._start = self._clock()
        self._doing, self._shown = "", self._start - RECOUNT_S

    def __call__(self, status: Status) -> None:
        now = self._clock()
        delay_s = max(self._start + QUIET_S - now, 0.0)
        if status.doing != self._doing:
            # After a quick first call, the samples themselves will soon give a chance to draw.
            is_due = status.samples is None or delay_s < 0.75 * QUIET_S
        else:
            is_due = not delay_s and now - self._shown >= RECOUNT_S
        if is_due:
            self._draw(status, delay_s)
            self._doing = status.doing
            if not delay_s and status.samples != 0:
                self._shown = self._clock()
