"""Copies of the files that timed code is about to overwrite or delete, and restoring them."""

import contextlib
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

from nbtime import units
from nbtime.capture.core import scratch
from nbtime.capture.state import store

#: The most that is kept of the files that one point overwrites or deletes.
MAX_BYTES = 4 * 2**30
_BLOCK_BYTES = 2**20


def _status(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except (OSError, ValueError):
        return None


@dataclass
class _Entry:
    """What was at a path before the code touched it."""

    #: None if nothing was.
    status: os.stat_result | None
    #: Where a file's content is kept, or where a symbolic link pointed. None while the code has
    #: only appended to it.
    kept: str | None = None
    #: Whether it was open already, so that only its content can show what was done to it.
    was_open: bool = False
    #: Where a new file was moved so that the next call can make it again.
    moved_to: str | None = None
    is_of_a_first_call: bool = False


def _tree(path: str) -> Iterator[str]:
    yield path
    if not os.path.islink(path):
        for folder, subfolders, files in os.walk(path):
            yield from (os.path.join(folder, name) for name in (*subfolders, *files))


def _copy_content(source: str, target: str, nbytes: int) -> None:
    with open(source, "rb") as reader, open(target, "wb") as writer:
        shutil.copyfileobj(reader, writer, _BLOCK_BYTES)
        writer.truncate(nbytes)


def _starts_with(path: str, other: str) -> bool:
    with open(path, "rb") as whole, open(other, "rb") as start:
        blocks = iter(lambda: start.read(_BLOCK_BYTES), b"")
        return all(whole.read(len(block)) == block for block in blocks)


class Backups:
    """Backups by absolute path. The copies are named files, so they outlive a killed process."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._folder: str | None = None
        self._room = MAX_BYTES
        #: The files that could not be restored, each with the path of its copy.
        self.lost: dict[str, str] = {}

    def __bool__(self) -> bool:
        return bool(self._entries)

    def note(self, path: str) -> None:
        """Record a path's status before it is created or appended to."""
        if path not in self._entries:
            self._entries[path] = _Entry(_status(path))

    def is_kept(self, path: str) -> bool:
        entry = self._entries.get(path)
        return entry is not None and (entry.status is None or entry.kept is not None)

    def keep_tree(self, path: str) -> None:
        """Back up a file or a whole folder before it is deleted, moved or replaced."""
        self._keep(list(_tree(path)))

    def keep(self, path: str, was_open: bool = False) -> None:
        """Back up a file before it is overwritten."""
        self._keep([path])
        self._entries[path].was_open = was_open

    def _keep(self, paths: list[str]) -> None:
        files = {}
        for path in paths:
            self.note(path)
            entry = self._entries[path]
            if self._is_in_new_folder(path):
                entry.status = None
            if entry.status and entry.kept is None:
                if stat.S_ISLNK(entry.status.st_mode):
                    entry.kept = os.readlink(path)
                elif stat.S_ISREG(entry.status.st_mode):
                    files[path] = entry.status.st_size
        if (nbytes := sum(files.values())) > self._room:
            raise store.refusal(
                f"Stopped before the code could overwrite or delete {paths[0]} "
                f"({units.size(nbytes)}): nbtime can restore at most {units.size(MAX_BYTES)} of "
                "files."
            )
        for path, size in files.items():
            self._copy(path, size)

    def _is_in_new_folder(self, path: str) -> bool:
        while (folder := os.path.dirname(path)) != path:
            if (entry := self._entries.get(path := folder)) and entry.status is None:
                return True
        return False

    def _place_for(self, path: str) -> str:
        if self._folder is None:
            self._folder = tempfile.mkdtemp(prefix="nbtime-backup-", dir=scratch.temporary_folder())
        place = os.path.join(self._folder, os.path.splitdrive(path)[1].lstrip(os.sep))
        os.makedirs(os.path.dirname(place), exist_ok=True)
        return place

    def _copy(self, path: str, nbytes: int) -> None:
        try:
            if nbytes > max(store.room_in(scratch.temporary_folder()), _BLOCK_BYTES):
                raise OSError(0, "the temporary folder has no room")
            _copy_content(path, place := self._place_for(path), nbytes)
        except OSError as error:
            raise store.refusal(
                f"Stopped before the code could overwrite or delete {path}: nbtime could not back "
                f"it up ({error.strerror})."
            ) from None
        self._entries[path].kept = place
        self._room -= nbytes

    def has_deleted(self) -> bool:
        return any(one.status and not _status(path) for path, one in self._entries.items())

    def new_paths(self) -> list[str]:
        """The paths that the code created, without those inside a new folder."""
        new = (path for path, entry in self._entries.items() if entry.status is None)
        return [path for path in new if _status(path) and not self._is_in_new_folder(path)]

    def appended_paths(self) -> list[str]:
        """The files that have grown. Call it after `restore`."""
        pairs = ((path, entry.status, _status(path)) for path, entry in self._entries.items())
        return [
            path
            for path, then, now in pairs
            if then and now and stat.S_ISREG(now.st_mode) and now.st_size > then.st_size
        ]

    def first_call_ends(self) -> None:
        for entry in self._entries.values():
            entry.is_of_a_first_call = True

    def hide_new_paths(self) -> None:
        """Remove new paths. A first call's are only moved away, and `close` brings them back."""
        for path in self.new_paths():
            if (entry := self._entries[path]).is_of_a_first_call:
                entry.moved_to = self._place_for(f"{os.sep}new{path}")
                _remove(entry.moved_to)
                shutil.move(path, entry.moved_to)
            else:
                _remove(path)

    def restore(self) -> None:
        for path in sorted(self._entries):  # A folder comes before what is in it.
            entry = self._entries[path]
            try:
                if entry.status:
                    _restore(path, entry, entry.status)
                self.lost.pop(path, None)
            except OSError:
                self.lost[path] = entry.kept or path

    def close(self) -> None:
        self.restore()
        for path, entry in self._entries.items():
            if entry.moved_to and _status(entry.moved_to) and not _status(path):
                try:
                    shutil.move(entry.moved_to, path)
                except OSError:
                    self.lost[path] = entry.moved_to
        if self._folder and not self.lost:
            for entry in self._entries.values():
                entry.kept = None  # An interrupt has this run again.
            shutil.rmtree(self._folder, ignore_errors=True)


def _remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    else:
        with contextlib.suppress(FileNotFoundError):
            os.remove(path)


def _restore(path: str, entry: _Entry, then: os.stat_result) -> None:
    now = _status(path)
    if stat.S_ISDIR(then.st_mode):
        if not (now and stat.S_ISDIR(now.st_mode)):
            _remove(path)
            os.makedirs(path)
            os.chmod(path, stat.S_IMODE(then.st_mode))
    elif entry.kept is None:
        return
    elif stat.S_ISLNK(then.st_mode):
        if not (os.path.islink(path) and os.readlink(path) == entry.kept):
            _remove(path)
            os.symlink(entry.kept, path)
    else:
        is_same_file = now and stat.S_ISREG(now.st_mode) and now.st_ino == then.st_ino
        # Times of modification are too coarse to show that a file is unchanged.
        may_be_intact = now and is_same_file and (entry.was_open or now.st_size == then.st_size)
        if not (may_be_intact and _starts_with(path, entry.kept)):
            if not is_same_file:  # Otherwise in place, for its hard links and open handles.
                _remove(path)
                os.makedirs(os.path.dirname(path), exist_ok=True)
            _copy_content(entry.kept, path, then.st_size)
        elif entry.was_open:
            return
        with contextlib.suppress(PermissionError):  # Only its owner may set these.
            os.chmod(path, stat.S_IMODE(then.st_mode))
            os.utime(path, ns=(then.st_atime_ns, then.st_mtime_ns))
