"""Finding the accelerators that code uses, and waiting for them.

Nothing here starts a driver that the user's code has not started.
"""

import functools
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from nbtime.capture.torch_private import private
from nbtime.errors import UsageError

#: Backends that say whether they have started and count their allocations.
_COUNTING = ("cuda", "xpu")
#: Backends that only record work until a value is needed, so that waiting does not run it.
_DEFERRING = ("xla", "lazy")
_WITHOUT_QUEUE = ("cpu", "meta")
_NAME = re.compile(r"[a-z]+(:\d{1,2})?")
#: A wait for an idle device may take this much longer than the ones that follow it.
_IDLE_WAIT_SPREAD_S = 50e-6
_cuda_streams: dict[tuple[int, int], Any] = {}


def backend(device: torch.device) -> Any:
    return getattr(torch, device.type, None)


def custom_backend_name() -> str:
    """What an out-of-tree backend calls its devices."""
    return torch.device("privateuseone").type


def is_accelerator(device: torch.device) -> bool:
    """Whether a device queues work that nbtime can wait for."""
    if device.type in (*_WITHOUT_QUEUE, *_DEFERRING):
        return False
    return hasattr(backend(device), "synchronize")


def _cannot_wait_for(device: torch.device) -> bool:
    return device.type not in _WITHOUT_QUEUE and not is_accelerator(device)


def _refusal(device: torch.device) -> UsageError:
    return UsageError(
        f"nbtime cannot wait for the device {device}, so it would time only the launch of the "
        "work. End the code with .cpu() on its result, and pass --device cpu (device='cpu')."
    )


def indexed(device: torch.device) -> torch.device:
    if device.type == "cpu" or device.index is not None:
        return device
    current = getattr(backend(device), "current_device", lambda: 0)
    return torch.device(device.type, current())


def parse(name: str | torch.device) -> torch.device:
    """The device a user asked for, if this machine has it."""
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError, ValueError):
        raise UsageError(f"{name!r} is not a device; try cpu, cuda, cuda:1, mps or xpu.") from None
    if device.type == "cpu":
        return device
    if _cannot_wait_for(device):
        raise _refusal(device)
    if not is_accelerator(device) or not backend(device).is_available():
        raise UsageError(f"The device {device} is not available on this machine.")
    count = getattr(backend(device), "device_count", lambda: 1)()
    if (device.index or 0) >= count:
        raise UsageError(f"There is no {device}: this machine has {count} {device.type} device(s).")
    return indexed(device)


def mentioned(words: Iterable[str]) -> set[torch.device]:
    """The devices that code names, for backends whose allocations cannot be counted."""
    uncounted = (_kind(module) for module in started_backends() if not _has_counts(module))
    kinds = ("mps", custom_backend_name(), *uncounted)
    names = {word for word in words if word.startswith(kinds) and _NAME.fullmatch(word)}
    found = (torch.device(name) for name in names if name.partition(":")[0] in kinds)
    return {indexed(d) for d in found if is_accelerator(d) and backend(d).is_available()}


def started_backends() -> list[Any]:
    modules = (getattr(torch, kind) for kind in _COUNTING)
    return [module for module in modules if module.is_initialized()]


def _kind(module: Any) -> str:
    return str(module.__name__.rpartition(".")[2])


def _statistics(module: Any, index: int) -> dict[str, Any] | None:
    try:
        return dict(module.memory_stats(index))
    except RuntimeError:  # A pluggable allocator keeps none.
        return None


def _has_counts(module: Any) -> bool:
    """False with a pluggable allocator or cudaMallocAsync, and before the first allocation."""
    return any(device.type == _kind(module) for device in allocation_counts())


def in_use() -> set[torch.device]:
    """The devices on which the process may have work. Waiting for them starts none."""
    found = set(allocation_counts())
    for module in started_backends():
        index = module.current_device()
        if not _has_counts(module) and (_kind(module) != "cuda" or private.has_cuda_context(index)):
            found.add(torch.device(_kind(module), index))
    return found


def still_working(
    candidates: Iterable[torch.device], clock: Callable[[], float]
) -> set[torch.device]:
    """Synchronize these devices, and return those that took longer than an idle one would."""
    found = set()
    for device in candidates:
        waits = []
        for _ in range(3):
            start = clock()
            wait(device)
            waits.append(clock() - start)
        if waits[0] > 3 * min(waits) + _IDLE_WAIT_SPREAD_S:
            found.add(device)
    return found


