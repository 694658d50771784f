"""The line table on real devices."""

import torch
from pytest import approx

import nbtime
from tests.zoo import MS


def test_kernels_are_charged_to_their_lines_forward_and_backward(cuda, kernel):
    class Slow(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            kernel(10)
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            kernel(20)
            return grad

    x = torch.ones(8, device=cuda, requires_grad=True)

    def step():
        y = Slow.apply(x)
        y.sum().backward()
        x.grad.cpu()

    table = nbtime.measure(step, lines=True, repeat=3).lines
    rows = {row.code: row for row in table.rows}
    made = rows["y = Slow.apply(x)"]
    assert (made.forward_s, made.backward_s) == approx((10 * MS, 20 * MS), rel=0.05)
    assert rows["kernel(20)"].backward_s == approx(20 * MS, rel=0.05)
    assert table.device_times and rows["x.grad.cpu()"].total_s < MS


def test_the_line_that_launches_is_the_costliest(device):
    a = torch.randn(4096, 4096, device=device)

    def run():
        b = a @ a @ a
        return b[0, 0].item()

    table = nbtime.measure(run, lines=True, repeat=3).lines
    assert max(table.rows, key=lambda row: row.self_s).code == "b = a @ a @ a"


def test_code_may_capture_a_graph(cuda):
    x = torch.ones(8, device=cuda)

    def run():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = x * 2
        graph.replay()
        return y

    table = nbtime.measure(run, lines=True, once=True).lines
    assert "y = x * 2" in [row.code for row in table.rows]
