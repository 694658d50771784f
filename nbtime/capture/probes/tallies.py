"""Adding up operator calls into the rows of a table."""

import collections
from dataclasses import dataclass, field
from statistics import median

from nbtime.capture.probes import arithmetic, traffic
from nbtime.capture.probes.calls import Signature
from nbtime.capture.probes.kineto import Span
from nbtime.capture.probes.places import Place
from nbtime.results.operators import Operator


@dataclass
class Tally:
    """The calls of one signature in one place, over all runs. It keeps no span."""

    calls: int = 0
    flops: int | None = None
    flops_partial: bool = False
    #: None once the bytes of any call are unknown.
    nbytes: int | None = 0
    #: Whose memory the bytes are in; None if they are in that of several devices.
    device: str | None = None
    #: Nanoseconds in each run.
    spent: collections.Counter[int] = field(default_factory=collections.Counter)

    def add(self, span: Span, run: int, spent_ns: int) -> None:
        self.calls += 1
        self.spent[run] += spent_ns
        count = arithmetic.count(span)
        self.flops_partial |= count.is_partial
        if count.flops is not None:
            self.flops = (self.flops or 0) + count.flops
        if self.nbytes is None:
            return
        if count.is_batched or (moved := traffic.of(span)) is None:
            self.nbytes = self.device = None
        elif moved.nbytes:
            self.device = moved.device if not self.nbytes or moved.device == self.device else None
            self.nbytes += moved.nbytes

    def row(self, signature: Signature, place: Place, runs: int) -> Operator:
        return Operator(
            **vars(signature),
            **vars(place),
            calls=_per_run(self.calls, runs),
            time_s=median(self.spent.values()) * len(self.spent) / runs / 1e9,
            flops=None if self.flops is None else _per_run(self.flops, runs),
            flops_partial=self.flops_partial,
            bytes=_per_run(self.nbytes, runs) if self.calls and self.nbytes is not None else None,
            device=self.device,
        )


def _per_run(total: int, runs: int) -> int | float:
    return total // runs if total % runs == 0 else total / runs
