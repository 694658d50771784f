"""Kernel and idle figures on profiles from real NVIDIA and AMD GPUs.

The traces are test data of Holistic Trace Analysis. Expected values come from their raw events.
"""

import collections
import functools
import gzip
import json
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest

from nbtime.capture.profilers.kineto.chunk import MARKER, OWN_WORK, Chunk
from nbtime.capture.profilers.kineto.events import Kind, Span, read
from nbtime.capture.profilers.operators import waits
from nbtime.capture.profilers.operators.idle import IdleBreakdown
from nbtime.capture.profilers.operators.operator_sums import OperatorSums
from nbtime.capture.profilers.places import Place
from tests.devices.profiled import CUDA, listed

FOLDER = Path(__file__).parents[3] / "shared" / "traces"
NAMES = ("alexnet", "amd", "control", "nccl", "triton")
DRIVER, DEVICE = ("cuda_runtime", "cuda_driver"), ("kernel", "gpu_memcpy", "gpu_memset")
#: The host is in the first until the middle launch, and then in the second.
EARLY, LATE = Place("model", "early", "forward"), Place("model", "late", "forward")

pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="no folder of real traces")
every_trace = pytest.mark.parametrize("name", NAMES)
Event = collections.namedtuple("Event", "kind name start end thread number external")


def events_in(name):
    """In nanoseconds from just before the first."""
    with gzip.open(FOLDER / name / "t.json.gz") as file:
        raw = json.load(file, parse_float=Decimal)["traceEvents"]
    raw = [one for one in raw if one.get("cat") in ("cpu_op", *DRIVER, *DEVICE)]
    origin = min(one["ts"] for one in raw) - 1
    for one in raw:
        start = int((one["ts"] - origin) * 1000)
        ids = one["args"].get("correlation"), one["args"].get("External id", 0)
        yield Event(
            one["cat"], one["name"], start, start + int(one["dur"] * 1000), one["tid"], *ids
        )


def as_profiler_gives(operators, calls, kernels):
    """The tree and the list. Older traces do not link a call to its operator, so time does."""
    tree, flat, stacks = [], [], collections.defaultdict(list)
    for event in sorted([*operators, *calls], key=lambda e: (e.start, -e.end)):
        stack = stacks[event.thread]
        while stack and stack[-1][0] < event.end:
            stack.pop()
        times = event.name, event.start, event.end
        if event.kind in DRIVER:
            linked = stack[-1][1].correlation_id if stack else 0
            flat.append(listed(*times, event.number, linked, track=event.thread))
            continue
        node = SimpleNamespace(
            name=event.name,
            start_time_ns=event.start,
            duration_time_ns=event.end - event.start,
            start_tid=event.thread,
            correlation_id=event.external,
            extra_fields=SimpleNamespace(inputs=[]),
            children=[],
        )
        (stack[-1][1].children if stack else tree).append(node)
        stack.append((event.end, node))
    flat += (listed(k.name, k.start, k.end, k.number, 0, CUDA, k.thread) for k in kernels)
    return tree, flat


