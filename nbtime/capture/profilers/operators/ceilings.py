"""Measuring how fast this machine can multiply and copy, once for each set of conditions."""

import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Callable
from typing import Any

import torch

from nbtime.capture.core import devices, scratch
from nbtime.capture.profilers.operators import flops
from nbtime.capture.torch_private import private
from nbtime.results.operators import Operator, OpTable
from nbtime.results.roofline import Ceiling

Clock = Callable[[], float]
#: The product starts this small, since some processors take seconds for a large one in float16.
FIRST_SIDE = 64
#: Its side doubles until one takes this long, or is the largest for the kind of device.
LONG_PRODUCT_S = 0.005
LARGEST_SIDE_ON_CPU, LARGEST_SIDE = 4096, 8192
#: Each of the copy's two buffers is twice the last-level cache, within these limits.
MIN_COPY_BYTES, MAX_COPY_BYTES = 2**25, 2**28
#: The best of several readings counts: as many as fit in this time, within these limits.
READINGS_S, MIN_READINGS, MAX_READINGS = 0.06, 3, 12
#: A reading holds enough calls to last this long, so that waiting for the device is lost in it.
READING_S, MAX_CALLS = 0.002, 64
#: No call is this quick. A clock that says so is not running.
IMPOSSIBLE_CALL_S = 1e-9
#: These have a setting of their own for the precision of float32.
_FILTERS = re.compile(r"conv|rnn|lstm|gru")


def add_to(table: OpTable, clock: Clock) -> None:
    """Give each row the ceiling that it ran under, where its time can be held against one."""
    if private.profiler_is_running():
        return
    ceiling_of = functools.cache(functools.partial(_ceiling, clock))

    def with_ceiling(row: Operator) -> Operator:
        is_timed_there = (row.device != "cpu") == table.kernel_times
        if row.device in (None, "meta") or row.flops_partial or not is_timed_there:
            return row
        dtype = row.dtype if row.flops else None
        ceiling = ceiling_of(row.device, dtype, bool(_FILTERS.search(row.op)))
        return dataclasses.replace(row, ceiling=ceiling)

    table.rows = list(map(with_ceiling, table.rows))


def _ceiling(clock: Clock, name: str, dtype: str | None, is_filter: bool) -> Ceiling | None:
    device = torch.device(name)
    threads = torch.get_num_threads() if device.type == "cpu" else None
    gauge = _Gauge(clock, device, threads)
    if devices.is_capturing(device) or (call_s := _attempt(_call_s, gauge)) is None:
        return None
    if call_s < IMPOSSIBLE_CALL_S:
        return None
    precision = _precision(device, dtype, is_filter)
    as_filter = precision != _precision(device, dtype, is_filter=False)
    return Ceiling(
        device=name,
        dtype=dtype,
        threads=threads,
        precision=precision,
        flops_per_s=_attempt(_flops_per_s, gauge, dtype, precision, as_filter) if dtype else None,
        bytes_per_s=_attempt(_bytes_per_s, gauge),
        call_s=call_s,
    )


def _precision(device: torch.device, dtype: str | None, is_filter: bool) -> str | None:
    """The lower precision that torch's settings allow for this work, if any."""
    backends: Any = torch.backends
    is_cuda = device.type == "cuda"
    if dtype == "float16" and is_cuda and not is_filter:
        is_allowed = getattr(backends.cuda.matmul, "allow_fp16_accumulation", False)
        return "fp16 accumulation" if is_allowed else None
    if dtype not in ("float32", "complex64"):
        return None
    if hasattr(backends, "fp32_precision"):
        filters = backends.cudnn.conv if is_cuda else backends.mkldnn.conv
        products = backends.cuda.matmul if is_cuda else backends.mkldnn.matmul
        setting: str = (filters if is_filter else products).fp32_precision
        return None if setting in ("none", "ieee") else setting
    if is_cuda:  # Before torch 2.9.
        return (
            "tf32" if (backends.cudnn if is_filter else backends.cuda.matmul).allow_tf32 else None
        )
    return "bf16" if torch.get_float32_matmul_precision() == "medium" and not is_filter else None


