"""The rows of an operator table, summed from the chunks of a profile."""

import collections
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from statistics import median

from nbtime.capture.profilers.kineto import events
from nbtime.capture.profilers.kineto.chunk import Chunk
from nbtime.capture.profilers.kineto.events import Kind, Span
from nbtime.capture.profilers.operators import calls, flop_count, traffic
from nbtime.capture.profilers.operators.calls import Signature
from nbtime.capture.profilers.places import Place
from nbtime.notes import Code, Note
from nbtime.results.operators import NO_OPERATOR, Operator, OpTable

#: The `op` of host time in compiled code that passed in no operator.
GENERATED = "(generated code)"
_COMPILED_SPANS = ("Torch-Compiled Region", "CompiledFunctionBackward")


def _outermost(spans: Iterable[Span]) -> Iterator[Span]:
    """The operators that no other operator called, and the kernels that none launched."""
    for span in spans:
        if span.kind in (Kind.OPERATOR, Kind.KERNEL):
            yield span
        else:
            yield from _outermost(span.children)


def _compiled(spans: Iterable[Span]) -> Iterator[Span]:
    for span in spans:
        if span.name.startswith(_COMPILED_SPANS):
            yield span
        elif span.kind is Kind.LABEL:
            yield from _compiled(span.children)


def _kernel_ns(span: Span) -> int:
    return sum(inner.duration_ns for inner in events.walk([span]) if inner.kind is Kind.KERNEL)


class OperatorSums:
    def __init__(self) -> None:
        #: Whether times are those of kernels. The first chunk shows, by nbtime's own kernels.
        self.kernel_times: bool | None = None
        self._tallies: dict[tuple[Signature, Place], OperatorSum] = collections.defaultdict(
            OperatorSum
        )
        self._gaps: dict[Place, OperatorSum] = collections.defaultdict(OperatorSum)

    def add(self, chunk: Chunk) -> None:
        if self.kernel_times is None:
            self.kernel_times = chunk.has_kernel_records
        for span in _outermost(chunk.spans):
            if place := chunk.place_at(span.launched_ns or span.start_ns):
                is_kernel = span.kind is Kind.KERNEL
                signature = Signature(span.name) if is_kernel else calls.signature(span)
                spent_ns = _kernel_ns(span) if self.kernel_times else span.duration_ns
                self._tallies[signature, place].add(span, chunk.run, spent_ns)
                self._gaps[place].spent[chunk.run] -= spent_ns
        if not self.kernel_times:
            self._add_time_in_no_operator(chunk)

    def _add_time_in_no_operator(self, chunk: Chunk) -> None:
        for stretch in chunk.stretches:
            if stretch.place:
                length_ns = stretch.end_ns - stretch.start_ns - stretch.marker_ns
                self._gaps[stretch.place].spent[chunk.run] += length_ns
        for region in _compiled(chunk.spans):
            own_ns: collections.Counter[Place | None] = collections.Counter()
            for piece in chunk.pieces(region.start_ns, region.end_ns):
                own_ns[piece.place] += piece.end_ns - piece.start_ns - piece.marker_ns
            for operator in _outermost(region.children):
                own_ns[chunk.place_at(operator.start_ns)] -= operator.duration_ns
            for place, spent_ns in own_ns.items():
                if place and spent_ns > 0:
                    code = Span(GENERATED, Kind.LABEL, region.start_ns, spent_ns)
                    self._tallies[Signature(GENERATED), place].add(code, chunk.run, spent_ns)
                    self._gaps[place].spent[chunk.run] -= spent_ns

    def table(self, runs: int) -> OpTable:
        rows = [tally.row(*key, runs) for key, tally in self._tallies.items()]
        found = OpTable(rows=_slowest_first(rows), kernel_times=bool(self.kernel_times))
        if not self.kernel_times:
            gaps = (t.row(Signature(NO_OPERATOR), place, runs) for place, t in self._gaps.items())
            found.gaps = _slowest_first(row for row in gaps if row.time_s > 0)
        if any(row.op == GENERATED for row in rows):
            text = (
                f"{GENERATED} is the time in compiled code outside operators: the kernels that "
                "torch.compile generated, and the Python round them."
            )
            found.notes.append(Note(Code.GENERATED_KERNELS, text))
        return found


def _slowest_first(rows: Iterable[Operator]) -> list[Operator]:
    return sorted(rows, key=lambda row: -row.time_s)


@dataclass
class OperatorSum:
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
        count = flop_count.count(span)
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
