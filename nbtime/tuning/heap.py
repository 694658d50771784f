"""Timing code with and without the page faults that glibc's `malloc` causes.

By default `malloc` returns freed memory at the top of its heap to the system, and the next call
faults it in again. How often depends on all that the process has allocated before, so the same
step can take 5 ms in one process and 13 ms in another. Two `mallopt` settings end that, but they
cannot be undone. The search therefore gets their effect from a large free block inside the heap.
"""

import contextlib
import ctypes
import functools
import os
import platform
import sys
from collections.abc import Callable, Iterator, Sequence

from nbtime.capture.core import scratch
from nbtime.capture.core.session import Undo
from nbtime.results.tuning import REUSE
from nbtime.tuning.edits import Edit

if sys.platform == "linux":
    import resource

#: Just under the least size that `malloc` maps by itself, outside the heap.
BLOCK = 120 * 2**10
#: Free blocks are taken in pieces of these sizes. Each piece touches a page, which slows a fork.
PIECES = (2**24, 2**20, BLOCK)
#: The memory to keep for reuse, and the most of the free memory that this may be.
MAX_KEPT, MAX_SHARE = 2**30, 1 / 4
#: With default settings, less than this stays free at the top of the heap.
MAX_TOP = 2**27
#: The first with `mallinfo2`.
MIN_GLIBC = (2, 33)
#: What `--skip` calls all this.
NAME = "malloc"
#: The power of two for the highest mmap threshold that `malloc` reaches by itself. Larger tensors
#: use the spare memory but never grow the heap, which small ones would keep from shrinking.
THRESHOLD_POWER = 25
_CODE = """\
if libc_ver()[0] == "glibc":
    CDLL(None).mallopt(-2, 2**{power})  # M_TOP_PAD
    CDLL(None).mallopt(-3, 2**{threshold})  # M_MMAP_THRESHOLD
    [torch.empty(2**24, dtype=torch.uint8) for _ in range({count})]  # Grow the heap now."""
#: Blocks that stay taken between tunings, with no RAM behind them. See `Heap._release`.
_left: list[int] = []


