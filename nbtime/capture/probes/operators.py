"""The operator table, derived from the profiler's spans, with each operator in its module."""

import bisect
import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from nbtime.analysis import operator_notes
from nbtime.capture.probes import calls, ceilings, kineto
from nbtime.capture.probes.base import Probe, Target
from nbtime.capture.probes.calls import Signature
from nbtime.capture.probes.kineto import Kind, Span
from nbtime.capture.probes.places import Place, place_of
from nbtime.capture.probes.tallies import Tally
from nbtime.capture.runtime import private
from nbtime.capture.tracing.accounts import Account
from nbtime.notes import Code, Note
from nbtime.results.operators import NO_OPERATOR, Operator, OpTable

#: A span of this name and a number is put in the profile whenever time passes to another row.
MARKER = "nbtime marker "


#: For each marker, its run and the place that time passed to; None while nbtime itself works.
Mark = tuple[int, Place | None]


class OperatorProbe(Probe):
    option, field, title = "ops", "operators", "The operator table"
    max_runs = 5

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        undo, lane = target.session.undo, target.tracer.lane
        self._marks: list[tuple[int, Account]] = []
        self._runs = 0
        self._profile = kineto.Profile(undo, target.used)
        undo.set_attribute(lane, "observers", [*lane.observers, self._mark])

    def _mark(self, account: Account) -> None:
        with private.profiler_marker(f"{MARKER}{len(self._marks)}"):
            self._marks.append((self._runs, account))

    def run(self, call: Callable[[], Any]) -> Any:
        self._runs += 1
        return call()

    def result(self) -> OpTable:
        marks = [(run, place_of(a) if a.node else None) for run, a in self._marks]
        found, used = table(self._profile.spans(), marks, self._runs), self.target.used
        if used.used and not found.kernel_times:
            text = (
                f"The profiler has no kernel times for {used.name}: operator times are the "
                "host's launch times."
            )
            found.notes.insert(0, Note(Code.LAUNCH_TIMES, text))
        ceilings.add_to(found, self.target.session.clock)
        operator_notes.add_to(found)
        return found


def table(spans: Sequence[Span], marks: Sequence[Mark], runs: int) -> OpTable:
    has_kernels = any(span.kind is Kind.KERNEL for span in kineto.walk(spans))
    outermost = list(_outermost(spans))
    markers = sorted(
        (span.start_ns, int(span.name.removeprefix(MARKER)))
        for span in outermost
        if span.kind is Kind.LABEL
    )
    tallies: dict[tuple[Signature, Place], Tally] = collections.defaultdict(Tally)
    for span in outermost:
        before = bisect.bisect(markers, (span.start_ns, len(marks))) - 1
        if span.kind is Kind.LABEL or before < 0:
            continue
        run, place = marks[markers[before][1]]
        if place is None:
            continue
        spent_ns = _kernel_ns(span) if has_kernels else span.duration_ns
        tallies[calls.signature(span), place].add(span, run, spent_ns)
    rows = [tally.row(*key, runs) for key, tally in tallies.items()]
    found = OpTable(rows=sorted(rows, key=lambda row: -row.time_s), kernel_times=has_kernels)
    if not has_kernels:
        found.gaps = _gaps(outermost, marks, tallies, runs)
    if any(span.name.startswith("Torch-Compiled Region") for span in kineto.walk(spans)):
        text = "Kernels that torch.compile generated are not operators, and are not listed."
        found.notes.append(Note(Code.GENERATED_KERNELS, text))
    return found


def _gaps(
    spans: Sequence[Span],
    marks: Sequence[Mark],
    tallies: dict[tuple[Signature, Place], Tally],
    runs: int,
) -> list[Operator]:
    """For each place, the time between its markers less that of its operators."""
    markers = sorted((s for s in spans if s.kind is Kind.LABEL), key=lambda span: span.start_ns)
    gaps: dict[Place, Tally] = collections.defaultdict(Tally)
    for marker, following in itertools.pairwise(markers):
        run, place = marks[int(marker.name.removeprefix(MARKER))]
        if place:
            gaps[place].spent[run] += following.start_ns - marker.start_ns - marker.duration_ns
    for key, tally in tallies.items():
        gaps[key[-1]].spent.subtract(tally.spent)
    rows = (tally.row(Signature(NO_OPERATOR), place, runs) for place, tally in gaps.items())
    return sorted((row for row in rows if row.time_s > 0), key=lambda row: -row.time_s)


def _outermost(spans: Iterable[Span]) -> Iterator[Span]:
    """The markers, and the operators that no other operator called."""
    for span in spans:
        if span.kind is Kind.OPERATOR or span.name.startswith(MARKER):
            yield span
        else:
            yield from _outermost(span.children)


def _kernel_ns(span: Span) -> int:
    return sum(inner.duration_ns for inner in kineto.walk([span]) if inner.kind is Kind.KERNEL)
