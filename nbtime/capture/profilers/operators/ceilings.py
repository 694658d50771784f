"""Measures the roofline's ceilings: this machine's peak FLOP/s and memory bandwidth.

Each is measured once for a device, dtype, precision and thread count, and then cached.
"""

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
#: A reading holds enough calls to last this long, so that the wait for the device is negligible.
READING_S, MAX_CALLS = 0.002, 64
#: No call is this quick. A clock that says so is not running.
IMPOSSIBLE_CALL_S = 1e-9
#: Convolutions and recurrent layers have their own setting for the precision of float32.
_CONV_OR_RNN = re.compile(r"conv|rnn|lstm|gru")


def add_to(table: OpTable, clock: Clock) -> None:
    """Give each row the ceiling that it ran under, if its time was measured on its own device."""
    if private.profiler_is_running():
        return
    ceiling_of = functools.cache(functools.partial(_ceiling, clock))

    def with_ceiling(row: Operator) -> Operator:
        is_timed_there = (row.device != "cpu") == table.kernel_times
        if row.device in (None, "meta") or row.flops_partial or not is_timed_there:
            return row
        dtype = row.dtype if row.flops else None
        ceiling = ceiling_of(row.device, dtype, bool(_CONV_OR_RNN.search(row.op)))
        return dataclasses.replace(row, ceiling=ceiling)

    table.rows = list(map(with_ceiling, table.rows))


def _ceiling(clock: Clock, name: str, dtype: str | None, is_conv: bool) -> Ceiling | None:
    device = torch.device(name)
    threads = torch.get_num_threads() if device.type == "cpu" else None
    timer = _Timer(clock, device, threads)
    call_s = None if devices.is_capturing(device) else _attempt(_call_s, timer)
    if call_s is None or call_s < IMPOSSIBLE_CALL_S:
        return None
    precision = _precision(device, dtype, is_conv)
    as_conv = precision != _precision(device, dtype, is_conv=False)
    return Ceiling(
        device=name,
        dtype=dtype,
        threads=threads,
        precision=precision,
        flops_per_s=_attempt(_flops_per_s, timer, dtype, precision, as_conv) if dtype else None,
        bytes_per_s=_attempt(_bytes_per_s, timer),
        call_s=call_s,
    )


def _precision(device: torch.device, dtype: str | None, is_conv: bool) -> str | None:
    """The lower precision that torch's settings allow for this work, if any."""
    backends: Any = torch.backends
    is_cuda = device.type == "cuda"
    if dtype == "float16" and is_cuda and not is_conv:
        is_allowed = getattr(backends.cuda.matmul, "allow_fp16_accumulation", False)
        return "fp16 accumulation" if is_allowed else None
    if dtype not in ("float32", "complex64"):
        return None
    if hasattr(backends, "fp32_precision"):
        convolutions = backends.cudnn.conv if is_cuda else backends.mkldnn.conv
        products = backends.cuda.matmul if is_cuda else backends.mkldnn.matmul
        setting: str = (convolutions if is_conv else products).fp32_precision
        return None if setting in ("none", "ieee") else setting
    if is_cuda:  # Before torch 2.9.
        return "tf32" if (backends.cudnn if is_conv else backends.cuda.matmul).allow_tf32 else None
    return "bf16" if torch.get_float32_matmul_precision() == "medium" and not is_conv else None


def _attempt(measure: Callable[..., float], *conditions: Any) -> float | None:
    """Measure, or return None. A failure is not cached, as more memory may be free next time."""
    try:
        return measure(*conditions)
    except (MemoryError, RuntimeError, TypeError):  # Also a dtype with no plain product.
        return None


@dataclasses.dataclass(frozen=True)
class _Timer:
    """Times work on one device. It is also the key under which measurements are cached."""

    clock: Clock
    device: torch.device
    threads: int | None

    def once(self, work: Callable[[], object], calls: int = 1) -> float:
        """Take one reading, in seconds per call."""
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
@private.without_modes
def _call_s(timer: _Timer) -> float:
    """The overhead of one operator call, measured on a single element."""
    with scratch.workspace(timer.device):
        work = functools.partial(torch.neg, torch.ones(1, dtype=torch.float32, device=timer.device))
        return timer.best(work, about_s=READING_S / MAX_CALLS)


@functools.lru_cache(maxsize=64)
@private.without_modes
def _bytes_per_s(timer: _Timer) -> float:
    nbytes = min(max(2 * devices.cache_bytes(timer.device), MIN_COPY_BYTES), MAX_COPY_BYTES)
    scratch.require(timer.device, 2 * nbytes)  # Smaller buffers would measure the cache.
    with scratch.workspace(timer.device):
        return 2 * nbytes / _copy_s(timer, nbytes)


def _copy_s(timer: _Timer, nbytes: int) -> float:
    source, target = torch.ones(2, nbytes // 4, dtype=torch.float32, device=timer.device)
    work = functools.partial(target.copy_, source)
    return timer.best(work, timer.once(work))


@functools.lru_cache(maxsize=256)
@private.without_modes
def _flops_per_s(timer: _Timer, dtype_name: str, _precision: str | None, as_conv: bool) -> float:
    dtype: torch.dtype = getattr(torch, dtype_name)
    largest = LARGEST_SIDE_ON_CPU if timer.device.type == "cpu" else LARGEST_SIDE
    each = 2 * (flops.COMPLEX_FACTOR if dtype.is_complex else 1)
    side, best = FIRST_SIDE, 0.0
    with scratch.workspace(timer.device), contextlib.ExitStack() as stack:
        if torch.amp.is_autocast_available(timer.device.type):
            stack.enter_context(torch.autocast(timer.device.type, enabled=False))
        while True:
            scratch.require(timer.device, 3 * side**2 * dtype.itemsize)
            product_s = _product_s(timer, side, dtype, as_conv, is_last=side >= largest)
            best = max(best, each * side**3 / product_s)
            if side >= largest or product_s >= LONG_PRODUCT_S:
                return best
            side *= 2


def _product_s(timer: _Timer, side: int, dtype: torch.dtype, as_conv: bool, is_last: bool) -> float:
    """Time one square matmul. The data is random, as zeros draw less power and run faster."""
    generator = torch.Generator(timer.device).manual_seed(0)
    blanks = (torch.empty(side, side, dtype=dtype, device=timer.device) for _ in range(2))
    left, right = (blank.uniform_(-1, 1, generator=generator) for blank in blanks)
    work: Callable[[], object]
    if as_conv:  # The same product, as a 1×1 convolution of channels-last images.
        images = left.view(-1, 8, 8, side).permute(0, 3, 1, 2)
        work = functools.partial(torch.conv2d, images, right.view(side, side, 1, 1))
    else:
        work = functools.partial(torch.mm, left, right.T, out=torch.empty_like(left))
    # The first call also chooses a kernel, and touches new pages.
    about_s = min(timer.once(work), timer.once(work))
    if not is_last and about_s < LONG_PRODUCT_S:
        return about_s
    return min(about_s, timer.best(work, about_s))
