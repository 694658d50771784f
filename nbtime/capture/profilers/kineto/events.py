"""Starts and stops torch's profiler, and converts its events to plain spans.

No other module reads torch's event objects. Their attributes are private, and are declared in
`torch_private/private_profiler.py`.
"""

from __future__ import annotations

import contextlib
import enum
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from nbtime.capture.core import devices, objects
from nbtime.capture.core.session import Undo
from nbtime.capture.profilers.operators import flops
from nbtime.capture.torch_private import private, private_profiler
from nbtime.errors import UsageError

_STDERR = 2
_ROUTINE_LOG_LINE = re.compile(
    rb"^(STAGE|USDT|INFO|WARNING):[\d\-: ]+ \w+\.(cpp|h):\d+\] (?!.*(?i:cupti|roctracer)).*\n", re.M
)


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
    """An interval on one thread of the host, or on one stream of a device."""

    name: str
    kind: Kind
    start_ns: int
    duration_ns: int
    #: The thread or the stream.
    track: int = 0
    #: For an operator: operands, plain values, tuples of either, and None where unknown.
    arguments: tuple[Any, ...] = ()
    #: The spans inside it. A kernel is inside the call that launched it.
    children: list[Span] = field(default_factory=list)
    #: For a kernel: when the host launched it, where that is known, and the index of its device.
    launched_ns: int | None = None
    device: int = 0

    @property
    def end_ns(self) -> int:
        return self.start_ns + self.duration_ns


def walk(spans: Iterable[Span]) -> Iterator[Span]:
    for span in spans:
        yield span
        yield from walk(span.children)


def refuse_inside_profiler(what: str) -> None:
    if private.profiler_is_running():
        raise UsageError(f"{what} cannot run inside another profiler; stop that one first.")


def refuse_during_warm_up(what: str) -> None:
    """A scheduled profiler that is warming up does not count as running, but would crash later."""
    if private_profiler.has_unfinished_profile():
        raise UsageError(f"{what} cannot run while another profiler warms up; stop that one first.")


def recorded_devices(used: devices.Devices) -> list[torch.device]:
    """The used devices whose kernels the profiler can record. They are all of one type."""
    activities = torch.profiler.supported_activities() if used.used else ()
    supported = {activity.name.lower() for activity in activities}
    kind = next((device.type for device in used.used if device.type in supported), None)
    return [device for device in used.used if device.type == kind]


class Profile:
    """Wraps torch's profiler. It can be started and stopped any number of times."""

    def __init__(self, undo: Undo, recorded: Sequence[torch.device]) -> None:
        self._device_type = recorded[0].type if recorded else None
        self._running: Any = None
        # The profiler waits for the current device, and would initialize it even if it is unused.
        choose = getattr(devices.backend(recorded[0]), "device", None) if recorded else None
        self._on_device = partial(choose, recorded[0]) if choose else contextlib.nullcontext
        undo.keep_item(*private.profiler_flag_place())
        undo.push(self._stop)

    def start(self, with_arguments: bool) -> None:
        self._running = torch.autograd.profiler.profile(
            record_shapes=with_arguments, use_kineto=True, use_device=self._device_type
        )
        with self._on_device():
            _without_log_lines(self._running.__enter__)

    def _stop(self) -> None:
        if self._running and private.profiler_is_running():
            with self._on_device():
                _without_log_lines(self._running.__exit__, None, None, None)
        self._running = None

    def stop(self) -> list[Span]:
        """Stop, and return the outermost spans since the start."""
        profile = self._running
        self._stop()
        if (recorded := private_profiler.recorded_events(profile)) is None:
            raise UsageError("The code stopped torch's profiler, which nbtime was using.")
        return read(*recorded)


def _without_log_lines(function: Callable[..., object], *args: object) -> None:
    """Call `function`, and filter out the lines that Kineto writes to stderr as it starts or stops.

    Kineto's own log level is not used, as it would silence it for the rest of the process.
    """
    with tempfile.TemporaryFile() as caught:
        stderr = os.dup(_STDERR)
        try:
            os.dup2(caught.fileno(), _STDERR)
            function(*args)
        finally:
            os.dup2(stderr, _STDERR)
            os.close(stderr)
            caught.seek(0)
            os.write(_STDERR, _ROUTINE_LOG_LINE.sub(b"", caught.read()))


