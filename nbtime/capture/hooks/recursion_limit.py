"""Raising the recursion limit while tracing, which adds frames to each module call."""

import sys
import threading

#: A plain module call takes three frames, and a traced one up to this many times as many.
FACTOR = 4
#: Where Python's frames use the C stack, more than this could overflow it.
MAX_LIMIT = 12_000

_lock = threading.RLock()
_users: set[object] = set()
#: The user's recursion limit, and ours.
_limits = [0, 0]


def widen(user: object) -> None:
    with _lock:
        if not _users:
            limit = sys.getrecursionlimit()
            _limits[:] = limit, max(limit, min(limit * FACTOR, MAX_LIMIT))
        _users.add(user)
        if sys.getrecursionlimit() == _limits[0]:
            sys.setrecursionlimit(_limits[1])


def narrow(user: object) -> None:
    """Undo `widen`. Harmless when repeated. A limit that the user has set since then stays."""
    with _lock:
        if _users == {user} and sys.getrecursionlimit() == _limits[1]:
            sys.setrecursionlimit(_limits[0])
        _users.discard(user)
