"""Room for work of nbtime's own on a device, which the user's code must not notice."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from nbtime.capture.runtime import devices, private

HOST_MEMORY = Path("/proc/meminfo")
CONTAINER = Path("/sys/fs/cgroup")


def _number(path: Path, pattern: str) -> int | None:
    try:
        found = re.search(pattern, path.read_text(), re.MULTILINE)
    except OSError:
        return None
    return int(found[1]) if found else None


def _free_on_host() -> list[int]:
    """By each limit that can be read."""
    kibibytes = _number(HOST_MEMORY, r"^MemAvailable:\s+(\d+)")
    limit = _number(CONTAINER / "memory.max", r"^(\d+)")
    held = _number(CONTAINER / "memory.stat", r"^anon (\d+)")
    free = [] if kibibytes is None else [kibibytes * 1024]
    return free if limit is None or held is None else [*free, limit - held]


def require(device: torch.device, nbytes: int) -> None:
    """Raise unless there is room twice over. The host would grant it, and then kill the process."""
    if device.type == "cpu" and any(free < 2 * nbytes for free in _free_on_host()):
        raise MemoryError


@contextlib.contextmanager
def workspace(device: torch.device) -> Iterator[None]:
    """Outside the user's modes. The tensors made inside must be gone by its end."""
    backend = devices.backend(device)
    with private.without_modes(), contextlib.ExitStack() as stack:
        if backend in devices.started_backends():
            stack.enter_context(_allocator_kept(backend, device))
        yield


@contextlib.contextmanager
def _allocator_kept(backend: Any, device: torch.device) -> Iterator[None]:
    try:
        peak, reserved = backend.max_memory_allocated(device), backend.memory_reserved(device)
    except RuntimeError:  # A pluggable allocator keeps no statistics.
        peak = reserved = None
    try:
        yield
    finally:
        if peak is not None and backend.max_memory_allocated(device) > peak:
            # The peak cannot be set, only reached again.
            backend.reset_peak_memory_stats(device)
            missing = max(peak - backend.memory_allocated(device), 0)
            with contextlib.suppress(RuntimeError):
                torch.empty(missing, dtype=torch.uint8, device=device)
        if reserved is not None and backend.memory_reserved(device) > reserved:
            backend.empty_cache()
