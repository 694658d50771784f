"""The log of tensor storages created and destroyed."""

import math
from dataclasses import dataclass, field
from typing import Literal, get_args

from nbtime import units
from nbtime.results.base import Record, Result
from nbtime.results.columns import ALLOCATION
from nbtime.results.operators import InTreeRow, Phase

#: What memory is used for. A storage with several uses has the first of them.
Role = Literal[
    "parameters", "buffers", "gradients", "optimizer", "inputs", "activations", "temporaries"
]
ROLES: tuple[Role, ...] = get_args(Role)
_COLUMNS = ALLOCATION.recorded()


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str
    code: str
    #: Whether the file belongs to an installed package rather than to the user.
    library: bool

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(slots=True)
class Site(InTreeRow):
    """One stack within one module, with totals that stay right past the log's limit."""

    #: The innermost frame comes last.
    stack: tuple[Frame, ...]
    model: str | None
    module: str | None
    phase: Phase
    count: int = 0
    nbytes: int = 0
    kept_bytes: int = 0
    in_region: bool = False

    @property
    def line(self) -> Frame | None:
        """The innermost line that the user wrote."""
        own = [frame for frame in self.stack if not frame.library] or self.stack
        return own[-1] if own else None


@dataclass(slots=True)
class Storage:
    """One storage, described by the tensor it was made for.

    `created` and `destroyed` are positions among the log's events; times are from its start.
    """

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: str
    device: str
    type: str
    nbytes: int
    references: int
    op: str
    site: int
    created: int
    created_s: float
    destroyed: int | None = None
    destroyed_s: float | None = None
    holder: str | None = None
    role: Role | None = None


@dataclass(slots=True)
class Resident:
    """A storage not seen being made. It comes and goes just before the events at its positions."""

    nbytes: int
    device: str
    role: Role
    created: int = 0
    created_s: float = 0.0
    destroyed: int | None = None
    destroyed_s: float | None = None


@dataclass(frozen=True, kw_only=True)
class DeviceTotal:
    """One device's memory, with what was there before the code ran."""

    device: str
    resident_bytes: int
    peak_bytes: int
    #: The latest event before the peak, or at it, and the peak's time.
    peak_event: int
    peak_s: float
    #: The bytes at the peak. Activations are None where torch cannot show them.
    roles: dict[Role, int | None]
    #: What the device's allocator held when the log ended.
    reserved_bytes: int | None = None


@dataclass(frozen=True)
class Pass:
    """A call of a model, a backward pass, or an optimizer's step."""

    phase: Phase
    start_s: float
    end_s: float


@dataclass(frozen=True, kw_only=True)
class Saver(InTreeRow):
    """The most that one row of a tree kept for backward at a time, by itself."""

    model: str | None
    module: str | None
    in_region: bool
    nbytes: int


@dataclass(kw_only=True, repr=False)
class AllocationLog(Result):
    """Storages made while the log ran, and each device's total with what was there before."""

    storages: list[Storage] = field(default_factory=list)
    sites: list[Site] = field(default_factory=list)
    peak_bytes: int = 0
    total_bytes: int = 0
    alive_bytes: int = 0
    #: The position and time of the event that reached the peak.
    peak_event: int = 0
    peak_s: float = 0.0
    #: Events from this position on are counted but not listed.
    limit: int = 1_000_000
    #: The device that the code mainly uses comes first.
    devices: list[DeviceTotal] = field(default_factory=list)
    residents: list[Resident] = field(default_factory=list)
    passes: list[Pass] = field(default_factory=list)
    #: None where torch cannot show what is saved for backward.
    savers: list[Saver] | None = None

    def __post_init__(self) -> None:
        if any(not 0 <= storage.site < len(self.sites) for storage in self.storages):
            raise ValueError("a storage refers to a site that is not there")

    @property
    def resident_bytes(self) -> int | None:
        """What the models, optimizers and inputs held on the main device before the code ran."""
        return self.devices[0].resident_bytes if self.devices else None

    @property
    def total_peak_bytes(self) -> int | None:
        """The main device's highest total, resident bytes included."""
        return self.devices[0].peak_bytes if self.devices else None

    @property
    def roles(self) -> dict[Role, int | None] | None:
        """The bytes at that peak, by their use."""
        return dict(self.devices[0].roles) if self.devices else None

    def alive(self) -> list[Record]:
        """The `created` records of storages that outlived the log, with their `holder`."""
        numbered = enumerate(self.storages)
        return [self._record(i, True) for i, storage in numbered if storage.destroyed is None]

    def to_records(self) -> list[Record]:
        return [self._record(number, created) for number, created in events(self)]

    def _record(self, number: int, created: bool) -> Record:
        storage = self.storages[number]
        site = self.sites[storage.site]
        derived = {
            "id": number,
            "status": "created" if created else "destroyed",
            "shape": units.shape(storage.shape),
            "stride": str(storage.stride),
            "numel": math.prod(storage.shape),
            "references": storage.references if created else 0,
            "timestamp": storage.created_s if created else storage.destroyed_s,
            "model": site.model,
            "module": site.module,
            "phase": site.phase,
            "stack": "\n".join(f"{f.place} in {f.function}: {f.code}" for f in site.stack) or None,
        }
        return {n: derived[n] if n in derived else getattr(storage, n) for n in _COLUMNS}


def events(log: AllocationLog) -> list[tuple[int, bool]]:
    """The listed events in order: a storage's number, and whether this is its creation."""
    found = [(storage.created, number, True) for number, storage in enumerate(log.storages)]
    found += [
        (storage.destroyed, number, False)
        for number, storage in enumerate(log.storages)
        if storage.destroyed is not None and storage.destroyed < log.limit
    ]
    return [(number, created) for _, number, created in sorted(found)]


def changes(log: AllocationLog, device: str) -> list[tuple[Storage | Resident, bool]]:
    """One device's allocations (True) and frees in order, residents included."""
    found: list[tuple[float, Storage | Resident, bool]] = []
    items: list[Storage | Resident] = [*log.residents, *log.storages]
    for item in items:
        if item.device == device:
            lead = 0.5 if isinstance(item, Resident) else 0.0
            found.append((item.created - lead, item, True))
            if item.destroyed is not None and item.destroyed < log.limit:
                found.append((item.destroyed - lead / 2, item, False))
    return [(item, comes) for _, item, comes in sorted(found, key=lambda entry: entry[0])]


def alive_at_peak(log: AllocationLog) -> list[Storage]:
    """The logged storages at the main device's peak."""
    peak = log.devices[0].peak_event if log.devices else log.peak_event
    made = (storage for storage in log.storages if storage.created <= peak)
    return [storage for storage in made if storage.destroyed is None or storage.destroyed > peak]
