"""Where copies go when they are too large for RAM: one temporary file.

The operating system keeps the file's pages in RAM while it has room, and writes them out when the
timed code needs the memory. So they never count against a limit on the process or the device.
"""

import collections
import contextlib
import shutil
import tempfile
import threading
from collections.abc import Iterator
from typing import IO

import torch

from nbtime import units
from nbtime.capture.core import scratch
from nbtime.capture.state.files import writers
from nbtime.errors import UsageError

CHUNK_BYTES = 2**21
#: This much of the disk is left to the timed code.
SPARE_BYTES = 2**28


def refusal(reason: str) -> UsageError:
    return UsageError(
        f"{reason} Use --once (once=True) to run the code a single time and keep its effects."
    )


def room_in(folder: str) -> int:
    """How many bytes may be written there."""
    free = shutil.disk_usage(folder).free - SPARE_BYTES
    return min(free, scratch.free_on_host() // 2) if scratch.is_in_memory(folder) else free


class Stored:
    """Bytes in the file. Their place is used again once this object is gone."""

    __slots__ = ("offset", "_free")

    def __init__(self, offset: int, free: list[int]) -> None:
        self.offset, self._free = offset, free

    def __del__(self) -> None:
        self._free.append(self.offset)


class Store:
    """Saves and loads flat tensors of bytes, from any device."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._size = 0
        self._free: dict[int, list[int]] = collections.defaultdict(list)
        self._lock = threading.Lock()
        self._buffer = bytearray()

    def close(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):  # A full disk refuses what is still buffered.
                self._file.close()

    def require(self, nbytes: int) -> None:
        """Raise unless the file or RAM has room for `nbytes` more."""
        if nbytes > max(self._room(), scratch.free_on_host() // 2):
            raise self._no_room(nbytes)

    def _room(self) -> int:
        try:
            return room_in(scratch.temporary_folder())
        except OSError:
            return 0

    def _no_room(self, nbytes: int) -> UsageError:
        return refusal(
            "nbtime has no room, in RAM or in the temporary folder, to back up the "
            f"{units.size(nbytes)} of tensors that it must restore. Set TMPDIR to a larger disk "
            "before Python starts."
        )

    def put(self, data: torch.Tensor) -> Stored | torch.Tensor:
        """A copy in the file, or in RAM if only that has room."""
        nbytes = data.numel()
        with contextlib.suppress(OSError):
            if self._free[nbytes] or nbytes <= self._room():
                return self._write(data)
        if nbytes > scratch.free_on_host() // 2:
            raise self._no_room(nbytes)
        return data.to("cpu", copy=True)

    def _write(self, data: torch.Tensor) -> Stored:
        with self._lock:
            if self._file is None:
                self._buffer = bytearray(CHUNK_BYTES)
                with writers.unwatched():
                    self._file = tempfile.TemporaryFile(dir=scratch.temporary_folder())  # noqa: SIM115
            if not (free := self._free[data.numel()]):
                free.append(self._size)
                self._size += data.numel()
            stored = Stored(free.pop(), free)
            self._file.seek(stored.offset)
            for chunk, staged, view in self._chunks(data):
                staged.copy_(chunk)
                self._file.write(view)
            self._file.flush()
            return stored

    def _chunks(
        self, data: torch.Tensor
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor, memoryview]]:
        """Each chunk of the data, with as much of the buffer as a tensor and as bytes."""
        staged = torch.frombuffer(self._buffer, dtype=torch.uint8)
        for chunk in data.split(CHUNK_BYTES):
            yield chunk, staged[: chunk.numel()], memoryview(self._buffer)[: chunk.numel()]

    def _read(self, stored: Stored, data: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
        assert self._file
        self._file.seek(stored.offset)
        for chunk, staged, view in self._chunks(data):
            self._file.readinto(view)  # type: ignore[attr-defined]
            yield chunk, staged

    def load(self, stored: Stored, into: torch.Tensor) -> None:
        with self._lock:
            for chunk, staged in self._read(stored, into):
                chunk.copy_(staged)

    def equals(self, stored: Stored, data: torch.Tensor) -> bool:
        with self._lock:
            return all(are_equal(chunk.cpu(), staged) for chunk, staged in self._read(stored, data))


def are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.numel() % 8 == 0 and first.storage_offset() % 8 == 0:  # Eight times fewer steps.
        return torch.equal(first.view(torch.int64), second.view(torch.int64))
    return torch.equal(first, second)
