"""Backward passes through the gradients of a decorated model, as in a gradient penalty."""

import gc
import weakref

import pytest
import torch
from torch import nn

import nbtime
from tests.zoo import Calls, Spin, cost, rows

pytestmark = pytest.mark.usefixtures("clock")


class Square(torch.autograd.Function):
    """The derivative of each order costs the next of `costs`."""

    @staticmethod
    def forward(ctx, x, costs):
        ctx.costs = costs
        ctx.save_for_backward(x)
        return x * x / 2

    @staticmethod
    def backward(ctx, grad):
        cost(ctx.costs[0])
        return Derivative.apply(grad * ctx.saved_tensors[0], ctx.costs[1:]), None


class Derivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, costs):
        ctx.costs = costs
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        cost(ctx.costs[0])
        return Derivative.apply(grad, ctx.costs[1:]), None


def model_of(*costs):
    layers = [Calls(lambda self, x, one=one: Square.apply(self.linear(x), one)) for one in costs]
    for layer in layers:
        layer.linear = nn.Linear(2, 2)
    return nn.Sequential(*layers)


def grad(output, inputs):
    return torch.autograd.grad(output.sum(), inputs, create_graph=True)


def penalty(model, x):
    Spin.apply(grad(model(x), x)[0], 50).sum().backward()


def with_two_calls(model, x):
    (grad(model(x), x)[0] + Spin.apply(model(x), 50)).sum().backward()


def of_the_weights(model, x):
    sum(one.sum() for one in grad(model(x), list(model.parameters()))).backward()


def third_order(model, x):
    grad(grad(model(x), x)[0], x)[0].sum().backward()


@pytest.mark.parametrize(
    "step, every",
    [(penalty, 1), (penalty, 3), (with_two_calls, 1), (of_the_weights, 1), (third_order, 1)],
)
def test_each_row_has_the_time_that_profile_gives_it(step, every):
    model, x = model_of((1, 4, 16), (2, 8, 32)), torch.ones(2, requires_grad=True)
    profiled = rows(nbtime.profile(lambda: step(model, x), repeat=1))
    nbtime.decorate(model, every=every)
    for _ in range(7):
        step(model, x)
    decorated = rows(nbtime.tree(model))
    assert profiled["1"]["backward_s"] >= 10
    for path in ("", "0", "1"):
        assert decorated[path]["backward_s"] == pytest.approx(7 * profiled[path]["backward_s"])


def test_the_gradients_are_identical_and_the_graph_is_freed():
    model, x = model_of((0,) * 3, (0,) * 3), torch.rand(2, requires_grad=True)
    third_order(model, x)
    plain, x.grad = x.grad, None
    third_order(nbtime.decorate(model), x)
    assert torch.equal(x.grad, plain)
    gc.disable()
    try:
        find = weakref.ref(source := torch.rand(2, requires_grad=True))
        grad(model(source), source)
        del source
        assert find() is None
    finally:
        gc.enable()


def test_a_call_with_several_outputs_counts_each_node_once():
    inner = model_of((1, 4), (2, 8))
    model = Calls(lambda self, x: (y := self.inner(x), y * 2), inner=inner)
    x = torch.ones(2, requires_grad=True)
    grad(sum(nbtime.decorate(model)(x)), x)[0].sum().backward()
    assert rows(nbtime.tree(model))["inner.1"]["backward_s"] == 2 + 8


@pytest.mark.parametrize("is_used", [True, False])
def test_a_pass_may_start_at_an_output_that_a_hook_keeps(is_used):
    inner, kept = model_of((1, 4), (2, 8)), []
    model = Calls(
        lambda self, x: self.inner(x) * 2 if is_used else (self.inner(x), x)[1], inner=inner
    )
    inner.register_forward_hook(lambda _, args, out: kept.append(out))
    x = torch.ones(2, requires_grad=True)
    nbtime.decorate(model)(x)
    grad(kept.pop(), x)[0].sum().backward()
    assert rows(nbtime.tree(model))["inner.1"]["backward_s"] == 2 + 8
