"""The operator table, from torch's profiler, with each operator placed in its module."""

import bisect
import collections
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch

from nbtime.capture.probes import flops
from nbtime.capture.runtime import devices, private, values
from nbtime.capture.runtime.session import Session
from nbtime.capture.tracing.accounts import BACKWARD, Account
from nbtime.errors import UsageError
from nbtime.results.operators import Operator, OpTable

_MARKER = "nbtime marker "
_AXIS_ARGUMENTS = frozenset("dim dims dim0 dim1 dim2 start_dim end_dim axis axis0 axis1".split())
#: Their axis counts among the result's dimensions.
_ADDS_A_DIMENSION = ("aten::unsqueeze", "aten::unsqueeze_", "aten::stack")


def refuse_inside_profiler(what: str) -> None:
    if private.profiler_is_running():
        raise UsageError(f"{what} cannot run inside another profiler; stop that one first.")


def place_of(account: Account) -> tuple[str | None, str | None, str]:
    """The model, module path and phase that an account stands for."""
    node = account.node
    if node and node.kind == "optimizer":
        return node.name, None, "optimizer"
    phase = "backward" if account.phase == BACKWARD else "forward"
    return (node.root.name, node.path, phase) if node else (None, None, phase)


@dataclass
class _Tally:
    calls: int
    flops: int | None
    #: Nanoseconds in each run.
    spent: collections.Counter[int]


class OperatorWatch:
    """Profiles until the session's undo scope ends. Give `mark` to a tracer as its observer."""

    def __init__(self, session: Session, used: devices.Devices) -> None:
        self._marks: list[tuple[int, Account]] = []
        self._used = used
        self.run = 0
        activities = torch.profiler.supported_activities() if used.used else ()
        supported = {activity.name.lower() for activity in activities}
        device = next((d.type for d in used.used if d.type in supported), None)
        self._profile = torch.autograd.profiler.profile(
            record_shapes=True, use_kineto=True, use_device=device
        )
        # Kineto otherwise reports each start and stop on stderr.
        if "KINETO_LOG_LEVEL" not in os.environ:
            session.undo.set_item(os.environ, "KINETO_LOG_LEVEL", "6")
        session.undo.keep_item(*private.profiler_flag_place())
        session.undo.push(self._stop)
        self._profile.__enter__()

    def _stop(self) -> None:
        if private.profiler_is_running():
            self._profile.__exit__(None, None, None)

    def mark(self, account: Account) -> None:
        with private.profiler_marker(f"{_MARKER}{len(self._marks)}"):
            self._marks.append((self.run, account))

    def table(self) -> OpTable:
        results: Any = self._profile.kineto_results
        reader = _Reader(results.events())
        events = list(_outermost(results.experimental_event_tree()))
        markers = sorted(
            (event.start_time_ns, int(event.name.removeprefix(_MARKER)))
            for event in events
            if event.name.startswith(_MARKER)
        )
        tallies: dict[tuple[Any, ...], _Tally] = {}
        for event in events:
            before = bisect.bisect(markers, (event.start_time_ns, len(self._marks))) - 1
            if event.name.startswith(_MARKER) or before < 0:
                continue
            run, account = self._marks[markers[before][1]]
            if account.node is None:
                continue
            key = (*reader.signature(event), *place_of(account))
            tally = tallies.setdefault(key, _Tally(0, None, collections.Counter()))
            tally.calls += 1
            tally.spent[run] += reader.nanoseconds(event)
            if (count := reader.flops(event)) is not None:
                tally.flops = (tally.flops or 0) + count
        rows = [_row(key, tally, self.run + 1) for key, tally in tallies.items()]
        notes = []
        if self._used.used and not reader.kernels:
            notes.append(
                f"The profiler has no kernel times for {self._used.name}: operator times are the "
                "host's launch times."
            )
        if reader.saw_compiled_code:
            notes.append(
                "Kernels that torch.compile generated are not operators, and are not listed."
            )
        rows.sort(key=lambda row: -row.time_s)
        return OpTable(rows=rows, kernel_times=bool(reader.kernels), notes=notes)


def _per_run(total: int, runs: int) -> int | float:
    return total // runs if total % runs == 0 else total / runs


