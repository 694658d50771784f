"""The most recent result, kept so that a failed save or an interrupt loses nothing."""

from nbtime.results.base import Result

_latest: Result | None = None


def set_last(result: Result) -> None:
    global _latest
    _latest = result


def last() -> Result | None:
    """The latest magic's result, or None before the first.

    A function's result lands here too when it cannot be returned: after a failed save, an
    interrupt, or an error in one variant of a sweep.
    """
    return _latest
