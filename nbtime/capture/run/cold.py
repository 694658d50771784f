"""Flushing caches, by rewriting a buffer larger than they are."""

import torch

from nbtime.capture.runtime import devices
from nbtime.capture.runtime.caches import cache_bytes

MAX_BUFFER_BYTES = 2**30


class Flusher:
    def __init__(self, used: devices.Devices) -> None:
        self._buffers = [
            torch.empty(min(2 * cache_bytes(d), MAX_BUFFER_BYTES) // 4, dtype=torch.int32, device=d)
            for d in used.used or [torch.device("cpu")]
        ]

    def __call__(self) -> None:
        for buffer in self._buffers:
            # Adding reads each line. A plain fill may use stores that bypass the cache.
            buffer.add_(1)
