"""Telling which optimizer steps belong to the same turn of the user's loop."""

import collections
import os
import sys
import types
from collections.abc import Iterable
from typing import NamedTuple

from nbtime.capture.runtime import objects
from nbtime.capture.tracing import loop_code

#: An inner loop with up to so many turns, as of a GAN's critic, is part of its outer loop's turn.
MAX_INNER_TURNS = 10


class Site(NamedTuple):
    """Where an optimizer stepped."""

    optimizer: object
    #: The offset in each frame, and the `for` loops that they are in, from the outermost.
    stack: tuple[int, ...]
    loops: tuple[object, ...]


#: How often a step at one site came straight after a step at another.
Transitions = collections.Counter[tuple[Site, Site]]


def site_of(optimizer: object, outermost: types.FrameType | None) -> Site:
    frames, frame = [], sys._getframe(1).f_back
    while frame and frame is not outermost:
        if not frame.f_code.co_filename.startswith((objects.PACKAGE_FOLDER, objects.TORCH_FOLDER)):
            frames.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    loops = (
        (id(code), loop.start)
        for code, offset in reversed(frames)
        for loop in loop_code.for_loops(code)
        if offset in loop
    )
    return Site(optimizer, tuple(offset for _, offset in reversed(frames)), tuple(loops))


def new_turns(transitions: Transitions, seen: Iterable[Site]) -> set[tuple[Site, Site]]:
    """The transitions at which another turn starts. `seen` has every site, in the order seen."""
    sites = list(seen)
    depth = len(os.path.commonprefix([list(map(str, site.loops)) for site in sites]))
    goes_round = any(b.stack < a.stack and a.optimizer is not b.optimizer for a, b in transitions)
    goes_round &= any(len(site.loops) == depth for site in sites)
    inner, apart = set[Site](), set[Site]()
    for site in sites:
        if len(site.loops) > depth and (repeats := transitions[site, site]):
            entries = sum(n for (a, b), n in transitions.items() if b == site != a)
            (inner if goes_round and repeats <= MAX_INNER_TURNS * entries else apart).add(site)

    def is_new(a: Site, b: Site) -> bool:
        if a == b:
            return a not in inner
        if {a, b} & apart or (a.optimizer is b.optimizer and not (a.loops and a.loops == b.loops)):
            return True
        if a.stack == b.stack:  # a loop over the optimizers
            return transitions[a, a] > 0 or b == next(
                site for site in sites if site.stack == b.stack
            )
        return b.stack < a.stack

    return {pair for pair in transitions if is_new(*pair)}
