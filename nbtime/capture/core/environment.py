"""The conditions under which a result was measured."""

import contextlib
import functools
import platform
from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path

import torch

from nbtime.capture.core import devices
from nbtime.capture.core.objects import dtype_name
from nbtime.results.base import Value
from nbtime.version import __version__


@functools.cache
def _processor() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def describe(used: devices.Devices) -> dict[str, Value | None]:
    names = dict.fromkeys(filter(None, map(devices.hardware_name, used.used)))
    conditions: dict[str, Value | None] = {
        "device": used.name,
        "device_name": (", ".join(names) or None) if used.used else _processor(),
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "nbtime": __version__,
        "system": f"{platform.system()} {platform.machine()}",
        "measured_at": datetime.now(timezone.utc).isoformat(timespec="seconds"),
    }
    for kind in [device.type for device in used.used] or ["cpu"]:
        if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
            conditions["autocast"] = dtype_name(torch.get_autocast_dtype(kind))
    return conditions


class Modes:
    """torch's current modes and defaults, captured so that they can be entered again later."""

    def __init__(self) -> None:
        self._grad, self._inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        self._device, self._dtype = torch.get_default_device(), torch.get_default_dtype()
        self._threads = torch.get_num_threads()
        kinds = ("cpu", "cuda", "xpu", "mps", devices.custom_backend_name())
        self._autocast = {
            k: torch.get_autocast_dtype(k) for k in kinds if torch.is_autocast_enabled(k)
        }

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self._inference))
            stack.enter_context(torch.set_grad_enabled(self._grad))
            if self._device != torch.get_default_device():
                stack.enter_context(self._device)
            for kind, dtype in self._autocast.items():
                stack.enter_context(torch.autocast(kind, dtype))
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(self._dtype)
            if self._threads != torch.get_num_threads():
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(self._threads)
            yield
