"""The profiler as plain spans, and the operator table as a function of them."""

import pickle
from types import SimpleNamespace

import torch

from nbtime.capture.core.session import Undo
from nbtime.capture.profilers.kineto import events
from nbtime.capture.profilers.kineto.chunk import MARKER, OWN_WORK, Chunk
from nbtime.capture.profilers.kineto.events import Kind, Operand, Span
from nbtime.capture.profilers.operators.operator_sums import OperatorSums
from nbtime.capture.profilers.places import Place
from tests.devices.profiled import CUDA, listed

A, B = Operand((2, 3), (3, 1), "float32"), Operand((3, 4), (4, 1), "float32")


def test_spans_are_plain_data_with_nesting_and_arguments():
    a, b, undo = torch.ones(2, 3), torch.ones(3, 4), Undo()
    with undo.scope():
        profile = events.Profile(undo, [])
        profile.start(with_arguments=True)
        with torch.profiler.record_function("mine"):
            torch.matmul(a, b)
        (block,) = pickle.loads(pickle.dumps(profile.stop()))
    (product,) = block.children
    assert (block.name, block.kind, product.kind) == ("mine", Kind.LABEL, Kind.OPERATOR)
    assert (product.arguments, product.children[0].name) == ((A, B), "aten::mm")
    assert 0 < product.start_ns - block.start_ns < block.duration_ns - product.duration_ns


def test_a_kernel_joins_its_launch_and_that_its_operator_though_their_ids_collide():
    def host(name, fields, *children):
        times = {"start_time_ns": 0, "duration_time_ns": 9, "start_tid": 1}
        return SimpleNamespace(
            name=name, correlation_id=7, extra_fields=fields, children=children, **times
        )

    relu = host("aten::relu", SimpleNamespace(inputs=[]), host("cudaLaunchKernel", None))
    flat = [
        listed("aten::relu", 0, 9, 7),
        listed("cudaLaunchKernel", 2, 4, 7, linked=7),
        listed("clamp", 20, 25, 7, linked=7, kind=CUDA, track=3),
        listed("cuLaunchKernel", 10, 12, 8),
        listed("triton", 25, 26, 8, kind=CUDA),
        listed("Activity Buffer Request", 3, 4, 7),
        listed("a block", 20, 26, 9, kind=CUDA, is_annotation=True),
        listed("orphan", 30, 31, 99, kind=CUDA),
    ]
    operator, stray, orphan = events.read([relu], flat)
    (launch,) = operator.children
    assert launch.children == [Span("clamp", Kind.KERNEL, 20, 5, track=3, launched_ns=2)]
    assert (launch.kind, stray.children[0].launched_ns) == (Kind.DRIVER, 10)
    assert (orphan.name, orphan.launched_ns) == ("orphan", None)


def test_host_times_leave_our_own_work_out_and_account_for_the_rest():
    def operator(start):
        return Span("aten::mm", Kind.OPERATOR, start, 40, arguments=(A, B))

    markers = [Span(f"{MARKER}{n}", Kind.LABEL, 1000 * n, 1) for n in range(3)]
    compiled = Span("Torch-Compiled Region: 0/0", Kind.LABEL, 1200, 300, children=[operator(1300)])
    spans = [*markers, operator(100), operator(1100), compiled, operator(2100)]
    sums = OperatorSums()
    sums.add(Chunk(spans, [OWN_WORK, (Place("model", "fc", "forward"), False), OWN_WORK], 1))
    table = sums.table(1)
    assert [(r.op, r.module, r.calls, round(r.time_s * 1e9)) for r in table.rows + table.gaps] == [
        ("(generated code)", "fc", 1, 260),
        ("aten::mm", "fc", 2, 80),
        ("(no operator)", "fc", 0, 659),
    ]
    assert not table.kernel_times and table.rows[1].flops == 96
