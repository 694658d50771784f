"""Records of random generators, and telling whether another thread draws from one."""

import random
import threading
import time
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy
import torch

from nbtime.capture.core import devices, objects, session
from nbtime.capture.core.objects import is_a
from nbtime.capture.state.records.python_objects import Record, State
from nbtime.capture.torch_private import private

GENERATORS = (
    torch.Generator,
    random.Random,
    numpy.random.Generator,
    numpy.random.RandomState,
    numpy.random.BitGenerator,
)
#: To see whether another thread draws, wait at most this long, or for this many of its runs.
WATCH_S, TIME_SLICES = 0.25, 3


def _comparable(state: Any) -> Any:
    if isinstance(state, torch.Tensor | numpy.ndarray):
        return numpy.asarray(state).tobytes()
    if isinstance(state, dict):
        return [_comparable(item) for item in state.values()]
    return [_comparable(item) for item in state] if isinstance(state, list) else state


class RandomState(Record):
    """A generator of random numbers."""

    def read(self) -> State:
        generator = self.value
        if is_a(generator, torch.Generator):
            return (generator.get_state(),)
        if is_a(generator, random.Random):
            return (random.Random.getstate(generator),)
        if is_a(generator, numpy.random.RandomState):
            return (generator.get_state(legacy=False),)
        bits = getattr(generator, "bit_generator", generator)
        # Spawning children moves the seed sequence on, and not the state.
        return bits.state, getattr(getattr(bits, "seed_seq", None), "state", None)

    def write(self, state: State) -> None:
        generator = self.value
        if is_a(generator, torch.Generator | numpy.random.RandomState):
            generator.set_state(state[0])
        elif is_a(generator, random.Random):
            random.Random.setstate(generator, state[0])
        else:
            bits = getattr(generator, "bit_generator", generator)
            bits.state = state[0]
            if state[1] and bits.seed_seq.n_children_spawned != state[1]["n_children_spawned"]:
                bits.seed_seq.__init__(**state[1])

    @private.without_modes
    def differs_from(self, state: State) -> bool:
        return bool(_comparable(list(self.read())) != _comparable(list(state)))

    def has_changed(self) -> bool:
        return self.differs_from(self.saved)


class DeviceRandomState(RandomState):
    """The default generators of the accelerators."""

    def read(self) -> State:
        backends = {module: module.get_rng_state_all() for module in devices.started_backends()}
        # Nothing says whether MPS has started, and a set-up may be about to draw on it.
        return backends, torch.mps.get_rng_state() if torch.backends.mps.is_available() else None

    def write(self, state: State) -> None:
        backends, mps = state
        for module in devices.started_backends():
            if module in backends:
                module.set_rng_state_all(backends[module])
            else:  # The code started this backend, so its generators were still at their seeds.
                for generator in module.default_generators:
                    generator.manual_seed(generator.initial_seed())
        if mps is not None:
            torch.mps.set_rng_state(mps)


def of_process() -> dict[str, Record]:
    """The generators that torch, NumPy and Python use when they are given none."""
    functions: dict[str, Any] = {"Python": random.random, "NumPy": numpy.random.get_state}
    return {
        "torch's random state": RandomState(torch.default_generator),
        "the device's random state": DeviceRandomState(None),
        **{f"{name}'s random state": RandomState(f.__self__) for name, f in functions.items()},
    }


def _threads_in_users_code() -> Iterator[threading.Thread]:
    frames = session.current_frames()
    del frames[threading.get_ident()]
    for thread in threading.enumerate():
        frame: types.FrameType | None = frames.get(thread.ident or 0)
        while frame and objects.is_library_file(frame.f_code.co_filename):
            frame = frame.f_back
        if frame:
            yield thread


def _activity(thread: threading.Thread) -> object:
    """A value that changes whenever the thread runs. Outside Linux it always does."""
    try:
        return Path(f"/proc/self/task/{thread.native_id}/schedstat").read_text()
    except OSError:
        return time.monotonic_ns()


class OtherThreads:
    """The user's threads that were already running. A generator they use must not be rewound."""

    def __init__(self) -> None:
        self._threads = {thread: _activity(thread) for thread in _threads_in_users_code()}
        self._shared: set[int] = set()
        self._unshared: set[int] = set()

    def reset(self) -> None:
        self._unshared.clear()

    def shared(self, generators: list[RandomState]) -> list[RandomState]:
        """The generators that the threads may draw from. No timed code may be running."""
        active = [t for t, then in self._threads.items() if t.is_alive() and _activity(t) != then]
        known = self._shared | self._unshared
        if active and (unknown := {g: g.read() for g in generators if id(g.value) not in known}):
            # A thread that does not run again cannot show that it draws nothing.
            have_run = _wait_until_scheduled(active)
            for generator, state in unknown.items():
                is_shared = not have_run or generator.differs_from(state)
                (self._shared if is_shared else self._unshared).add(id(generator.value))
        return [generator for generator in generators if id(generator.value) in self._shared]


def _wait_until_scheduled(threads: list[threading.Thread]) -> bool:
    seen = {thread: {_activity(thread)} for thread in threads}
    start = time.monotonic()
    while time.monotonic() - start < WATCH_S:
        time.sleep(WATCH_S / 25)
        for thread, runs in seen.items():
            runs.add(_activity(thread))
        if all(len(runs) > TIME_SLICES or not thread.is_alive() for thread, runs in seen.items()):
            return True
    return False
