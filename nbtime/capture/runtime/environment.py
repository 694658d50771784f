"""The conditions under which a result was measured."""

import functools
import platform
from datetime import datetime, timezone
from pathlib import Path

import torch

from nbtime.capture.runtime import devices
from nbtime.capture.runtime.values import dtype_name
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
