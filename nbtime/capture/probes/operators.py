"""The operator table, derived from the profiler's spans, with each operator in its module."""

import bisect
import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import torch

from nbtime.capture.probes import flops, kineto
from nbtime.capture.probes.base import Probe, Target
from nbtime.capture.probes.kineto import Kind, Operand, Span
from nbtime.capture.runtime import private
from nbtime.capture.tracing.accounts import Account, Part
from nbtime.notes import Code, Note
from nbtime.results.operators import NO_OPERATOR, Operator, OpTable, Phase

#: A span of this name and a number is put in the profile whenever time passes to another row.
MARKER = "nbtime marker "
_AXIS_ARGUMENTS = frozenset("dim dims dim0 dim1 dim2 start_dim end_dim axis axis0 axis1".split())
#: Their axis counts among the result's dimensions.
_ADDS_A_DIMENSION = ("aten::unsqueeze", "aten::unsqueeze_", "aten::stack")
_PHASES: dict[Part, Phase] = {Part.BACKWARD: "backward", Part.OPTIMIZER: "optimizer"}


@dataclass(frozen=True)
class Place:
    """Where in a tree something happened."""

    model: str | None
    module: str | None
    phase: Phase
    in_region: bool = False


#: For each marker, its run and the place that time passed to; None while nbtime itself works.
Mark = tuple[int, Place | None]


def place_of(account: Account) -> Place:
    node, phase = account.node, _PHASES.get(account.part, "forward")
    if node is None:
        return Place(None, None, phase)
    return Place(node.root.name, node.path, phase, node.kind == "region")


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
        return found


@dataclass
class _Tally:
    calls: int = 0
    flops: int | None = None
    #: Nanoseconds in each run.
    spent: collections.Counter[int] = field(default_factory=collections.Counter)


def table(spans: Sequence[Span], marks: Sequence[Mark], runs: int) -> OpTable:
    has_kernels = any(span.kind is Kind.KERNEL for span in kineto.walk(spans))
    outermost = list(_outermost(spans))
    markers = sorted(
        (span.start_ns, int(span.name.removeprefix(MARKER)))
        for span in outermost
        if span.kind is Kind.LABEL
    )
    tallies: dict[tuple[Any, ...], _Tally] = collections.defaultdict(_Tally)
    for span in outermost:
        before = bisect.bisect(markers, (span.start_ns, len(marks))) - 1
        if span.kind is Kind.LABEL or before < 0:
            continue
        run, place = marks[markers[before][1]]
        if place is None:
            continue
        tally = tallies[(*_signature(span.name, span.arguments), place)]
        tally.calls += 1
        tally.spent[run] += _kernel_ns(span) if has_kernels else span.duration_ns
        if (count := _flops(span)) is not None:
            tally.flops = (tally.flops or 0) + count
    rows = [_row(key, tally, runs) for key, tally in tallies.items()]
    found = OpTable(rows=sorted(rows, key=lambda row: -row.time_s), kernel_times=has_kernels)
    if not has_kernels:
        found.gaps = _gaps(outermost, marks, tallies, runs)
    if any(span.name.startswith("Torch-Compiled Region") for span in kineto.walk(spans)):
        text = "Kernels that torch.compile generated are not operators, and are not listed."
        found.notes.append(Note(Code.GENERATED_KERNELS, text))
    return found


def _gaps(
    spans: Sequence[Span], marks: Sequence[Mark], tallies: dict[tuple[Any, ...], _Tally], runs: int
) -> list[Operator]:
    """For each place, the time between its markers less that of its operators."""
    markers = sorted((s for s in spans if s.kind is Kind.LABEL), key=lambda span: span.start_ns)
    gaps: dict[Place, _Tally] = collections.defaultdict(_Tally)
    for marker, following in itertools.pairwise(markers):
        run, place = marks[int(marker.name.removeprefix(MARKER))]
        if place:
            gaps[place].spent[run] += following.start_ns - marker.start_ns - marker.duration_ns
    for key, tally in tallies.items():
        gaps[key[-1]].spent.subtract(tally.spent)
    blank = NO_OPERATOR, (), (), None, None, False
    rows = (_row((*blank, place), tally, runs) for place, tally in gaps.items())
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


def _per_run(total: int, runs: int) -> int | float:
    return total // runs if total % runs == 0 else total / runs


def _row(key: tuple[Any, ...], tally: _Tally, runs: int) -> Operator:
    names = ("op", "shapes", "strides", "dtype", "axis", "inplace")
    spent = median(tally.spent.values()) * len(tally.spent) / runs
    return Operator(
        **dict(zip(names, key[:-1], strict=True)),
        **vars(key[-1]),
        calls=_per_run(tally.calls, runs),
        time_s=spent / 1e9,
        flops=None if tally.flops is None else _per_run(tally.flops, runs),
    )


def _items(argument: Any) -> tuple[Any, ...]:
    return argument if isinstance(argument, tuple) else (argument,)


def _signature(name: str, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    operands = [item for a in arguments for item in _items(a) if isinstance(item, Operand)]
    shapes = tuple(operand.shape for operand in operands)
    strides = tuple(operand.strides for operand in operands)
    dtype = next((operand.dtype for operand in operands if operand.dtype), None)
    rank = len(shapes[0]) + (name in _ADDS_A_DIMENSION) if shapes else 0
    schema = _schema(name, arguments)
    parameters = schema.arguments if schema else []
    axes = [
        axis % rank if rank else axis
        for parameter, value in zip(parameters, arguments, strict=False)
        if parameter.name in _AXIS_ARGUMENTS
        for axis in _items(value)
        if type(axis) is int
    ]
    writes = any(p.alias_info and p.alias_info.is_write for p in parameters)
    return name, shapes, strides, dtype, tuple(sorted(axes)) or None, writes


def _flops(span: Span) -> int | None:
    if span.kind is Kind.OPERATOR and flops.has_formula(span.name):
        return _count(span.name, span.arguments)
    counts = [count for count in map(_flops, span.children) if count is not None]
    return sum(counts) if counts else None


@functools.lru_cache(maxsize=4096)
def _count(name: str, arguments: tuple[Any, ...]) -> int | None:
    def stand_in(argument: Any) -> Any:
        if isinstance(argument, Operand):
            return torch.empty(argument.shape, device="meta")
        return list(argument) if isinstance(argument, tuple) else argument

    return flops.count(name, list(map(stand_in, arguments)))


def _schema(name: str, arguments: Sequence[Any]) -> Any:
    """The overload that these arguments fit best; the profiler does not say which one ran."""
    operator = flops.find_operator(name)
    schemas = [private.schema(getattr(operator, overload)) for overload in operator.overloads()]

    def misfits(schema: Any) -> int:
        wrong = 0
        for parameter, value in zip(schema.arguments, arguments, strict=True):
            kind = str(parameter.type)
            if value is None:
                wrong += kind == "Tensor"
            elif not isinstance(value, tuple):
                wrong += isinstance(value, Operand) != ("Tensor" in kind) or "List" in kind
        return wrong

    fitting = [schema for schema in schemas if len(schema.arguments) == len(arguments)]
    return min(fitting, key=lambda schema: (misfits(schema), schema.is_mutable), default=None)
