"""Torch's profiler, read once into plain spans. Nothing else knows the shape of its events."""

from __future__ import annotations

import collections
import enum
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from nbtime.capture.probes import flops
from nbtime.capture.runtime import devices, private, values
from nbtime.capture.runtime.session import Undo
from nbtime.errors import UsageError


class Kind(enum.Enum):
    OPERATOR = enum.auto()
    #: Anything else on the host: a labelled block, an autograd node.
    LABEL = enum.auto()
    #: A call into a device's driver, such as a launch or a wait.
    DRIVER = enum.auto()
    #: A kernel or a copy on a device.
    KERNEL = enum.auto()


@dataclass(frozen=True, slots=True)
class Operand:
    """A tensor that an operator was given."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str | None
    layout: str = "strided"
    device: str = "cpu"
    #: Whether the very same tensor came earlier in the call.
    is_repeat: bool = False


@dataclass(slots=True)
class Span:
    """A stretch of time on one thread of the host, or one stream of a device."""

    name: str
    kind: Kind
    start_ns: int
    duration_ns: int
    #: The thread or the stream.
    track: int = 0
    #: An operator's: operands, plain values, tuples of either, and None where unknown.
    arguments: tuple[Any, ...] = ()
    #: The spans inside it, and the kernels that it launched itself.
    children: list[Span] = field(default_factory=list)
    #: A kernel's: when the host launched it, where that is known, and the index of its device.
    launched_ns: int | None = None
    device: int = 0


def walk(spans: Iterable[Span]) -> Iterator[Span]:
    for span in spans:
        yield span
        yield from walk(span.children)


def refuse_inside_profiler(what: str) -> None:
    if private.profiler_is_running():
        raise UsageError(f"{what} cannot run inside another profiler; stop that one first.")


class Profile:
    """Records from now until the undo scope ends."""

    def __init__(self, undo: Undo, used: devices.Devices) -> None:
        activities = torch.profiler.supported_activities() if used.used else ()
        supported = {activity.name.lower() for activity in activities}
        device = next((d.type for d in used.used if d.type in supported), None)
        self._profile = torch.autograd.profiler.profile(
            record_shapes=True, use_kineto=True, use_device=device
        )
        # Kineto otherwise reports each start and stop on stderr.
        if "KINETO_LOG_LEVEL" not in os.environ:
            undo.set_item(os.environ, "KINETO_LOG_LEVEL", "6")
        undo.keep_item(*private.profiler_flag_place())
        undo.push(self._stop)
        self._profile.__enter__()

    def _stop(self) -> None:
        if private.profiler_is_running():
            self._profile.__exit__(None, None, None)

    def spans(self) -> list[Span]:
        """The outermost host spans, and then any kernels that no operator launched."""
        results: Any = self._profile.kineto_results
        return read(results.experimental_event_tree(), results.events())


def read(tree: Sequence[Any], flat: Sequence[Any]) -> list[Span]:
    """Join the profiler's two views: the tree has nesting and dtypes, the list has the rest."""
    on_host: dict[int, Any] = {}
    kernels: dict[int, list[Span]] = collections.defaultdict(list)
    for event in flat:
        if event.device_type() == torch.autograd.DeviceType.CPU:
            if not event.linked_correlation_id():
                on_host.setdefault(event.correlation_id(), event)
        elif not event.is_user_annotation():
            times = event.start_ns(), event.duration_ns()
            kernel = Span(event.name(), Kind.KERNEL, *times, event.device_resource_id())
            kernels[event.linked_correlation_id()].append(kernel)
    operands: dict[Operand, Operand] = {}

    def plain(value: Any, seen: set[int] | None = None) -> Any:
        seen = set() if seen is None else seen
        if isinstance(value, list):
            return tuple(plain(item, seen) for item in value)
        if not hasattr(value, "sizes"):
            return value
        dtype = None if value.dtype is None else values.dtype_name(value.dtype)
        layout, address = str(value.layout).removeprefix("torch."), value.impl_ptr
        sizes, strides = tuple(value.sizes), tuple(value.strides)
        operand = Operand(sizes, strides, dtype, layout, str(value.device), address in seen)
        seen.add(address)
        return operands.setdefault(operand, operand)

    def span_of(event: Any) -> Span:
        span = Span(
            event.name, Kind.LABEL, event.start_time_ns, event.duration_time_ns, event.start_tid
        )
        span.children = [span_of(child) for child in event.children]
        # Calls into the driver have no inputs, and their ids come from another counter.
        if hasattr(event.extra_fields, "inputs"):
            span.children += kernels.pop(event.correlation_id, [])
            if not span.name.startswith("profiler::") and flops.find_operator(span.name):
                span.kind = Kind.OPERATOR
                span.arguments = plain(_arguments(event, on_host.get(event.correlation_id)))
        return span

    spans = [span_of(event) for event in tree]
    return spans + [kernel for launched in kernels.values() for kernel in launched]


def _arguments(event: Any, listed: Any) -> list[Any]:
    inputs = list(event.extra_fields.inputs)
    concrete = listed.concrete_inputs() if listed and listed.name() == event.name else []
    if len(concrete) != len(inputs):
        return inputs
    pairs = zip(inputs, concrete, strict=True)
    return [known if value is None else value for value, known in pairs]
