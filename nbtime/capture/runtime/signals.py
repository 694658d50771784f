"""Making an interrupt wait for a short piece of nbtime's work that must not be left half done."""

import contextlib
import signal
import threading
import types
from collections.abc import Iterator

from nbtime.capture.runtime.session import Undo


@contextlib.contextmanager
def interrupt_deferred(undo: Undo) -> Iterator[None]:
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    arrivals: list[types.FrameType | None] = []
    try:
        with undo.scope():
            undo.push(lambda: signal.signal(signal.SIGINT, handler))
            signal.signal(signal.SIGINT, lambda _, frame: arrivals.append(frame))
            yield
    finally:
        if arrivals:
            handler(signal.SIGINT, arrivals[0])