@functools.cache
def trace(name):
    events = list(events_in(name))
    operators, calls, kernels = (
        [event for event in events if event.kind in kinds] for kinds in (["cpu_op"], DRIVER, DEVICE)
    )
    call_of = {call.number: call for call in calls}
    launched = {k: call_of.get(k.number, k).start for k in kernels}
    middle, end = sorted(launched.values())[len(kernels) // 2], max(e.end for e in events) + 1
    markers = [Span(f"{MARKER}{n}", Kind.LABEL, at, 0) for n, at in enumerate((-1, 0, middle, end))]
    spans = read(*as_profiler_gives(operators, calls, kernels))
    chunk = Chunk([*spans, *markers], [OWN_WORK, (EARLY, False), (LATE, False), OWN_WORK], 1)
    found, breakdown = waits.waits_in(chunk, waits.LineSamples()), IdleBreakdown()
    breakdown.add(chunk, found)
    return SimpleNamespace(
        calls=calls,
        kernels=kernels,
        call_of=call_of,
        launched=launched,
        middle=middle,
        end=end,
        chunk=chunk,
        waits=found,
        activity=breakdown.activity(runs=1),
    )


@pytest.fixture(scope="module", autouse=True)
def traces_are_let_go():
    yield
    trace.cache_clear()


def union_s(events):
    """Cut time at every start and end, and add up the pieces in which something runs."""
    starts, ends = numpy.sort([e.start for e in events]), numpy.sort([e.end for e in events])
    cuts = numpy.union1d(starts, ends)
    running = numpy.searchsorted(starts, cuts, "right") - numpy.searchsorted(ends, cuts, "right")
    return numpy.diff(cuts)[running[:-1] > 0].sum() / 1e9


def exactly(seconds):
    return pytest.approx(seconds, rel=0, abs=2e-9)


def is_in_a_wait(real, call):
    return any(wait.start_ns <= call.start and call.end <= wait.end_ns for wait in real.waits)


@every_trace
def test_each_kernel_is_found_once_with_its_stream_and_its_launch(name):
    real = trace(name)
    found = [
        (k.span.name, k.span.start_ns, k.span.end_ns, k.span.track, k.launched_ns, k.place)
        for k in real.chunk.kernels
    ]
    expected = [
        (k.name, k.start, k.end, k.thread, at, EARLY if at < real.middle else LATE)
        for k, at in real.launched.items()
    ]
    assert len(found) == len(real.kernels) > 0
    assert collections.Counter(found) == collections.Counter(expected)


@every_trace
def test_busy_time_is_the_union_of_the_kernels(name):
    real = trace(name)
    assert real.activity.kernel_s == exactly(union_s(real.kernels))


@pytest.mark.parametrize("name", ["control", "nccl"])
def test_kernels_that_run_together_count_once(name):
    real = trace(name)
    assert real.activity.kernel_s < sum(k.end - k.start for k in real.kernels) / 1e9 - 1e-3


@every_trace
def test_idle_time_is_the_rest_and_all_of_it_has_a_cause(name):
    real = trace(name)
    idle_s = real.end / 1e9 - union_s(real.kernels)
    assert real.activity.idle_s == exactly(idle_s)
    assert sum(real.activity.idle_by_cause.values()) == exactly(idle_s)
    assert min(real.activity.idle_by_cause.values()) > 0


@every_trace
def test_the_operator_table_holds_all_kernel_time(name):
    real, sums = trace(name), OperatorSums()
    sums.add(real.chunk)
    total_s = sum(row.time_s for row in sums.table(runs=1).rows)
    assert total_s == exactly(sum(k.end - k.start for k in real.kernels) / 1e9)


@pytest.mark.parametrize("name", ["control", "nccl"])
def test_a_copy_within_the_device_is_no_wait(name):
    real = trace(name)
    calls = [real.call_of[k.number] for k in real.kernels if "DtoD" in k.name]
    assert calls
    assert not [call for call in calls if is_in_a_wait(real, call)]


@every_trace
def test_each_synchronizing_call_of_a_launching_thread_is_in_a_wait(name):
    real = trace(name)
    threads = {real.call_of[k.number].thread for k in real.kernels if k.number in real.call_of}
    calls = [c for c in real.calls if c.name.endswith("Synchronize") and c.thread in threads]
    assert calls
    assert not [call for call in calls if not is_in_a_wait(real, call)]


def test_a_run_that_only_waits_at_its_end_has_one_stall():
    real = trace("nccl")
    (call,) = (call for call in real.calls if call.name == "cudaDeviceSynchronize")
    stalls = [s for s in real.activity.stalls if s.call != "cudaEventSynchronize"]
    assert [(s.call, s.calls, s.waited_s) for s in stalls] == [
        (call.name, 1, exactly((call.end - call.start) / 1e9))
    ]
