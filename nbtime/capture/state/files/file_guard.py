"""Deciding which writes to files are the timed code's, and having those files backed up."""

import contextlib
import io
import os
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterable
from typing import Any

from nbtime.capture.core import objects
from nbtime.capture.core.objects import is_a
from nbtime.capture.core.session import ContextFactory, Undo
from nbtime.capture.hooks.threads import Threads
from nbtime.capture.state.files import writers
from nbtime.capture.state.files.backups import Backups
from nbtime.capture.state.files.writers import Access
from nbtime.capture.state.reach import Reach

#: Caches of compilers and packages: the variables that name them, and their usual places.
_CACHE_VARIABLES = """
TORCHINDUCTOR_CACHE_DIR TRITON_CACHE_DIR TORCH_EXTENSIONS_DIR TORCH_HOME HF_HOME HF_HUB_CACHE
HF_DATASETS_CACHE NUMBA_CACHE_DIR MPLCONFIGDIR PIP_CACHE_DIR PYTHONPYCACHEPREFIX
""".split()
_IN_USER_CACHE = ("huggingface", "torch", "torch_extensions", "matplotlib", "pip", "numba")
#: These modules manage files of their own, on whichever thread.
_MANAGERS = ("logging.handlers", "filelock", "importlib", "torch._inductor", "triton")
#: Seconds to wait at the end for the code's threads, and if one of them was seen to write a file.
TIMEOUT_S, WRITER_TIMEOUT_S = 1.0, 10.0
_OPEN_FILES = (io.TextIOWrapper, io.BufferedRandom, io.BufferedWriter, io.FileIO)


def _is_ignored(path: str) -> bool:
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folders = [
        *filter(None, map(os.environ.get, _CACHE_VARIABLES)),
        *(os.path.join(user_cache, name) for name in _IN_USER_CACHE),
        os.path.expanduser("~/.triton"),
    ]
    # A variable such as TORCH_HOME=. names more than a cache.
    here = os.path.join(os.getcwd(), "")
    caches = (os.path.join(os.path.realpath(folder), "") for folder in folders)
    prefixes = (
        *(cache for cache in caches if not here.startswith(cache)),
        os.path.join(tempfile.gettempdir(), "torchinductor_"),
        *("/proc/", "/sys/"),
    )
    return os.path.join(path, "").startswith(prefixes) or f"{os.sep}__pycache__" in path


def _is_library_managed() -> bool:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if not objects.is_library_file(frame.f_code.co_filename):
            return False
        if str(frame.f_globals.get("__name__")).startswith(_MANAGERS):
            return True
    return False


def _absolute(access: Access) -> str | None:
    action, given, folder = access
    try:
        path = os.fsdecode(given)
        if path.startswith(("/dev/std", "/dev/fd/")):  # It may lead to a file of the shell's.
            return None
        if folder is not None:
            path = os.path.join(os.readlink(f"/proc/self/fd/{folder}"), path)
        if action in ("write", "append"):
            return os.path.realpath(path)
        head, name = os.path.split(path.rstrip(os.sep))
        return os.path.normpath(os.path.join(os.path.realpath(head), name))
    except (TypeError, ValueError, OSError):  # a descriptor or a buffer, or no valid path
        return None


class FileGuard:
    """Backs files up before the code writes them. `paused` stops the clock and takes a lock."""

    def __init__(self, undo: Undo, threads: Threads, paused: ContextFactory) -> None:
        self._patches, self._threads, self._paused = Undo(), threads, paused
        #: Those of the set-up, if there is one, and those of the variants.
        self._layers: list[Backups] = []
        self._thread = threading.get_ident()
        self._channels: list[object] = []
        self._open_files: list[Any] = []
        self._has_seen_another_thread = False
        with contextlib.suppress(OSError):  # Its first call writes a file while it holds a lock.
            tempfile.gettempdir()
        writers.watch(undo, self._before)
        undo.push(self._patches.unwind)

    @property
    def backups(self) -> Backups:
        return self._layers[-1]

    def _patch(self, reaches: list[Reach], namespace: object) -> None:
        """Patch what the user has imported by name."""
        holders = [namespace, sys.modules.get("__main__")]
        holders += [names for reach in reaches for names in reach.namespaces.values()]
        for reach in reaches:
            if any(writers.is_writer(found.value) for found in reach.found.values()):
                holders += [found.value for found in reach.found.values() if not found.is_in_model]
        writers.patch_in(self._patches, holders)

    def start_layer(self, reaches: list[Reach], namespace: object) -> None:
        """Start new backups. Call it before the snapshot, which would see a patch as a change."""
        self._patch(reaches, namespace)
        self._layers.append(Backups())
        self._channels += [channel for reach in reaches for channel in reach.channels]
        values = (found.value for reach in reaches for found in reach.found.values())
        with writers.unwatched():
            for file in (value for value in values if is_a(value, _OPEN_FILES)):
                with contextlib.suppress(OSError, AttributeError, TypeError):
                    if not file.closed and file.writable():
                        self._watch_open_file(file)

    def _watch_open_file(self, file: Any) -> None:
        """Back up a file that is already open, since no patch sees the writes to it."""
        path = _absolute(("write", file.name, None))
        if path is None or not os.path.isfile(path):
            return
        file.flush()
        self._open_files.append(file)
        is_at_end = file.tell() >= os.path.getsize(path) and not file.readable()
        if "a" in file.mode or is_at_end:
            self.backups.note(path)
        else:
            self.backups.keep(path, was_open=True)

    def _is_queue_worker(self) -> bool:
        """Whether the current thread, which was already running, uses a queue of the code's."""
        wanted = {id(channel) for channel in self._channels if hasattr(channel, "put")}
        for frame, _ in traceback.walk_stack(sys._getframe()) if wanted else ():
            if not objects.is_library_file(frame.f_code.co_filename):
                named = [frame.f_globals.get(name) for name in frame.f_code.co_names]
                values = [*named, *objects.local_variables(frame).values()]
                held = (part for value in values for part in objects.attributes(value).values())
                if not wanted.isdisjoint(map(id, [*values, *held])):
                    return True
        return False

    def _before(self, accesses: Iterable[Access]) -> None:
        if not self._layers:
            return
        if not (self._threads.is_followed or self._is_queue_worker()) or _is_library_managed():
            return
        self._has_seen_another_thread |= threading.get_ident() != self._thread
        with self._paused(), writers.unwatched():
            for access in accesses if self._layers else ():
                path, backups = _absolute(access), self.backups
                if path is None or backups.is_kept(path) or _is_ignored(path):
                    continue
                if access[0] == "remove":
                    backups.keep_tree(path)
                elif access[0] in ("write", "replace"):
                    backups.keep(path)
                else:
                    backups.note(path)

    def _flush(self) -> None:
        for file in self._open_files:
            with contextlib.suppress(OSError, ValueError):
                file.flush()

    def reset(self, hides_new_files: bool) -> None:
        """Restore the files to their state after the set-up."""
        with writers.unwatched():
            self._flush()
            if hides_new_files:
                self.backups.hide_new_paths()
            self.backups.restore()

    def wait_for_writers(self) -> None:
        """Wait for the code's threads, or a late checkpoint would overwrite the restored one."""
        seen = self._has_seen_another_thread
        self._threads.wait(WRITER_TIMEOUT_S if seen else TIMEOUT_S, for_daemons=seen)

    def close(self, report: Callable[[Backups], None]) -> None:
        with writers.unwatched():
            self._flush()
            while self._layers:
                self.backups.close()
                report(self.backups)
                self._layers.pop()
        self._channels, self._open_files = [], []
