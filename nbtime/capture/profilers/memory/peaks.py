"""Each device's total bytes, and which storages made up its peak."""

import functools
import weakref
from collections.abc import Callable, Iterator

import torch

from nbtime.capture.core import devices
from nbtime.capture.profilers.places import Place
from nbtime.capture.torch_private import private
from nbtime.results import allocations
from nbtime.results.allocations import AllocationLog, DeviceTotal, Resident, Role, Site, Storage

_device_name = functools.cache(str)


class DeviceUsage:
    """One device's running total."""

    __slots__ = ("name", "now", "resident", "peak", "peak_event", "peak_s", "peak_arrival", "gone")

    def __init__(self, name: str) -> None:
        self.name = name
        self.now = self.resident = self.peak = self.peak_arrival = 0
        self.peak_event, self.peak_s = -1, 0.0
        #: The storages of the peak that have been destroyed since.
        self.gone: list[LiveStorage] = []


class LiveStorage(weakref.ref[torch.UntypedStorage]):
    """A weak reference to a live storage. A resident, which the code did not make, has no site."""

    __slots__ = ("key", "nbytes", "usage", "arrival", "role", "site", "entry", "saver")
    key: int
    nbytes: int
    usage: DeviceUsage
    #: Its place in the order of arrival; 0 if it was there from the start.
    arrival: int
    role: Role
    site: Site | None
    entry: Storage | Resident | None
    #: The module that saved it for backward.
    saver: Place | None


class Totals:
    """Bytes in use by device. Roles are known only later, so a peak is kept as its storages."""

    def __init__(self, log: AllocationLog, clock: Callable[[], float]) -> None:
        self.live: dict[int, LiveStorage] = {}
        #: Creations and destructions so far, leaving out those of residents.
        self.events = 0
        self._log, self._clock = log, clock
        self._arrivals = 0
        self._usages: dict[str, DeviceUsage] = {}
        #: For each place: the bytes that it keeps for backward now, and the most so far.
        self._saved: dict[Place, list[int]] = {}

    def add(
        self, storage: torch.UntypedStorage, key: int, nbytes: int, device: str, now: float | None
    ) -> LiveStorage:
        """Count a storage. `now` is None for one that has been there all along."""
        usage = self._usages.get(device) or self._usages.setdefault(device, DeviceUsage(device))
        live = self.live[key] = LiveStorage(storage, self.destroyed)
        live.key, live.nbytes, live.usage, live.role = key, nbytes, usage, "temporaries"
        live.site = live.entry = live.saver = None
        usage.now += nbytes
        if now is None:
            live.arrival = 0
            usage.resident += nbytes
            usage.peak += nbytes
            return live
        live.arrival = self._arrivals = self._arrivals + 1
        if usage.now > usage.peak:
            usage.peak, usage.peak_arrival, usage.peak_s = usage.now, live.arrival, now
            usage.peak_event = self.events
            usage.gone.clear()
        return live

    def add_resident(
        self, storage: torch.UntypedStorage, key: int, role: Role, is_new: bool, device: str = ""
    ) -> LiveStorage | None:
        if not (nbytes := storage.nbytes()):
            return None
        now = self._clock() if is_new else None
        live = self.add(storage, key, nbytes, device or _device_name(storage.device), now)
        if len(self._log.residents) < self._log.limit:
            position = self.events if is_new else 0
            live.entry = Resident(nbytes, live.usage.name, role, position, now or 0.0)
            self._log.residents.append(live.entry)
        return live

    def destroyed(self, live: LiveStorage) -> None:
        if self.live.get(live.key) is not live:
            return
        del self.live[live.key]
        nbytes, usage = live.nbytes, live.usage
        usage.now -= nbytes
        if live.arrival <= usage.peak_arrival:
            usage.gone.append(live)
        if live.saver:
            self._saved[live.saver][0] -= nbytes
        if entry := live.entry:
            entry.destroyed, entry.destroyed_s = self.events, self._clock()
        if site := live.site:
            site.kept_bytes -= nbytes
            self._log.alive_bytes -= nbytes
            self.events += 1

    def saved(self, live: LiveStorage, place: Place) -> None:
        live.saver = place
        held = self._saved.setdefault(place, [0, 0])
        held[0] += live.nbytes
        held[1] = max(held)

    def most_saved(self) -> Iterator[tuple[Place, int]]:
        return ((place, held[1]) for place, held in self._saved.items())

    def _total(self, usage: DeviceUsage) -> DeviceTotal:
        alive = [live for live in list(self.live.values()) if live.usage is usage]
        roles = dict.fromkeys(allocations.ROLES, 0)
        for live in (*usage.gone, *alive):
            roles[live.role] += live.nbytes if live.arrival <= usage.peak_arrival else 0
        # An input first seen during the run that outlives the code was most likely there before.
        inputs = sum(live.nbytes for live in alive if live.arrival and not live.site)
        return DeviceTotal(
            device=usage.name,
            resident_bytes=usage.resident + inputs,
            peak_bytes=usage.peak,
            peak_event=usage.peak_event,
            peak_s=usage.peak_s,
            roles={**roles} if private.CAN_READ_SAVED else {**roles, "activations": None},
            reserved_bytes=devices.reserved_bytes(torch.device(usage.name)),
        )

    def by_device(self) -> list[DeviceTotal]:
        """Accelerators first, since the host's memory is seldom what runs out; then the largest."""
        totals = map(self._total, self._usages.values() or [DeviceUsage("cpu")])
        return sorted(totals, key=lambda t: (t.device in ("cpu", "meta"), -t.peak_bytes))
