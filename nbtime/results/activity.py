"""When a device was busy and why it was idle, from the profiler's kernel records."""

from dataclasses import dataclass, field
from typing import Literal

from nbtime.results.allocations import Frame
from nbtime.results.operators import InTreeRow, Phase


@dataclass(frozen=True, kw_only=True)
class _Placed(InTreeRow):
    model: str | None
    module: str | None
    phase: Phase
    in_region: bool = False

    @property
    def name(self) -> str:
        return ".".join(filter(None, (self.model, self.module))) or "outside modules"


@dataclass(frozen=True, kw_only=True)
class Use(_Placed):
    """The device's time that one row of a tree accounts for by itself, in one phase."""

    kernel_s: float
    idle_s: float


@dataclass(frozen=True, kw_only=True)
class Stall(_Placed):
    """The calls at one line that made the host wait for the device."""

    call: str
    line: Frame | None
    calls: float
    waited_s: float
    #: Idle time that the host could have filled, had it not waited.
    idle_s: float


#: `queued` is a gap before a kernel that had been launched already.
IdleCause = Literal["launch", "data", "sync", "queued"]


@dataclass(kw_only=True)
class Activity:
    """A device's busy and idle time, as means per profiled run. The two add up to one run."""

    uses: list[Use]
    idle_by_cause: dict[IdleCause, float]
    #: Those that cost most come first.
    stalls: list[Stall] = field(default_factory=list)

    @property
    def kernel_s(self) -> float:
        return sum(use.kernel_s for use in self.uses)

    @property
    def idle_s(self) -> float:
        return sum(use.idle_s for use in self.uses)