def is_supported() -> bool:
    name, version = platform.libc_ver()
    if name != "glibc" or tuple(map(int, version.split(".")[:2])) < MIN_GLIBC:
        return False
    limits = (resource.getrlimit(one)[0] for one in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return all(limit == resource.RLIM_INFINITY for limit in limits)


def page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt if sys.platform == "linux" else 0


class _Usage(ctypes.Structure):
    """`struct mallinfo2`: the bytes in all heaps, and those free at the top of the main one."""

    _fields_ = (("all", ctypes.c_size_t), ("_", ctypes.c_size_t * 8), ("top", ctypes.c_size_t))


@functools.cache
def _libc() -> ctypes.PyDLL:
    libc, address, size = ctypes.PyDLL(None), ctypes.c_size_t, ctypes.c_size_t
    libc.malloc.restype = libc.realloc.restype = libc.sbrk.restype = address
    libc.malloc.argtypes = libc.sbrk.argtypes = libc.malloc_trim.argtypes = [size]
    libc.free.argtypes, libc.realloc.argtypes = [address], [address, size]
    libc.mallinfo2.restype = _Usage
    return libc


def _end() -> int:
    """The address at which the main thread's heap ends."""
    return int(_libc().sbrk(0))


def _free(blocks: list[int]) -> None:
    while blocks:  # An interrupt may lose one, but can free none twice.
        _libc().free(blocks.pop())


def _take_out(blocks: list[int], is_wanted: Callable[[int], bool]) -> list[int]:
    wanted = list(filter(is_wanted, blocks))
    blocks[:] = [address for address in blocks if not is_wanted(address)]
    return wanted


@contextlib.contextmanager
def _allocated(nbytes: int) -> Iterator[list[int]]:
    # The list has its full size at once, or it would move in between the blocks as it grew.
    blocks = [0] * (nbytes // BLOCK + 1)
    try:
        for index in range(len(blocks)):
            blocks[index] = _libc().malloc(BLOCK)
        yield blocks
    finally:
        _free(blocks)


class Heap:
    """Once `reserve` has set `edit`, code reuses freed memory, except under `without_reuse`."""

    def __init__(self, undo: Undo) -> None:
        #: The code that makes any process reuse memory.
        self.edit: Edit | None = None
        self._undo, self._free_bytes = undo, scratch.free_on_host()
        #: The addresses from which on the heap is ours, and of the block that ends the reserve.
        self._bottom = self._top = 0
        self._held: list[int] = []
        #: The blocks that were free in the user's heap, which the search must not use up.
        self._found: list[int] = []
        self.kept_bytes = 0

    @property
    def is_full(self) -> bool:
        """Whether the heap must grow no further. A process cannot fork once it exceeds the RAM."""
        if not self.edit:
            return False
        ram = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return bool(_libc().mallinfo2().all > ram / 2)

    def reserve(self) -> None:
        """Do nothing where memory is already reused, as with jemalloc or the user's settings."""
        size = int(min(MAX_KEPT, MAX_SHARE * self._free_bytes))
        if not (is_supported() and size >= MAX_TOP and self._returns_memory()):
            return
        power = size.bit_length() - 1
        self.kept_bytes = 2**power
        self._bottom = min(_left, default=_end())
        self._undo.push(self._release)
        _libc().malloc_trim(0)
        self._take_free_blocks(self._found)
        _free(_left)
        # Large free blocks, such as an earlier reserve, count towards it. Small ones do not.
        with self._free_blocks_taken(PIECES[:1]) as large, self._free_blocks_taken():
            _free(large)
            with _allocated(self.kept_bytes) as blocks:
                self._top = max(blocks)
                self._held.append(blocks.pop(blocks.index(self._top)))
        _libc().malloc_trim(0)
        self.edit = Edit(
            REUSE,
            f"Keep {self.kept_bytes // 2**20} MiB of freed memory for reuse. Otherwise each call "
            "waits for the system to hand out new pages. This holds for the whole process.",
            _CODE.format(power=power, threshold=THRESHOLD_POWER, count=self.kept_bytes // 2**24),
        )

    def _returns_memory(self) -> bool:
        with self._free_blocks_taken():
            end = _end()
            with _allocated(MAX_TOP):
                has_grown = _end() > end
            return bool(has_grown and _libc().mallinfo2().top < MAX_TOP)

    @contextlib.contextmanager
    def without_reuse(self, as_found: bool) -> Iterator[None]:
        """Leave the heap only the free blocks that the user's had, or none, as when it is new."""
        with self._free_blocks_taken() as blocks:
            # What earlier samples left above the reserve is given up, so that it needs no RAM.
            _free(_take_out(blocks, lambda address: address > self._top))
            _libc().malloc_trim(0)
            self._take_free_blocks(self._held)
            if as_found:
                _free(self._found)
            yield
            self._take_free_blocks(blocks)
            self._found += _take_out(blocks, lambda address: address < self._bottom)

    @contextlib.contextmanager
    def _free_blocks_taken(self, sizes: Sequence[int] = PIECES) -> Iterator[list[int]]:
        blocks: list[int] = []
        try:
            self._take_free_blocks(blocks, sizes)
            yield blocks
        finally:
            _free(blocks)

    def _take_free_blocks(self, blocks: list[int], sizes: Sequence[int] = PIECES) -> None:
        libc, end = _libc(), _end()
        for size in sizes:
            for _ in range(self._free_bytes // size):
                address = libc.malloc(size)
                if not 0 < address <= end - size:
                    # Freeing a large mapped block would raise malloc's thresholds for good.
                    libc.free(libc.realloc(address, 1))
                    break
                blocks.append(address)

    def _release(self) -> None:
        """Small objects may keep the reserve in the heap, where later code must not reuse it."""
        _free(self._held)
        _free(self._found)
        _libc().malloc_trim(0)
        with self._free_blocks_taken() as blocks:
            _left.extend(_take_out(blocks, lambda address: address >= self._bottom))
