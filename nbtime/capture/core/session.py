"""The measuring session (its lock and clock), and `Undo`, which reverts what it changed."""

import contextlib
import functools
import gc
import os
import signal
import sys
import threading
import time
import traceback
import types
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, TypeVar

from nbtime.errors import UsageError
from nbtime.notes import Note

#: Read each time a session or a decoration starts, so that tests can put their own here.
clock: Callable[[], float] = time.perf_counter

ContextFactory = Callable[[], contextlib.AbstractContextManager[object]]
_T = TypeVar("_T")
_ABSENT = object()
_lock = threading.RLock()
_thread = threading.local()
#: This many new objects take a noticeable time to scan for garbage.
MANY_OBJECTS = 20_000


class _Removal(functools.partial[object]):
    """Marks a step that was pushed by `push_hook`."""


class Undo:
    """A stack of steps that revert changes.

    Push a step before making its change, and write it so that it is harmless when the change was
    never made or is already undone: an interrupt may land anywhere, and the step then runs again.
    """

    def __init__(self) -> None:
        self._steps: list[Callable[[], object]] = []
        _stacks.add(self)

    def push(self, step: Callable[[], object]) -> None:
        self._steps.append(step)

    def push_hook(self, remove: Callable[[], object]) -> None:
        """Push a step that removes a hook or a patch. It also runs at once in a forked child."""
        self._steps.append(_Removal(remove))

    def remove_hooks(self) -> None:
        for step in reversed(self._steps.copy()):
            if isinstance(step, _Removal):
                step()

    def keep_item(self, mapping: MutableMapping[Any, Any], key: object) -> None:
        """Restore `mapping[key]` later, or remove it if it is not there now."""
        old = mapping.get(key, _ABSENT)
        self.push(lambda: mapping.pop(key, None) if old is _ABSENT else mapping.update({key: old}))

    def set_item(self, mapping: MutableMapping[Any, Any], key: object, value: object) -> None:
        self.keep_item(mapping, key)
        mapping[key] = value

    def set_attribute(self, owner: object, name: str, value: object) -> None:
        old = getattr(owner, name)
        self.push_hook(lambda: setattr(owner, name, old))
        setattr(owner, name, value)

    def add_to(self, items: list[Any], item: object) -> None:
        self.push_hook(lambda: items.remove(item) if item in items else None)
        items.append(item)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Undo, on leaving, whatever was pushed inside."""
        height = len(self._steps)
        try:
            yield
        finally:
            self.unwind(height)

    def unwind(self, height: int = 0) -> None:
        """Run every step above `height`. A failure or interrupt is raised once all have run."""
        failure: BaseException | None = None
        while len(self._steps) > height:
            try:
                self._steps[-1]()
                self._steps.pop()
            except KeyboardInterrupt as interrupt:
                failure = interrupt
            except Exception as error:
                failure = failure or error
                self._steps.pop()
        if failure:
            raise failure


_stacks: weakref.WeakSet[Undo] = weakref.WeakSet()


def _after_fork() -> None:
    """Remove nbtime's hooks in a forked DataLoader worker: they use CUDA, which it cannot."""
    for stack in list(_stacks):
        stack.remove_hooks()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def is_measuring() -> bool:
    """Whether this thread has a session open."""
    return bool(getattr(_thread, "measuring", False))


@contextlib.contextmanager
def without_collection(undo: Undo) -> Iterator[None]:
    """Disable garbage collection while making many objects that all stay alive."""
    with undo.scope():
        if gc.isenabled():
            undo.push(gc.enable)
            gc.disable()
        yield
        if gc.get_count()[0] > MANY_OBJECTS and not gc.get_freeze_count():
            # They join the oldest generation at once. Otherwise they would be scanned three times
            # on the way, in the middle of the user's code.
            undo.push(gc.unfreeze)
            gc.freeze()


def current_frames() -> dict[int, types.FrameType]:
    """Each thread's frame. Before Python 3.12, a collection in the middle of this can deadlock."""
    if not gc.isenabled():
        return sys._current_frames()
    try:
        gc.disable()
        return sys._current_frames()
    finally:
        gc.enable()


class Session:
    """The measurement of one point: the only one in the process, with a clock it can pause."""

    def __init__(self) -> None:
        self.undo = Undo()
        self.clock = clock
        self.paused_s = 0.0
        #: What could not be restored. Known once the undo steps have run.
        self.notes: list[Note] = []
        self._pausing = False
        #: Whether the code has work under way elsewhere, which a pause would give a head start.
        self.is_busy_elsewhere: Callable[[], bool] = bool
        #: Whether this is a thread that the code started or submitted to.
        self.is_on_worker: Callable[[], bool] = bool
        #: Each is entered on such a thread, around the whole of its work or one task.
        self.worker_contexts: list[ContextFactory] = []
        #: Entered around each pause, so that a tracer can stop its own counters.
        self.on_pause: ContextFactory = contextlib.nullcontext

    def open(self) -> None:
        if is_measuring():
            text = "nbtime is already measuring: one measurement cannot run inside another."
            raise UsageError(text)
        self.undo.push(_release)
        _lock.acquire()
        _thread.measuring = True

    def without_collection(self) -> contextlib.AbstractContextManager[None]:
        return without_collection(self.undo)

    def now(self) -> float:
        """The time, less what nbtime has spent on pauses."""
        return self.clock() - self.paused_s

    @contextlib.contextmanager
    def pause(self) -> Iterator[None]:
        """Keep nbtime's own work, done in the middle of the user's code, out of every time."""
        if self._pausing or self.is_on_worker():  # The measuring thread goes on meanwhile.
            yield
            return
        with self.on_pause():
            start, stops_clock = self.clock(), not self.is_busy_elsewhere()
            try:
                self._pausing = True
                yield
            finally:
                self._pausing = False
                self.paused_s += (self.clock() - start) * stops_clock


def _release() -> None:
    _thread.measuring = False
    with contextlib.suppress(RuntimeError):
        _lock.release()


def _with_room_for_frames(body: Callable[[Session], _T], session: Session) -> _T:
    """Call `body` in a block of Python's frame stack that no ordinary code will outgrow.

    From Python 3.11 on, a call that crosses the end of a 16 kB block maps a new one, and frees it
    on return. Where that happens depends on nbtime's own frames, and it can triple a model's time.
    This function's frame is made so large that Python gives it a block of twice its size.
    """
    return body(session)


_with_room_for_frames.__code__ = _with_room_for_frames.__code__.replace(co_stacksize=2**15)


def run(body: Callable[[Session], _T]) -> _T:
    """Call `body` as the only measurement in this process, then undo all that it changed."""
    session = Session()
    try:
        try:
            session.open()
            return _with_room_for_frames(body, session)
        finally:
            session.undo.unwind()
    finally:
        # An interrupt can land just before the first unwinding starts.
        session.undo.unwind()


def finish_contexts(interrupt: KeyboardInterrupt) -> None:
    """Run the cleanup of a `contextmanager` that was interrupted as it was entered or exited.

    Its generator stays suspended for as long as the traceback refers to it.
    """
    for frame, _ in traceback.walk_tb(interrupt.__traceback__):
        if frame.f_globals is vars(contextlib):
            with contextlib.suppress(Exception):  # Other frames of that module have no generator.
                frame.f_locals["self"].gen.close()


@contextlib.contextmanager
def interrupt_deferred(undo: Undo, only_first: bool = False) -> Iterator[None]:
    """Delay Ctrl-C until the block ends. With `only_first`, a second one acts at once."""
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