def _row(key: tuple[Any, ...], tally: _Tally, runs: int) -> Operator:
    names = ("op", "shapes", "strides", "dtype", "axis", "inplace", "model", "module", "phase")
    spent = median(tally.spent.values()) * len(tally.spent) / runs
    return Operator(
        **dict(zip(names, key, strict=True)),
        calls=_per_run(tally.calls, runs),
        time_s=spent / 1e9,
        flops=None if tally.flops is None else _per_run(tally.flops, runs),
    )


def _outermost(events: Sequence[Any]) -> Iterator[Any]:
    """The markers, and the operators that no other operator called."""
    for event in events:
        is_label = event.name.startswith("profiler::")
        if event.name.startswith(_MARKER) or (not is_label and flops.find_operator(event.name)):
            yield event
        else:
            yield from _outermost(event.children)


def _is_tensor(value: object) -> bool:
    return hasattr(value, "sizes")


class _Reader:
    """Joins the profiler's two views: the tree has nesting and dtypes, the list has the rest."""

    def __init__(self, events: Sequence[Any]) -> None:
        self._flat: dict[int, Any] = {}
        self.kernels: collections.Counter[int] = collections.Counter()
        self.saw_compiled_code = False
        self._flops: dict[str, int | None] = {}
        for event in events:
            if event.device_type() == torch.autograd.DeviceType.CPU:
                if not event.linked_correlation_id():
                    self._flat.setdefault(event.correlation_id(), event)
                self.saw_compiled_code |= event.name().startswith("Torch-Compiled Region")
            elif not event.is_user_annotation():
                self.kernels[event.linked_correlation_id()] += event.duration_ns()

    def nanoseconds(self, event: Any) -> int:
        if not self.kernels:
            return int(event.duration_time_ns)
        # Runtime calls are children too, and their ids come from another counter.
        own = self.kernels[event.correlation_id] if hasattr(event.extra_fields, "inputs") else 0
        return own + sum(map(self.nanoseconds, event.children))

    def _arguments(self, event: Any) -> list[Any]:
        inputs = list(event.extra_fields.inputs)
        flat = self._flat.get(event.correlation_id)
        concrete = flat.concrete_inputs() if flat and flat.name() == event.name else []
        if len(concrete) != len(inputs):
            return inputs
        return [
            known if value is None else value for value, known in zip(inputs, concrete, strict=True)
        ]

    def signature(self, event: Any) -> tuple[Any, ...]:
        arguments = self._arguments(event)
        listed = (a if isinstance(a, list) else [a] for a in arguments)
        tensors = [item for items in listed for item in items if _is_tensor(item)]
        shapes = tuple(tuple(tensor.sizes) for tensor in tensors)
        strides = tuple(tuple(tensor.strides) for tensor in tensors)
        dtypes = [tensor.dtype for tensor in tensors if tensor.dtype is not None]
        dtype = values.dtype_name(dtypes[0]) if dtypes else None
        rank = len(shapes[0]) + (event.name in _ADDS_A_DIMENSION) if shapes else 0
        schema = _schema(event.name, arguments)
        axes: list[int] = []
        for parameter, value in zip(schema.arguments if schema else (), arguments, strict=False):
            if parameter.name in _AXIS_ARGUMENTS:
                axes += [
                    a for a in (value if isinstance(value, list) else [value]) if type(a) is int
                ]
        axis = tuple(sorted(a % rank if rank else a for a in axes)) or None
        written = (
            [a for a in schema.arguments if a.alias_info and a.alias_info.is_write]
            if schema
            else []
        )
        return event.name, shapes, strides, dtype, axis, bool(written)

    def flops(self, event: Any) -> int | None:
        if not flops.has_formula(event.name):
            counts = [count for count in map(self.flops, event.children) if count is not None]
            return sum(counts) if counts else None
        arguments = self._arguments(event)
        key = repr([event.name, *(tuple(a.sizes) if _is_tensor(a) else a for a in arguments)])
        if key not in self._flops:
            meta = [torch.empty(a.sizes, device="meta") if _is_tensor(a) else a for a in arguments]
            self._flops[key] = flops.count(event.name, meta)
        return self._flops[key]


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
            elif not isinstance(value, list):
                wrong += _is_tensor(value) != ("Tensor" in kind) or "List" in kind
        return wrong

    fitting = [schema for schema in schemas if len(schema.arguments) == len(arguments)]
    return min(fitting, key=lambda schema: (misfits(schema), schema.is_mutable), default=None)
