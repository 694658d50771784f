"""The errors that nbtime raises, hints on the user's own errors, and ignoring warnings."""

import functools
import warnings
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")


class UsageError(ValueError):
    """nbtime cannot do what was asked. The message says why, in one line."""


class RankError(RuntimeError):
    """Another rank of a distributed job failed. The message names it and quotes its error."""


def add_hint(error: BaseException, hint: str) -> None:
    """Attach a line that tracebacks show under the error (`add_note`, on Python 3.10 too)."""
    notes = vars(error).setdefault("__notes__", [])
    if hint not in notes:
        notes.append(hint)


def one_line(error: BaseException) -> str:
    """The error's type and the first line of its message."""
    lines = str(error).strip().splitlines()
    return type(error).__name__ + (f": {lines[0][:300]}" if lines else "")


def without_warnings(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Make `function` ignore all warnings."""

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        filters = warnings.filters
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return function(*args, **kwargs)
        finally:
            warnings.filters = filters  # An interrupt can skip the exit of `catch_warnings`.

    return call
