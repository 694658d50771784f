"""Keeping an interrupt until the ranks next meet, so that this one leaves no collective out."""

import signal
import threading
import types
from typing import Any


class HeldInterrupt:
    """Only the first is held. Whoever interrupts again does not want to wait."""

    def __init__(self) -> None:
        self._handler: Any = None
        self.is_waiting = False
        self.was_repeated = False

    def start(self) -> None:
        handler, is_main = signal.getsignal(signal.SIGINT), threading.main_thread()
        if self._handler is None and callable(handler) and threading.current_thread() is is_main:
            self._handler = handler
            signal.signal(signal.SIGINT, self._arrive)

    def _arrive(self, number: int, frame: types.FrameType | None) -> None:
        if self.is_waiting:
            self.is_waiting, self.was_repeated = False, True
            self._handler(number, frame)
        else:
            self.is_waiting = True

    def deliver(self) -> None:
        if self.is_waiting:
            self.is_waiting = False
            self._handler(signal.SIGINT, None)

    def stop(self) -> None:
        """One that is waiting can still be delivered."""
        if self._handler and signal.getsignal(signal.SIGINT) == self._arrive:
            signal.signal(signal.SIGINT, self._handler)
