"""Telling a click that was meant from one that queued up behind it."""

import contextlib
import datetime
from collections.abc import Iterator

from IPython.core.getipython import get_ipython

from nbtime.capture.runtime import session


def _sent_s() -> float | None:
    """When the widget's message that is being handled was sent, by the front end's clock."""
    header = (getattr(get_ipython(), "parent_header", None) or {}).get("header", {})
    date = header.get("date") if header.get("msg_type") == "comm_msg" else None
    return date.timestamp() if isinstance(date, datetime.datetime) else None


class Clicks:
    """Those on one button. Disabling it comes too late for the second of a double click."""

    def __init__(self) -> None:
        self._answered_s: float | None = None

    def is_early(self) -> bool:
        """Whether this one was made before the last was answered."""
        sent_s = _sent_s()
        return sent_s is not None and self._answered_s is not None and sent_s < self._answered_s

    @contextlib.contextmanager
    def answering(self) -> Iterator[None]:
        sent_s, start = _sent_s(), session.clock()
        try:
            yield
        finally:
            self._answered_s = None if sent_s is None else sent_s + session.clock() - start
