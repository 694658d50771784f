"""Working out which optimizer steps belong to the same iteration of the user's loop."""

from __future__ import annotations

import itertools
import sys
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbtime.capture.core import objects
from nbtime.capture.tracing.steps import loop_code
from nbtime.capture.tracing.steps.loop_code import LoopId

#: An inner loop of up to this many iterations, such as a GAN critic's, is part of one step.
MAX_INNER_ITERATIONS = 10


class Position(NamedTuple):
    """Where the code is, from the outermost frame inward. Frames of torch are left out."""

    offsets: tuple[int, ...]
    #: The enclosing `for` loops, each with the offsets of its function's callers.
    loops: tuple[tuple[LoopId, tuple[int, ...]], ...]


def position(outermost: types.FrameType | None) -> Position:
    frames, frame = [], sys._getframe(1).f_back
    while frame and frame is not outermost:
        if not frame.f_code.co_filename.startswith((objects.PACKAGE_FOLDER, objects.TORCH_FOLDER)):
            frames.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    offsets = tuple(offset for _, offset in reversed(frames))
    loops = (
        ((id(code), loop.start), offsets[:depth])
        for depth, (code, offset) in enumerate(reversed(frames))
        for loop in loop_code.for_loops(code)
        if offset in loop
    )
    return Position(offsets, tuple(loops))


@dataclass(eq=False)
class Loop:
    """A `for` loop around an optimizer step. The root stands for every other kind of loop."""

    parent: Loop | None = None
    children: dict[object, Loop] = field(default_factory=dict)
    #: How often it started, and how many iterations it made. Only those with a step count.
    starts: int = 0
    iterations: int = 0
    reads_a_loader: bool = False
    #: The optimizers that have stepped in its latest iteration, and all such sets so far.
    of_iteration: frozenset[object] = frozenset()
    of_iterations: set[frozenset[object]] = field(default_factory=set)
    #: Since it last started: the iteration in which each optimizer first stepped.
    first_iterations: dict[object, int] = field(default_factory=dict)
    repeats_an_optimizer: bool = False

    @property
    def is_inner(self) -> bool:
        """Whether it is part of one training step: a loop over optimizers, or a critic's."""
        if self.parent is None or self.parent.iterations < 2 or self.reads_a_loader:
            return False
        if len(self.first_iterations) > 1 and not self.repeats_an_optimizer:
            return True
        own = frozenset().union(*self.of_iterations)
        has_partner = any(one & own and one - own for one in self.parent.of_iterations)
        return has_partner and self.iterations <= MAX_INNER_ITERATIONS * self.starts


#: The loops that ended, started or advanced between two optimizer steps.
Crossed = tuple[Loop, ...]


class _LoopState(NamedTuple):
    """A loop at the moment of a step. Without a counter, its iteration never changes."""

    loop: Loop
    counter: object
    iteration: str


class LoopIterations:
    """Tracks the loops around the optimizer steps of one run."""

    def __init__(self) -> None:
        self._root = Loop()
        self._counters: dict[LoopId, Iterator[int]] = {}
        self._of_loaders: set[LoopId] = set()
        self._states: list[_LoopState] = []
        self._optimizer: object = None
        #: Of the latest step.
        self.position = Position((), ())
        #: The loops that have held a step, wherever they were called from.
        self.loops: dict[LoopId, list[Loop]] = {}

    def counted(self, loop: LoopId, items: Iterable[Any], is_loader: bool) -> Iterator[Any]:
        """Wrap the items of a loop that is about to start in a counter that runs no Python."""
        self._counters[loop] = counter = itertools.count(1)
        if is_loader:
            self._of_loaders.add(loop)
        return itertools.compress(items, counter)

    def add_step(self, optimizer: object, position: Position) -> Crossed:
        """Record an optimizer step. Returns the loops crossed since the previous one."""
        before, now = self._states, self._states_at(position)
        pairs = list(itertools.takewhile(_is_same_start, zip(before, now, strict=False)))
        changed = (i for i, (old, new) in enumerate(pairs) if old.iteration != new.iteration)
        advanced = next(changed, None)
        went_back = position.offsets <= self.position.offsets
        is_repeat = len(pairs) == 1 and optimizer is self._optimizer
        if advanced is None and pairs and (went_back or is_repeat):
            advanced = len(pairs) - 1  # A loop whose iterations are not counted has advanced.
        first = len(pairs) if advanced is None else advanced
        for depth, (loop, _, _) in enumerate(now):
            if depth >= first and depth != advanced:
                loop.starts += 1
                loop.first_iterations.clear()
            loop.iterations += depth >= first
            loop.of_iteration = (loop.of_iteration if depth < first else frozenset()) | {optimizer}
            loop.of_iterations.add(loop.of_iteration)
            first_iteration = loop.first_iterations.setdefault(optimizer, loop.iterations)
            loop.repeats_an_optimizer |= first_iteration != loop.iterations
        self._states, self._optimizer, self.position = now, optimizer, position
        return tuple(one.loop for one in (*before[len(pairs) :], *now[first:]))

    def _states_at(self, position: Position) -> list[_LoopState]:
        states = [_LoopState(self._root, None, "")]
        for key in position.loops:
            parent, counter = states[-1].loop, self._counters.get(key[0])
            if key not in parent.children:
                parent.children[key] = Loop(parent, reads_a_loader=key[0] in self._of_loaders)
                self.loops.setdefault(key[0], []).append(parent.children[key])
            states.append(_LoopState(parent.children[key], counter, repr(counter)))
        return states


def _is_same_start(pair: tuple[_LoopState, _LoopState]) -> bool:
    return pair[0].loop is pair[1].loop and pair[0].counter is pair[1].counter
