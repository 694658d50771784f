"""The profiler as plain spans, and the operator table as a function of them."""

import pickle
from types import SimpleNamespace

import torch
from pytest import approx

from nbtime.capture.probes import kineto, operators
from nbtime.capture.probes.kineto import Kind, Operand, Span
from nbtime.capture.runtime.devices import Devices
from nbtime.capture.runtime.session import Undo

A, B = Operand((2, 3), (3, 1), "float32"), Operand((3, 4), (4, 1), "float32")


def test_spans_are_plain_data_with_nesting_and_arguments():
    a, b, undo = torch.ones(2, 3), torch.ones(3, 4), Undo()
    with undo.scope():
        profile = kineto.Profile(undo, Devices())
        with torch.profiler.record_function("mine"):
            torch.matmul(a, b)
    (block,) = pickle.loads(pickle.dumps(profile.spans()))
    (product,) = block.children
    assert (block.name, block.kind, product.kind) == ("mine", Kind.LABEL, Kind.OPERATOR)
    assert (product.arguments, product.children[0].name) == ((A, B), "aten::mm")
    assert 0 < product.start_ns - block.start_ns < block.duration_ns - product.duration_ns


def test_a_kernel_joins_the_operator_that_launched_it_and_not_a_driver_call_of_the_same_id():
    def host(name, fields, *children):
        times = {"start_time_ns": 0, "duration_time_ns": 9, "start_tid": 1}
        return SimpleNamespace(
            name=name, correlation_id=7, extra_fields=fields, children=children, **times
        )

    def kernel(name, launcher):
        known = {"device_type": torch.autograd.DeviceType.CUDA, "is_user_annotation": False}
        known |= {"name": name, "linked_correlation_id": launcher, "device_resource_id": 3}
        known |= {"start_ns": 20, "duration_ns": 5}
        return SimpleNamespace(**{key: lambda value=value: value for key, value in known.items()})

    relu = host("aten::relu", SimpleNamespace(inputs=[]), host("cudaLaunchKernel", None))
    operator, stray = kineto.read([relu], [kernel("clamp", 7), kernel("triton", 0)])
    launch, clamp = operator.children
    assert (launch.children, clamp) == ([], Span("clamp", Kind.KERNEL, 20, 5, track=3))
    assert stray.name == "triton"


def run_at(start, marker, *kernels):
    launched = [Span("gemm", Kind.KERNEL, start + 500, duration) for duration in kernels]
    inner = Span("aten::mm", Kind.OPERATOR, start + 2, 30, arguments=(A, B), children=launched)
    return [
        Span(f"{operators.MARKER}{marker}", Kind.LABEL, start, 1),
        Span("aten::matmul", Kind.OPERATOR, start + 1, 40, arguments=(A, B), children=[inner]),
    ]


def test_times_are_the_kernels_where_there_are_any_and_our_own_work_is_left_out():
    place = operators.Place("model", "fc", "forward")
    marks = [(1, place), (1, None), (2, place), (2, None)]
    spans = [*run_at(0, 0), *run_at(100, 1), *run_at(200, 2), *run_at(300, 3)]
    on_host = operators.table(spans, marks, 2)
    on_device = operators.table(
        [*run_at(0, 0, 3, 4), *run_at(100, 1, 99), *run_at(200, 2, 9)], marks, 2
    )
    for table, kernel_times, ns in ((on_host, False, 40), (on_device, True, 8)):
        (row,) = table.rows
        assert (row.op, row.module, row.calls, row.flops) == ("aten::matmul", "fc", 1, 48)
        assert (table.kernel_times, row.time_s * 1e9) == (kernel_times, approx(ns))
    (gap,) = on_host.gaps
    assert (gap.module, gap.time_s * 1e9) == ("fc", approx(99 - 40))
    assert on_device.gaps == []
