"""The result of tuning: what each change did, and the code for those that were kept."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from nbtime.errors import UsageError
from nbtime.results.base import Record, Result
from nbtime.results.columns import TUNING

ChangeStatus = Literal["kept", "no gain", "inexact", "failed", "not applicable", "not tried"]
REUSE = "reuse of freed memory"
#: Below this speed-up a change is called slower, whatever else is wrong with it.
SLOWER = 0.9


@dataclass(frozen=True)
class ChangeRow:
    """One change, on top of those that were kept before it."""

    change: str
    status: ChangeStatus
    #: The form in which it was tried, such as "4 loader workers".
    title: str = ""
    speedup: float | None = None
    error: float | None = None
    one_time_s: float | None = None
    reason: str = ""
    #: For a kept change, the time per call with it in the final comparison.
    time_s: float | None = None

    @property
    def repaid_after(self) -> int | None:
        """The calls after which its one-time cost is won back, to two digits."""
        if not (self.one_time_s and self.time_s and self.speedup and self.speedup > 1):
            return None
        calls = max(math.ceil(self.one_time_s / (self.time_s * (self.speedup - 1)) - 1e-6), 1)
        return round(calls, 2 - len(str(calls)))

    def to_record(self) -> Record:
        record = {name: getattr(self, name) for name in TUNING.recorded()}
        return {**record, "reason": self.reason or None}


@dataclass(kw_only=True, repr=False)
class Tuning(Result):
    """The speed-ups that were tried on a piece of code."""

    #: The kept changes come first, in the order in which they were added.
    rows: list[ChangeRow] = field(default_factory=list)
    #: The seconds per call as written, and with the kept changes in the final comparison.
    before_s: float | None = None
    after_s: float | None = None
    #: The same as written but reusing freed memory, where `code` sees to that and it matters.
    reuse_s: float | None = None
    speedup: float = 1.0
    #: The largest relative error of all kept changes together. None if the code gave no output.
    error: float | None = 0.0
    #: Plain PyTorch that makes the kept changes. Empty if there are none.
    code: str = ""

    @property
    def kept(self) -> list[str]:
        """The names of the kept changes."""
        return [row.change for row in self.rows if row.status == "kept"]

    @property
    def applied(self) -> list[ChangeRow]:
        """All that `code` does, each on top of those before it."""
        kept = [row for row in self.rows if row.status == "kept"]
        if not (self.before_s and self.reuse_s):
            return kept
        gain = self.before_s / self.reuse_s
        return [ChangeRow(REUSE, "kept", REUSE, gain, 0.0, time_s=self.reuse_s), *kept]

    def apply(self) -> None:
        """Run `code` on your objects. Unlike the search, this changes them for good."""
        if not self.code:
            return
        if (applier := vars(self).get("_applier")) is None:
            # It does not know the objects, and a file from elsewhere could hold any code.
            raise UsageError("A saved Tuning cannot be applied. Read its .code, and paste that.")
        applier()

    def set_applier(self, applier: Callable[[], None]) -> None:
        vars(self)["_applier"] = applier

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_applier"}

    def to_records(self) -> list[Record]:
        return [row.to_record() for row in self.rows]
