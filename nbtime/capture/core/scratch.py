"""Free memory, temporary folders, and device workspace that the user's code does not notice."""

import contextlib
import functools
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from nbtime.capture.core import devices

HOST_MEMORY = Path("/proc/meminfo")
CONTAINER = Path("/sys/fs/cgroup")
_PROCESS = Path("/proc/self")
#: Where no limit can be read, as on macOS and Windows, this much RAM is taken to be free.
_ASSUMED_FREE_BYTES = 2**31


def _number(path: Path, pattern: str) -> int | None:
    try:
        found = re.search(pattern, path.read_text(), re.MULTILINE)
    except OSError:
        return None
    return int(found[1]) if found else None


def _free_on_host() -> list[int]:
    """The free bytes under each readable limit: the machine's, container's and process's."""
    available = _number(HOST_MEMORY, r"^MemAvailable:\s+(\d+)")
    free = [] if available is None else [available * 1024]
    for limit_file, limit_pattern, use_file, use_pattern, unit in (
        (CONTAINER / "memory.max", "^", CONTAINER / "memory.stat", "^anon ", 1),
        (_PROCESS / "limits", r"^Max address space\s+", _PROCESS / "status", r"^VmSize:\s+", 1024),
        (_PROCESS / "limits", r"^Max data size\s+", _PROCESS / "status", r"^VmData:\s+", 1024),
    ):
        if (limit := _number(limit_file, limit_pattern + r"(\d+)")) is not None:
            free.append(limit - unit * (_number(use_file, use_pattern + r"(\d+)") or 0))
    return free


def free_on_host() -> int:
    return min(_free_on_host(), default=_ASSUMED_FREE_BYTES)


def free_on(used: list[torch.device]) -> int:
    """The least free memory on any of these accelerators; the host's if there are none."""
    free = []
    for device in used:
        backend = devices.backend(device)
        if hasattr(backend, "mem_get_info"):
            cached = backend.memory_reserved(device) - backend.memory_allocated(device)
            free.append(backend.mem_get_info(device)[0] + cached)
    return min(free, default=free_on_host())


@functools.lru_cache(maxsize=8)
def is_in_memory(folder: str) -> bool:
    """Whether files there take up RAM, as on a tmpfs."""
    try:
        mounts = [line.split()[1:3] for line in (_PROCESS / "mounts").read_text().splitlines()]
    except OSError:
        return False
    path = Path(folder).resolve()
    kinds = {Path(place): kind for place, kind in mounts if path.is_relative_to(place)}
    return bool(kinds) and kinds[max(kinds)] in ("tmpfs", "ramfs")


def temporary_folder() -> str:
    """The system's temporary folder, unless that is in RAM and /var/tmp is on a disk."""
    usual, other = tempfile.gettempdir(), "/var/tmp"
    is_better = is_in_memory(usual) and os.access(other, os.W_OK) and not is_in_memory(other)
    return other if is_better else usual


def require(device: torch.device, nbytes: int) -> None:
    """Raise unless twice `nbytes` is free. The host would overcommit, then kill the process."""
    if device.type == "cpu" and any(free < 2 * nbytes for free in _free_on_host()):
        raise MemoryError


@contextlib.contextmanager
def workspace(device: torch.device) -> Iterator[None]:
    """Restore the allocator's peak and its cache afterwards. Free all tensors made inside."""
    backend = devices.backend(device)
    peak = reserved = None
    if backend in devices.started_backends():
        with contextlib.suppress(RuntimeError):  # A pluggable allocator keeps no statistics.
            reserved = backend.memory_reserved(device)
            peak = backend.max_memory_allocated(device)
    try:
        yield
    finally:
        if peak is not None and backend.max_memory_allocated(device) > peak:
            # The peak cannot be set, only reached again.
            backend.reset_peak_memory_stats(device)
            missing = max(peak - backend.memory_allocated(device), 0)
            with contextlib.suppress(RuntimeError):
                torch.empty(missing, dtype=torch.uint8, device=device)
        if peak is not None and backend.memory_reserved(device) > reserved:
            backend.empty_cache()
