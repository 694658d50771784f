"""Each device's total bytes, and which storages made up its peak."""

import functools
import weakref
from collections.abc import Callable, Iterator

import torch

from nbtime.capture.core import devices
from nbtime.capture.profilers.places import Place
from nbtime.capture.torch_private import private
from nbtime.results.allocations import (
    ROLES,
    AllocationLog,
    DeviceTotal,
    Resident,
    Role,
    Site,
    Storage,
)

_device_name = functools.cache(str)


class Level:
    """One device's running total."""

    __slots__ = ("name", "now", "resident", "peak", "peak_event", "peak_s", "peak_turn", "gone")

    def __init__(self, name: str) -> None:
        self.name = name
        self.now = self.resident = self.peak = self.peak_turn = 0
        self.peak_event, self.peak_s = -1, 0.0
        #: The storages of the peak that have been destroyed since.
        self.gone: list[Live] = []


class Live(weakref.ref[torch.UntypedStorage]):
    """A storage that is alive. A resident has no site."""

    __slots__ = ("key", "nbytes", "level", "turn", "role", "site", "entry", "saver")
    key: int
    nbytes: int
    level: Level
    #: Its place in the order of arrival; 0 if it was there from the start.
    turn: int
    role: Role
    site: Site | None
    entry: Storage | Resident | None
    #: Who keeps it for backward.
    saver: Place | None


class Totals:
    """Roles show only later, so the peak is kept as its storages and summed in the end."""

    def __init__(self, log: AllocationLog, clock: Callable[[], float]) -> None:
        self.live: dict[int, Live] = {}
        #: Creations and destructions so far, leaving out those of residents.
        self.events = 0
        self._log, self._clock = log, clock
        self._turns = 0
        self._levels: dict[str, Level] = {}
        #: For each place: the bytes that it keeps for backward now, and the most so far.
        self._saved: dict[Place, list[int]] = {}

    def add(
        self, storage: torch.UntypedStorage, key: int, nbytes: int, device: str, now: float | None
    ) -> Live:
        """`now` is None for a storage that has been there all along."""
        level = self._levels.get(device) or self._levels.setdefault(device, Level(device))
        live = self.live[key] = Live(storage, self.destroyed)
        live.key, live.nbytes, live.level, live.role = key, nbytes, level, "temporaries"
        live.site = live.entry = live.saver = None
        level.now += nbytes
        if now is None:
            live.turn = 0
            level.resident += nbytes
            level.peak += nbytes
            return live
        live.turn = self._turns = self._turns + 1
        if level.now > level.peak:
            level.peak, level.peak_turn, level.peak_s = level.now, live.turn, now
            level.peak_event = self.events
            level.gone.clear()
        return live

    def add_resident(
        self,
        storage: torch.UntypedStorage,
        key: int,
        role: Role,
        arrives_now: bool,
        device: str = "",
    ) -> Live | None:
        if not (nbytes := storage.nbytes()):
            return None
        now = self._clock() if arrives_now else None
        live = self.add(storage, key, nbytes, device or _device_name(storage.device), now)
        if len(self._log.residents) < self._log.limit:
            position = self.events if arrives_now else 0
            live.entry = Resident(nbytes, live.level.name, role, position, now or 0.0)
            self._log.residents.append(live.entry)
        return live

    def destroyed(self, live: Live) -> None:
        if self.live.get(live.key) is not live:
            return
        del self.live[live.key]
        nbytes, level = live.nbytes, live.level
        level.now -= nbytes
        if live.turn <= level.peak_turn:
            level.gone.append(live)
        if live.saver:
            self._saved[live.saver][0] -= nbytes
        if entry := live.entry:
            entry.destroyed, entry.destroyed_s = self.events, self._clock()
        if site := live.site:
            site.kept_bytes -= nbytes
            self._log.alive_bytes -= nbytes
            self.events += 1

    def saved(self, live: Live, place: Place) -> None:
        live.saver = place
        held = self._saved.setdefault(place, [0, 0])
        held[0] += live.nbytes
        held[1] = max(held)

    def most_saved(self) -> Iterator[tuple[Place, int]]:
        return ((place, held[1]) for place, held in self._saved.items())

    def _total(self, level: Level) -> DeviceTotal:
        alive = [live for live in list(self.live.values()) if live.level is level]
        roles = dict.fromkeys(ROLES, 0)
        for live in (*level.gone, *alive):
            roles[live.role] += live.nbytes if live.turn <= level.peak_turn else 0
        # An input that was met on the way, and outlives the code, was most likely there before it.
        inputs = sum(live.nbytes for live in alive if live.turn and not live.site)
        return DeviceTotal(
            device=level.name,
            resident_bytes=level.resident + inputs,
            peak_bytes=level.peak,
            peak_event=level.peak_event,
            peak_s=level.peak_s,
            roles={**roles} if private.CAN_READ_SAVED else {**roles, "activations": None},
            reserved_bytes=devices.reserved_bytes(torch.device(level.name)),
        )

    def by_device(self) -> list[DeviceTotal]:
        """Accelerators first, since the host's memory is seldom what runs out; then the largest."""
        totals = map(self._total, self._levels.values() or [Level("cpu")])
        return sorted(totals, key=lambda t: (t.device in ("cpu", "meta"), -t.peak_bytes))
