"""The errors that nbtime raises, and hints on the user's own errors."""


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
