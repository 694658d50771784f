"""The size of a device's last-level cache."""

import re
from pathlib import Path

import torch

from nbtime.capture.runtime import devices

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
        read = getattr(devices.backend(device), "get_device_properties", lambda device: None)
        known = [getattr(read(device), n, 0) for n in ("L2_cache_size", "last_level_cache_size")]
        if device.type == "cuda" and torch.version.hip:
            known.append(AMD_LAST_CACHE_BYTES)
    return max(known, default=0) or ASSUMED_CACHE_BYTES