def _torch_events(tree: Iterable[Any]) -> Iterator[Any]:
    """The outermost events that torch recorded itself. The tree guesses where driver calls go."""
    for event in tree:
        if hasattr(event.extra_fields, "inputs"):
            yield event
        else:
            yield from _torch_events(event.children)


def read(tree: Sequence[Any], flat: Sequence[Any]) -> list[Span]:
    """Join the profiler's two views: the tree has nesting and dtypes, the list has the rest."""
    # Torch and the driver number their events separately, so an id alone does not tell them apart.
    on_host: dict[tuple[int, int], Any] = {}
    on_device = []
    for event in flat:
        if event.device_type() == torch.autograd.DeviceType.CPU:
            on_host[event.correlation_id(), event.start_ns()] = event
        elif not event.is_user_annotation():
            on_device.append(event)
    by_id: dict[int, Span] = {}
    operands: dict[Operand, Operand] = {}

    def plain(value: Any, seen: set[int] | None = None) -> Any:
        seen = set() if seen is None else seen
        if isinstance(value, list):
            return tuple(plain(item, seen) for item in value)
        if not hasattr(value, "sizes"):
            return value
        dtype = None if value.dtype is None else objects.dtype_name(value.dtype)
        layout, address = str(value.layout).removeprefix("torch."), value.impl_ptr
        sizes, strides = tuple(value.sizes), tuple(value.strides)
        operand = Operand(sizes, strides, dtype, layout, str(value.device), address in seen)
        seen.add(address)
        return operands.setdefault(operand, operand)

    def span_of(event: Any) -> Span:
        times = event.start_time_ns, event.duration_time_ns
        span = Span(event.name, Kind.LABEL, *times, event.start_tid)
        span.children = [span_of(child) for child in _torch_events(event.children)]
        by_id[event.correlation_id] = span
        listed = on_host.pop((event.correlation_id, event.start_time_ns), None)
        if not span.name.startswith("profiler::") and flops.find_operator(span.name):
            span.kind = Kind.OPERATOR
            span.arguments = plain(_arguments(event, listed))
        return span

    spans = [span_of(event) for event in _torch_events(tree)]
    by_id.pop(0, None)
    spans += _join_device_records(by_id, on_host.values(), on_device)
    # The functions above refer to themselves, and would keep all this until the next collection.
    by_id.clear()
    on_host.clear()
    return spans


def _join_device_records(
    by_id: Mapping[int, Span], driver_events: Iterable[Any], device_events: Iterable[Any]
) -> list[Span]:
    """Nest kernels in their launches, and launches in their operators. Returns the rest."""

    def span_of(event: Any, kind: Kind) -> Span:
        times = event.start_ns(), event.duration_ns()
        return Span(event.name(), kind, *times, event.device_resource_id())

    unparented: list[Span] = []
    launches: dict[int, Span] = {}
    for event in driver_events:
        # The profiler's own events, such as "Activity Buffer Request", start with a capital.
        if event.name()[:1].islower():
            launches[event.correlation_id()] = call = span_of(event, Kind.DRIVER)
            caller = by_id.get(event.linked_correlation_id())
            (caller.children if caller else unparented).append(call)
    for event in device_events:
        kernel = span_of(event, Kind.KERNEL)
        launch = launches.get(event.correlation_id()) or by_id.get(event.linked_correlation_id())
        kernel.device = event.device_index()
        kernel.launched_ns = launch.start_ns if launch else None
        (launch.children if launch else unparented).append(kernel)
    return unparented


def _arguments(event: Any, listed: Any) -> list[Any]:
    """An operator's arguments from the event tree, with gaps filled in from the flat list."""
    inputs = list(event.extra_fields.inputs)
    concrete = listed.concrete_inputs() if listed and listed.name() == event.name else []
    if len(concrete) != len(inputs):
        return inputs
    pairs = zip(inputs, concrete, strict=True)
    return [known if value is None else value for value, known in pairs]
