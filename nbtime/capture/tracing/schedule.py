"""Which call to time in each block of so many. It depends on nothing but the block's number.

The place moves on by a stride from block to block, so that few samples already cover the phases of
a short cycle evenly. Each round of blocks starts at a scrambled place, so that in the long run
every call is as likely to be timed as any other, whatever the cycle.
"""

import collections
import functools
import hashlib
import math
from collections.abc import Iterable

#: A stride is judged by how evenly so many samples cover these cycles, and these parts of a block.
_SAMPLES, _CYCLES, _PARTS = 40, (*range(2, 13), 16, 32), (2, 4, 8)
_MAX_STRIDES_TRIED = 100


def _crowding(bins: Iterable[int], count: int) -> int:
    """Least when all of the `count` bins are equally full."""
    return count * sum(size * size for size in collections.Counter(bins).values())


@functools.cache
def _stride(every: int) -> int:
    def unevenness(stride: int) -> int:
        places = [block * stride % every for block in range(min(every, _SAMPLES))]
        calls = [block * every + place for block, place in enumerate(places)]
        in_cycles = (_crowding((call % cycle for call in calls), cycle) for cycle in _CYCLES)
        in_parts = (_crowding((place * n // every for place in places), n) for n in _PARTS)
        return sum(in_cycles) + sum(in_parts)

    tried = {1} | {every * i // _MAX_STRIDES_TRIED + 1 for i in range(_MAX_STRIDES_TRIED)}
    return min(sorted(s for s in tried if math.gcd(s, every) == 1), key=unevenness)


def timed_call(block: int, every: int) -> int:
    """The number of the call to time in a block. The first block starts at call 1, after call 0."""
    digest = hashlib.blake2b(b"%d" % (block // every), digest_size=8).digest()
    start = int.from_bytes(digest, "little")
    return 1 + block * every + (start + block * _stride(every)) % every
