"""Making an interrupt wait for a short piece of nbtime's work that must not be left half done."""

import contextlib
import signal
import threading
import types
from collections.abc import Iterator

from nbtime.capture.runtime.session import Undo


@contextlib.contextmanager
def interrupt_deferred(undo: Undo, only_first: bool = False) -> Iterator[None]:
    """With `only_first`, whoever interrupts again does not have to wait."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    arrivals: list[types.FrameType | None] = []

    def arrive(number: int, frame: types.FrameType | None) -> None:
        arrivals.append(frame)
        if only_first and len(arrivals) > 1:
            handler(number, frame)

    try:
        with undo.scope():
            undo.push(lambda: signal.signal(signal.SIGINT, handler))
            signal.signal(signal.SIGINT, arrive)
            yield
    finally:
        if arrivals:
            handler(signal.SIGINT, arrivals[0])