def _attempt(measure: Callable[..., float], *conditions: Any) -> float | None:
    """A failure is not remembered, since there may be memory to spare next time."""
    try:
        return measure(*conditions)
    except (MemoryError, RuntimeError, TypeError):  # Also a dtype with no plain product.
        return None


@dataclasses.dataclass(frozen=True)
class _Gauge:
    """Times work on one device. It is also the key under which the measurements are kept."""

    clock: Clock
    device: torch.device
    threads: int | None

    def once(self, work: Callable[[], object], calls: int = 1) -> float:
        """Seconds for each call."""
        self._wait()
        start = self.clock()
        for _ in range(calls):
            work()
        self._wait()
        return max(self.clock() - start, 1e-15) / calls

    def best(self, work: Callable[[], object], about_s: float) -> float:
        calls = min(math.ceil(READING_S / about_s), MAX_CALLS)
        readings = min(max(int(READINGS_S / (about_s * calls)), MIN_READINGS), MAX_READINGS)
        return min(self.once(work, calls) for _ in range(readings))

    def _wait(self) -> None:
        if devices.is_accelerator(self.device):
            devices.wait(self.device)


@functools.lru_cache(maxsize=64)
def _call_s(gauge: _Gauge) -> float:
    """What a call costs with next to no work in it."""
    with scratch.workspace(gauge.device):
        work = functools.partial(torch.neg, torch.ones(1, dtype=torch.float32, device=gauge.device))
        return gauge.best(work, about_s=READING_S / MAX_CALLS)


@functools.lru_cache(maxsize=64)
def _bytes_per_s(gauge: _Gauge) -> float:
    nbytes = min(max(2 * devices.cache_bytes(gauge.device), MIN_COPY_BYTES), MAX_COPY_BYTES)
    scratch.require(gauge.device, 2 * nbytes)  # Smaller buffers would measure the cache.
    with scratch.workspace(gauge.device):
        return 2 * nbytes / _copy_s(gauge, nbytes)


def _copy_s(gauge: _Gauge, nbytes: int) -> float:
    source, target = torch.ones(2, nbytes // 4, dtype=torch.float32, device=gauge.device)
    work = functools.partial(target.copy_, source)
    return gauge.best(work, gauge.once(work))


@functools.lru_cache(maxsize=256)
def _flops_per_s(gauge: _Gauge, dtype_name: str, _precision: str | None, as_filter: bool) -> float:
    dtype: torch.dtype = getattr(torch, dtype_name)
    largest = LARGEST_SIDE_ON_CPU if gauge.device.type == "cpu" else LARGEST_SIDE
    each = 2 * (flops.COMPLEX_FACTOR if dtype.is_complex else 1)
    side, best = FIRST_SIDE, 0.0
    with scratch.workspace(gauge.device), contextlib.ExitStack() as stack:
        if torch.amp.is_autocast_available(gauge.device.type):
            stack.enter_context(torch.autocast(gauge.device.type, enabled=False))
        while True:
            scratch.require(gauge.device, 3 * side**2 * dtype.itemsize)
            product_s = _product_s(gauge, side, dtype, as_filter, is_last=side >= largest)
            best = max(best, each * side**3 / product_s)
            if side >= largest or product_s >= LONG_PRODUCT_S:
                return best
            side *= 2


def _product_s(
    gauge: _Gauge, side: int, dtype: torch.dtype, as_filter: bool, is_last: bool
) -> float:
    """On random data, since zeros draw less power and let a device run faster."""
    generator = torch.Generator(gauge.device).manual_seed(0)
    left, right = (
        torch.empty(side, side, dtype=dtype, device=gauge.device).uniform_(
            -1, 1, generator=generator
        )
        for _ in range(2)
    )
    work: Callable[[], object]
    if as_filter:  # The same product, as a 1×1 convolution of channels-last images.
        images = left.view(-1, 8, 8, side).permute(0, 3, 1, 2)
        work = functools.partial(torch.conv2d, images, right.view(side, side, 1, 1))
    else:
        work = functools.partial(torch.mm, left, right.T, out=torch.empty_like(left))
    # The first call also chooses a kernel, and touches new pages.
    about_s = min(gauge.once(work), gauge.once(work))
    if not is_last and about_s < LONG_PRODUCT_S:
        return about_s
    return min(about_s, gauge.best(work, about_s))
