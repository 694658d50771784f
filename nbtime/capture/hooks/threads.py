"""Following the threads that timed code starts, and the tasks that it submits to thread pools."""

import concurrent.futures
import contextlib
import functools
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from nbtime.capture.core.session import Session
from nbtime.capture.hooks.patches import PatchSet


class _WorkerState(threading.local):
    is_followed = False
    is_submitting = False


class Threads:
    """Tracks the threads that work for the timed code, until the undo scope ends."""

    def __init__(self, session: Session) -> None:
        self.contexts, self._thread = session.worker_contexts, threading.get_ident()
        self._local = _WorkerState()
        self._local.is_followed = True
        self._started: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._futures: weakref.WeakSet[concurrent.futures.Future[Any]] = weakref.WeakSet()
        session.undo.set_attribute(session, "is_on_worker", self._is_on_worker)
        self._patches().apply(session.undo)

    @property
    def is_followed(self) -> bool:
        """Whether the current thread is working for the timed code."""
        return self._local.is_followed

    def _is_on_worker(self) -> bool:
        return self._local.is_followed and threading.get_ident() != self._thread

    def are_busy(self) -> bool:
        """Whether any of the code's threads or tasks is still under way."""
        with contextlib.suppress(RuntimeError):  # Another thread has just added to them.
            is_running = any(thread.is_alive() for thread in self._started)
            return is_running or not all(future.done() for future in self._futures)
        return True

    def wait(self, timeout_s: float, for_daemons: bool) -> None:
        """Wait for the work that the code has left running."""
        deadline = time.monotonic() + timeout_s
        futures, threads = list(self._futures), list(self._started)
        self._futures.clear()
        self._started.clear()
        concurrent.futures.wait([future for future in futures if not future.done()], timeout_s)
        for thread in threads:
            if thread.is_alive() and (for_daemons or not thread.daemon):
                thread.join(max(deadline - time.monotonic(), 0))

    def _run(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            self._local.is_followed = True
            with contextlib.ExitStack() as stack:
                for context in list(self.contexts):
                    stack.enter_context(context())
                return work(*args, **kwargs)
        finally:
            self._local.is_followed = False

    def _patches(self) -> PatchSet:
        start, submit = threading.Thread.start, ThreadPoolExecutor.submit

        def followed_start(thread: threading.Thread) -> None:
            # A pool's workers are followed task by task.
            if self.is_followed and not self._local.is_submitting:
                run, own = thread.run, vars(thread)

                def followed_run() -> None:
                    del own["run"]
                    self._run(run)

                own["run"] = followed_run
                self._started.add(thread)
            start(thread)

        def followed_submit(
            pool: ThreadPoolExecutor, work: Any, /, *args: Any, **kwargs: Any
        ) -> Any:
            if not self.is_followed:
                return submit(pool, work, *args, **kwargs)
            try:
                self._local.is_submitting = True
                future = submit(pool, functools.partial(self._run, work), *args, **kwargs)
            finally:
                self._local.is_submitting = False
            self._futures.add(future)
            return future

        patches = PatchSet().add_attribute(threading.Thread, "start", followed_start)
        return patches.add_attribute(ThreadPoolExecutor, "submit", followed_submit)
