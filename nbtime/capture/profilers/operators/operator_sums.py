"""Sums the chunks of a profile into the rows of an operator table."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from statistics import median

from nbtime.capture.profilers.base import per_run
from nbtime.capture.profilers.kineto import events
from nbtime.capture.profilers.kineto.chunk import Chunk
from nbtime.capture.profilers.kineto.events import Kind, Span
from nbtime.capture.profilers.operators import calls, flop_count, traffic
from nbtime.capture.profilers.operators.calls import Signature
from nbtime.capture.profilers.places import Place
from nbtime.notes import Code, Note
from nbtime.results.operators import NO_OPERATOR, Operator, OpTable

#: The `op` of host time in compiled code outside any operator.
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
    """The outermost spans of compiled code."""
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
        self._sums: dict[tuple[Signature, Place], OperatorSum] = defaultdict(OperatorSum)
        self._gaps: dict[Place, OperatorSum] = defaultdict(OperatorSum)

    def add(self, chunk: Chunk) -> None:
        if self.kernel_times is None:
            self.kernel_times = chunk.has_kernel_records
        for span in _outermost(chunk.spans):
            if place := chunk.place_at(span.launched_ns or span.start_ns):
                is_kernel = span.kind is Kind.KERNEL
                signature = Signature(span.name) if is_kernel else calls.signature(span)
                spent_ns = _kernel_ns(span) if self.kernel_times else span.duration_ns
                self._sums[signature, place].add(span, chunk.run, spent_ns)
                self._gaps[place].spent[chunk.run] -= spent_ns
        if not self.kernel_times:
            self._add_time_in_no_operator(chunk)

    def _add_time_in_no_operator(self, chunk: Chunk) -> None:
        for segment in chunk.segments:
            if segment.place:
                length_ns = segment.end_ns - segment.start_ns - segment.marker_ns
                self._gaps[segment.place].spent[chunk.run] += length_ns
        for region in _compiled(chunk.spans):
            own_ns: Counter[Place | None] = Counter()
            for segment in chunk.segments_between(region.start_ns, region.end_ns):
                own_ns[segment.place] += segment.end_ns - segment.start_ns - segment.marker_ns
            for operator in _outermost(region.children):
                own_ns[chunk.place_at(operator.start_ns)] -= operator.duration_ns
            for place, spent_ns in own_ns.items():
                if place and spent_ns > 0:
                    code = Span(GENERATED, Kind.LABEL, region.start_ns, spent_ns)
                    self._sums[Signature(GENERATED), place].add(code, chunk.run, spent_ns)
                    self._gaps[place].spent[chunk.run] -= spent_ns

    def table(self, runs: int) -> OpTable:
        rows = [total.row(*key, runs) for key, total in self._sums.items()]
        found = OpTable(rows=_slowest_first(rows), kernel_times=bool(self.kernel_times))
        if not self.kernel_times:
            gaps = (t.row(Signature(NO_OPERATOR), place, runs) for place, t in self._gaps.items())
            found.gaps = _slowest_first(row for row in gaps if row.time_s > 0)
        if any(row.op == GENERATED for row in rows):
            text = (
                f"{GENERATED} is the time in compiled code outside operators: the kernels that "
                "torch.compile generated, and the Python around them."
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
    #: The device that holds the bytes; None if several do.
    device: str | None = None
    #: Nanoseconds in each run.
    spent: Counter[int] = field(default_factory=Counter)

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
            calls=per_run(self.calls, runs),
            time_s=median(self.spent.values()) * len(self.spent) / runs / 1e9,
            flops=None if self.flops is None else per_run(self.flops, runs),
            flops_partial=self.flops_partial,
            bytes=per_run(self.nbytes, runs) if self.calls and self.nbytes is not None else None,
            device=self.device,
        )
