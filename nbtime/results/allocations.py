"""The log of tensor storages created and destroyed."""

import math
from dataclasses import dataclass, field

from nbtime import units
from nbtime.results.base import Record, Result
from nbtime.results.operators import Phase, RowKey, row_key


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
class Site:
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
    def row_key(self) -> RowKey:
        return row_key(self.model, self.module, self.in_region)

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


@dataclass(kw_only=True, repr=False)
class AllocationLog(Result):
    """Storages made while the log ran. Byte counts leave out whatever existed before it."""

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

    def __post_init__(self) -> None:
        if any(not 0 <= storage.site < len(self.sites) for storage in self.storages):
            raise ValueError("a storage refers to a site that is not there")

    def alive(self) -> list[Record]:
        """The `created` records of storages that outlived the log, with their `holder`."""
        numbered = enumerate(self.storages)
        return [self._record(i, True) for i, storage in numbered if storage.destroyed is None]

    def to_records(self) -> list[Record]:
        return [self._record(number, created) for number, created in events(self)]

    def _record(self, number: int, created: bool) -> Record:
        storage = self.storages[number]
        site = self.sites[storage.site]
        return {
            "id": number,
            "status": "created" if created else "destroyed",
            "shape": units.shape(storage.shape),
            "stride": str(storage.stride),
            "dtype": storage.dtype,
            "device": storage.device,
            "type": storage.type,
            "numel": math.prod(storage.shape),
            "nbytes": storage.nbytes,
            "references": storage.references if created else 0,
            "timestamp": storage.created_s if created else storage.destroyed_s,
            "op": storage.op,
            "model": site.model,
            "module": site.module,
            "phase": site.phase,
            "stack": "\n".join(f"{f.place} in {f.function}: {f.code}" for f in site.stack) or None,
            "holder": storage.holder,
        }


def events(log: AllocationLog) -> list[tuple[int, bool]]:
    """The listed events in order: a storage's number, and whether this is its creation."""
    found = [(storage.created, number, True) for number, storage in enumerate(log.storages)]
    found += [
        (storage.destroyed, number, False)
        for number, storage in enumerate(log.storages)
        if storage.destroyed is not None and storage.destroyed < log.limit
    ]
    return [(number, created) for _, number, created in sorted(found)]


def alive_at_peak(log: AllocationLog) -> list[Storage]:
    return [
        storage
        for storage in log.storages
        if storage.created <= log.peak_event
        and (storage.destroyed is None or storage.destroyed > log.peak_event)
    ]