def allocation_counts() -> dict[torch.device, int]:
    """How many allocations each device in use has served. Reading them creates no context."""
    counts = {}
    for module in started_backends():
        for index in range(module.device_count()):
            stats = _statistics(module, index) or {}
            nbytes = stats.get("allocated_bytes.all.allocated")
            if served := stats.get("allocation.all.allocated", nbytes):
                counts[torch.device(_kind(module), index)] = served
    return counts


def reserved_bytes(device: torch.device) -> int | None:
    """What the device's caching allocator holds."""
    module = backend(device)
    statistics = _statistics(module, device.index) if module in started_backends() else None
    return (statistics or {}).get("reserved_bytes.all.current")


def wait(device: torch.device) -> None:
    """Wait for all streams of one device, unless that would break the capture of a graph."""
    if is_capturing(device):
        return
    if device.type == "mps":
        torch.mps.synchronize()
    else:
        backend(device).synchronize(device)


def has_events(device: torch.device) -> bool:
    # Timing events can hang on MPS.
    return device.type != "mps" and hasattr(backend(device), "Event")


def new_event(device: torch.device) -> Any:
    return backend(device).Event(enable_timing=True)


def stream_finder(device: torch.device) -> Callable[[], Any]:
    """A quick function that gives the device's current stream."""
    if device.type != "cuda":
        find = getattr(backend(device), "current_stream", None)
        return functools.partial(find, device) if find else lambda: None
    index = device.index

    def current() -> Any:
        # Making a CUDA stream's Python object takes longer than recording an event on it.
        key = index, private.cuda_stream_number(index)
        if key not in _cuda_streams:
            _cuda_streams[key] = torch.cuda.current_stream(device)
        return _cuda_streams[key]

    return current


def record(event: Any, device: torch.device) -> Any:
    event.record(stream_finder(device)())
    return event


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being captured, when events may not be timed or queried."""
    return can_capture(device) and torch.cuda.is_current_stream_capturing()


def is_any_capturing() -> bool:
    """Whether a CUDA graph is being captured, when no operator runs and nothing may be copied."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def hardware_name(device: torch.device) -> str | None:
    name_of = getattr(backend(device), "get_device_name", None)
    return str(name_of(device)) if name_of else None


class Devices:
    """The accelerators that some code is known to use; none means the CPU alone."""

    def __init__(self, chosen: str | torch.device | None = None) -> None:
        self.used: list[torch.device] = []
        #: Devices that the code uses too, but that nbtime has no way to wait for.
        self.unwaitable: set[torch.device] = set()
        self._fixed = False
        if chosen is not None:
            self.add([parse(chosen)])
            self._fixed = True

    def add(self, found: Iterable[torch.device]) -> bool:
        """Add devices, unless the user chose one. Returns whether more are now waited for."""
        unseen = set() if self._fixed else set(found) - set(self.used)
        self.unwaitable.update(filter(_cannot_wait_for, unseen))
        new = list(filter(is_accelerator, unseen))
        self.used = sorted([*self.used, *new], key=str)
        return bool(new)

    def refuse_unwaitable(self) -> None:
        if self.unwaitable:
            raise _refusal(min(self.unwaitable, key=str))

    def wait(self) -> None:
        for device in self.used:
            wait(device)

    @property
    def name(self) -> str:
        return ", ".join(sorted(map(str, [*self.used, *self.unwaitable]))) or "cpu"

    @property
    def with_events(self) -> torch.device | None:
        """The one device in use, if it has a clock of its own."""
        return self.used[0] if len(self.used) == 1 and has_events(self.used[0]) else None


#: Used where the size of the last-level cache cannot be read.
ASSUMED_CACHE_BYTES = 64 * 2**20
#: AMD's GPUs report only their L2, and have a cache of up to this size behind it.
AMD_LAST_CACHE_BYTES = 256 * 2**20
CPU_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")


def cache_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        texts = (path.read_text() for path in CPU_CACHES.glob("index*/size"))
        sizes = (re.match(r"(\d+)([KM])", text) for text in texts)
        known = [int(size[1]) << {"K": 10, "M": 20}[size[2]] for size in sizes if size]
    else:
        read = getattr(backend(device), "get_device_properties", lambda device: None)
        known = [getattr(read(device), n, 0) for n in ("L2_cache_size", "last_level_cache_size")]
        if device.type == "cuda" and torch.version.hip:
            known.append(AMD_LAST_CACHE_BYTES)
    return max(known, default=0) or ASSUMED_CACHE_BYTES
