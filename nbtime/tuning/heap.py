"""Timing code with and without the page faults that glibc's `malloc` causes.

By default `malloc` returns freed memory at the top of its heap to the system, and the next call
faults it in again. How often depends on all that the process has allocated before, so the same
step can take 5 ms in one process and 13 ms in another. Two `mallopt` settings end that, but they
cannot be undone. The search therefore gets their effect from a large free block inside the heap.
"""

import contextlib
import ctypes
import platform
from collections.abc import Iterator

from nbtime import units
from nbtime.capture.core import scratch
from nbtime.capture.core.session import Undo
from nbtime.results.tuning import REUSE
from nbtime.tuning.edits import Edit

#: Just under the least size that `malloc` maps by itself, outside the heap.
BLOCK = 120 * 2**10
#: The memory to keep for reuse, and the most of the free memory that this may be.
MAX_KEPT, MAX_SHARE = 2**30, 1 / 4
#: With default settings, less than this stays free at the top of the heap.
MAX_TOP = 2**27
#: An older glibc refuses a threshold over 32 MiB.
MIN_GLIBC = (2, 35)
_CODE = """\
if sys.platform == "linux":
    ctypes.CDLL(None).mallopt(-2, 2**{power})  # M_TOP_PAD
    ctypes.CDLL(None).mallopt(-3, 2**{power})  # M_MMAP_THRESHOLD"""


def is_supported() -> bool:
    name, version = platform.libc_ver()
    return name == "glibc" and tuple(map(int, version.split(".")[:2])) >= MIN_GLIBC


def page_faults() -> int:
    if platform.system() != "Linux":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


class Heap:
    """Once `reserve` has succeeded, code reuses freed memory, except under `without_reuse`."""

    def __init__(self, undo: Undo) -> None:
        #: The code that makes any process reuse memory, once this one does.
        self.edit: Edit | None = None
        self._undo, self._allowed = undo, MAX_SHARE * scratch.free_on_host()
        #: The addresses of our blocks: the one that ends the reserve, and then those above it.
        self._held: list[int] = []

    def reserve(self) -> None:
        """Do nothing where memory is already reused, as with jemalloc or the user's settings."""
        if not is_supported() or self._allowed < MAX_TOP:
            return
        self._libc = libc = ctypes.PyDLL(None)
        libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p
        libc.free.argtypes = libc.sbrk.argtypes = libc.malloc_trim.argtypes = [ctypes.c_size_t]
        self._undo.push(self._release)
        power = int(min(MAX_KEPT, self._allowed)).bit_length() - 1
        count = 2**power // BLOCK
        # The list has its full size at once, or it would move into the reserve and split it.
        blocks = [0] * (count + MAX_TOP // BLOCK + 2)
        with self._without_free_blocks():
            try:
                for index in range(len(blocks)):
                    blocks[index] = libc.malloc(BLOCK) or 0
                self._held.append(blocks.pop(count))
            finally:
                self._free(blocks)
        if not 0 < libc.sbrk(0) - self._held[0] < MAX_TOP:
            return self._release()
        libc.malloc_trim(0)
        self.edit = Edit(
            REUSE,
            "Reuse freed memory, which malloc would return to the system and fault in again in "
            f"each call. The process may then hold {units.size(2**power)} or more that it does "
            "not use.",
            _CODE.format(power=power),
        )

    @property
    def is_full(self) -> bool:
        """Whether `without_reuse` has used up its share of the address space."""
        return len(self._held) * BLOCK > self._allowed

    @contextlib.contextmanager
    def without_reuse(self) -> Iterator[None]:
        """Leave no large block free inside the heap, as in a fresh process."""
        with self._without_free_blocks() as blocks:
            # What earlier samples left above the reserve stays taken, but needs no RAM.
            above = [address for address in blocks if address > self._held[0]]
            blocks[:] = [address for address in blocks if address < self._held[0]]
            self._free(above)
            self._libc.malloc_trim(0)
            self._take_free_blocks(self._held)
            yield

    @contextlib.contextmanager
    def _without_free_blocks(self) -> Iterator[list[int]]:
        blocks: list[int] = []
        try:
            self._take_free_blocks(blocks)
            yield blocks
        finally:
            self._free(blocks)

    def _take_free_blocks(self, blocks: list[int]) -> None:
        end = self._libc.sbrk(0)
        for _ in range(int(self._allowed / MAX_SHARE) // BLOCK):
            address = self._libc.malloc(BLOCK)
            if not address or address + BLOCK > end:
                return self._free([address])
            blocks.append(address)

    def _free(self, blocks: list[int]) -> None:
        while blocks:  # An interrupt may lose one, but can free none twice.
            self._libc.free(blocks.pop() or 0)

    def _release(self) -> None:
        self._free(self._held)
        self._libc.malloc_trim(0)
